//! What passes between the processes of a run and the `xroce run` that has stayed as their parent, and the parent's end.
//!
//! A process calls once for each failure, and once for each device. A device's call lasts as long as the device.

use std::io::{self, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use xroce_datapath::descriptors;

use super::protocol::{self, MAX_SNAPSHOT_BYTES};
use super::{Counts, Failures, Snapshot};

/// What a process says, as a line of JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// The run must not end with status 0. The parent hangs up once it has taken note.
    Failed(String),
    /// The process waits to be [briefed](Caller::brief).
    Opened(Identity),
    /// Replaces the reading before.
    Reading(Box<Reading>),
}

/// A device of the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// Such as `xroce0`.
    pub name: String,
    /// Such as `eth0`.
    pub interface: String,
    /// How many devices its process had opened before it.
    pub device: u32,
}

/// What a device has done so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    /// Whether its process was ending. Only then are its queue pairs listed, the destroyed ones too.
    pub complete: bool,
    /// The counts since the device was opened.
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// The part of them that is the connection manager's.
    pub management: Counts,
    /// What went wrong.
    pub failures: Failures,
}

/// The parent's answer to a device. It follows one byte, which brings the memory of a ring if there is to be a capture.
#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    pub readings: bool,
}

/// The parent's end of a call.
#[derive(Debug)]
pub struct Caller(BufReader<UnixStream>);

impl Caller {
    /// For a connection that has been accepted.
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// Tells a device whether to send readings, and into which ring to copy whole frames.
    pub fn brief(&self, readings: bool, ring: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut stream = self.0.get_ref();
        match ring {
            Some(memory) => descriptors::send(stream, memory)?,
            None => stream.write_all(&[0])?,
        }
        protocol::write_line(stream, &Brief { readings })
    }
}

/// Ends with the call.
impl Iterator for Caller {
    type Item = News;

    fn next(&mut self) -> Option<News> {
        protocol::read_line(&mut self.0, MAX_SNAPSHOT_BYTES).ok()
    }
}
