//! The report as a Markdown table.

use super::results::{Judged, Report};
use super::wording::COLUMNS;
use crate::html::{HOST_COLUMNS, host_cells};

pub fn render(report: &Report) -> String {
    let mut text = escape(&report.summary()) + "\n\n";
    if let Some(hosts) = report.hosts() {
        text += &(line(&HOST_COLUMNS) + &"|---".repeat(HOST_COLUMNS.len()) + "|\n");
        text.extend(hosts.map(|(role, host)| line(&host_cells(role, Some(host)).map(|cell| escape(&cell)))));
        text += "\n";
    }
    text += &(line(&COLUMNS) + "|---|--:|---|--:|---|---|---|\n");
    text.extend(report.rows.iter().map(|row| line(&cells(row))));
    text
}

pub fn cells(row: &Judged) -> [String; 7] {
    let [work, figure, baseline, ratio, target, result, lost] = row.cells();
    let mut result = escape(&result);
    if row.fault().is_some() {
        result.insert_str(result.find(':').unwrap_or(result.len()), "**");
        result.insert_str(0, "**");
    }
    [work, figure, baseline, ratio, target, result, lost]
}

fn line(cells: &[impl AsRef<str>]) -> String {
    cells.iter().fold("|".to_owned(), |line, cell| line + " " + cell.as_ref() + " |") + "\n"
}

/// What other programs and hosts said must stay text, and in its cell.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if r"\`*_[]<>|&~".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    escaped
}
