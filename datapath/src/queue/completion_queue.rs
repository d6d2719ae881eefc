//! A completion queue: one ring of CQEs, which workers write and pollers take turns to read.
//!
//! Indices count up and wrap at 2^32. The slots from tail to head hold CQEs and are the reader's, and the
//! rest are the writer's. A worker runs on one thread at a time, so a device's only worker needs no lock.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, fence};

use crossbeam_utils::CachePadded;

use super::carried::Carried;
use super::completion::{Completion, Status};
use super::cqe_ring::CqeRing;
use super::notice::{Event, Notice, Observer};
use super::polled::{Polled, SendQueues};
use crate::sync::Mutex;
use crate::wire::Qpn;

const UNARMED: u8 = 0;
const ARMED_SOLICITED: u8 = 1;
const ARMED: u8 = 2;

#[derive(Default)]
struct Writing {
    head: AtomicU32,
    /// The tail when last looked at, so that a writer seldom reads the pollers' cache line.
    tail: AtomicU32,
    turn: Mutex<()>,
}

#[derive(Default)]
struct Reading {
    tail: AtomicU32,
    /// Whether [`Reader::carried`] has anything.
    is_carrying: AtomicBool,
    reader: Mutex<Reader>,
}

#[derive(Default)]
struct Reader {
    /// What a purge took out of the ring, which comes first.
    carried: Carried,
    send_queues: SendQueues,
}

/// A completion found its queue full, and is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun;

/// What a completion queue must be ready for, at a price for each entry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// Its device has several workers, which take turns.
    pub has_several_writers: bool,
    /// Someone hears [`Notice::Completion`], which takes a fence.
    pub has_channel: bool,
}

/// Completions, oldest first. Only queue pairs of one device may write to it.
pub struct CompletionQueue {
    /// Replaced only while there is neither a reader nor a writer.
    ring: UnsafeCell<CqeRing>,
    writing: CachePadded<Writing>,
    reading: CachePadded<Reading>,
    sharing: Sharing,
    armed: AtomicU8,
    ever_armed: AtomicBool,
    overrun: AtomicBool,
    observer: Observer,
}

// SAFETY: there is one reader and one writer at a time, and the indices give each slot to one of them.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// An empty queue; `capacity` must not be zero.
    pub fn new(capacity: u32, sharing: Sharing, observer: Observer) -> Self {
        let (writing, reading, armed, ever_armed, overrun) = Default::default();
        let ring = CqeRing::new(capacity).into();
        Self { ring, writing, reading, sharing, armed, ever_armed, overrun, observer }
    }

    /// A handle for a queue pair to complete its receives through.
    pub fn writer(self: &Arc<Self>) -> CompletionWriter {
        CompletionWriter { queue: Arc::clone(self), send_queue: 0, reported: 0 }
    }

    /// The same for a send queue, whose slots polling frees.
    pub fn send_writer(self: &Arc<Self>, polled: &Arc<Polled>) -> CompletionWriter {
        CompletionWriter { send_queue: self.reading.reader.lock().send_queues.add(polled), ..self.writer() }
    }

    /// Whether there is nothing to drain. It takes no lock, and writes nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        // A purge raises the flag before it moves the tail.
        self.reading.tail.load(Acquire) == self.writing.head.load(Relaxed)
            && !self.reading.is_carrying.load(Relaxed)
    }

    /// Hands up to `limit` completions to `each`, and returns how many. Each has freed its send slots by then.
    #[inline]
    pub fn drain(&self, limit: usize, mut each: impl FnMut(Completion)) -> usize {
        let Reader { carried, send_queues } = &mut *self.reading.reader.lock();
        let (mut send_queues, mut count) = (send_queues.cursor(), 0);
        if self.reading.is_carrying.load(Relaxed) {
            count = self.drain_carried(carried, limit, &mut |completion| {
                send_queues.free(completion.frees);
                each(completion);
            });
        }
        for completion in self.entries().take(limit - count) {
            send_queues.free(completion.frees);
            each(completion);
            count += 1;
        }
        count
    }

    #[cold]
    fn drain_carried(&self, carried: &mut Carried, limit: usize, each: &mut dyn FnMut(Completion)) -> usize {
        let count = std::iter::from_fn(|| carried.pop_front()).take(limit).map(each).count();
        self.reading.is_carrying.store(carried.len() != 0, Relaxed);
        count
    }

    /// Takes the entries that are in the ring now, for a caller that is the reader throughout.
    #[inline]
    fn entries(&self) -> impl Iterator<Item = Completion> {
        let (tail, head) = (self.reading.tail.load(Relaxed), self.writing.head.load(Acquire));
        (0..head.wrapping_sub(tail)).map(move |offset| {
            let index = tail.wrapping_add(offset);
            // SAFETY: the slot lies between tail and head, and the tail passes it, so it is read once.
            let completion = unsafe { (*self.ring.get()).slot(index).read() };
            self.reading.tail.store(index.wrapping_add(1), Release);
            completion
        })
    }

    /// Drops the waiting completions of one queue pair.
    pub fn purge(&self, queue_pair: Qpn) {
        let carried = &mut self.reading.reader.lock().carried;
        self.reading.is_carrying.store(true, Relaxed);
        carried.extend(self.entries());
        carried.purge(queue_pair);
        self.reading.is_carrying.store(carried.len() != 0, Relaxed);
    }

    /// Asks for one [`Notice::Completion`], at the next entry or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) {
        self.ever_armed.store(true, Relaxed);
        self.armed.fetch_max(if solicited_only { ARMED_SOLICITED } else { ARMED }, Relaxed);
        // Pairs with the writer's: either that sees the queue armed, or the next poll sees its entry.
        fence(SeqCst);
    }

    /// Whether the next entry of some kind will be announced.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.sharing.has_channel && self.armed.load(Relaxed) != UNARMED
    }

    /// Whether a completion has been lost. If so, all that came before it are there to be seen.
    #[inline]
    pub fn has_overrun(&self) -> bool {
        self.overrun.load(Acquire)
    }

    /// How many completions fit.
    pub fn capacity(&self) -> u32 {
        let _reader = self.reading.reader.lock();
        // SAFETY: the ring stays while there is a reader.
        unsafe { (*self.ring.get()).capacity }
    }

    /// Changes the capacity and keeps every entry; if they would not fit, returns how many they are.
    /// `on_worker` must run its argument between two steps of one of the device's workers.
    pub fn resize(
        self: &Arc<Self>,
        capacity: u32,
        on_worker: impl FnOnce(Resize) -> Resized,
    ) -> Result<(), u32> {
        let (queue, mut ring) = (Arc::clone(self), CqeRing::new(capacity));
        let reader = self.reading.reader.lock();
        let carried = reader.carried.len() as u32;
        let Resized(outcome, _) = on_worker(Box::new(move || {
            let _turn = queue.writing.turn.lock();
            let tail = queue.reading.tail.load(Relaxed);
            let entries = queue.writing.head.load(Relaxed).wrapping_sub(tail);
            if carried + entries > capacity {
                return Resized(Err(carried + entries), ring);
            }
            // SAFETY: the caller is the reader and this is the writer.
            unsafe {
                let old = &mut *queue.ring.get();
                for index in (0..entries).map(|offset| tail.wrapping_add(offset)) {
                    ring.slot(index).write(old.slot(index).read());
                }
                std::mem::swap(old, &mut ring);
            }
            Resized(Ok(()), ring)
        }));
        outcome
    }

    #[cold]
    fn lose(&self) -> Overrun {
        if !self.overrun.swap(true, Release) {
            (self.observer)(Notice::Event(Event::CompletionOverrun));
        }
        Overrun
    }

    #[inline(never)]
    fn announce(&self, is_solicited: bool) {
        fence(SeqCst);
        if self.armed.load(Relaxed) >= if is_solicited { ARMED_SOLICITED } else { ARMED }
            && self.armed.swap(UNARMED, Relaxed) != UNARMED
        {
            (self.observer)(Notice::Completion);
        }
    }
}

