//! Text, tables and JSON on standard output, and remarks on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

pub fn remark(text: impl Display) {
    xroce_console::remark("xroce", text);
}

pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

/// One document, on one line.
pub fn print_json(document: &impl Serialize) -> io::Result<()> {
    print(&(serde_json::to_string(document)? + "\n"))
}

/// Lines up rows in columns. Cells may hold anybody's text, so they are escaped.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let escape = |row: Vec<String>| row.iter().map(|cell| cell.escape_debug().to_string()).collect();
    xroce_console::columns(rows.into_iter().map(escape))
}

pub fn cells<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(str::to_owned).into()
}

/// The cell for a value that may be unknown.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
