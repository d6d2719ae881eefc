//! Queues of events behind a descriptor that is readable exactly while they hold any.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{ReadWriteFlags, preadv2};
use xroce_datapath::queue::Event;
use xroce_datapath::sync::Mutex;

use crate::Result;
use crate::error::Explain;

/// Beyond this many unread events the oldest is dropped, since a program may never read them.
const MAX_EVENTS: usize = 1 << 18;

/// The object that an event is about, by the tag that it was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The device or its port.
    Device,
    /// A queue pair.
    QueuePair(u64),
    /// A completion queue.
    CompletionQueue(u64),
    /// A shared receive queue.
    SharedReceiveQueue(u64),
}

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub event: Event,
    /// To what.
    pub source: Source,
}

pub(crate) struct EventQueue<T> {
    /// Each event with its owner's number.
    events: Mutex<VecDeque<(u64, T)>>,
    ready: OwnedFd,
}

impl<T> EventQueue<T> {
    /// The descriptor blocks, as C programs expect. A thread may wait by reading it, if it pops afterwards.
    pub fn new() -> Result<Arc<Self>> {
        let ready =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| std::io::Error::from(error).explain())?;
        Ok(Arc::new(Self { events: Mutex::new(VecDeque::with_capacity(16)), ready }))
    }

    pub fn push(&self, owner: u64, event: T) {
        let mut events = self.events.lock();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back((owner, event));
        // Written for every event, for those who wait on edges. The counter cannot fill.
        let _ = rustix::io::write(&self.ready, &1u64.to_ne_bytes());
    }

    pub fn pop(&self) -> Option<T> {
        let mut events = self.events.lock();
        let (_, event) = events.pop_front()?;
        self.settle(&events);
        Some(event)
    }

    /// Waits for an event, without end if there is no timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<T> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if let event @ Some(_) = self.pop() {
                return event;
            } else if left == Some(Duration::ZERO) {
                return None;
            }
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            // An interruption only means another turn.
            let _ = poll(&mut [PollFd::new(&self.ready, PollFlags::IN)], left.as_ref());
        }
    }

    /// Drops the unread events of an object that is going away.
    pub fn forget(&self, owner: u64) {
        let mut events = self.events.lock();
        if !events.is_empty() {
            events.retain(|(of, _)| *of != owner);
            self.settle(&events);
        }
    }

    /// Sets the descriptor right whatever it counts, since a waiter's `read` may have emptied it.
    fn settle(&self, events: &VecDeque<(u64, T)>) {
        let _ = match events.is_empty() {
            true => {
                preadv2(&self.ready, &mut [IoSliceMut::new(&mut [0; 8])], u64::MAX, ReadWriteFlags::NOWAIT)
            }
            false => rustix::io::write(&self.ready, &1u64.to_ne_bytes()),
        };
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
