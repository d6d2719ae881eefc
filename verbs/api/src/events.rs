//! Queues of events behind a descriptor that is readable exactly while they hold any.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::queue::Event;
use xroce_datapath::reserve::Claim;
use xroce_datapath::sync::{Mutex, MutexGuard};
use xroce_datapath::thread::with_signals_blocked;

use crate::signal::Signal;
use crate::{Result, diagnostics};

/// Beyond this many unread events a queue overruns, since a program may never read them.
const MAX_EVENTS: usize = 1 << 18;
/// One that cannot grow for want of memory overruns sooner, but not before this.
const MIN_EVENTS: usize = 1 << 10;
// No object has these numbers.
const OVERRUN_OWNER: u64 = u64::MAX;
const FATAL_OWNER: u64 = u64::MAX - 1;

/// The object that an event is about, by the tag that it was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The device or its port.
    Device,
    /// By its [`tag`](crate::QueuePairOptions::tag).
    QueuePair(u64),
    /// By the tag given to [`create_completion_queue_with`](crate::Device::create_completion_queue_with), or else 0.
    CompletionQueue(u64),
    /// By the tag given to [`create_shared_receive_queue`](crate::ProtectionDomain::create_shared_receive_queue).
    SharedReceiveQueue(u64),
}

/// Something that happened outside any work request, from [`Device::next_event`](crate::Device::next_event).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub event: Event,
    /// The object that it happened to.
    pub source: Source,
}

pub(crate) struct EventQueue<T> {
    events: Mutex<Unread<T>>,
    ready: Signal,
}

/// What became of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushed {
    Queued,
    /// It is the first that its owner has lost since it last had one queued.
    FirstDropped,
    Dropped,
}

/// The events of owners that have gone are left where they are, until they are the greater part. So
/// destroying many objects costs no more than their events.
struct Unread<T> {
    /// Each event with its owner's number.
    queue: VecDeque<(u64, T)>,
    /// The owners that are still there and have any.
    owners: HashMap<u64, Owner>,
    /// The sum of their events.
    count: usize,
}

#[derive(Default)]
struct Owner {
    events: usize,
    has_overrun: bool,
}

impl<T> Unread<T> {
    fn pop(&mut self) -> Option<T> {
        loop {
            let (number, event) = self.queue.pop_front()?;
            let Some(owner) = self.owners.get_mut(&number) else { continue };
            (owner.events, self.count) = (owner.events - 1, self.count - 1);
            if owner.events == 0 {
                self.owners.remove(&number);
            }
            return Some(event);
        }
    }

    fn has_room(&self) -> bool {
        let length = self.queue.len();
        let can_double = || Claim::new(2 * length * size_of::<(u64, T)>()).is_ok();
        self.count < MAX_EVENTS && (length < self.queue.capacity().max(MIN_EVENTS) || can_double())
    }
}

impl EventQueue<AsyncEvent> {
    /// Queues an event, or else the news that some were lost.
    pub fn post(&self, owner: u64, event: AsyncEvent) {
        let overrun = AsyncEvent { event: Event::EventOverrun, source: Source::Device };
        // With an owner of its own, this event gets in however many of the port's are unread.
        let owner = if event.event == Event::DeviceFatal { FATAL_OWNER } else { owner };
        if self.push(owner, event) == Pushed::FirstDropped
            && self.push(OVERRUN_OWNER, overrun) == Pushed::Queued
        {
            diagnostics::say(
                "too many asynchronous events are unread, and later ones are lost; take them as they come",
            );
        }
    }
}

impl<T> EventQueue<T> {
    /// The descriptor blocks, as C programs expect. A thread may wait by reading it, if it pops afterwards.
    pub fn new() -> Result<Arc<Self>> {
        let ready = Signal::new()?;
        let unread =
            Unread { queue: VecDeque::with_capacity(16), owners: HashMap::with_capacity(16), count: 0 };
        Ok(Arc::new(Self { events: Mutex::new(unread), ready }))
    }

    /// An owner with nothing unread always finds room, so that no other can cost it a wake-up.
    pub fn push(&self, owner: u64, event: T) -> Pushed {
        let mut guard = self.events.lock();
        let events = &mut *guard;
        let has_room = events.has_room();
        let entry = events.owners.entry(owner).or_default();
        if !has_room && entry.events != 0 {
            return if std::mem::replace(&mut entry.has_overrun, true) {
                Pushed::Dropped
            } else {
                Pushed::FirstDropped
            };
        }
        *entry = Owner { events: entry.events + 1, has_overrun: false };
        events.count += 1;
        events.queue.push_back((owner, event));
        drop(guard);
        self.announce();
        Pushed::Queued
    }

    /// Raising the descriptor may send this thread `SIGIO`. Its handler takes the event, so it must not run until the
    /// lock is free.
    fn announce(&self) {
        with_signals_blocked(|| {
            let events = self.events.lock();
            if events.count != 0 {
                self.ready.raise();
            }
        });
    }

    /// Follows the removal of events. Any that are left are announced anew, since a waiter's `read` may have taken their signal.
    fn settle(&self, events: MutexGuard<'_, Unread<T>>) {
        if events.count == 0 {
            return self.ready.lower();
        }
        drop(events);
        self.announce();
    }

    pub fn pop(&self) -> Option<T> {
        let mut events = self.events.lock();
        let event = events.pop()?;
        self.settle(events);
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
        let Unread { queue, owners, count } = &mut *events;
        let Some(gone) = owners.remove(&owner) else { return };
        *count -= gone.events;
        if *count < queue.len() / 2 {
            queue.retain(|(owner, _)| owners.contains_key(owner));
        }
        self.settle(events);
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

    fn established(tag: usize) -> AsyncEvent {
        AsyncEvent { event: Event::Established, source: Source::QueuePair(tag as u64) }
    }

    #[test]
    fn beyond_the_limit_one_event_says_that_later_ones_were_lost() {
        let events = EventQueue::new().unwrap();
        let of_device = |event| AsyncEvent { event, source: Source::Device };
        (0..MAX_EVENTS + 9).for_each(|tag| events.post(tag as u64 % 2, established(tag)));
        events.post(2, established(0));
        events.post(0, of_device(Event::DeviceFatal));

        assert!((0..MAX_EVENTS).all(|tag| events.pop() == Some(established(tag))));
        let rest: Vec<_> = std::iter::from_fn(|| events.pop()).collect();
        assert_eq!(rest, [of_device(Event::EventOverrun), established(0), of_device(Event::DeviceFatal)]);
    }

    #[test]
    fn the_events_of_a_destroyed_owner_take_no_room() {
        let events = EventQueue::new().unwrap();
        (0..MAX_EVENTS).for_each(|event| _ = events.push(u64::from(event % 4 == 3), event));
        assert_eq!([0, 0].map(|owner| events.push(owner, 0)), [Pushed::FirstDropped, Pushed::Dropped]);
        events.forget(1);
        assert_eq!(
            (0..MAX_EVENTS).position(|event| events.push(0, event) != Pushed::Queued),
            Some(MAX_EVENTS / 4)
        );
    }
}
