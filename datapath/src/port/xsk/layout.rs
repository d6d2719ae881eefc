//! How many chunks each queue gets.
//!
//! Only a worker's first queue transmits. In zero-copy mode the NIC receives all of the host's traffic into the
//! chunks, and asks for wake-ups while its ring is not full. So a queue then has more chunks than that ring, and a
//! receive ring too short to take them all: a process that stalls still leaves the NIC half of its own.

pub(super) use crate::port::arena::{CHUNK_BYTES, SEGMENT_BYTES};

/// What is locked by default, unless the queues need less, or more for a window each.
const USUAL_BYTES: usize = 64 << 20;
/// The most that one queue pair has in flight.
const WINDOW_FRAMES: u32 = 256;
/// The least and the most chunks that frames can wait in, and that a queue transmits from.
const WAITING: [u32; 2] = [128, 2048];
const TRANSMIT: [u32; 2] = [64, 512];
/// What a worker holds of a batch, and the least that it may lend to others.
const BATCH_CHUNKS: u32 = 128;
const LOAN_CHUNKS: u32 = 64;

/// What the chunks are for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub queues: usize,
    /// How many of them transmit.
    pub senders: usize,
    /// The buffers that the NIC keeps for each, in zero-copy mode, and otherwise zero.
    pub nic_ring: u32,
    /// What the longest frame on the link takes.
    pub frame_chunks: u32,
}

impl Demand {
    /// With no budget given, and at most so much that can be locked.
    pub fn usual_budget(self, lockable_bytes: usize) -> usize {
        let window = WINDOW_FRAMES * self.frame_chunks;
        let usual = self.bytes(self.sized(window, TRANSMIT[1])).max(USUAL_BYTES);
        // Under a limit, something is left for the user's next device.
        let (ample, modest) = (self.sized(WAITING[1], TRANSMIT[1]), self.sized(window, window));
        if usual.min(self.bytes(ample)) <= lockable_bytes {
            usual.min(lockable_bytes)
        } else {
            self.bytes(modest).min(lockable_bytes)
        }
    }

    pub fn least_bytes(self) -> usize {
        self.bytes(self.sized(WAITING[0], TRANSMIT[0]))
    }

    /// `None` if the budget is below [the least](Self::least_bytes).
    pub fn fit(self, budget_bytes: usize) -> Option<Layout> {
        let chunks = budget_bytes.checked_sub(self.least_bytes()).map(|_| budget_bytes / CHUNK_BYTES)?;
        let left_by = |waiting| {
            chunks.saturating_sub(self.queues * self.receive_chunks(waiting) as usize) / self.senders
        };
        let even = (chunks / (self.queues + self.senders)).min(left_by(WAITING[0]));
        let transmit =
            even.max(left_by(WINDOW_FRAMES * self.frame_chunks)).clamp(TRANSMIT[0] as _, TRANSMIT[1] as _);
        let receive =
            ((chunks - self.senders * transmit) / self.queues).min(self.receive_chunks(WAITING[1]) as _);
        Some(Layout {
            receive_chunks: receive as u32,
            transmit_chunks: transmit as u32,
            nic_ring: self.nic_ring,
        })
    }

    pub fn bytes(self, layout: Layout) -> usize {
        (self.queues * layout.receive_chunks as usize + self.senders * layout.transmit_chunks as usize)
            * CHUNK_BYTES
    }

    fn sized(self, waiting: u32, transmit_chunks: u32) -> Layout {
        Layout { receive_chunks: self.receive_chunks(waiting), transmit_chunks, nic_ring: self.nic_ring }
    }

    fn receive_chunks(self, waiting: u32) -> u32 {
        match self.nic_ring {
            0 => waiting,
            ring => ring.max(ring / 2 + BATCH_CHUNKS + waiting) + LOAN_CHUNKS,
        }
    }
}

/// One queue's chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub receive_chunks: u32,
    pub transmit_chunks: u32,
    pub nic_ring: u32,
}

impl Layout {
    /// The same for a queue that does not transmit.
    pub fn without_transmit(self) -> Self {
        Self { transmit_chunks: 0, ..self }
    }

    pub fn chunks(self) -> u32 {
        self.receive_chunks + self.transmit_chunks
    }

    /// How many chunks can wait on the receive ring.
    pub fn waiting_chunks(self) -> u32 {
        if self.nic_ring == 0 {
            self.receive_chunks
        } else {
            1 << (self.spare_chunks() - LOAN_CHUNKS).ilog2()
        }
    }

    /// How many frames may be on loan, each with up to two chunks.
    pub fn loans(self) -> u32 {
        if self.nic_ring == 0 {
            self.receive_chunks / 4
        } else {
            (self.spare_chunks() - self.waiting_chunks()) / 2
        }
    }

    fn spare_chunks(self) -> u32 {
        self.receive_chunks - self.nic_ring / 2 - BATCH_CHUNKS
    }

    pub fn receive_ring_slots(self) -> u32 {
        self.waiting_chunks().next_power_of_two()
    }

    /// The kernel tells of the slots that it has emptied only after it has delivered their frames.
    pub fn fill_ring_slots(self) -> u32 {
        2 * self.receive_chunks.next_power_of_two()
    }

    /// Of the completion ring too.
    pub fn transmit_ring_slots(self) -> u32 {
        self.transmit_chunks.next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demands() -> impl Iterator<Item = Demand> {
        let shapes = (1..=256).flat_map(|queues| [1, queues.min(3), queues].map(|senders| (queues, senders)));
        shapes.flat_map(|(queues, senders)| {
            let kinds = [(0, 1), (0, 2), (256, 1), (512, 2), (1024, 1), (2048, 2), (8160, 2)];
            kinds.map(|(nic_ring, frame_chunks)| Demand { queues, senders, nic_ring, frame_chunks })
        })
    }

    #[test]
    fn by_default_every_queue_holds_a_window_and_fills_the_nics_ring() {
        for demand in demands() {
            let layout = demand.fit(demand.usual_budget(usize::MAX)).unwrap();
            assert!(layout.waiting_chunks() >= 256 * demand.frame_chunks, "{demand:?} {layout:?}");
            assert!(
                layout.transmit_chunks == 512 && layout.receive_chunks > demand.nic_ring,
                "{demand:?} {layout:?}"
            );
        }
    }

    #[test]
    fn any_budget_from_the_least_on_is_kept_to_and_leaves_the_nic_half_its_ring() {
        let mut random = fastrand::Rng::with_seed(1);
        for demand in demands() {
            let least = demand.least_bytes();
            assert_eq!(demand.fit(least - 1), None);
            for budget in [least, least + random.usize(..least), random.usize(least..1 << 40)] {
                let layout = demand.fit(budget).unwrap();
                let held = layout.waiting_chunks() + BATCH_CHUNKS + 2 * layout.loans();
                assert!(
                    demand.bytes(layout) <= budget && layout.waiting_chunks() >= 128 && layout.loans() >= 32
                );
                assert!(demand.nic_ring == 0 || layout.receive_chunks - held >= demand.nic_ring / 2);
            }
        }
    }

    #[test]
    fn two_devices_with_one_queue_fit_the_usual_limit_with_a_window_each() {
        let demand = Demand { queues: 1, senders: 1, nic_ring: 0, frame_chunks: 2 };
        let layout = demand.fit(demand.usual_budget(8 << 20)).unwrap();
        assert_eq!(
            (demand.bytes(layout), layout.waiting_chunks(), layout.transmit_chunks),
            (4 << 20, 512, 512)
        );
    }
}
