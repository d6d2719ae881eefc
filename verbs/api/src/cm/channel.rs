//! Where the application waits for events.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::id::Event;
use super::inbox::{Key, Queue};
use crate::Result;

/// A queue of [`Event`]s from any number of ids, with a descriptor to wait on.
#[derive(Clone, Debug)]
pub struct Channel(pub(super) Arc<Queue<Event>>);

impl Channel {
    /// Fails if the process has no two descriptors to spare.
    pub fn new() -> Result<Self> {
        Queue::new().map(Self)
    }

    /// The oldest event and whose it is, if there is one.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn take(&self) -> Option<(Key, Event)> {
        self.0.take()
    }

    /// Has the descriptor be readable even with no event here, or no longer, for a caller that has events of its own.
    #[doc(hidden)]
    pub fn keep_readable(&self, is_kept: bool) {
        self.0.note_others(is_kept);
    }

    /// Waits for an event, until `deadline` if there is one.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<(Key, Event)> {
        self.0.ready.wait(deadline, || self.take())
    }

    /// The same for a channel that has one id.
    pub(crate) fn next_event(&self, timeout: Option<Duration>) -> Option<Event> {
        self.wait(timeout.and_then(|timeout| Instant::now().checked_add(timeout))).map(|(_, event)| event)
    }
}

impl AsFd for Channel {
    /// Readable while there is an event. A thread may wait by reading it, if it calls [`take`](Self::take) next.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.ready.as_fd()
    }
}
