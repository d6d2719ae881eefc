//! What the user sees: results on standard output, and everything else on standard error.

mod json;
mod progress;
mod table;

use std::fmt::Display;
use std::io::{self, Write};
use std::net::IpAddr;

pub use json::document;
pub use progress::Progress;
use xroce::Device;

use crate::error::{Error, Result};
use crate::exchange::Peer;
use crate::measure::Findings;
use crate::plan::{Style, Tuning};
use crate::workload::Workload;

/// The path that frames really take, and the cores that move them.
#[derive(Clone, serde::Serialize)]
pub struct Path {
    /// `veth`, `memory`, or the interface's name.
    pub link: String,
    /// `native` or `generic`. The memory link has no XDP, and none of what goes with it.
    pub xdp_mode: Option<&'static str>,
    pub zero_copy: Option<bool>,
    /// Why the mode is not the best one.
    pub notes: Vec<String>,
    pub queues: Vec<u32>,
    /// Where the ends may run.
    pub cpus: Vec<u32>,
    /// At each end.
    pub workers: usize,
    /// Empty when the ends drive their workers themselves.
    pub worker_cpus: Vec<u32>,
}

impl Path {
    /// `devices` are the one or two of this process, which are set up alike.
    pub fn new(link: &str, devices: &[&Device], cpus: Vec<u32>) -> Self {
        let report = devices[0].path_report();
        Self {
            link: link.to_owned(),
            xdp_mode: report.xdp_mode,
            zero_copy: report.xdp_mode.map(|_| report.zero_copy),
            notes: [report.generic_reason, report.copy_reason].into_iter().flatten().collect(),
            queues: report.queues,
            cpus,
            workers: report.workers,
            worker_cpus: devices.iter().flat_map(|device| device.path_report().cores).collect(),
        }
    }
}

/// What two ends agreed on.
pub struct Setup {
    pub workload: Workload,
    pub tuning: Tuning,
    pub mtu_bytes: usize,
    pub outstanding_reads: u8,
    pub peer: Peer,
    /// This end's and the peer's.
    pub addresses: [IpAddr; 2],
}

#[derive(Clone, Copy, Default)]
pub struct Row {
    pub message_bytes: usize,
    pub findings: Findings,
}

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

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| {
        Error::new(format!("cannot write the results: {error}; check where standard output leads"))
    })
}

pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "xroce-bench: {text}");
}
