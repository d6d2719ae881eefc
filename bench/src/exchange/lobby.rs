//! Waiting for the client among whatever else connects: port scans, health checks, browsers.
//!
//! A client speaks first. So a connection is judged by its first bytes, which stay unread for whoever
//! gets it, and one that says nothing holds up no other.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::error::{Error, Result};

/// The first bytes of a connection.
pub type Greeting = [u8; 16];

/// Beyond this many silent connections, the oldest is closed.
const ROOM: usize = 64;
const GREETING_TIME: Duration = Duration::from_secs(30);
/// How often they are looked at.
const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// Strangers after this many get no line.
const MAX_REMARKS: usize = 10;

pub struct Client {
    pub stream: TcpStream,
    pub address: IpAddr,
    /// It is still to be read from the stream.
    pub greeting: Greeting,
}

pub struct Lobby {
    listener: TcpListener,
    is_client: fn(&Greeting) -> bool,
    waiting: VecDeque<(TcpStream, SocketAddr, Instant)>,
    strangers: usize,
}

impl Lobby {
    pub fn new(listener: TcpListener, is_client: fn(&Greeting) -> bool) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, is_client, waiting: VecDeque::new(), strangers: 0 })
    }

    pub fn await_client(mut self) -> Result<TcpStream> {
        loop {
            if let Some(client) = self.turn(None, None)? {
                return Ok(client.stream);
            }
        }
    }

    /// Sleeps until there may be news, or `other` is readable, and not far past `deadline`. Returns a client if one has
    /// come. The others go on waiting.
    pub fn turn(
        &mut self,
        other: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
    ) -> Result<Option<Client>> {
        // Half a greeting would end every wait at once, so a connection that has spoken is only looked at now and then.
        let silent = self.waiting.iter().filter(|(stream, ..)| stream.peek(&mut [0]).is_err());
        let doors =
            [self.listener.as_fd()].into_iter().chain(other).chain(silent.map(|(stream, ..)| stream.as_fd()));
        let mut doors: Vec<_> = doors.map(|door| PollFd::from_borrowed_fd(door, PollFlags::IN)).collect();
        let left = deadline.and_then(|it| it.saturating_duration_since(Instant::now()).try_into().ok());
        let timeout = if self.waiting.is_empty() { left } else { Some(INTERVAL) };
        rustix::io::retry_on_intr(|| poll(&mut doors, timeout.as_ref()))?;

        let mut is_full = self.waiting.len() >= ROOM;
        match self.listener.accept() {
            Ok((stream, address)) => {
                stream.set_nonblocking(true)?;
                self.waiting.push_back((stream, address, Instant::now()));
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) && self.waiting.is_empty() => {
                return Err(Error::new("out of file descriptors; raise `ulimit -n`"));
            }
            // Any other failure is the connection's own.
            Err(error) => is_full = Errno::from_io_error(&error) == Some(Errno::MFILE),
        }
        for _ in 0..self.waiting.len() {
            let Some((stream, address, since)) = self.waiting.pop_front() else { break };
            let mut greeting = Greeting::default();
            let is_unfinished = match stream.peek(&mut greeting) {
                Ok(bytes) if bytes == greeting.len() && (self.is_client)(&greeting) => {
                    stream.set_nonblocking(false)?;
                    stream.set_nodelay(true)?;
                    return Ok(Some(Client { stream, address: address.ip().to_canonical(), greeting }));
                }
                Ok(bytes) => (1..greeting.len()).contains(&bytes),
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            };
            if !std::mem::take(&mut is_full) && is_unfinished && since.elapsed() < GREETING_TIME {
                self.waiting.push_back((stream, address, since));
            } else {
                self.note_stranger(address);
            }
        }
        Ok(None)
    }

    fn note_stranger(&mut self, address: SocketAddr) {
        self.strangers += 1;
        if self.strangers <= MAX_REMARKS {
            let (ip, last) = (address.ip().to_canonical(), self.strangers == MAX_REMARKS);
            crate::error::remark(format_args!(
                "closed a connection from {ip} that did not open as a client's does; still waiting{}",
                if last { ", and will mention no more of these" } else { "" }
            ));
        }
    }
}
