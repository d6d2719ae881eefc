//! A completion queue: one ring of CQEs, which workers write and pollers take turns to read.
//!
//! Indices count up and wrap at 2^32. The slots from tail to head hold CQEs and are the reader's, and the
//! rest are the writer's. A worker runs on one thread at a time, so a device's only worker needs no lock.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::carried::Carried;
use super::completion::{Completion, Status};
use super::cqe_ring::CqeRing;
use super::notice::{Event, Notice, Observer};
use super::polled::{Polled, SendQueues};
use crate::primitives::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::primitives::atomic::{AtomicBool, AtomicU8, AtomicU32, fence};
use crate::primitives::{Mutex, MutexGuard};
use crate::wire::Qpn;

const UNARMED: u8 = 0;
const ARMED_SOLICITED: u8 = 1;
const ARMED: u8 = 2;

#[derive(Default)]
struct Writing {
    head: AtomicU32,
    /// The tail when last looked at, so that a writer seldom reads the pollers' cache line.
    tail: AtomicU32,
    /// The head after the latest solicited or failed entry, and at the latest notice.
    solicited: AtomicU32,
    announced: AtomicU32,
    /// The entries whose notice is being held back.
    held: AtomicU32,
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
    /// Each success is given the time, which takes a reading of the clock.
    pub has_timestamps: bool,
}

/// Completions, oldest first. Only queue pairs of one device may write to it.
pub struct CompletionQueue {
    /// Replaced only while there is neither a reader nor a writer.
    ring: UnsafeCell<CqeRing>,
    writing: CachePadded<Writing>,
    reading: CachePadded<Reading>,
    sharing: Sharing,
    /// Whether it must be ready for none of that.
    is_plain: bool,
    armed: AtomicU8,
    /// How many entries a notice waits for.
    moderation: AtomicU32,
    is_slept_on: AtomicBool,
    overrun: AtomicBool,
    observer: Observer,
}

