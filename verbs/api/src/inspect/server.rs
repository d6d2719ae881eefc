//! The device's end: a thread that sleeps until a client comes, and one more for each client.
//!
//! Only these threads ever wait for a client, each for a bounded time, and never while they hold
//! a worker.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{JoinHandle, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::link::Tap;
use xroce_datapath::reserve::{Claim, start_thread};
use xroce_datapath::{descriptors, thread};
use xroce_share::{Credentials, ROOT, refuse_descriptors};

use super::Snapshot;
use super::name::Name;
use super::protocol::{self, Refusal, Reply, Request};
use crate::device::Adapter;

const MAX_CLIENTS: usize = 8;
const MAX_REQUEST_BYTES: u64 = 256;
/// What a snapshot takes for each queue pair, with its text.
const SNAPSHOT_BYTES: usize = 2048;
/// For a request and its reply together.
const EXCHANGE_TIME: Duration = Duration::from_secs(10);
/// How long a closing device waits for a reply to be read.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// How often a thread that waits for its client looks at those limits.
const WAIT_STEP: Duration = Duration::from_millis(100);

/// A device's inspection socket, closed on drop.
pub(crate) struct Server {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    listener: NotInherited<UnixListener>,
    adapter: Arc<Adapter>,
    name: Name,
    capturing: AtomicBool,
    closing_since: OnceLock<Instant>,
    waker: thread::Waker,
}

impl Server {
    pub fn start(adapter: Arc<Adapter>) -> io::Result<Self> {
        let name = Name::new(adapter.port.status().interface_index);
        let forks = fork::postpone();
        let listener = NotInherited::new(UnixListener::bind_addr(&name.address()?)?);
        drop(forks);
        listener.set_nonblocking(true)?;
        refuse_descriptors(&listener);
        let shared = Arc::new(Shared {
            listener,
            adapter,
            name,
            capturing: AtomicBool::new(false),
            closing_since: OnceLock::new(),
            waker: thread::Waker::new()?,
        });
        let for_thread = Arc::clone(&shared);
        let thread = thread::spawn("xroce-inspect".into(), move || for_thread.listen())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(super) fn serial(&self) -> u32 {
        self.shared.name.serial
    }

    pub(super) fn start_capture(&self, tap: Tap) -> Result<(), Refusal> {
        self.shared.start_capture(tap)
    }

    pub(super) fn stop_capture(&self) {
        self.shared.stop_capture();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.shared.listener.is_in_child() {
            return std::mem::forget(thread);
        }
        self.shared.closing_since.get_or_init(Instant::now);
        self.shared.waker.wake();
        // A thread that panicked has said so itself.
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
                    let stream = Arc::new(stream);
                    let theirs = Arc::clone(&stream);
                    let serve = move || self.serve(&theirs);
                    match start_thread(|thread| {
                        thread.name("xroce-inspect".into()).spawn_scoped(scope, serve)
                    }) {
                        Ok(client) => clients.push(client),
                        Err(_) => refuse(&stream, Refusal::Exhausted),
                    }
                }
            }
        });
    }

    /// `None` once the device closes.
    fn next_client(&self) -> Option<NotInherited<UnixStream>> {
        loop {
            let watched = [self.listener.as_fd(), self.waker.as_fd()];
            let _ = poll(&mut watched.each_ref().map(|it| PollFd::new(it, PollFlags::IN)), None);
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
            .is_ok_and(|peer| [Some(ROOT), Some(self.name.user_id)].contains(&peer.user))
    }

    fn serve(&self, stream: &UnixStream) -> io::Result<()> {
        let client = Client { stream, shared: self, deadline: Instant::now() + EXCHANGE_TIME };
        let refusal = match protocol::read_line(BufReader::new(client), MAX_REQUEST_BYTES) {
            Ok(Request::Snapshot) => {
                let queue_pairs = self.adapter.engine.with_each_queue_pair(|_, _| ()).len();
                if let Ok(_memory) = Claim::new(queue_pairs * SNAPSHOT_BYTES) {
                    let snapshot = Snapshot::take(&self.adapter, Vec::new());
                    return protocol::write_line(client, &Reply::Snapshot(snapshot));
                }
                Refusal::Exhausted
            }
            Ok(Request::CaptureInto { kept_bytes }) => {
                let tap = client.ask_for_ring()?.and_then(|memory| Tap::map(&memory, kept_bytes.into()).ok());
                match tap.ok_or(Refusal::Exhausted).and_then(|tap| self.start_capture(tap)) {
                    Ok(()) => return self.capture(client),
                    Err(refusal) => refusal,
                }
            }
            Err(_) => Refusal::UnknownRequest,
        };
        protocol::write_line(client, &Reply::Refused(refusal))
    }

    /// Runs until the client shuts its side, or the device closes. Nothing resets the waker.
    fn capture(&self, client: Client<'_>) -> io::Result<()> {
        let mut ends = [PollFd::new(client.stream, PollFlags::IN), PollFd::new(&self.waker, PollFlags::IN)];
        let outcome = protocol::write_line(client, &Reply::Capturing)
            .and_then(|()| Ok(rustix::io::retry_on_intr(|| poll(&mut ends, None))?));
        self.stop_capture();
        outcome.map(drop)
    }

    fn start_capture(&self, tap: Tap) -> Result<(), Refusal> {
        if self.capturing.swap(true, Ordering::Acquire) {
            return Err(Refusal::AlreadyCaptured);
        }
        self.adapter.engine.set_tap(Some(Arc::new(tap)));
        Ok(())
    }

    fn stop_capture(&self) {
        self.adapter.engine.set_tap(None);
        self.capturing.store(false, Ordering::Release);
    }
}

/// A new connection has room for this, so it does not wait.
fn refuse(stream: &UnixStream, refusal: Refusal) {
    let _ = protocol::write_line(stream, &Reply::Refused(refusal));
}

fn is_ready(socket: impl AsFd, wanted: PollFlags) -> bool {
    let timeout = WAIT_STEP.try_into().ok();
    poll(&mut [PollFd::new(&socket, wanted)], timeout.as_ref()).is_ok_and(|ready| ready != 0)
}

/// A connection that gives up at its deadline, or soon after the device begins to close.
#[derive(Clone, Copy)]
struct Client<'a> {
    stream: &'a UnixStream,
    shared: &'a Shared,
    deadline: Instant,
}

impl Client<'_> {
    /// Only a client that was admitted gets here, so no stranger can send a descriptor.
    fn ask_for_ring(self) -> io::Result<Option<NotInherited<OwnedFd>>> {
        descriptors::set_welcome(self.stream, true);
        protocol::write_line(self, &Reply::SendRing)?;
        self.when_ready(PollFlags::IN, || {
            let _forks = fork::postpone();
            Ok(descriptors::receive(self.stream)?.map(NotInherited::new))
        })
    }

    fn when_ready<T>(&self, wanted: PollFlags, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            let closed = self.shared.closing_since.get().map(|&since| since + CLOSING_TIME);
            if [self.deadline].into_iter().chain(closed).any(|limit| Instant::now() > limit) {
                return Err(ErrorKind::TimedOut.into());
            }
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => is_ready(self.stream, wanted),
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
