//! One round of traffic at one message size, and how its messages are numbered.

use std::time::{Duration, Instant};

use crate::exchange::Peer;
use crate::layout::Layout;
use crate::tuning::Tuning;
use crate::workload::{Role, Workload};

/// The terms of one round, as one end sees them.
#[derive(Clone, Copy)]
pub struct Round {
    pub number: u8,
    pub message_bytes: usize,
    pub workload: Workload,
    pub tuning: Tuning,
    pub layout: Layout,
    pub role: Role,
    pub peer: Peer,
}

impl Round {
    const LABEL_SEQUENCE_MASK: u32 = (1 << 24) - 1;

    /// Where messages may be lost, they name their round and number in their immediate data.
    pub fn label(&self, sequence: u64) -> Option<u32> {
        (!self.workload.is_reliable() && self.peer == Peer::Xroce)
            .then_some(u32::from(self.number) << 24 | sequence as u32 & Self::LABEL_SEQUENCE_MASK)
    }

    /// The number of an arriving message when `next` was expected, or `None` for a straggler that had
    /// been given up.
    pub fn sequence(&self, label: Option<u32>, next: u64) -> Option<u64> {
        let Some(label) = label.filter(|_| self.peer == Peer::Xroce) else { return Some(next) };
        let skipped = label.wrapping_sub(next as u32) & Self::LABEL_SEQUENCE_MASK;
        (label >> 24 == u32::from(self.number) && skipped <= Self::LABEL_SEQUENCE_MASK / 2)
            .then_some(next + u64::from(skipped))
    }

    /// How long an unreliable message is awaited before it counts as lost.
    pub fn grace(&self) -> Duration {
        Duration::from_millis(100) + Duration::from_nanos(100 * self.message_bytes as u64)
    }

    pub fn deadline(&self, start: Instant) -> Option<Instant> {
        self.workload.length.duration().map(|duration| start + duration)
    }
}
