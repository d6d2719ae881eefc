//! Text, tables and JSON on standard output.

use std::io::{self, Write};

use serde::Serialize;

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
    let rows: Vec<Vec<String>> = rows.into_iter().map(escape).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn cells<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(str::to_owned).into()
}

/// The cell for a value that may be unknown.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
