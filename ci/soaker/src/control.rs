//! How two nodes agree on their connections: lines of JSON over a Unix socket, which no disturbance
//! touches. The socket closing is the news that the other has been killed.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use xroce::Remote;

use crate::error::Result;
use crate::tally::Service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Rc,
    /// Has messages of many windows.
    LargeRc,
    /// Lasts as long as its nodes do.
    LastingRc,
    /// Is left to find out for itself that its peer was killed.
    UntoldRc,
    Uc,
    Ud,
    Cm,
}

impl Kind {
    pub fn service(self) -> Service {
        match self {
            Self::Rc | Self::LargeRc | Self::LastingRc | Self::UntoldRc => Service::Rc,
            Self::Uc => Service::Uc,
            Self::Ud => Service::Ud,
            Self::Cm => Service::Cm,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The end that offered the connection.
    Caller,
    Callee,
}

/// All that one end must know of the other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Contact {
    pub ip: IpAddr,
    /// Where its connection manager listens.
    pub port: u16,
    pub qpn: u32,
    pub psn: u32,
    #[serde(with = "RemoteFields")]
    pub region: Remote,
    #[serde(with = "RemoteFields")]
    pub table: Remote,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Remote")]
struct RemoteFields {
    address: u64,
    key: u32,
}

/// How the peer left a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parting {
    /// It broke the connection off, as it had planned to.
    Cut,
    /// It could not connect.
    GaveUp,
    Killed,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Note {
    Offer {
        kind: Kind,
        contact: Contact,
    },
    Accept {
        contact: Contact,
    },
    /// Stands in for the ACK that UC and UD lack.
    RoundReceived,
    /// The sender has had this many rounds completed, and will start no more.
    Done {
        rounds: u64,
    },
    Left(Parting),
}

#[derive(Serialize, Deserialize)]
pub enum Line {
    Hello {
        host: usize,
    },
    /// The connection with this id.
    About(u64, Note),
}

pub struct Control {
    stream: BufReader<UnixStream>,
    line: Vec<u8>,
    closed: bool,
}

impl Control {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream: BufReader::new(stream), line: Vec::new(), closed: false })
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// A connection has few messages under way, so the socket's buffer never fills.
    pub fn send(&self, line: &Line) -> Result {
        let line = serde_json::to_string(line)? + "\n";
        match self.stream.get_ref().write_all(line.as_bytes()) {
            Err(error) if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                Err(format!("cannot write to another node: {error}").into())
            }
            _ => Ok(()),
        }
    }

    pub fn receive(&mut self) -> Result<Option<Line>> {
        match self.stream.read_until(b'\n', &mut self.line) {
            Ok(_) if self.line.ends_with(b"\n") => {
                return Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line))?));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.closed = true,
        }
        Ok(None)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}
