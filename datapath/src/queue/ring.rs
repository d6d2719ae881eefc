//! A single-producer, single-consumer ring whose entries stay in place until the consumer lets go.
//!
//! A work request is read again for every packet and retransmission, so the consumer sees any entry
//! from its tail to the head. Each slot has a fixed number of spare bytes for SGEs or inline data.
//! Indices count up and wrap at 2^32; slots from tail to head are the consumer's, the rest the
//! producer's.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use zerocopy::{FromZeros, IntoBytes};

use crate::pages::{LockError, PageLock};
use crate::primitives::atomic::{AtomicU32, Ordering};
use crate::sync::Mutex;

struct Shared<T> {
    /// First, so that the slots are unlocked before they are freed.
    pages: Mutex<PageLock>,
    head: CachePadded<AtomicU32>,
    tail: CachePadded<AtomicU32>,
    entries: Box<[UnsafeCell<T>]>,
    spare: Box<[UnsafeCell<u64>]>,
    spare_words: usize,
}

// SAFETY: the indices give each slot to one side at a time, and that side may be any thread.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    #[inline]
    fn slot(&self, index: u32) -> (*mut T, *mut [u64]) {
        let slot = index as usize & (self.entries.len() - 1);
        // SAFETY: the slots are a power of two, so the mask leaves one of them, and each has its words.
        let (entry, spare) = unsafe {
            let words = slot * self.spare_words;
            (self.entries.get_unchecked(slot), self.spare.get_unchecked(words..words + self.spare_words))
        };
        (entry.get(), std::ptr::slice_from_raw_parts_mut(UnsafeCell::raw_get(spare.as_ptr()), spare.len()))
    }
}

/// A ring that holds exactly `capacity` entries, each with at least `spare_bytes` beside it.
pub fn ring<T: Default>(capacity: u32, spare_bytes: usize) -> (Producer<T>, Consumer<T>) {
    ring_from(0, capacity, spare_bytes)
}

fn ring_from<T: Default>(index: u32, capacity: u32, spare_bytes: usize) -> (Producer<T>, Consumer<T>) {
    let (slots, spare_words) = (capacity.next_power_of_two() as usize, spare_bytes.div_ceil(8));
    let shared = Arc::new(Shared {
        pages: Mutex::default(),
        head: AtomicU32::new(index).into(),
        tail: AtomicU32::new(index).into(),
        entries: (0..slots).map(|_| UnsafeCell::default()).collect(),
        // Zeroed by the allocator, so that a large ring costs nothing until it is used.
        spare: <[UnsafeCell<u64>]>::new_box_zeroed_with_elems(slots * spare_words).expect("out of memory"),
        spare_words,
    });
    let producer =
        Producer { shared: Arc::clone(&shared), capacity, staged: index, head: index, tail: index };
    (producer, Consumer { shared, capacity, head: index, tail: index })
}

/// The posting side.
pub struct Producer<T> {
    shared: Arc<Shared<T>>,
    capacity: u32,
    staged: u32,
    head: u32,
    /// The consumer's tail when last looked at.
    tail: u32,
}

impl<T> Producer<T> {
    /// Adds an entry that the consumer will not see before [`publish`](Self::publish), and returns
    /// its spare bytes to fill. `None` if the ring is full.
    #[inline]
    pub fn stage(&mut self, entry: T) -> Option<&mut [u8]> {
        let (slot, spare) = self.stage_in_place()?;
        *slot = entry;
        Some(spare)
    }

    /// The same for a large entry, which the caller writes over the one that last had the slot.
    #[inline]
    pub fn stage_in_place(&mut self) -> Option<(&mut T, &mut [u8])> {
        if self.staged.wrapping_sub(self.tail) == self.capacity {
            self.tail = self.shared.tail.load(Ordering::Acquire);
            if self.staged.wrapping_sub(self.tail) == self.capacity {
                return None;
            }
        }
        let (slot, spare) = self.shared.slot(self.staged);
        self.staged = self.staged.wrapping_add(1);
        // SAFETY: the slot lies at or past the head and less than a lap past the tail, so it is ours.
        Some(unsafe { (&mut *slot, (*spare).as_mut_bytes()) })
    }

    /// Shows the staged entries to the consumer, and returns how many they were.
    #[inline]
    pub fn publish(&mut self) -> u32 {
        let count = self.staged.wrapping_sub(self.head);
        if count != 0 {
            self.head = self.staged;
            self.shared.head.store(self.head, Ordering::Release);
        }
        count
    }

    /// Drops the staged entries.
    pub fn discard(&mut self)
    where
        T: Default,
    {
        while self.staged != self.head {
            self.staged = self.staged.wrapping_sub(1);
            // SAFETY: the slot was staged and never published, so it is ours.
            unsafe { *self.shared.slot(self.staged).0 = T::default() };
        }
    }

