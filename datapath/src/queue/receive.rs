//! Receive queues. A responder takes a request out when a message starts, so that messages of several
//! queue pairs can be under way at once. It holds the consuming end of its own queue, and so takes no lock.

use std::slice::from_ref;
use std::sync::atomic::{AtomicU32, Ordering};

use zerocopy::IntoBytes;

use super::notice::{Event, Notice, Observer};
use super::ring::{Consumer, Producer, ring};
use super::wqe::sges;
use crate::memory::{Domain, Slice};
use crate::pages::LockError;
use crate::sync::Mutex;

#[derive(Clone, Copy, Default)]
struct Entry {
    id: u64,
    /// Its only SGE. More lie in the slot's spare bytes.
    sge: Slice,
    sges: u8,
}

fn receive_ring(depth: u32, max_sges: u32) -> (Producer<Entry>, Consumer<Entry>) {
    ring(depth, if max_sges > 1 { max_sges as usize * size_of::<Slice>() } else { 0 })
}

/// The receive request that a responder has last taken.
pub struct Receive {
    /// The application's name for it.
    pub id: u64,
    /// Where the message goes.
    pub sges: Vec<Slice>,
    /// The size of all the SGEs.
    pub capacity_bytes: u64,
    own_queue: Option<Consumer<Entry>>,
}

impl Receive {
    #[inline]
    fn take(&mut self, shared_queue: Option<&mut Consumer<Entry>>) -> bool {
        let Some(queue) = shared_queue.or(self.own_queue.as_mut()) else { return false };
        queue.reaches(queue.tail());
        let Some((entry, spare)) = queue.get(queue.tail()) else { return false };
        self.id = entry.id;
        if let (1, [only]) = (entry.sges, &mut self.sges[..]) {
            (*only, self.capacity_bytes) = (entry.sge, entry.sge.length.into());
        } else {
            self.sges.clear();
            self.sges.extend(if entry.sges == 1 { from_ref(&entry.sge) } else { sges(spare, entry.sges) });
            self.capacity_bytes = self.sges.iter().map(|sge| u64::from(sge.length)).sum();
        }
        queue.release();
        true
    }
}

/// Posted receives, oldest first.
pub struct ReceiveQueue {
    /// The domain of the memory that its requests name.
    pub domain: Domain,
    /// The most SGEs in one request.
    pub max_sges: u32,
    producer: Mutex<Producer<Entry>>,
    /// Unless its one responder has it.
    consumer: Mutex<Option<Consumer<Entry>>>,
    /// With fewer requests left than this, the observer is told once.
    limit: AtomicU32,
    /// Only a shared queue has one.
    observer: Option<Observer>,
}

impl ReceiveQueue {
    /// An empty queue. It is a shared one if it has an observer.
    pub fn new(domain: Domain, depth: u32, max_sges: u32, observer: Option<Observer>) -> Self {
        let (producer, consumer) = receive_ring(depth, max_sges);
        let (producer, consumer) = (Mutex::new(producer), Mutex::new(Some(consumer)));
        Self { domain, max_sges, producer, consumer, limit: AtomicU32::new(0), observer }
    }

    /// Whether it outlives any one queue pair, and so is not flushed with it.
    pub fn is_shared(&self) -> bool {
        self.observer.is_some()
    }

    /// Adds a request of at most [`max_sges`](Self::max_sges); `false` if the queue is full.
    #[inline(always)]
    pub fn post(&self, id: u64, sges: &[Slice]) -> bool {
        let mut producer = self.producer.lock();
        let Some((entry, spare)) = producer.stage_in_place() else { return false };
        (entry.id, entry.sges) = (id, sges.len() as u8);
        match sges {
            [only] => entry.sge = *only,
            _ => spare[..size_of_val(sges)].copy_from_slice(sges.as_bytes()),
        }
        producer.publish();
        true
    }

    /// From now on a post either has been seen by the caller, or sees what the caller has stored.
    pub(crate) fn order_with_posts(&self) {
        drop(self.producer.lock());
    }

    /// A responder's room for one of this queue's requests.
    pub(crate) fn empty_receive(&self) -> Receive {
        let own_queue = self.consumer.lock().take_if(|_| !self.is_shared());
        Receive { id: 0, sges: Vec::with_capacity(self.max_sges as usize), capacity_bytes: 0, own_queue }
    }

    /// Moves the oldest request into `receive`; `false` if there is none.
    #[inline]
    pub(crate) fn take(&self, receive: &mut Receive) -> bool {
        if receive.own_queue.is_some() { receive.take(None) } else { self.take_shared(receive) }
    }

    #[inline(never)]
    fn take_shared(&self, receive: &mut Receive) -> bool {
        let (Some(consumer), Some(observer)) = (&mut *self.consumer.lock(), &self.observer) else {
            return false;
        };
        let (is_taken, limit) = (receive.take(Some(consumer)), self.limit());
        if is_taken && limit != 0 && consumer.refresh() < limit {
            self.set_limit(0);
            observer(Notice::Event(Event::SharedReceiveLimit));
        }
        is_taken
    }

    /// Faults in and locks its ring, until it is resized.
    pub fn lock_memory(&self) -> Result<(), LockError> {
        self.producer.lock().lock_memory()
    }

    /// How many requests fit.
    pub fn depth(&self) -> u32 {
        self.producer.lock().capacity()
    }

    /// The armed limit, or zero.
    pub fn limit(&self) -> u32 {
        self.limit.load(Ordering::Relaxed)
    }

    /// Arms the limit event, or with zero disarms it.
    pub fn set_limit(&self, limit: u32) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    /// Changes a shared queue's depth and keeps every request. If they would not fit, returns how many they are.
    pub fn resize(&self, depth: u32) -> Result<(), u32> {
        let (mut new_producer, new_consumer) = receive_ring(depth, self.max_sges);
        let (mut producer, mut consumer) = (self.producer.lock(), self.consumer.lock());
        let consumer = consumer.as_mut().expect("a shared queue keeps its consumer");
        let posted = consumer.refresh();
        for (entry, spare) in
            (0..posted).filter_map(|offset| consumer.get(consumer.tail().wrapping_add(offset)))
        {
            new_producer.stage(*entry).ok_or(posted)?.copy_from_slice(spare);
        }
        new_producer.publish();
        (*producer, *consumer) = (new_producer, new_consumer);
        Ok(())
    }
}
