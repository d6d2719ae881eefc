//! Queue pair numbers: the device's block in the top byte, and a slot in the rest.

use std::collections::VecDeque;

use crate::limits::MAX_QUEUE_PAIRS;
use crate::wire::Qpn;

/// A queue pair's place in a device's tables.
pub(super) type Slot = u16;

/// The model check makes a device thousands of times over, and needs few.
pub(super) const SLOTS: usize = if cfg!(loom) { 32 } else { 1 << Slot::BITS };
const FIRST_SLOT: u32 = (1 << Slot::BITS) - MAX_QUEUE_PAIRS;

#[inline]
pub(super) fn slot_of(number: Qpn) -> Slot {
    number.get() as Slot
}

/// A table that a slot indexes with no bounds check.
pub(super) fn by_slot<T>(entry: impl FnMut() -> T) -> Box<[T; SLOTS]> {
    let table: Box<[T]> = std::iter::repeat_with(entry).take(SLOTS).collect();
    table.try_into().ok().expect("it has that many")
}

/// Every slot is used once before any is used again, and then the longest free, so that a packet
/// for a dead queue pair finds no successor.
pub(super) struct Numbers {
    block: u32,
    unused: std::ops::Range<u32>,
    freed: VecDeque<Slot>,
    issued: usize,
}

impl Numbers {
    pub fn new(block: u8) -> Self {
        Self {
            block: u32::from(block) << Slot::BITS,
            unused: FIRST_SLOT..SLOTS as u32,
            freed: VecDeque::with_capacity(SLOTS),
            issued: 0,
        }
    }

    /// A number, and how many were issued before it.
    pub fn take(&mut self) -> Option<(Qpn, usize)> {
        let slot = self.unused.next().or_else(|| self.freed.pop_front().map(u32::from))?;
        self.issued += 1;
        Some((Qpn::new(self.block | slot), self.issued - 1))
    }

    pub fn give_back(&mut self, number: Qpn) {
        if number != Qpn::MANAGEMENT {
            self.freed.push_back(slot_of(number));
        }
    }
}