// SAFETY: there is one reader and one writer at a time, and the indices give each slot to one of them.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// An empty queue; `capacity` must not be zero.
    pub fn new(capacity: u32, sharing: Sharing, observer: Observer) -> Self {
        let (writing, reading, armed, moderation, is_slept_on, overrun) = Default::default();
        let ring = CqeRing::new(capacity).into();
        let is_plain = !(sharing.has_several_writers || sharing.has_channel || sharing.has_timestamps);
        Self { ring, writing, reading, sharing, is_plain, armed, moderation, is_slept_on, overrun, observer }
    }

    /// A handle for a queue pair to complete its receives through.
    pub fn writer(self: &Arc<Self>) -> CompletionWriter {
        CompletionWriter { queue: Arc::clone(self), send_queue: 0, reported: 0 }
    }

    /// The same for a send queue, whose slots polling frees.
    pub fn send_writer(self: &Arc<Self>, polled: &Arc<Polled>) -> CompletionWriter {
        CompletionWriter { send_queue: self.reading.reader.lock().send_queues.add(polled), ..self.writer() }
    }

    /// Lets go of a send queue that is gone. If a poll is under way, a later one's coming does.
    pub fn forget_send_queue(&self, serial: u32) {
        self.reading.reader.try_lock().iter_mut().for_each(|reader| reader.send_queues.remove(serial));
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
        let reader = &mut *self.reading.reader.lock();
        if self.reading.is_carrying.load(Relaxed) {
            return self.drain_carried(reader, limit, each);
        }
        let (mut send_queues, tail) = (reader.send_queues.cursor(), self.reading.tail.load(Relaxed));
        let count = limit.min(self.writing.head.load(Acquire).wrapping_sub(tail) as usize);
        for index in (0..count as u32).map(|offset| tail.wrapping_add(offset)) {
            // SAFETY: this is the reader, and the index is the tail, short of the head.
            each(unsafe { self.take(index, |frees| send_queues.free(frees)) });
        }
        count
    }

    #[cold]
    #[inline(never)]
    fn drain_carried(&self, reader: &mut Reader, limit: usize, each: impl FnMut(Completion)) -> usize {
        let mut send_queues = reader.send_queues.cursor();
        let all = std::iter::from_fn(|| reader.carried.pop_front()).chain(self.entries());
        let count = all.take(limit).inspect(|it| send_queues.free(it.frees)).map(each).count();
        self.reading.is_carrying.store(reader.carried.len() != 0, Relaxed);
        count
    }

    /// # Safety
    ///
    /// The caller is the reader, and `tail` is the tail, which it has seen the head to be past.
    #[inline]
    unsafe fn take(&self, tail: u32, free: impl FnOnce((u32, u32))) -> Completion {
        // SAFETY: the slot holds a CQE, which is read once since the tail passes it.
        let completion = unsafe { (*self.ring.get()).slot(tail).read() };
        self.reading.tail.store(tail.wrapping_add(1), Release);
        // Only now, or a request that another thread posts could complete before there is room for it.
        free(completion.frees);
        completion
    }

    /// Takes the entries that are in the ring now, for a caller that is the reader throughout.
    fn entries(&self) -> impl Iterator<Item = Completion> {
        let (tail, head) = (self.reading.tail.load(Relaxed), self.writing.head.load(Acquire));
        // SAFETY: each index is the tail in its turn, short of the head.
        (0..head.wrapping_sub(tail)).map(move |offset| unsafe { self.take(tail.wrapping_add(offset), drop) })
    }

    /// Drops the waiting completions of one queue pair.
    pub fn purge(&self, queue_pair: Qpn) {
        let carried = &mut self.reading.reader.lock().carried;
        self.reading.is_carrying.store(true, Relaxed);
        carried.extend(self.entries());
        carried.purge(queue_pair);
        self.reading.is_carrying.store(carried.len() != 0, Relaxed);
    }

    /// Asks for one [`Notice::Completion`], at the next entry or the next solicited or failed one. As on mlx5, one that
    /// waits already counts too, if it came after the last notice. UCX arms and sleeps without another poll.
    pub fn arm(&self, solicited_only: bool) {
        self.is_slept_on.store(true, Relaxed);
        self.armed.fetch_max(if solicited_only { ARMED_SOLICITED } else { ARMED }, Relaxed);
        // Pairs with the writer's: either that sees the queue armed, or the next poll sees its entry.
        fence(SeqCst);
        if self.sharing.has_channel && self.has_news(solicited_only) {
            let tail = self.reading.tail.load(Acquire);
            self.notify_or_hold(self.writing.head.load(Relaxed).wrapping_sub(tail).max(1));
        }
    }

    /// Says that the application polls again, and wants no notice.
    pub fn disarm(&self) {
        self.armed.store(UNARMED, Relaxed);
        self.is_slept_on.store(false, Relaxed);
    }

    /// Has each notice wait for so many entries. The observer hears [`Notice::Held`] as the wait begins, and must
    /// [end it](Self::release) in time.
    pub fn moderate(&self, entries: u32) {
        self.moderation.store(entries, Relaxed);
    }

    /// Gives the notice that is being held back, if one is.
    pub fn release(&self) {
        if self.writing.held.swap(0, SeqCst) != 0 {
            self.notify();
        }
    }

    fn notify_or_hold(&self, entries: u32) {
        let wanted = self.moderation.load(Relaxed);
        if wanted <= 1 {
            return self.notify();
        }
        match self.writing.held.fetch_add(entries, SeqCst) {
            earlier if earlier.saturating_add(entries) >= wanted => self.release(),
            0 => (self.observer)(Notice::Held),
            _ => {}
        }
    }

    /// Whether such an entry is neither polled nor announced. Each place is counted back from the head.
    fn has_news(&self, solicited_only: bool) -> bool {
        let Writing { head, solicited, announced, .. } = &*self.writing;
        let marks = [&self.reading.tail, announced, solicited].map(|mark| mark.load(Acquire));
        let head = head.load(Acquire);
        let [polled, announced, solicited] = marks.map(|mark| head.wrapping_sub(mark));
        let latest = if solicited_only { solicited } else { 0 };
        latest < announced && (latest < polled || self.reading.is_carrying.load(Relaxed))
    }

    fn notify(&self) {
        // Read first, since whoever is woken polls at least so far.
        let head = self.writing.head.load(Relaxed);
        if self.armed.swap(UNARMED, Relaxed) != UNARMED {
            self.writing.announced.store(head, Release);
            (self.observer)(Notice::Completion);
        }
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

    /// Looks at the tail again, for a writer that finds no room at `head` or an overrun.
    #[cold]
    fn find_room(&self, head: u32, capacity: u32) -> Result<(), Overrun> {
        let tail = self.reading.tail.load(Acquire);
        self.writing.tail.store(tail, Relaxed);
        if head.wrapping_sub(tail) < capacity && !self.overrun.load(Relaxed) {
            return Ok(());
        }
        if !self.overrun.swap(true, Release) {
            (self.observer)(Notice::Event(Event::CompletionOverrun));
        }
        Err(Overrun)
    }

    #[inline(never)]
    fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.sharing.has_several_writers.then(|| self.writing.turn.lock())
    }

    #[inline(never)]
    fn announce(&self, turn: Option<MutexGuard<'_, ()>>, is_solicited: bool) {
        if is_solicited {
            self.writing.solicited.store(self.writing.head.load(Relaxed), Release);
        }
        drop(turn);
        if !self.sharing.has_channel {
            return;
        }
        fence(SeqCst);
        if self.armed.load(Relaxed) >= if is_solicited { ARMED_SOLICITED } else { ARMED } {
            self.notify_or_hold(1);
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
    /// The serial number by which the completion queue knows its send queue.
    pub fn send_queue(&self) -> u32 {
        self.send_queue
    }

    /// Whether the application sleeps on this queue instead of polling it.
    #[inline]
    pub(crate) fn is_slept_on(&self) -> bool {
        self.queue.is_slept_on.load(Relaxed)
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
    #[inline(always)]
    pub(crate) fn push_send(&mut self, tail: u32, make: impl FnOnce() -> Completion) -> Result<(), Overrun> {
        self.reported = tail;
        self.write((self.send_queue, tail), false, make)
    }

    /// Adds the completion of a receive.
    #[inline(always)]
    pub(crate) fn push(&mut self, solicited: bool, make: impl FnOnce() -> Completion) -> Result<(), Overrun> {
        self.write((0, 0), solicited, make)
    }

    /// A queue that has overrun takes no more, so that none is missing from the middle of what the
    /// application sees. Inlined, it has the CQE made in its slot, at a third of the cost of moving it there.
    #[inline(always)]
    fn write(
        &self,
        frees: (u32, u32),
        solicited: bool,
        make: impl FnOnce() -> Completion,
    ) -> Result<(), Overrun> {
        let queue = &*self.queue;
        let is_plain = queue.is_plain;
        let turn = if is_plain { None } else { queue.take_turn() };
        // SAFETY: the ring stays while there is a writer.
        let (ring, head) = (unsafe { &*queue.ring.get() }, queue.writing.head.load(Relaxed));
        if head.wrapping_sub(queue.writing.tail.load(Relaxed)) >= ring.capacity || queue.overrun.load(Relaxed)
        {
            queue.find_room(head, ring.capacity)?;
        }
        // SAFETY: the slot lies at the head and less than a lap past the tail, so it is the writer's.
        let completion = unsafe { &mut *ring.slot(head).cast::<MaybeUninit<Completion>>() }.write(make());
        completion.frees = frees;
        if !is_plain && queue.sharing.has_timestamps {
            completion.stamp();
        }
        let is_solicited = solicited || completion.status != Status::Success;
        queue.writing.head.store(head.wrapping_add(1), Release);
        if !is_plain {
            queue.announce(turn, is_solicited);
        }
        Ok(())
    }
}
