//! Text that comes from people's files, or goes to their spreadsheets.

use std::io::Read;
use std::path::Path;

use xroce_console::plain;

use crate::error::{Error, Result, ensure};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A small file in UTF-8, or in what its byte order mark names.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(format!("cannot read {path:?}: {error}")))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{path:?} is larger than 1 MiB");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// One field of a CSV line, which no spreadsheet takes for a formula.
pub fn csv_field(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", plain(text).replace('"', "\"\""))
}
