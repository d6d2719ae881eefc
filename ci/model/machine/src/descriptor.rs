//! Eventfds and socket pairs, each a count of what there is to read.
//!
//! As in the kernel, a sleeper that is woken looks again, and sleeps on if another thread has read first.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;

use crate::Waiters;
use crate::atomic::AtomicU32;
use crate::atomic::Ordering::{AcqRel, Acquire};

pub type RawFd = usize;

struct File {
    unread: AtomicU32,
    /// Where writes to it go.
    peer: RawFd,
    /// Counts writes, so that a sleeper that looks at several files misses none in between.
    writes: std::cell::Cell<u32>,
    sleepers: RefCell<Vec<Rc<Waiters>>>,
}

thread_local!(static FILES: RefCell<Vec<Rc<File>>> = RefCell::default());

pub(crate) fn reset() {
    FILES.take();
}

fn file(descriptor: RawFd) -> Rc<File> {
    FILES.with_borrow(|files| Rc::clone(&files[descriptor]))
}

pub struct OwnedFd(RawFd);

pub struct BorrowedFd<'a>(RawFd, PhantomData<&'a ()>);

impl OwnedFd {
    pub fn event(count: u32) -> Self {
        Self::open(count, 0)
    }

    pub fn pair() -> (Self, Self) {
        (Self::open(0, 1), Self::open(0, -1))
    }

    fn open(count: u32, to_peer: isize) -> Self {
        let number = FILES.with_borrow(Vec::len);
        let (unread, peer) = (AtomicU32::new(count), number.wrapping_add_signed(to_peer));
        let file = File { unread, peer, writes: 0.into(), sleepers: RefCell::default() };
        FILES.with_borrow_mut(|files| files.push(file.into()));
        Self(number)
    }

    pub fn write(&self) {
        let peer = file(file(self.0).peer);
        peer.unread.fetch_add(1, AcqRel);
        peer.writes.set(peer.writes.get() + 1);
        peer.sleepers.take().iter().for_each(|sleeper| sleeper.wake());
    }

    /// Takes all that there is, without waiting.
    pub fn read(&self) -> u32 {
        file(self.0).unread.swap(0, AcqRel)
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

pub trait AsFd {
    fn as_fd(&self) -> BorrowedFd<'_>;
}

pub trait AsRawFd {
    fn as_raw_fd(&self) -> RawFd;
}

impl AsFd for OwnedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        BorrowedFd(self.0, PhantomData)
    }
}

impl AsRawFd for OwnedFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl AsRawFd for BorrowedFd<'_> {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}
