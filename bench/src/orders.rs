//! What `fabric` and `serve` say to each other, as lines of JSON on a connection of its own for each order.
//!
//! ```text
//! fabric                    serve
//! GREETING           ->
//!                    <-     a challenge
//! Request            ->
//!                    <-     Welcome, or Refused
//!                    <-     Ready, once it is connected to the other server     (these only with an order)
//! Go                 ->
//!                    <-     Done, which may also come in place of Ready
//! ```
//!
//! Closing the connection, or its sending half, stops the order.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};
use crate::exchange::{Greeting, tcp};
use crate::host::Host;
use crate::output::{Interval, Row};
use crate::secret::{Challenge, Proof};
use crate::workload::Workload;

pub const GREETING: Greeting = *b"xroce-fabric-1\r\n";
/// How long an answer may take that needs no work.
pub const PROMPTLY: Duration = Duration::from_secs(10);
/// Results are long, and what a server reads is short.
pub const MAX_REPLY_BYTES: usize = 1 << 20;
pub const MAX_REQUEST_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub proof: Proof,
    pub order: Option<Order>,
}

/// To run a test as the client of another server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub server: IpAddr,
    pub port: u16,
    pub workload: Workload,
    pub mtu_bytes: Option<u64>,
    pub interval: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Go;

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    Welcome(Welcome),
    Ready,
    Done(Done),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub host: Host,
    /// Where other servers reach it over RoCE.
    pub address: IpAddr,
    /// Tells two names of one server from two servers.
    pub identity: Challenge,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Done {
    pub rows: Vec<Row>,
    pub intervals: Vec<Interval>,
    pub error: Option<String>,
}

pub struct Line {
    stream: BufReader<TcpStream>,
    /// The start of a line whose rest has not come.
    pending: Vec<u8>,
    max_bytes: usize,
}

impl Line {
    pub fn new(stream: TcpStream, max_bytes: usize) -> Result<Self> {
        tcp::keep_alive(&stream)?;
        stream.set_read_timeout(Some(Duration::from_millis(100)))?;
        stream.set_write_timeout(Some(PROMPTLY))?;
        Ok(Self { stream: BufReader::new(stream), pending: Vec::new(), max_bytes })
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.stream.get_ref().write_all(line.as_bytes()).map_err(|_| gone())
    }

    pub fn receive<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        self.receive_by(Instant::now() + patience, || false)?.ok_or_else(gone)
    }

    /// None if `gives_up` says so first.
    pub fn receive_by<T: DeserializeOwned>(
        &mut self,
        deadline: Instant,
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<T>> {
        while self.pending.last() != Some(&b'\n') {
            match self.stream.fill_buf() {
                Ok(chunk @ [_, ..]) if self.pending.len() < self.max_bytes => {
                    let line = chunk.split_inclusive(|&byte| byte == b'\n').next().unwrap_or(chunk);
                    let length = line.len();
                    self.pending.extend_from_slice(line);
                    self.stream.consume(length);
                }
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    if gives_up() {
                        return Ok(None);
                    }
                }
                _ => return Err(gone()),
            }
            // What has come already is in time, however long other lines took to read.
            let is_whole = self.pending.last() == Some(&b'\n');
            ensure!(
                is_whole || self.is_readable() || Instant::now() < deadline,
                "it does not answer in time; see that it runs, and is not stopped"
            );
        }
        serde_json::from_slice(&std::mem::take(&mut self.pending)).map(Some).map_err(|_| gone())
    }

    /// At a time when the other side has nothing to say, this means that it has closed.
    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(self.stream.get_ref(), PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn stop(&self) {
        // It may have closed already.
        let _ = self.stream.get_ref().shutdown(Shutdown::Write);
    }
}

fn gone() -> Error {
    Error::new("it closed the connection, or is not this release's `xroce-bench serve`; see what it printed")
}
