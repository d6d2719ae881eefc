//! The tool's end. Anyone can listen under any name, so it checks who did, and bounds what it reads.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Uid, geteuid};
use rustix::thread::set_thread_res_uid;
use xroce_datapath::descriptors;
use xroce_datapath::link::Tap;
use xroce_datapath::thread::run_apart;
use xroce_share::Credentials;

use super::protocol::{self, MAX_SNAPSHOT_BYTES, Refusal, Reply, Request};
use super::running::connect;
use super::{CapturedFrame, RunningDevice, Snapshot};
use crate::error::Explain;
use crate::{Error, ErrorKind, Result};

/// For the whole exchange, from connecting to the end of the reply.
const ANSWER_TIME: Duration = Duration::from_secs(5);
const READ_BUFFER_BYTES: usize = 128 << 10;
/// How long a capture sleeps on an empty ring. Workers never wake it, which would cost them.
const CAPTURE_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// On a ring that never runs empty, it looks for the end after this many frames.
const CAPTURE_BATCH_FRAMES: u32 = 1024;

impl RunningDevice {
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
        let (tap, memory) = Tap::create(kept_bytes.into()).map_err(Explain::explain)?;
        let (Reply::SendRing, mut reader) = self.ask(&Request::CaptureInto { kept_bytes })? else {
            return Err(self.refused(Refusal::UnknownRequest));
        };
        descriptors::send(&reader.get_ref().stream, memory.as_fd()).map_err(|error| self.failed(&error))?;
        let Reply::Capturing = self.read_reply(&mut reader)? else {
            return Err(self.refused(Refusal::UnknownRequest));
        };
        let stop = CaptureStop(Arc::new(reader.into_inner().stream));
        Ok(Capture { tap, stop, unchecked_frames: 0, rest: None })
    }

    fn ask(&self, request: &Request) -> Result<(Reply, BufReader<TimedStream>)> {
        if !self.is_accessible() {
            return Err(self.refused(Refusal::OtherUser));
        }
        let mut answer = self.ask_as(None, request);
        // A device in a user namespace cannot tell the host's root from a stranger, so root tries as those whom it knows.
        let mut known = [Some(self.user_id), self.containers_root()].into_iter().flatten();
        while answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
            && let Some(user) = known.next().filter(|_| geteuid().is_root())
        {
            answer = self.ask_as(Some(Uid::from_raw(user)), request);
        }
        answer
    }

    fn ask_as(&self, user: Option<Uid>, request: &Request) -> Result<(Reply, BufReader<TimedStream>)> {
        let deadline = Instant::now() + ANSWER_TIME;
        let stream = self.connect_as(user).map_err(|error| self.failed(&error))?;
        // Anyone may take the name once the device has closed.
        if Credentials::of(stream.as_fd()).map_err(|error| self.failed(&error))?.user != self.listener.user {
            return Err(self.failed(&io::ErrorKind::ConnectionRefused.into()));
        }
        // A device that refuses may have closed already, and its reason is still there to read.
        let _ = protocol::write_line(&stream, request);
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, TimedStream { stream, deadline });
        Ok((self.read_reply(&mut reader)?, reader))
    }

    fn read_reply(&self, reader: &mut BufReader<TimedStream>) -> Result<Reply> {
        match protocol::read_line(reader, MAX_SNAPSHOT_BYTES).map_err(|error| self.failed(&error))? {
            Reply::Refused(refusal) => Err(self.refused(refusal)),
            reply => Ok(reply),
        }
    }

    /// The kernel keeps credentials by thread, and records the effective user at `connect`.
    fn connect_as(&self, user: Option<Uid>) -> io::Result<UnixStream> {
        let dial = || connect(self.name, Some(ANSWER_TIME));
        let Some(user) = user else { return dial() };
        run_apart(|| {
            // Without CAP_SETUID it stays root, and is refused again.
            let _ = set_thread_res_uid(None, user, None);
            dial()
        })?
    }

    fn refused(&self, refusal: Refusal) -> Error {
        let (kind, why) = match refusal {
            Refusal::OtherUser if self.is_accessible() => (
                ErrorKind::PermissionDenied,
                String::from(
                    "is in a user namespace that does not know this user; run the tool inside its container, or under \
                     `podman unshare`",
                ),
            ),
            Refusal::OtherUser => (
                ErrorKind::PermissionDenied,
                format!("belongs to {}; run as that user or root", self.listener.owner()),
            ),
            Refusal::TooManyClients => (ErrorKind::Busy, "has too many tools connected; stop one".into()),
            Refusal::AlreadyCaptured => {
                (ErrorKind::Busy, "is being captured already; stop that capture".into())
            }
            Refusal::Exhausted => (
                ErrorKind::Exhausted,
                "is out of memory, descriptors or threads; see its limits with `prlimit`".into(),
            ),
            Refusal::UnknownRequest => {
                (ErrorKind::Unsupported, "runs another version of xroce; use that version's tools".into())
            }
        };
        Error::new(kind, format!("process {} {why}", self.process_id))
    }

    fn failed(&self, error: &io::Error) -> Error {
        use io::ErrorKind::*;
        let (kind, why) = match error.kind() {
            ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => {
                (ErrorKind::NoDevice, "has closed its device".into())
            }
            WouldBlock => (ErrorKind::TimedOut, "does not answer; if it is stopped, let it continue".into()),
            InvalidData => return self.refused(Refusal::UnknownRequest),
            _ => (ErrorKind::System, format!("cannot be reached: {error}")),
        };
        Error::new(kind, format!("process {} {why}", self.process_id))
    }
}

