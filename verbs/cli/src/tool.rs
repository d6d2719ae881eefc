//! What `status`, `doctor`, `stats` and `capture` have in common: errors, output, and finding devices.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use xroce::inspect::{self, RunningDevice};
use xroce_datapath::netdev::{self, Interface, NetdevError};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] xroce::Error),
    #[error(transparent)]
    Network(#[from] NetdevError),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    Other(String),
}

/// Reports an error, unless it is only that the reader of the output has had enough.
pub fn finish(outcome: Result<ExitCode>) -> ExitCode {
    match outcome {
        Ok(status) => status,
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => crate::fail(&error, 1),
    }
}

/// The outcomes that are good, with each error reported. If none is good, the last error is returned instead.
pub fn keep_working<T>(
    outcomes: impl Iterator<Item = xroce::Result<T>>,
    report: impl FnMut(xroce::Error),
) -> xroce::Result<Vec<T>> {
    let (mut working, mut errors) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(item) => working.push(item),
            Err(error) => errors.push(error),
        }
    }
    let fatal = errors.pop_if(|_| working.is_empty());
    errors.into_iter().for_each(report);
    fatal.map_or(Ok(working), Err)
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

/// An open device, with the names that people know it by.
#[derive(Clone, Serialize)]
pub struct Holder {
    pub interface: String,
    pub pid: u32,
    /// Tells apart the devices of one process.
    pub device: u32,
    pub uid: u32,
    pub command: Option<String>,
    #[serde(skip)]
    pub running: RunningDevice,
}

impl Holder {
    /// Every open device in this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        let links = netdev::interfaces()?;
        let holder = |running: RunningDevice| {
            let link = links.iter().find(|link| link.ifindex == running.interface_index);
            let command = std::fs::read(format!("/proc/{}/comm", running.process_id)).ok();
            Self {
                interface: link
                    .map_or_else(|| format!("if{}", running.interface_index), |link| link.name.clone()),
                pid: running.process_id,
                device: running.serial,
                uid: running.user_id,
                command: command
                    .map(|command| String::from_utf8_lossy(command.trim_ascii_end()).into_owned()),
                running,
            }
        };
        Ok(inspect::running_devices()?.into_iter().map(holder).collect())
    }

    /// Such as `ib_write_bw[4242]`. It is not escaped.
    pub fn process(&self) -> String {
        format!("{}[{}]", self.command.as_deref().unwrap_or_default(), self.pid)
    }
}

/// Which running devices a tool looks at.
#[derive(clap::Args)]
pub struct Selection {
    /// Only devices on this interface
    #[arg(short = 'd', long = "device", value_name = "IFACE")]
    interface: Option<String>,

    /// Only devices of this process
    #[arg(short, long)]
    pid: Option<u32>,
}

impl Selection {
    /// Other users' devices are left out, unless there are no others: then using one says why not.
    pub fn holders(&self) -> Result<Vec<Holder>> {
        let index = self.interface.as_deref().map(Interface::open).transpose()?.map(|it| it.state().ifindex);
        let mut holders = Holder::all()?;
        holders.retain(|holder| {
            index.is_none_or(|index| index == holder.running.interface_index)
                && self.pid.is_none_or(|pid| pid == holder.pid)
        });
        if holders.iter().any(|holder| holder.running.is_accessible()) {
            holders.retain(|holder| holder.running.is_accessible());
        }
        Ok(holders)
    }

    /// What to say when nothing matches.
    pub fn absence(&self) -> String {
        let who = self.pid.map_or("no process has an".to_owned(), |pid| format!("process {pid} has no"));
        let place =
            self.interface.as_ref().map_or(String::new(), |name| format!(" on {}", name.escape_debug()));
        format!("{who} xroce device open{place} in this network namespace; `xroce status` shows who has")
    }
}
