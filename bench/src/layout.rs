//! Where each message lives in an end's one memory region.
//!
//! The region holds this end's own buffers, then the area that its peer reaches. Normally all messages
//! share one buffer in each, as in perftest. Under `--verify` each queue pair has a ring of slots in each,
//! so that a message stays in place until it has been checked. Both ends work out the same ring from
//! the workload alone.

use xroce::GRH_BYTES;

use crate::workload::{Connection, Role, Workload};

pub const CACHE_LINE_BYTES: usize = 64;
const ALIGNMENT_BYTES: usize = 4096;
const RING_BUDGET_BYTES: usize = 32 << 20;
const MAX_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Slots in each ring: a power of two.
    pub slots: u64,
    pub slot_bytes: usize,
    /// Bytes ahead of the payload in a receive buffer.
    pub headroom_bytes: usize,
    /// Zero when all queue pairs share a buffer.
    ring_bytes: usize,
    /// Unused bytes at the start, up to a page boundary.
    padding_bytes: usize,
    own_bytes: usize,
    served_bytes: usize,
}

impl Layout {
    /// `page_bytes` is the agreed page size: perftest spreads small messages over that much.
    pub fn new(workload: &Workload, role: Role, largest_bytes: usize, page_bytes: usize) -> Self {
        let headroom_bytes = if workload.connection == Connection::Ud { GRH_BYTES } else { 0 };
        let slot_bytes = (headroom_bytes + largest_bytes).next_multiple_of(CACHE_LINE_BYTES);
        let (slots, ring_bytes) = if workload.verify {
            let slots =
                1 << (RING_BUDGET_BYTES / workload.queue_pairs / slot_bytes).clamp(1, MAX_SLOTS).ilog2();
            (slots, slots * slot_bytes)
        } else {
            (1, 0)
        };
        let area_bytes = (ring_bytes * workload.queue_pairs).max(slot_bytes).next_multiple_of(page_bytes);
        Self {
            slots: slots as u64,
            slot_bytes,
            headroom_bytes,
            ring_bytes,
            padding_bytes: 0,
            own_bytes: if workload.requests(role) { area_bytes } else { 0 },
            served_bytes: if workload.serves(role) { area_bytes } else { 0 },
        }
    }

    /// The size of a region that holds this layout wherever it lies.
    pub fn region_bytes(&self) -> usize {
        ALIGNMENT_BYTES + self.own_bytes + self.served_bytes
    }

    /// The same layout with its buffers aligned, for a region at `address`.
    pub fn aligned(self, address: usize) -> Self {
        Self { padding_bytes: address.next_multiple_of(ALIGNMENT_BYTES) - address, ..self }
    }

    /// How far into its ring a message lies.
    pub fn in_ring(&self, sequence: u64) -> usize {
        (sequence & (self.slots - 1)) as usize * self.slot_bytes
    }

    /// The offset of the buffer that a request of this end names.
    pub fn own(&self, qp: usize, sequence: u64) -> usize {
        self.padding_bytes + qp * self.ring_bytes + self.in_ring(sequence)
    }

    /// The offset of the buffer that a request of the peer reaches.
    pub fn served(&self, qp: usize, sequence: u64) -> usize {
        self.own_bytes + self.own(qp, sequence)
    }
}
