//! Writing results to standard output.

use std::fmt::Display;
use std::io::{self, Write};

use xroce::Counters;

use super::record::{Interval, Path, Record, Row, Setup};
use super::style::{Format, Style};
use super::{csv, json, table};
use crate::error::{Error, Result};

/// Shows a run as it goes, unless that is another's job.
#[derive(Clone)]
pub struct Printer(Option<(Path, Style)>);

impl Printer {
    pub const SILENT: Self = Self(None);

    pub fn new(path: &Path, style: &Style) -> Self {
        Self(Some((path.clone(), style.clone())))
    }

    pub fn is_heard(&self) -> bool {
        self.0.is_some()
    }

    fn show(&self, text: impl FnOnce(&Path, &Style) -> Option<String>) -> Result<()> {
        self.0.as_ref().and_then(|(path, style)| text(path, style)).map_or(Ok(()), print)
    }

    pub fn waiting(&self, port: u16) -> Result<()> {
        self.show(|_, style| {
            (style.format == Format::Table).then(|| format!("Waiting for a client on TCP port {port}"))
        })
    }

    pub(super) fn begin(&self, setup: &Setup) -> Result<()> {
        self.show(|path, style| match style.format {
            Format::Table => Some(table::head(path, setup, style)),
            Format::Csv => Some(csv::HEAD.into()),
            Format::Json | Format::Only(_) => None,
        })
    }

    pub(super) fn interval(&self, setup: &Setup, interval: &Interval) -> Result<()> {
        self.show(|_, style| {
            Some(match style.format {
                Format::Table => table::interval(interval, style),
                Format::Csv => csv::line(setup, Some(interval.seconds), &interval.row),
                Format::Json => json::line(interval),
                Format::Only(figure) => table::only(figure, &interval.row, style),
            })
        })
    }

    pub(super) fn row(&self, setup: &Setup, row: &Row) -> Result<()> {
        self.show(|_, style| match style.format {
            Format::Table => Some(table::row(row, style)),
            Format::Csv => Some(csv::line(setup, None, row)),
            Format::Json => None,
            Format::Only(figure) => Some(table::only(figure, row, style)),
        })
    }

    /// `error` is why the run is not complete.
    pub fn end(&self, record: &Record, counters: &Counters, error: Option<&Error>) -> Result<()> {
        self.show(|path, style| match style.format {
            Format::Table => Some(table::foot(record, style)),
            Format::Json => Some(json::document(path, record, counters, error, style.interval.is_some())),
            Format::Csv | Format::Only(_) => None,
        })?;
        let Some((style, file)) = self.0.as_ref().and_then(|(_, style)| Some((style, style.file.as_ref()?)))
        else {
            return Ok(());
        };
        std::fs::write(file, json::perftests(record, style)).map_err(|error| {
            Error::new(format!("cannot write {file:?}: {error}; give another --out_json_file"))
        })
    }
}

/// A reader that has had enough does not end the run, which the peer and the exit status depend on.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(format!("cannot write the results: {error}; check where standard output leads")))
        }
        _ => Ok(()),
    }
}
