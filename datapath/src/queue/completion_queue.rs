//! A completion queue: any worker writes without a lock, and pollers take turns.
//!
//! Resizing chains a new segment behind the old one. Writers follow the chain before each entry, so
//! once every worker has finished a step the old segment is quiet and can be emptied.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;

use super::carried::Carried;
use super::{Completion, Event, Notice, Observer, Status};
use crate::sync::Mutex;
use crate::wire::Qpn;

const UNARMED: u8 = 0;
const ARMED_SOLICITED: u8 = 1;
const ARMED: u8 = 2;

struct Segment {
    entries: ArrayQueue<Completion>,
    successor: OnceLock<Arc<Segment>>,
}

impl Segment {
    fn new(capacity: u32) -> Arc<Self> {
        Arc::new(Self { entries: ArrayQueue::new(capacity as usize), successor: OnceLock::new() })
    }

    /// Popping an empty queue costs a full fence, which a program that polls would pay all the time.
    #[inline]
    fn pop(&self) -> Option<Completion> {
        if self.entries.is_empty() { None } else { self.entries.pop() }
    }
}

struct Reader {
    /// What a resize or a purge took out of the segments, which comes first.
    carried: Carried,
    segment: Arc<Segment>,
}

/// A completion found its queue full, and is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun;

/// Completions, oldest first.
pub struct CompletionQueue {
    reader: crossbeam_utils::CachePadded<Mutex<Reader>>,
    armed: AtomicU8,
    ever_armed: AtomicBool,
    overrun: AtomicBool,
    observer: Observer,
}

impl CompletionQueue {
    /// An empty queue; `capacity` must not be zero.
    pub fn new(capacity: u32, observer: Observer) -> Self {
        let reader =
            Mutex::new(Reader { carried: Carried::default(), segment: Segment::new(capacity) }).into();
        Self {
            reader,
            armed: AtomicU8::new(UNARMED),
            ever_armed: AtomicBool::new(false),
            overrun: AtomicBool::new(false),
            observer,
        }
    }

    /// A handle for a queue pair to write through.
    pub fn writer(self: &Arc<Self>) -> CompletionWriter {
        CompletionWriter { queue: Arc::clone(self), segment: Arc::clone(&self.reader.lock().segment) }
    }

    /// Hands up to `limit` completions to `each`, and returns how many.
    #[inline]
    pub fn drain(&self, limit: usize, mut each: impl FnMut(Completion)) -> usize {
        let mut reader = self.reader.lock();
        let mut count = 0;
        while count < limit
            && let Some(completion) = reader.carried.pop_front().or_else(|| reader.segment.pop())
        {
            each(completion);
            count += 1;
        }
        count
    }

    /// Drops the waiting completions of one queue pair.
    pub fn purge(&self, queue_pair: Qpn) {
        let Reader { carried, segment } = &mut *self.reader.lock();
        carried.extend(std::iter::from_fn(|| segment.entries.pop()).take(segment.entries.len()));
        carried.purge(queue_pair);
    }

    /// Asks for one [`Notice::Completion`], at the next entry or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) {
        self.ever_armed.store(true, Ordering::Relaxed);
        self.armed.fetch_max(if solicited_only { ARMED_SOLICITED } else { ARMED }, Ordering::SeqCst);
    }

    /// Whether the next entry of some kind will be announced.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.armed.load(Ordering::Relaxed) != UNARMED
    }

    /// Whether a completion has been lost.
    #[inline]
    pub fn has_overrun(&self) -> bool {
        self.overrun.load(Ordering::Relaxed)
    }

    /// How many completions fit.
    pub fn capacity(&self) -> u32 {
        self.reader.lock().segment.entries.capacity() as u32
    }

    /// Changes the capacity and keeps every entry; if they would not fit, returns how many they
    /// are. `quiesce` must return only when each worker has ended the step that it was in.
    pub fn resize(&self, capacity: u32, quiesce: impl FnOnce()) -> Result<(), u32> {
        let reader = &mut *self.reader.lock();
        let waiting = (reader.carried.len() + reader.segment.entries.len()) as u32;
        if waiting > capacity {
            return Err(waiting);
        }
        let successor = Arc::clone(reader.segment.successor.get_or_init(|| Segment::new(capacity)));
        quiesce();
        reader.carried.extend(std::iter::from_fn(|| reader.segment.entries.pop()));
        reader.segment = successor;
        Ok(())
    }
}

/// A queue pair's way into a completion queue.
pub struct CompletionWriter {
    queue: Arc<CompletionQueue>,
    segment: Arc<Segment>,
}

impl CompletionWriter {
    /// Whether the application sleeps on this queue instead of polling it.
    #[inline]
    pub fn is_slept_on(&self) -> bool {
        self.queue.ever_armed.load(Ordering::Relaxed)
    }

    /// Adds a completion. A queue that has overrun takes no more, so that none is missing from
    /// the middle of what the application sees.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion, solicited: bool) -> Result<(), Overrun> {
        while let Some(successor) = self.segment.successor.get() {
            self.segment = Arc::clone(successor);
        }
        let queue = &*self.queue;
        let enough = if solicited || completion.status != Status::Success { ARMED_SOLICITED } else { ARMED };
        if queue.has_overrun() || self.segment.entries.push(completion).is_err() {
            if !queue.overrun.swap(true, Ordering::Relaxed) {
                (queue.observer)(Notice::Event(Event::CompletionOverrun));
            }
            return Err(Overrun);
        }
        if queue.armed.load(Ordering::SeqCst) >= enough
            && queue.armed.swap(UNARMED, Ordering::SeqCst) != UNARMED
        {
            (queue.observer)(Notice::Completion);
        }
        Ok(())
    }
}
