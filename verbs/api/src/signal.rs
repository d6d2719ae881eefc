//! Descriptors to sleep on, and sleeping on them.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{ReadWriteFlags, preadv2};
use xroce_datapath::descriptors::Kept;
use xroce_datapath::reserve::Claim;
use xroce_datapath::thread::nap_if_closed;

use crate::Result;
use crate::error::Explain;

/// A descriptor that is readable from when it is raised until it is lowered. It is left blocking, since
/// C programs take that to say whether they may block.
#[derive(Debug)]
pub(crate) struct Signal(Kept<OwnedFd>);

impl Signal {
    pub fn new() -> Result<Self> {
        // Every channel and device handle has one, so this is also their check for memory.
        Claim::check()
            .and_then(|()| Ok(Self(Kept::new(eventfd(0, EventfdFlags::CLOEXEC)?))))
            .map_err(Explain::explain)
    }

    /// Each call is an edge, for those who wait on edges.
    pub fn raise(&self) {
        // The counter cannot fill.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        // gVisor would wait in spite of the flag.
        if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Default::default())) != Ok(0) {
            let _ = preadv2(&self.0, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT);
        }
    }

    /// Does one or the other whatever it was, since a waiter's `read` may have lowered it.
    pub fn set(&self, raised: bool) {
        if raised { self.raise() } else { self.lower() }
    }

    /// Sleeps on it until `take` gives something, or `deadline` has come.
    pub fn wait<T>(&self, deadline: Option<Instant>, mut take: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            // Decided before the look, so that a stall of this thread is never mistaken for a timeout.
            let has_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
            match take() {
                None if has_time => sleep_until([self.as_fd()], deadline),
                outcome => return outcome,
            }
        }
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until a descriptor is readable or `deadline` has come, or less if the thread is interrupted.
pub(crate) fn sleep_until<const N: usize>(descriptors: [BorrowedFd<'_>; N], deadline: Option<Instant>) {
    let left =
        deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    let mut descriptors = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = poll(&mut descriptors, left.as_ref());
    nap_if_closed(descriptors[0].revents().bits() as i16);
}
