//! A TCP connection that carries one JSON value on each line, and on which every wait has a limit.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tcp;
use crate::error::{Error, Result, ensure};

const WRITE_PATIENCE: Duration = Duration::from_secs(10);

pub struct JsonLines {
    stream: BufReader<TcpStream>,
    /// The start of a line whose rest has not come.
    pending: Vec<u8>,
    max_bytes: usize,
}

impl JsonLines {
    pub fn new(stream: TcpStream, max_bytes: usize) -> Result<Self> {
        tcp::keep_alive(&stream)?;
        stream.set_read_timeout(Some(Duration::from_millis(100)))?;
        stream.set_write_timeout(Some(WRITE_PATIENCE))?;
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
    Error::new("it closed the connection, or is not this release of xroce-bench; see what it printed")
}
