//! The tool's end. Anyone can listen under any name, so it checks who did, and bounds what it reads.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::protocol::{self, Refusal, Reply, Request};
use super::{CapturedFrame, RunningDevice, Snapshot};
use crate::{Error, ErrorKind, Result};

const ANSWER_TIME: Duration = Duration::from_secs(5);
/// Room for the most queue pairs that a device can have.
const MAX_REPLY_BYTES: u64 = 64 << 20;
const READ_BUFFER_BYTES: usize = 128 << 10;

impl RunningDevice {
    /// Whether the caller is root or the device's own user, as it must be to look inside.
    pub fn is_accessible(&self) -> bool {
        let caller = rustix::process::geteuid();
        caller.is_root() || caller.as_raw() == self.user_id
    }

    /// Its counters now. Fails with [`ErrorKind::NoDevice`] if it has closed.
    pub fn snapshot(&self) -> Result<Snapshot> {
        match self.ask(&Request::Snapshot)? {
            (Reply::Snapshot(snapshot), _) if snapshot.has_plain_names() => Ok(snapshot),
            _ => Err(self.refused(Refusal::UnknownRequest)),
        }
    }

    /// Starts to capture the first `kept_bytes` of each frame that it sends or receives. A device
    /// takes one capture at a time.
    pub fn capture(&self, kept_bytes: u16) -> Result<Capture> {
        let (Reply::Capturing, reader) = self.ask(&Request::Capture { kept_bytes })? else {
            return Err(self.refused(Refusal::UnknownRequest));
        };
        let stream = reader.get_ref();
        let stop = stream
            .set_read_timeout(None)
            .and_then(|()| stream.try_clone())
            .map_err(|error| self.failed(&error))?;
        Ok(Capture { reader, stop: CaptureStop(Arc::new(stop)), missed_frames: 0 })
    }

    fn ask(&self, request: &Request) -> Result<(Reply, BufReader<UnixStream>)> {
        if !self.is_accessible() {
            return Err(self.refused(Refusal::OtherUser));
        }
        let stream = self.connect().map_err(|error| self.failed(&error))?;
        let listener =
            rustix::net::sockopt::socket_peercred(&stream).map_err(|error| self.failed(&error.into()))?;
        if listener.uid.as_raw() != self.user_id {
            let (name, user) = (self.name(), listener.uid.as_raw());
            let message =
                format!("socket @{name} is held by user {user}, whom it does not name; see `ss -xlp`");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        // A device that refuses may have closed already, and its reason is still there to read.
        let _ = protocol::write_line(&stream, request);
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        match protocol::read_line(&mut reader, MAX_REPLY_BYTES).map_err(|error| self.failed(&error))? {
            Reply::Refused(refusal) => Err(self.refused(refusal)),
            reply => Ok((reply, reader)),
        }
    }

    /// The time limits come first, since connecting to a stopped process can block too.
    fn connect(&self) -> io::Result<UnixStream> {
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let stream = UnixStream::from(socket);
        stream.set_read_timeout(Some(ANSWER_TIME))?;
        stream.set_write_timeout(Some(ANSWER_TIME))?;
        rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(self.name().as_bytes())?)?;
        Ok(stream)
    }

    fn refused(&self, refusal: Refusal) -> Error {
        let (kind, why) = match refusal {
            Refusal::OtherUser => (
                ErrorKind::PermissionDenied,
                format!("belongs to user {}; run as that user or root", self.user_id),
            ),
            Refusal::TooManyClients => (ErrorKind::Busy, "has too many tools connected; stop one".into()),
            Refusal::AlreadyCaptured => {
                (ErrorKind::Busy, "is being captured already; stop that capture".into())
            }
            Refusal::UnknownRequest => {
                (ErrorKind::Unsupported, "runs another version of xroce; use that version's tools".into())
            }
        };
        Error::new(kind, format!("process {} {why}", self.process_id))
    }

    fn failed(&self, error: &io::Error) -> Error {
        use io::ErrorKind::*;
        let (kind, why) = match error.kind() {
            ConnectionRefused | ConnectionReset | UnexpectedEof => {
                (ErrorKind::NoDevice, "has closed its device".into())
            }
            WouldBlock => (ErrorKind::TimedOut, "does not answer; if it is stopped, let it continue".into()),
            InvalidData => return self.refused(Refusal::UnknownRequest),
            _ => (ErrorKind::System, format!("cannot be reached: {error}")),
        };
        Error::new(kind, format!("process {} {why}", self.process_id))
    }
}

/// A running capture: the frames of one device, until it closes or the capture is stopped.
#[derive(Debug)]
pub struct Capture {
    reader: BufReader<UnixStream>,
    stop: CaptureStop,
    missed_frames: u64,
}

impl Capture {
    /// How many frames the device is known to have left out, because this reader was too slow.
    pub fn missed_frames(&self) -> u64 {
        self.missed_frames
    }

    /// A handle that ends the capture from another thread.
    pub fn stopper(&self) -> CaptureStop {
        self.stop.clone()
    }
}

impl Iterator for Capture {
    type Item = CapturedFrame;

    fn next(&mut self) -> Option<CapturedFrame> {
        let frame;
        (frame, self.missed_frames) = protocol::read_record(&mut self.reader).ok()?;
        frame
    }
}

/// Ends a [`Capture`].
#[derive(Clone, Debug)]
pub struct CaptureStop(Arc<UnixStream>);

impl CaptureStop {
    /// Has the device stop copying. The frames that it has copied still arrive.
    pub fn finish(&self) {
        // This fails only if the capture has ended.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    /// Ends the capture without waiting for the device.
    pub fn abandon(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
