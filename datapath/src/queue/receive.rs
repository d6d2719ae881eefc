//! Receive queues. A queue pair's own and a shared one differ only in how many responders draw on
//! them. A responder takes a request out when a message starts, so that messages of several queue
//! pairs can be under way at once.

use std::sync::atomic::{AtomicU32, Ordering};

use zerocopy::IntoBytes;

use super::ring::{Consumer, Producer, ring};
use super::wqe::sges;
use super::{Event, Notice, Observer};
use crate::memory::{Domain, Slice};
use crate::pages::LockError;
use crate::sync::Mutex;

#[derive(Clone, Copy, Default)]
struct Entry {
    id: u64,
    sges: u8,
}

/// A receive request that a responder has taken.
#[derive(Debug)]
pub struct Receive {
    /// The application's name for it.
    pub id: u64,
    /// Where the message goes.
    pub sges: Vec<Slice>,
    /// The size of all the SGEs.
    pub capacity_bytes: u64,
}

/// Posted receives, oldest first.
pub struct ReceiveQueue {
    /// The domain of the memory that its requests name.
    pub domain: Domain,
    /// The most SGEs in one request.
    pub max_sges: u32,
    producer: Mutex<Producer<Entry>>,
    consumer: Mutex<Consumer<Entry>>,
    /// With fewer requests left than this, the observer is told once.
    limit: AtomicU32,
    /// Only a shared queue has one.
    observer: Option<Observer>,
}

impl ReceiveQueue {
    /// An empty queue. It is a shared one if it has an observer.
    pub fn new(domain: Domain, depth: u32, max_sges: u32, observer: Option<Observer>) -> Self {
        let (producer, consumer) = ring(depth, max_sges as usize * size_of::<Slice>());
        let (producer, consumer) = (Mutex::new(producer), Mutex::new(consumer));
        Self { domain, max_sges, producer, consumer, limit: AtomicU32::new(0), observer }
    }

    /// Whether it outlives any one queue pair, and so is not flushed with it.
    pub fn is_shared(&self) -> bool {
        self.observer.is_some()
    }

    /// Adds a request of at most [`max_sges`](Self::max_sges); `false` if the queue is full.
    #[inline]
    pub fn post(&self, id: u64, sges: &[Slice]) -> bool {
        let mut producer = self.producer.lock();
        let Some(spare) = producer.stage(Entry { id, sges: sges.len() as u8 }) else { return false };
        spare[..size_of_val(sges)].copy_from_slice(sges.as_bytes());
        producer.publish();
        true
    }

    /// Room for one of this queue's requests.
    pub fn empty_receive(&self) -> Receive {
        Receive { id: 0, sges: Vec::with_capacity(self.max_sges as usize), capacity_bytes: 0 }
    }

    /// Moves the oldest request into `receive`; `false` if there is none.
    #[inline]
    pub fn take(&self, receive: &mut Receive) -> bool {
        let mut consumer = self.consumer.lock();
        let oldest = consumer.tail();
        consumer.reaches(oldest);
        let Some((entry, spare)) = consumer.get(oldest) else { return false };
        receive.id = entry.id;
        receive.sges.clear();
        receive.sges.extend_from_slice(sges(spare, entry.sges));
        receive.capacity_bytes = receive.sges.iter().map(|sge| u64::from(sge.length)).sum();
        consumer.release();

        let limit = self.limit.load(Ordering::Relaxed);
        if let Some(observer) = &self.observer
            && limit != 0
            && consumer.refresh() < limit
        {
            self.limit.store(0, Ordering::Relaxed);
            observer(Notice::Event(Event::SharedReceiveLimit));
        }
        true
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

    /// Changes the depth and keeps every request. If they would not fit, returns how many they are.
    pub fn resize(&self, depth: u32) -> Result<(), u32> {
        let (mut new_producer, new_consumer) = ring(depth, self.max_sges as usize * size_of::<Slice>());
        let (mut producer, mut consumer) = (self.producer.lock(), self.consumer.lock());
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
