//! How polling frees a send queue's slots.
//!
//! A CQE names its send queue by a serial number of the completion queue's, and not by address or QP number.
//! So one that outlives its queue pair finds either a counter that nobody reads, or none.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::primitives::atomic::{AtomicU32, Ordering};

/// The index in a send queue before which the slots are free again.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Polled(AtomicU32);

#[allow(missing_docs)]
impl Polled {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    #[inline]
    pub fn set(&self, index: u32) {
        self.0.store(index, Ordering::Release);
    }
}

/// The send queues that complete into one completion queue.
#[derive(Default)]
pub(super) struct SendQueues {
    each: FxHashMap<u32, Arc<Polled>>,
    last_serial: u32,
}

impl SendQueues {
    /// Returns its serial number, which is never zero.
    pub fn add(&mut self, polled: &Arc<Polled>) -> u32 {
        if self.each.len() == self.each.capacity() {
            self.each.retain(|_, polled| Arc::strong_count(polled) > 1);
            // So many more must come before the next sweep that it costs each of them little.
            self.each.reserve(self.each.len());
        }
        loop {
            self.last_serial = self.last_serial.wrapping_add(1);
            if self.last_serial != 0 && !self.each.contains_key(&self.last_serial) {
                self.each.insert(self.last_serial, Arc::clone(polled));
                return self.last_serial;
            }
        }
    }

    pub fn remove(&mut self, serial: u32) {
        self.each.remove(&serial);
    }

    #[inline]
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { all: self, serial: 0, polled: None }
    }
}

/// Stays with a send queue for as long as the CQEs do.
pub(super) struct Cursor<'a> {
    all: &'a SendQueues,
    serial: u32,
    polled: Option<&'a Polled>,
}

impl Cursor<'_> {
    /// Frees the slots before `index`. A receive's serial number is zero.
    #[inline]
    pub fn free(&mut self, (serial, index): (u32, u32)) {
        if serial != 0 {
            if serial != self.serial {
                (self.serial, self.polled) = (serial, self.all.each.get(&serial).map(Arc::as_ref));
            }
            self.polled.inspect(|polled| polled.set(index));
        }
    }
}
