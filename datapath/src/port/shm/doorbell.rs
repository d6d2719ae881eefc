//! Waking a receiver that sleeps, at no cost in system calls while it does not.
//!
//! The receiver raises a shared flag and then looks at the ring; the sender publishes and then looks
//! at the flag. With a full fence in the middle of each, at least one sees the other. Whoever lowers
//! the flag rings, so a sleep costs one ring however many batches arrive.
//!
//! The bell is a socket pair, and every call on it says that it must not wait. Whether an eventfd
//! waits is a flag that the other process could clear.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::fork::{self, NotInherited};
use crate::primitives::atomic::Ordering::{Relaxed, SeqCst};
use crate::primitives::atomic::{AtomicU32, fence};
use crate::primitives::{recv, send, socketpair};

/// The two ends of a new bell.
pub(super) fn sockets() -> io::Result<[NotInherited<OwnedFd>; 2]> {
    let _forks = fork::postpone();
    let ends = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    Ok(<[OwnedFd; 2]>::from(ends).map(NotInherited::new))
}

/// One end: it rings the other, and is rung by it.
pub(super) struct Doorbell {
    socket: NotInherited<OwnedFd>,
    armed: bool,
    /// The other end is closed, which would keep the socket readable for good.
    hung_up: bool,
    /// Times that the flag was lowered by a ringer whose ring has not been answered. A ring can land
    /// long after the flag fell, and left unanswered would keep the socket readable too.
    rings_due: usize,
}

impl Doorbell {
    pub fn new(socket: NotInherited<OwnedFd>) -> Self {
        Self { socket, armed: false, hung_up: false, rings_due: 0 }
    }

    /// Call after publishing frames, with the other end's flag.
    #[inline]
    pub fn ring_if_watched(&self, watched: &AtomicU32) {
        fence(SeqCst);
        if watched.load(Relaxed) != 0 && watched.swap(0, Relaxed) != 0 {
            // It fails only when the bell is ringing already, or nobody is left to hear it.
            let _ = send(&self.socket, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Silences the bell and raises the flag. The caller then looks for frames that came before.
    pub fn arm(&mut self, watched: &AtomicU32) {
        // Answering comes first, or it could swallow a ring for frames that we have not seen.
        let rings = if self.rings_due > 0 || self.has_fired(watched) { self.answer() } else { 0 };
        self.set(watched, true);
        self.rings_due = self.rings_due.saturating_sub(rings);
        fence(SeqCst);
    }

    /// Answers a bell that is not armed, and has rung even so.
    pub fn silence(&mut self) {
        self.rings_due = self.rings_due.saturating_sub(self.answer());
    }

    pub fn disarm(&mut self, watched: &AtomicU32) {
        if self.armed {
            self.set(watched, false);
        }
    }

    /// Whether a bell that is still armed needs [arming](Self::arm) again.
    #[inline]
    pub fn has_fired(&self, watched: &AtomicU32) -> bool {
        self.armed && (self.rings_due > 0 || watched.load(Relaxed) == 0)
    }

    /// What to sleep on.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.hung_up).then(|| self.socket.as_fd())
    }

    /// Returns how often it had rung.
    fn answer(&mut self) -> usize {
        let rings = recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT).map(|(rings, _)| rings);
        self.hung_up |= !matches!(rings, Ok(1..) | Err(Errno::AGAIN));
        rings.unwrap_or(0)
    }

    fn set(&mut self, watched: &AtomicU32, armed: bool) {
        let was_lowered = watched.swap(armed.into(), Relaxed) == 0;
        self.rings_due += usize::from(self.armed && was_lowered);
        self.armed = armed;
    }
}
