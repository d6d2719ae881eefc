//! Writing results to standard output.

use std::fmt::Display;
use std::io::{self, Write};

use super::progress::Progress;
use super::record::{Path, Row, Setup};
use super::table;
use crate::error::{Error, Result};
use crate::plan::Style;
use crate::workload::Workload;

/// Shows a run as it goes.
pub struct Printer {
    /// `None` when the results go out as JSON, or from the other end of `--local`.
    table: Option<(Path, Style)>,
    shows_progress: bool,
}

impl Printer {
    pub const SILENT: Self = Self { table: None, shows_progress: false };

    pub fn new(path: &Path, style: Style) -> Self {
        Self { table: (!style.json).then(|| (path.clone(), style)), shows_progress: true }
    }

    pub fn waiting(&self, port: u16) -> Result<()> {
        self.table.as_ref().map_or(Ok(()), |_| print(format_args!("Waiting for a client on TCP port {port}")))
    }

    pub fn begin(&self, setup: &Setup) -> Result<()> {
        self.table.as_ref().map_or(Ok(()), |(path, style)| print(table::head(path, setup, *style)))
    }

    pub fn progress(&self, workload: &Workload) -> Progress {
        Progress::new(workload, self.shows_progress)
    }

    pub fn row(&self, row: &Row) -> Result<()> {
        self.table.as_ref().map_or(Ok(()), |(_, style)| print(table::row(row, *style)))
    }

    pub fn end(&self, workload: &Workload, rows: &[Row]) -> Result<()> {
        self.table.as_ref().map_or(Ok(()), |_| print(table::foot(workload, rows)))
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
