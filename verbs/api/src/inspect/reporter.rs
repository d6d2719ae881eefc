//! A process's end of its calls to the [parent](super::parent) of its run.
//!
//! Counters die with their process, so a thread sends them whenever they have changed. Frames need no such help: they
//! go into the parent's own memory.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, SocketAddrUnix};
use xroce_datapath::descriptors;
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::link::Tap;
use xroce_datapath::port::MAX_FRAME_BYTES;
use xroce_datapath::thread::{self, Waker};

use super::parent::{Brief, Identity, News, Reading};
use super::{Server, Snapshot, protocol, snapshot};
use crate::signal::sleep_until;
use crate::{Device, Qpn, diagnostics};

/// The most that the counters of a killed process are behind.
const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How long a parent may take to answer or to read.
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// How long an ending process waits for its last reading, which needs locks that the ending thread may hold.
const ENDING_TIME: Duration = Duration::from_secs(2);
const MAX_BRIEF_BYTES: u64 = 256;

/// Tells the parent at `socket` that the run has failed, and returns whether it has heard.
pub fn report_failure(socket: &Path, reason: &str) -> bool {
    let tell = |call: Call| call.send(&News::Failed(reason.to_owned())).and_then(|()| call.await_answer());
    Call::dial(socket).and_then(tell).is_ok()
}

/// A device's call to a parent.
pub struct Reporter(Arc<Shared>);

struct Shared {
    call: Call,
    waker: Waker,
    /// How many complete readings have been asked for, and how many of those no longer need waiting for.
    asked: AtomicU64,
    answered: AtomicU64,
}

impl Reporter {
    /// Returns once the parent at `socket` misses nothing that the device does. `None` if no parent is there, as on
    /// another host of an MPI job.
    pub fn start(device: &Device, name: &str, socket: &Path) -> io::Result<Option<Self>> {
        let Some(server) = device.service::<Server>() else { return Ok(None) };
        let call = match Call::dial(socket) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            call => call?,
        };
        let (name, interface) = (name.to_owned(), device.port().interface);
        call.send(&News::Opened(Identity { name, interface, device: server.serial() }))?;
        let (brief, tap) = call.take_brief()?;
        let shared =
            Arc::new(Shared { call, waker: Waker::new()?, asked: 0.into(), answered: u64::MAX.into() });
        if brief.readings {
            let complain =
                |_: &_| diagnostics::say("a device takes one capture, so one `--capture` lacks this process");
            let is_capturing = tap.is_some_and(|tap| server.start_capture(tap).inspect_err(complain).is_ok());
            device.adapter.history.keep();
            shared.answered.store(0, Ordering::Relaxed);
            let (theirs, device) = (Arc::clone(&shared), device.clone());
            thread::spawn("xroce-report".into(), move || theirs.run(&device, is_capturing))?;
        }
        Ok(Some(Self(shared)))
    }

    /// Sends a complete reading, for a process that is ending. A signal handler may call it.
    pub fn conclude(&self) {
        let (ticket, start) = (self.0.asked.fetch_add(1, Ordering::SeqCst), Instant::now());
        self.0.waker.wake();
        while self.0.answered.load(Ordering::SeqCst) <= ticket && start.elapsed() < ENDING_TIME {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Shared {
    fn run(&self, device: &Device, is_capturing: bool) {
        // A run that has ended is no concern of a program that outlives it.
        let _ = self.send_readings(device);
        if is_capturing && let Some(server) = device.service::<Server>() {
            server.stop_capture();
        }
        let _ = self.call.0.shutdown(std::net::Shutdown::Both);
        self.answered.store(u64::MAX, Ordering::SeqCst);
    }

    /// Until the parent or the interface is gone.
    fn send_readings(&self, device: &Device) -> io::Result<()> {
        let mut sent = None;
        loop {
            let (asked, is_removed) = (self.asked.load(Ordering::SeqCst), device.is_removed());
            let state = Some((asked, is_removed, device.counters(), device.adapter.history.failures()));
            if state != sent {
                self.call.send(&News::Reading(Box::new(read(device, asked != 0 || is_removed))))?;
                self.answered.store(asked, Ordering::SeqCst);
                sent = state;
            }
            let mut watched =
                [PollFd::new(&self.call.0, PollFlags::IN), PollFd::new(&self.waker, PollFlags::IN)];
            let _ = poll(&mut watched, Some(&INTERVAL));
            if is_removed || !watched[0].revents().is_empty() {
                return Ok(());
            }
            let _ = rustix::io::read(&self.waker, &mut [0; 8]);
        }
    }
}

fn read(device: &Device, complete: bool) -> Reading {
    let (adapter, history) = (&device.adapter, &device.adapter.history);
    let snapshot =
        if complete { Snapshot::take(adapter, history.destroyed()) } else { Snapshot::take_totals(adapter) };
    // After the totals, so that none of its packets passes for the program's.
    let management = device.engine().with_queue_pair(Qpn::MANAGEMENT, |it| it.counters());
    let management = snapshot::counts(management.iter());
    Reading { complete, snapshot, management, failures: history.failures() }
}

struct Call(NotInherited<UnixStream>);

impl Call {
    fn dial(socket: &Path) -> io::Result<Self> {
        let forks = fork::postpone();
        let stream = NotInherited::new(super::running::stream_socket()?);
        drop(forks);
        stream.set_write_timeout(Some(ANSWER_TIME))?;
        let address = SocketAddrUnix::new(socket)?;
        rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))?;
        Ok(Self(stream))
    }

    fn send(&self, news: &News) -> io::Result<()> {
        protocol::write_line(self, news)
    }

    fn await_answer(&self) -> io::Result<()> {
        let deadline = Instant::now() + ANSWER_TIME;
        while Instant::now() < deadline {
            if sleep_until([self.0.as_fd()], Some(deadline)) {
                return Ok(());
            }
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn take_brief(&self) -> io::Result<(Brief, Option<Tap>)> {
        self.await_answer()?;
        let forks = fork::postpone();
        let tap =
            descriptors::receive(&self.0)?.map(|memory| Tap::map(&memory, MAX_FRAME_BYTES)).transpose()?;
        drop(forks);
        Ok((protocol::read_line(BufReader::new(self), MAX_BRIEF_BYTES)?, tap))
    }
}

impl Read for &Call {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.await_answer()?;
        Ok(rustix::io::read(&self.0, buffer)?)
    }
}

/// The program may not ignore SIGPIPE.
impl Write for &Call {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
