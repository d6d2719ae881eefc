//! How two nodes agree on their connections: lines of JSON over a Unix socket, which no disturbance
//! touches. The socket closing is the news that the other has been killed.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use crate::Result;

/// All that one end must know of the other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Card {
    pub ip: IpAddr,
    pub number: u32,
    pub psn: u32,
    /// An address and its key.
    pub region: (u64, u32),
    pub table: (u64, u32),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Note {
    Offer {
        seat: usize,
        card: Card,
    },
    Accept {
        card: Card,
    },
    /// The sender has had this many rounds completed, and will start no more.
    Done {
        rounds: u64,
    },
    /// The sender has broken the connection off, or could not make it.
    Cut,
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
    pub fn send(&self, connection: u64, message: Note) -> Result {
        let line = serde_json::to_string(&(connection, message))? + "\n";
        match self.stream.get_ref().write_all(line.as_bytes()) {
            Err(error) if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                Err(format!("cannot write to another node: {error}").into())
            }
            _ => Ok(()),
        }
    }

    pub fn receive(&mut self) -> Result<Option<(u64, Note)>> {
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
