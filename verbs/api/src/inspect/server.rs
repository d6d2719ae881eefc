//! The device's end: a thread that sleeps until a client comes, and one more for each client.
//!
//! Only these threads ever wait for a client, each for a bounded time, and never while they hold
//! a worker.

use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{JoinHandle, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::Shutdown;
use xroce_datapath::engine::{Engine, Tap};
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::thread;

use super::protocol::{self, Refusal, Reply, Request};
use super::{RunningDevice, Snapshot};
use crate::share::{Credentials, ROOT, refuse_descriptors};

const MAX_CLIENTS: usize = 8;
const MAX_REQUEST_BYTES: u64 = 256;
/// For a request and its reply together.
const EXCHANGE_TIME: Duration = Duration::from_secs(10);
/// How long a closing device waits for a capture to take its last frames.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// How often a thread that waits for its client looks at those limits.
const WAIT_STEP: Duration = Duration::from_millis(100);
/// How long a capture sleeps on an empty ring. Workers never wake it, which would cost them.
const CAPTURE_NAP: Duration = Duration::from_millis(1);
const CAPTURE_BATCH_FRAMES: usize = 1024;
const CAPTURE_BUFFER_BYTES: usize = 128 << 10;

/// A device's inspection socket, closed on drop.
pub(crate) struct Server {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    listener: NotInherited<UnixListener>,
    engine: Arc<Engine>,
    user_id: u32,
    capturing: AtomicBool,
    /// Tells the capture under way to end.
    finishing: AtomicBool,
    closing_since: OnceLock<Instant>,
}

impl Server {
    pub fn start(interface_index: u32, engine: &Arc<Engine>) -> io::Result<Self> {
        let device = RunningDevice::new(interface_index);
        let forks = fork::postpone();
        let listener = NotInherited::new(UnixListener::bind_addr(&device.address()?)?);
        drop(forks);
        listener.set_nonblocking(true)?;
        refuse_descriptors(&listener);
        let shared = Arc::new(Shared {
            listener,
            engine: Arc::clone(engine),
            user_id: device.user_id,
            capturing: AtomicBool::new(false),
            finishing: AtomicBool::new(false),
            closing_since: OnceLock::new(),
        });
        let for_thread = Arc::clone(&shared);
        let thread = thread::spawn("xroce-inspect".into(), move || for_thread.listen())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Ends a capture once it has the frames still in its ring, which an exit would lose.
    pub fn finish_capture(&self) {
        let start = Instant::now();
        self.shared.finishing.store(true, Ordering::Relaxed);
        while self.shared.capturing.load(Ordering::Acquire) && start.elapsed() < CLOSING_TIME / 2 {
            std::thread::sleep(CAPTURE_NAP);
        }
        self.shared.finishing.store(false, Ordering::Relaxed);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.shared.listener.is_in_child() {
            return std::mem::forget(thread);
        }
        self.shared.closing_since.get_or_init(Instant::now);
        // This wakes the thread. One that panicked has said so itself.
        let _ = rustix::net::shutdown(&self.shared.listener, Shutdown::Both);
        let _ = thread.map(JoinHandle::join);
    }
}

impl Shared {
    fn listen(&self) {
        std::thread::scope(|scope| {
            let mut clients: Vec<ScopedJoinHandle<'_, _>> = Vec::new();
            while let Some(stream) = self.next_client() {
                clients.retain(|client| !client.is_finished());
                if !self.admits(&stream) {
                    refuse(&stream, Refusal::OtherUser);
                } else if clients.len() >= MAX_CLIENTS {
                    refuse(&stream, Refusal::TooManyClients);
                } else {
                    // A failure closes the connection, and the client reports that.
                    let thread = std::thread::Builder::new().name("xroce-inspect".into());
                    clients.extend(thread.spawn_scoped(scope, move || self.serve(&stream)));
                }
            }
        });
    }

    /// `None` once the device closes.
    fn next_client(&self) -> Option<NotInherited<UnixStream>> {
        loop {
            is_ready(&self.listener, PollFlags::IN, None);
            if self.closing_since.get().is_some() {
                return None;
            }
            let forks = fork::postpone();
            let accepted = self.listener.accept().map(|(stream, _)| NotInherited::new(stream));
            drop(forks);
            match accepted {
                Ok(stream) if stream.set_nonblocking(true).is_ok() => return Some(stream),
                // Out of descriptors, the client stays in the queue, and this must not spin on it.
                _ => std::thread::sleep(WAIT_STEP),
            }
        }
    }

    fn admits(&self, stream: &UnixStream) -> bool {
        Credentials::of(stream.as_fd())
            .is_ok_and(|peer| [Some(ROOT), Some(self.user_id)].contains(&peer.user))
    }

    fn serve(&self, stream: &UnixStream) -> io::Result<()> {
        let client = Client { stream, shared: self, deadline: Some(Instant::now() + EXCHANGE_TIME) };
        let reply = match protocol::read_line(BufReader::new(client), MAX_REQUEST_BYTES) {
            Ok(Request::Snapshot) => Reply::Snapshot(Snapshot::take(&self.engine)),
            Ok(Request::Capture { kept_bytes }) if !self.capturing.swap(true, Ordering::Acquire) => {
                let outcome = self.capture(Client { deadline: None, ..client }, kept_bytes.into());
                self.capturing.store(false, Ordering::Release);
                return outcome;
            }
            Ok(Request::Capture { .. }) => Reply::Refused(Refusal::AlreadyCaptured),
            Err(_) => Reply::Refused(Refusal::UnknownRequest),
        };
        protocol::write_line(client, &reply)
    }

    /// Runs until the client shuts its side or the device closes, and then sends what is left.
    fn capture(&self, client: Client<'_>, kept_bytes: usize) -> io::Result<()> {
        let (tap, mut out) =
            (Arc::new(Tap::new(kept_bytes)), BufWriter::with_capacity(CAPTURE_BUFFER_BYTES, client));
        self.engine.set_tap(Some(Arc::clone(&tap)));
        let outcome = protocol::write_line(&mut out, &Reply::Capturing).and_then(|()| {
            loop {
                let nap = if forward_batch(&tap, &mut out)? { Duration::ZERO } else { CAPTURE_NAP };
                let ending = self.closing_since.get().is_some() || self.finishing.load(Ordering::Relaxed);
                if ending || is_ready(client.stream, PollFlags::IN, Some(nap)) {
                    return Ok(());
                }
            }
        });
        self.engine.set_tap(None);
        outcome?;
        while forward_batch(&tap, &mut out)? {}
        protocol::write_record(&mut out, None, tap.missed_frames())?;
        out.flush()
    }
}

/// Returns whether more frames may be waiting.
fn forward_batch(tap: &Tap, out: &mut impl Write) -> io::Result<bool> {
    for _ in 0..CAPTURE_BATCH_FRAMES {
        match tap.take(|frame| protocol::write_record(&mut *out, Some(frame), tap.missed_frames())) {
            Some(written) => written?,
            None => return out.flush().map(|()| false),
        }
    }
    Ok(true)
}

/// A new connection has room for this, so it does not wait.
fn refuse(stream: &UnixStream, refusal: Refusal) {
    let _ = protocol::write_line(stream, &Reply::Refused(refusal));
}

fn is_ready(socket: impl AsFd, wanted: PollFlags, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    poll(&mut [PollFd::new(&socket, wanted)], timeout.as_ref()).is_ok_and(|ready| ready != 0)
}

/// A connection that gives up at its deadline, or soon after the device begins to close.
#[derive(Clone, Copy)]
struct Client<'a> {
    stream: &'a UnixStream,
    shared: &'a Shared,
    deadline: Option<Instant>,
}

impl Client<'_> {
    fn when_ready(
        &self,
        wanted: PollFlags,
        mut attempt: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let closed = self.shared.closing_since.get().map(|&since| since + CLOSING_TIME);
            if self.deadline.into_iter().chain(closed).any(|limit| Instant::now() > limit) {
                return Err(ErrorKind::TimedOut.into());
            }
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    is_ready(self.stream, wanted, Some(WAIT_STEP))
                }
                outcome => return outcome,
            };
        }
    }
}

impl Read for Client<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut stream = self.stream;
        self.when_ready(PollFlags::IN, || stream.read(buffer))
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut stream = self.stream;
        self.when_ready(PollFlags::OUT, || stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
