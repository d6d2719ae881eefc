//! How the memory budget is divided into chunks, and the chunks among the queues.

use std::ops::Range;

use super::XskError;
use crate::port::MAX_FRAME_BYTES;

/// The largest chunk that every kernel takes.
pub(super) const CHUNK_BYTES: usize = 4096;
/// What the kernel keeps in front of a received frame. xsk-rs starts sent frames there too.
pub(super) const HEADROOM_BYTES: usize = 256;
/// The part of a chunk that holds a frame.
pub(super) const SEGMENT_BYTES: usize = CHUNK_BYTES - HEADROOM_BYTES;

const _: () = assert!(MAX_FRAME_BYTES <= 2 * SEGMENT_BYTES);

const MIN_QUEUE_CHUNKS: usize = 256;
/// 2048 to receive and 512 to transmit.
const MAX_QUEUE_CHUNKS: usize = 2560;

/// One queue's share of the UMEM. Every queue has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) receive_chunks: u32,
    pub(super) transmit_chunks: u32,
}

impl Layout {
    pub(super) fn within(budget_bytes: usize, queues: usize) -> Result<Self, XskError> {
        let chunks = (budget_bytes / CHUNK_BYTES / queues).min(MAX_QUEUE_CHUNKS);
        if chunks < MIN_QUEUE_CHUNKS {
            let needed_mib = (queues * MIN_QUEUE_CHUNKS * CHUNK_BYTES).div_ceil(1 << 20);
            return Err(XskError::BudgetTooSmall { budget_bytes, queues, needed_mib });
        }
        let transmit_chunks = (chunks as u32 / 5).max(64);
        Ok(Self { receive_chunks: chunks as u32 - transmit_chunks, transmit_chunks })
    }

    pub(super) fn chunks(self) -> u32 {
        self.receive_chunks + self.transmit_chunks
    }

    /// The receive and the transmit chunks of the port at `position`.
    pub(super) fn share(self, position: usize) -> (Range<u32>, Range<u32>) {
        let start = position as u32 * self.chunks();
        let middle = start + self.receive_chunks;
        (start..middle, middle..start + self.chunks())
    }

    pub(super) fn receive_ring_slots(self) -> u32 {
        self.receive_chunks.next_power_of_two()
    }

    /// The kernel tells of the slots that it has emptied only after it has delivered their frames.
    pub(super) fn fill_ring_slots(self) -> u32 {
        2 * self.receive_ring_slots()
    }

    /// Of the completion ring too.
    pub(super) fn transmit_ring_slots(self) -> u32 {
        self.transmit_chunks.next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_disjoint_and_within_the_budget() {
        for queues in 1..=64 {
            let layout = Layout::within(64 << 20, queues).unwrap();
            let mut next = 0;
            for (receive, transmit) in (0..queues).map(|position| layout.share(position)) {
                assert_eq!((receive.start, receive.end), (next, transmit.start));
                next = transmit.end;
            }
            assert!(next as usize * CHUNK_BYTES <= 64 << 20);
            assert_eq!(layout.receive_chunks == 2048, queues <= 6);
        }
    }

    #[test]
    fn a_budget_that_is_too_small_names_one_that_works() {
        let Err(XskError::BudgetTooSmall { needed_mib, .. }) = Layout::within(64 << 20, 65) else {
            panic!("65 queues fitted in 64 MiB");
        };
        assert_eq!(needed_mib, 65);
        assert!(Layout::within(needed_mib << 20, 65).is_ok());
    }
}
