//! Descriptors to sleep on, and sleeping on them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair, sockopt,
};
use xroce_datapath::descriptors::Kept;
use xroce_datapath::reserve::Claim;
use xroce_datapath::thread::nap_if_closed;

use crate::Result;
use crate::error::Explain;

const AT_ONCE: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
/// As many as the smallest socket buffer holds, on any kernel.
const BUFFER_BYTES: usize = 4096;

/// A descriptor that is readable from when it is raised until it is lowered. Like the kernel's for events, it is never
/// writable, heeds `O_ASYNC`, and is left blocking, since C programs take that to say whether they may block.
///
/// An eventfd is always writable and deaf to `O_ASYNC`, and a blocking pipe cannot be emptied without the risk of
/// waiting. So it is one of a pair of sockets, whose own direction is full.
#[derive(Debug)]
pub(crate) struct Signal {
    shown: Kept<OwnedFd>,
    hidden: Kept<OwnedFd>,
}

impl Signal {
    pub fn new() -> Result<Self> {
        // Every channel and device handle has one, so this is also their check for memory.
        Claim::check().and_then(|()| Ok(Self::open()?)).map_err(Explain::explain)
    }

    fn open() -> rustix::io::Result<Self> {
        let (shown, hidden) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let (shown, hidden) = (Kept::new(shown), Kept::new(hidden));
        [&shown, &hidden].into_iter().try_for_each(|end| sockopt::set_socket_send_buffer_size(end, 0))?;
        while send(&shown, &[0; BUFFER_BYTES], AT_ONCE).is_ok() {}
        Ok(Self { shown, hidden })
    }

    /// Each call is an edge, for those who wait on edges.
    pub fn raise(&self) {
        if send(&self.hidden, &[0], AT_ONCE).is_err() {
            let _ = recv(&self.shown, &mut [0; 2], RecvFlags::DONTWAIT);
            let _ = send(&self.hidden, &[0], AT_ONCE);
        }
    }

    pub fn lower(&self) {
        let _ = recv(&self.shown, &mut [std::mem::MaybeUninit::uninit(); BUFFER_BYTES], RecvFlags::DONTWAIT);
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
                None if has_time => _ = sleep_until([self.as_fd()], deadline),
                outcome => return outcome,
            }
        }
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shown.as_fd()
    }
}

/// Sleeps until a descriptor is readable or `deadline` has come, or less if the thread is interrupted. Returns whether
/// one is readable.
pub(crate) fn sleep_until<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    deadline: Option<Instant>,
) -> bool {
    let left =
        deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    let mut descriptors = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let ready = poll(&mut descriptors, left.as_ref());
    nap_if_closed(descriptors[0].revents().bits() as i16);
    ready.is_ok_and(|count| count != 0)
}
