//! `report.html`: one page that needs no script and no other file.
//!
//! This module has the parts, from which `fabric` and `report` each make their page. All text
//! goes through `maud`, which escapes it, so nothing that a peer says can become markup.

mod axis;
pub mod heat;
mod plot;

use std::fs;
use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use xroce_console::plain;

pub use self::axis::Scale;
pub use self::plot::{COLOURS, Curve, Look, Plot, Stroke};
use crate::error::{Error, Result};
use crate::host::Host;

/// A cell no longer than this, such as a figure with its unit, stays on one line.
const SHORT_BYTES: usize = 16;

pub fn page(title: &str, summary: &str, body: Markup) -> String {
    // Markup has no control characters of its own, so this changes only the text in it.
    let body = PreEscaped(plain(&body.into_string()));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (plain(title)) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { header { h1 { (plain(title)) } p { (plain(summary)) } } (body) }
        }
    };
    page.into_string() + "\n"
}

/// What a reader should know first. Each finding is a sentence, as its subject and the rest.
pub fn verdict(headline: &str, findings: &[(String, String)], notes: &[String]) -> Markup {
    html! {
        section.verdict.bad[!findings.is_empty()] {
            h2 { (headline) }
            @if !findings.is_empty() {
                ul { @for (what, why) in findings { li { b { (what) } " " (why) } } }
            }
            @for note in notes { p { (note) } }
        }
    }
}

pub fn plots(plots: &[Plot]) -> Markup {
    html! { div.plots { @for figure in plots.iter().filter_map(Plot::figure) { (figure) } } }
}

pub struct TableRow<const N: usize> {
    pub cells: [String; N],
    pub is_bad: bool,
}

/// Leaves out the columns that are empty. On a narrow screen each row becomes a list.
pub fn table<const N: usize>(names: [&str; N], rows: impl Iterator<Item = TableRow<N>>) -> Markup {
    let rows: Vec<_> = rows.collect();
    let used: Vec<_> =
        (0..N).filter(|&column| rows.iter().any(|row| !row.cells[column].is_empty())).collect();
    html! {
        div.scroll {
            table.list {
                thead { tr { @for &column in &used { th { (names[column]) } } } }
                @for row in &rows {
                    tr.bad[row.is_bad] { @for &column in &used { td.short[row.cells[column].len() <= SHORT_BYTES] data-name=(names[column]) { (row.cells[column]) } } }
                }
            }
        }
    }
}

pub const HOST_COLUMNS: [&str; 7] = ["Host", "Name", "Interface", "NIC", "Driver", "Speed", "Kernel"];

/// A host by the `label` that a report gives it, and what it says of itself unless it is down.
pub fn host_cells(label: &str, host: Option<&Host>) -> [String; 7] {
    let fact = |read: fn(&Host) -> Option<String>| host.and_then(read).unwrap_or_default();
    [
        label.into(),
        fact(|host| Some(host.name.clone())),
        fact(|host| host.interface.clone()),
        fact(|host| host.nic.clone()),
        fact(|host| host.driver.clone()),
        fact(|host| Some(format!("{} Gb/s", f64::from(host.speed_mbps?) / 1e3))),
        fact(|host| Some(host.kernel.clone())),
    ]
}

pub fn hosts<'a>(hosts: impl Iterator<Item = (&'a str, Option<&'a Host>)>) -> Markup {
    table(
        HOST_COLUMNS,
        hosts.map(|(label, host)| TableRow { cells: host_cells(label, host), is_bad: host.is_none() }),
    )
}

/// Writes a page and the files that go with it, by name, into a folder that need not exist yet.
pub fn save(folder: &Path, files: &[(&str, String)]) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text)))
        .map_err(|error| {
            Error::new(format!("cannot write to {}: {error}; choose another --output", folder.display()))
        })
}