/// A socket's own timeout starts again with each read, so a trickle of bytes would never reach it.
#[derive(Debug)]
struct TimedStream {
    stream: UnixStream,
    deadline: Instant,
}

impl Read for TimedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.deadline.saturating_duration_since(Instant::now()) {
            Duration::ZERO => return Err(io::ErrorKind::WouldBlock.into()),
            left => self.stream.set_read_timeout(Some(left))?,
        }
        self.stream.read(buffer)
    }
}

/// A running capture: the frames of one device, until the capture is stopped or the device is gone.
#[derive(Debug)]
pub struct Capture {
    tap: Tap,
    stop: CaptureStop,
    unchecked_frames: u32,
    /// What was in the ring when the connection ended.
    rest: Option<std::vec::IntoIter<CapturedFrame>>,
}

impl Capture {
    /// How many frames the device is known to have left out, because this reader was too slow.
    pub fn missed_frames(&self) -> u64 {
        self.tap.missed_frames()
    }

    /// A handle that ends the capture from another thread.
    pub fn stopper(&self) -> CaptureStop {
        self.stop.clone()
    }
}

impl Iterator for Capture {
    type Item = CapturedFrame;

    fn next(&mut self) -> Option<CapturedFrame> {
        while self.rest.is_none() {
            if self.unchecked_frames < CAPTURE_BATCH_FRAMES
                && let Some(frame) = self.tap.take()
            {
                self.unchecked_frames += 1;
                return Some(frame);
            }
            let is_busy = std::mem::take(&mut self.unchecked_frames) == CAPTURE_BATCH_FRAMES;
            let nap = if is_busy { Timespec::default() } else { CAPTURE_NAP };
            // The device says nothing more, so whatever comes is the end.
            if poll(&mut [PollFd::new(&self.stop.0, PollFlags::IN)], Some(&nap)) == Ok(1) {
                self.rest = Some(self.tap.take_rest().into_iter());
            }
        }
        self.rest.as_mut()?.next()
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

    /// Ends the capture with the frames that are there, without waiting for the device.
    pub fn abandon(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn bytes_that_keep_coming_do_not_put_off_the_deadline() {
        let (stream, mut device) = UnixStream::pair().unwrap();
        device.write_all(b"ab").unwrap();
        let mut timed = TimedStream { stream, deadline: Instant::now() + Duration::from_secs(600) };
        assert_eq!(timed.read(&mut [0]).unwrap(), 1);
        timed.deadline = Instant::now();
        assert_eq!(timed.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