    /// The index that the next entry gets.
    #[inline]
    pub fn next_index(&self) -> u32 {
        self.staged
    }

    /// How many published entries the consumer still holds.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.shared.tail.load(Ordering::Relaxed))
    }

    /// Faults in and locks the slots for as long as the ring lives.
    pub fn lock_memory(&self) -> Result<(), LockError> {
        let mut lock = PageLock::default();
        lock.add(&self.shared.entries)?;
        lock.add(&self.shared.spare)?;
        *self.shared.pages.lock() = lock;
        Ok(())
    }

    /// How many entries fit.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.capacity
    }
}

/// The working side.
pub struct Consumer<T> {
    shared: Arc<Shared<T>>,
    capacity: u32,
    /// The producer's head when last looked at.
    head: u32,
    tail: u32,
}

impl<T> Consumer<T> {
    /// The index of the oldest entry.
    #[inline]
    pub fn tail(&self) -> u32 {
        self.tail
    }

    /// Looks for new entries, and returns how many there are in all.
    #[inline]
    pub fn refresh(&mut self) -> u32 {
        self.head = self.shared.head.load(Ordering::Acquire);
        self.head.wrapping_sub(self.tail)
    }

    /// Whether the entries from `index` on filled it at the last look.
    #[inline]
    pub fn is_full_from(&self, index: u32) -> bool {
        self.head.wrapping_sub(index) >= self.capacity
    }

    /// Whether there is an entry at `index`, looking for new ones only if need be.
    #[inline]
    pub fn reaches(&mut self, index: u32) -> bool {
        let offset = index.wrapping_sub(self.tail);
        offset < self.head.wrapping_sub(self.tail) || offset < self.refresh()
    }

    /// The entry at `index` and its spare bytes, if it was there at the last look.
    #[inline]
    pub fn get(&self, index: u32) -> Option<(&T, &[u8])> {
        (index.wrapping_sub(self.tail) < self.head.wrapping_sub(self.tail)).then(|| {
            let (entry, spare) = self.shared.slot(index);
            // SAFETY: the slot is published and not released, and releasing it needs `&mut self`.
            unsafe { (&*entry, (*spare).as_bytes()) }
        })
    }

    /// Drops the oldest entry, and [releases](Self::release) its slot.
    pub fn discard_oldest(&mut self)
    where
        T: Default,
    {
        assert_ne!(self.tail, self.head, "discarded an entry that was never seen");
        // SAFETY: the slot is published and not released, and `&mut self` ends every borrow of it.
        unsafe { *self.shared.slot(self.tail).0 = T::default() };
        self.release();
    }

    /// Gives the oldest entry's slot back to the producer. The entry lives until it is overwritten.
    #[inline]
    pub fn release(&mut self) {
        self.release_to(self.tail.wrapping_add(1));
    }

    /// The same for all entries before `index`.
    #[inline]
    pub fn release_to(&mut self, index: u32) {
        assert!(
            index.wrapping_sub(self.tail) <= self.head.wrapping_sub(self.tail),
            "released an entry that was never seen"
        );
        self.tail = index;
        self.shared.tail.store(self.tail, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn matches_a_model_across_the_index_wrap() {
        for capacity in [0, 1, 5, 8] {
            let mut random = fastrand::Rng::with_seed(capacity.into());
            let (mut producer, mut consumer) = ring_from::<u64>(u32::MAX - 20, capacity, 8);
            let (mut staged, mut published) = (Vec::new(), VecDeque::new());
            for value in 0..2000u64 {
                match random.u8(0..8) {
                    0..3 => {
                        let fits = staged.len() + published.len() < capacity as usize;
                        let spare =
                            producer.stage(value).map(|spare| spare.copy_from_slice(&(!value).to_ne_bytes()));
                        assert_eq!(spare.is_some(), fits);
                        staged.extend(fits.then_some(value));
                    }
                    3 | 4 => {
                        assert_eq!(producer.publish() as usize, staged.len());
                        published.extend(staged.drain(..));
                    }
                    5 => {
                        producer.discard();
                        staged.clear();
                    }
                    _ => {
                        assert_eq!(consumer.refresh() as usize, published.len());
                        if let Some(oldest) = published.pop_front() {
                            assert_eq!(
                                consumer.get(consumer.tail()),
                                Some((&oldest, &(!oldest).to_ne_bytes()[..]))
                            );
                            consumer.release();
                        }
                        assert_eq!(consumer.get(consumer.tail().wrapping_add(published.len() as u32)), None);
                    }
                }
            }
        }
    }
}
