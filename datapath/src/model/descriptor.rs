//! Eventfds and socket pairs, each a count of what there is to read.
//!
//! As in the kernel, a sleeper that is woken looks again, and sleeps on if another thread has read first.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;

use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::atomic::AtomicU32;
use super::atomic::Ordering::{AcqRel, Acquire};
use super::waiters::Waiters;

struct File {
    unread: AtomicU32,
    /// Where writes to it go.
    peer: RawFd,
    /// Counts writes, so that a sleeper that looks at several files misses none in between.
    writes: Cell<u32>,
    sleepers: RefCell<Vec<Rc<Waiters>>>,
}

thread_local!(static FILES: RefCell<BTreeMap<RawFd, Rc<File>>> = RefCell::default());

pub(super) fn reset() {
    FILES.take();
}

fn file(descriptor: RawFd) -> Rc<File> {
    FILES.with_borrow(|files| Rc::clone(&files[&descriptor]))
}

fn open(descriptor: RawFd, peer: RawFd) {
    let file = File { unread: AtomicU32::new(0), peer, writes: 0.into(), sleepers: RefCell::default() };
    FILES.with_borrow_mut(|files| files.insert(descriptor, file.into()));
}

/// An eventfd. Its number is negative, so that no socket has the same.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub RawFd);

impl Event {
    pub fn new() -> Self {
        let descriptor = !(FILES.with_borrow(BTreeMap::len) as RawFd);
        open(descriptor, descriptor);
        Self(descriptor)
    }

    pub fn write(self) {
        let peer = file(file(self.0).peer);
        peer.unread.fetch_add(1, AcqRel);
        peer.writes.set(peer.writes.get() + 1);
        peer.sleepers.take().iter().for_each(|sleeper| sleeper.wake());
    }

    /// Takes all that there is, without waiting.
    pub fn read(self) -> u32 {
        file(self.0).unread.swap(0, AcqRel)
    }
}

/// The sockets are real, but serve only for their numbers.
pub fn socketpair(
    family: AddressFamily,
    kind: SocketType,
    flags: SocketFlags,
    protocol: Option<Protocol>,
) -> Result<(OwnedFd, OwnedFd), Errno> {
    rustix::net::socketpair(family, kind, flags, protocol).inspect(|(one, other)| {
        open(one.as_raw_fd(), other.as_raw_fd());
        open(other.as_raw_fd(), one.as_raw_fd());
    })
}

pub fn send(socket: impl AsFd, _: &[u8; 1], _: SendFlags) -> Result<usize, Errno> {
    Event(socket.as_fd().as_raw_fd()).write();
    Ok(1)
}

pub fn recv(socket: impl AsFd, _: &mut [u8], _: RecvFlags) -> Result<(usize, usize), Errno> {
    match Event(socket.as_fd().as_raw_fd()).read() as usize {
        0 => Err(Errno::AGAIN),
        bytes => Ok((bytes, bytes)),
    }
}

/// The first of `descriptors` that is readable.
pub fn poll(descriptors: &[RawFd]) -> Option<RawFd> {
    descriptors.iter().copied().find(|&descriptor| file(descriptor).unread.newest(Acquire) != 0)
}

/// Waits until there is one.
pub fn wait(descriptors: &[RawFd]) -> RawFd {
    let files: Vec<_> = descriptors.iter().copied().map(file).collect();
    let writes = || files.iter().map(|file| file.writes.get()).sum::<u32>();
    let sleeper = Rc::new(Waiters::default());
    sleeper.wait(|| {
        loop {
            let (before, ready) = (writes(), poll(descriptors));
            if ready.is_some() || writes() == before {
                files.iter().for_each(|file| file.sleepers.borrow_mut().push(Rc::clone(&sleeper)));
                return ready;
            }
        }
    })
}
