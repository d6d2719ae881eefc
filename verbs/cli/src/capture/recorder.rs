//! One capture of all the devices of a run, which come and go. A thread empties their rings, and writes the frames in
//! order of time.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use xroce::inspect::CapturedFrame;
use xroce_datapath::link::Tap;

use super::file::CaptureFile;
use super::{FINISHING_TIME, Summary};
use crate::tool;

/// Workers never wake the reader, which would cost them.
const NAP: Duration = Duration::from_millis(1);
/// The most frames that one round takes from a ring.
const ROUND_FRAMES: usize = 4096;

pub struct Recorder {
    rings: Rings,
    outcome: Receiver<io::Result<Summary>>,
}

/// Gives each device its ring.
#[derive(Clone)]
pub struct Rings(Sender<Order>);

/// The memory for a device to copy into. Drop it once the device has closed.
pub struct Ring {
    memory: OwnedFd,
    _is_open: Sender<()>,
}

enum Order {
    Add { interface: String, process: String, tap: Tap, is_open: Receiver<()> },
    Finish,
}

struct Source {
    device: u32,
    tap: Tap,
    is_open: Receiver<()>,
}

struct Writer {
    file: CaptureFile,
    sources: Vec<Source>,
    /// Frames that came during the last round, which another ring may yet have earlier ones than.
    held: Vec<(u32, CapturedFrame)>,
    summary: Summary,
}

impl Recorder {
    pub fn start(file: File) -> io::Result<Self> {
        let ((rings, orders), (done, outcome)) = (mpsc::channel(), mpsc::channel());
        let record = move || {
            let (sources, held, summary) = Default::default();
            Writer { file: CaptureFile::new(Box::new(file))?, sources, held, summary }.run(&orders)
        };
        std::thread::Builder::new().spawn(move || done.send(record()))?;
        Ok(Self { rings: Rings(rings), outcome })
    }

    pub fn rings(&self) -> Rings {
        self.rings.clone()
    }

    /// Writes what the rings still hold. It gives up on a pipe that nobody reads.
    pub fn finish(self) -> io::Result<Summary> {
        let _ = self.rings.0.send(Order::Finish);
        self.outcome.recv_timeout(4 * FINISHING_TIME).unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl Rings {
    /// `None` if the capture has failed or ended, or there is no memory.
    pub fn add(&self, interface: &str, process: &str) -> Option<Ring> {
        let complain =
            |error: &_| tool::remark(format_args!("cannot capture {}: {error}", process.escape_debug()));
        let (tap, memory) = Tap::create(u16::MAX.into()).inspect_err(complain).ok()?;
        let (_is_open, is_open) = mpsc::channel();
        self.0
            .send(Order::Add { interface: interface.into(), process: process.into(), tap, is_open })
            .ok()?;
        Some(Ring { memory, _is_open })
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }
}

impl Writer {
    fn run(mut self, orders: &Receiver<Order>) -> io::Result<Summary> {
        let mut is_busy = false;
        loop {
            let nap = match is_busy {
                true => Duration::ZERO,
                false if self.sources.is_empty() => Duration::MAX,
                false => NAP,
            };
            match orders.recv_timeout(nap) {
                Ok(Order::Add { interface, process, tap, is_open }) => {
                    let device = self.file.add_device(&interface, &process, u16::MAX)?;
                    self.sources.push(Source { device, tap, is_open });
                }
                Err(RecvTimeoutError::Timeout) => is_busy = self.round(false)?,
                Ok(Order::Finish) | Err(RecvTimeoutError::Disconnected) => {
                    return self.round(true).and_then(|_| self.file.flush()).map(|()| self.summary);
                }
            }
        }
    }

    /// Returns whether there were any frames.
    fn round(&mut self, is_last: bool) -> io::Result<bool> {
        let start = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (mut due, mut tallies) = (std::mem::take(&mut self.held), Vec::new());
        self.sources.retain_mut(|Source { device, tap, is_open }| {
            let has_ended = is_last || is_open.try_recv() == Err(mpsc::TryRecvError::Disconnected);
            let frames = match has_ended {
                true => tap.take_rest(),
                false => std::iter::from_fn(|| tap.take()).take(ROUND_FRAMES).collect(),
            };
            for frame in frames {
                if is_last || frame.time <= start { &mut due } else { &mut self.held }.push((*device, frame));
            }
            tallies.extend(has_ended.then(|| (*device, tap.missed_frames())));
            !has_ended
        });
        due.sort_by_key(|(_, frame)| frame.time);
        due.iter().try_for_each(|(device, frame)| self.file.add_frame(*device, frame))?;
        self.summary.captured_frames += due.len() as u64;
        for (device, missed_frames) in tallies {
            self.file.add_tally(device, missed_frames)?;
            self.summary.missed_frames = self.summary.missed_frames.saturating_add(missed_frames);
        }
        let is_busy = !due.is_empty() || !self.held.is_empty();
        if is_busy { Ok(true) } else { self.file.flush().map(|()| false) }
    }
}