/// The part of a resize that must not overlap a step.
pub type Resize = Box<dyn FnOnce() -> Resized + Send>;

/// Its outcome, with the ring that is left over, which a worker has no time to free.
pub struct Resized(Result<(), u32>, #[allow(dead_code)] CqeRing);

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.entries().for_each(drop);
    }
}

/// A work queue's way into a completion queue.
pub struct CompletionWriter {
    queue: Arc<CompletionQueue>,
    send_queue: u32,
    reported: u32,
}

impl CompletionWriter {
    /// Whether the application sleeps on this queue instead of polling it.
    #[inline]
    pub(crate) fn is_slept_on(&self) -> bool {
        self.queue.ever_armed.load(Relaxed)
    }

    /// The index in the send queue up to which polling alone can free slots.
    #[inline]
    pub(crate) fn reported(&self) -> u32 {
        self.reported
    }

    /// The send queue was reset, which frees the slots before `tail`.
    pub(crate) fn note_reset(&mut self, tail: u32) {
        self.reported = tail;
    }

    /// Adds the completion of a send queue's request, which frees the slots before `tail` when it is polled.
    #[inline]
    pub(crate) fn push_send(&mut self, mut completion: Completion, tail: u32) -> Result<(), Overrun> {
        (completion.frees, self.reported) = ((self.send_queue, tail), tail);
        self.push(completion, false)
    }

    /// Adds a completion. A queue that has overrun takes no more, so that none is missing from
    /// the middle of what the application sees.
    #[inline]
    pub(crate) fn push(&mut self, completion: Completion, solicited: bool) -> Result<(), Overrun> {
        let (queue, is_solicited) = (&*self.queue, solicited || completion.status != Status::Success);
        let Writing { head, tail, turn } = &*queue.writing;
        let turn = queue.sharing.has_several_writers.then(|| turn.lock());
        // SAFETY: the ring stays while there is a writer.
        let (ring, index) = (unsafe { &*queue.ring.get() }, head.load(Relaxed));
        let is_full = || index.wrapping_sub(tail.load(Relaxed)) >= ring.capacity;
        if is_full() {
            tail.store(queue.reading.tail.load(Acquire), Relaxed);
        }
        if is_full() || queue.overrun.load(Relaxed) {
            return Err(queue.lose());
        }
        // SAFETY: the slot lies at the head and less than a lap past the tail, so it is the writer's.
        unsafe { ring.slot(index).write(completion) };
        head.store(index.wrapping_add(1), Release);
        drop(turn);
        if queue.sharing.has_channel {
            queue.announce(is_solicited);
        }
        Ok(())
    }
}
