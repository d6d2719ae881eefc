//! Waking a receiver that sleeps, at no cost in system calls while it does not.
//!
//! The receiver raises a shared flag and then looks at the ring; the sender publishes and then looks
//! at the flag. With a full fence in the middle of each, at least one sees the other. Whoever lowers
//! the flag rings, so a sleep costs one ring however many batches arrive.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use rustix::event::{EventfdFlags, eventfd};

/// An eventfd that does not block.
pub(super) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Call after publishing frames.
    #[inline]
    pub fn ring_if_watched(&self, watched: &AtomicU32) {
        fence(SeqCst);
        if watched.load(Relaxed) != 0 && watched.swap(0, Relaxed) != 0 {
            // It fails only when the counter is full, and then the bell is ringing already.
            let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
        }
    }

    /// Silences the bell, and returns how often it had rung.
    fn answer(&self) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(&self.0, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl From<Doorbell> for OwnedFd {
    fn from(doorbell: Doorbell) -> Self {
        doorbell.0
    }
}

/// The receiver's side of its own doorbell.
pub(super) struct Listener {
    doorbell: Doorbell,
    armed: bool,
    /// Times that the flag was lowered by a ringer whose ring has not been answered. A ring can land
    /// long after the flag fell, and left unanswered would keep the descriptor readable for good.
    rings_due: u64,
}

impl Listener {
    pub fn new(doorbell: Doorbell) -> Self {
        Self { doorbell, armed: false, rings_due: 0 }
    }

    /// Silences the bell and raises the flag. The caller then looks for frames that came before.
    pub fn arm(&mut self, watched: &AtomicU32) {
        // Answering comes first, or it could swallow a ring for frames that the caller has not seen.
        let rings = self.doorbell.answer();
        self.set(watched, true);
        self.rings_due = self.rings_due.saturating_sub(rings);
        fence(SeqCst);
    }

    pub fn disarm(&mut self, watched: &AtomicU32) {
        if self.armed {
            self.set(watched, false);
        }
    }

    /// Makes the descriptor readable for frames that were waiting when it was armed.
    pub fn ring_self(&self, watched: &AtomicU32) {
        self.doorbell.ring_if_watched(watched);
    }

    /// Whether a listener that is still armed needs [arming](Self::arm) again.
    #[inline]
    pub fn has_fired(&self, watched: &AtomicU32) -> bool {
        self.armed && (self.rings_due > 0 || watched.load(Relaxed) == 0)
    }

    fn set(&mut self, watched: &AtomicU32, armed: bool) {
        let was_lowered = watched.swap(armed.into(), Relaxed) == 0;
        self.rings_due += u64::from(self.armed && was_lowered);
        self.armed = armed;
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.0.as_fd()
    }
}
