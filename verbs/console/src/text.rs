//! Text for a terminal, of which a user, a peer or another program may have written any part.

use std::fmt::Display;
use std::io::{self, Write};

/// The text with its control characters spelled out, so that it stays on one line and cannot drive a terminal.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => plain.extend(character.escape_default()),
            false => plain.push(character),
        }
    }
    plain
}

/// Writes a line to standard error, behind the command's name. Unlike `eprintln!` it survives a reader that has left.
pub fn remark(command: &str, text: impl Display) {
    let _ = io::stderr().write_all(format!("{command}: {text}\n").as_bytes());
}

/// Lines up rows of cells, which must be escaped already. Each line ends in a newline.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    // `format!` panics at a width above 65,535.
    let pad = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count());
    let line = |row: &Vec<String>| row.iter().zip(&widths).map(pad).collect::<String>().trim_end().to_owned();
    rows.iter().map(|row| line(row) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_control_characters_are_spelled_out() {
        assert_eq!(plain("a\n\x1b[2J \"µs\""), r#"a\n\u{1b}[2J "µs""#);
    }

    #[test]
    fn columns_line_up_whatever_their_width() {
        let table = |rows: [&[&str]; 2]| columns(rows.map(|row| row.iter().map(|&it| it.into()).collect()));
        assert_eq!(table([&["µs", "b", ""], &["long", "c"]]), "µs    b\nlong  c\n");
        assert_eq!(table([&[&"x".repeat(70_000)], &["a", "b"]]).len(), 70_001 + 70_004);
    }
}
