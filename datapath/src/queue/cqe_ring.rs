//! A completion queue's memory. It drops none of its entries, since only the queue knows which are there.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;

use super::completion::{Completion, CompletionKind};
use crate::wire::Qpn;

#[repr(align(64))]
struct Slot(UnsafeCell<ManuallyDrop<Completion>>);

pub(super) struct CqeRing {
    slots: Box<[Slot]>,
    pub capacity: u32,
}

impl CqeRing {
    /// Every slot is written, so that no packet waits for a page.
    pub fn new(capacity: u32) -> Self {
        let blank = || ManuallyDrop::new(Completion::success(0, CompletionKind::Receive, Qpn::default(), 0));
        Self { slots: (0..capacity.next_power_of_two()).map(|_| Slot(blank().into())).collect(), capacity }
    }

    #[inline]
    pub fn slot(&self, index: u32) -> *mut Completion {
        self.slots[index as usize & (self.slots.len() - 1)].0.get().cast()
    }
}
