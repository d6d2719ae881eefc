//! A completion queue's memory. It drops none of its entries, since only the queue knows which are there.

use std::cell::UnsafeCell;

use super::completion::Completion;

const SLOT_BYTES: usize = size_of::<Completion>();

pub(super) struct CqeRing {
    /// The slots start at the first cache line in it. Asking malloc for that alignment leaves holes, in which
    /// the rings of later resizes do not fit.
    words: Box<[UnsafeCell<u64>]>,
    offset_bytes: usize,
    mask: u32,
    pub capacity: u32,
    /// Shows loom each reach for a slot, as a write.
    #[cfg(loom)]
    accesses: Box<[crate::model::Memory]>,
}

impl CqeRing {
    pub fn new(capacity: u32) -> Self {
        let slots = capacity.next_power_of_two();
        // Unlike zeros, these are written now, so that no packet waits for a page.
        let words: Box<[_]> =
            (0..(slots as usize + 1) * SLOT_BYTES / 8).map(|_| UnsafeCell::new(u64::MAX)).collect();
        Self {
            offset_bytes: words.as_ptr().addr().wrapping_neg() % SLOT_BYTES,
            words,
            mask: slots - 1,
            capacity,
            #[cfg(loom)]
            accesses: (0..slots).map(|_| Default::default()).collect(),
        }
    }

    #[inline]
    pub fn slot(&self, index: u32) -> *mut Completion {
        #[cfg(loom)]
        self.accesses[(index & self.mask) as usize].write(0);
        let first = UnsafeCell::raw_get(self.words.as_ptr()).wrapping_byte_add(self.offset_bytes);
        first.cast::<Completion>().wrapping_add((index & self.mask) as usize)
    }
}
