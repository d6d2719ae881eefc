//! Queues of events behind a descriptor that is readable exactly while they hold any.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::queue::Event;
use xroce_datapath::sync::Mutex;

use crate::Result;
use crate::signal::Signal;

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
    events: Mutex<Unread<T>>,
    ready: Signal,
}

/// The events of owners that have gone are left where they are, but never at the front. So destroying
/// many objects costs no more than their events.
struct Unread<T> {
    /// Each event with its owner's number.
    queue: VecDeque<(u64, T)>,
    gone: HashSet<u64>,
}

impl<T> Unread<T> {
    fn pop(&mut self) -> Option<T> {
        let (_, event) = self.queue.pop_front()?;
        self.tidy();
        Some(event)
    }

    fn tidy(&mut self) {
        if self.gone.len() > self.queue.len() / 2 {
            let gone = std::mem::take(&mut self.gone);
            self.queue.retain(|(owner, _)| !gone.contains(owner));
        }
        while self.queue.front().is_some_and(|(owner, _)| self.gone.contains(owner)) {
            self.queue.pop_front();
        }
    }
}

impl<T> EventQueue<T> {
    /// The descriptor blocks, as C programs expect. A thread may wait by reading it, if it pops afterwards.
    pub fn new() -> Result<Arc<Self>> {
        let ready = Signal::new()?;
        let events = Mutex::new(Unread { queue: VecDeque::with_capacity(16), gone: HashSet::new() });
        Ok(Arc::new(Self { events, ready }))
    }

    pub fn push(&self, owner: u64, event: T) {
        let mut events = self.events.lock();
        if events.queue.len() == MAX_EVENTS {
            events.pop();
        }
        events.queue.push_back((owner, event));
        self.ready.raise();
    }

    pub fn pop(&self) -> Option<T> {
        let mut events = self.events.lock();
        let event = events.pop()?;
        self.ready.set(!events.queue.is_empty());
        Some(event)
    }

    /// Waits for an event, without end if there is no timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<T> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.ready.wait(deadline, || self.pop())
    }

    /// Drops the unread events of an object that is going away.
    pub fn forget(&self, owner: u64) {
        let mut events = self.events.lock();
        if !events.queue.is_empty() {
            events.gone.insert(owner);
            events.tidy();
            self.ready.set(!events.queue.is_empty());
        }
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn matches_a_list_that_forgets_at_once() {
        let (events, mut model) = (EventQueue::new().unwrap(), VecDeque::new());
        let (mut random, mut owners) = (fastrand::Rng::with_seed(1), [0, 1, 2, 3, 4, 5, 6, 7]);
        for event in 0..5000 {
            let owner = &mut owners[random.usize(..8)];
            match random.u8(..8) {
                0 => {
                    events.forget(*owner);
                    model.retain(|(of, _)| of != owner);
                    *owner += 8;
                }
                1..4 => assert_eq!(events.pop(), model.pop_front().map(|(_, event)| event)),
                _ => {
                    events.push(*owner, event);
                    model.push_back((*owner, event));
                }
            }
            let readable = poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&Timespec::default()));
            assert_eq!(readable, Ok((!model.is_empty()).into()));
        }
    }

    #[test]
    fn beyond_the_limit_the_oldest_is_dropped() {
        let events = EventQueue::new().unwrap();
        (0..=MAX_EVENTS).for_each(|event| events.push(0, event));
        assert_eq!(events.pop(), Some(1));
    }
}
