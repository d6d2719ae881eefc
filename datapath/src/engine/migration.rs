//! Moving a connected queue pair to the worker where its data arrives, with nothing reordered.
//!
//! 1. Its home sees a long streak of packets handed over by one worker, and *offers* it.
//! 2. That worker stops handing over, holds what arrives, and says that it is *ready*. This mail
//!    queues behind every packet that it handed over before.
//! 3. The home, having taken those packets, sends the queue pair, and the held packets follow them.

use std::collections::VecDeque;

use super::held::HeldPacket;
use crate::pages::{LockError, PageLock};
use crate::wire::Qpn;

const FIRST_STREAK_PACKETS: u32 = 128;
const HELD_PACKETS: usize = 1024;

/// Where a queue pair's data has been arriving.
#[derive(Default)]
pub(super) struct Streak {
    worker: u8,
    packets: u32,
    /// Each move doubles the streak that the next needs, so two ends that chase each other settle.
    moves: u8,
}

impl Streak {
    /// Returns whether it is time to offer the queue pair to `worker`.
    #[inline]
    pub fn note(&mut self, worker: u8, home: u8) -> bool {
        if std::mem::replace(&mut self.worker, worker) != worker || worker == home {
            self.packets = 0;
            return false;
        }
        self.packets += 1;
        let due = self.packets >= FIRST_STREAK_PACKETS << self.moves;
        if due {
            self.packets = 0;
        }
        due
    }

    pub fn note_move(&mut self) {
        self.moves = (self.moves + 1).min(16);
    }
}

/// The one queue pair that a worker is waiting for, and its packets meanwhile.
pub(super) struct Adoption {
    awaited: Option<Qpn>,
    held: VecDeque<HeldPacket>,
}

impl Adoption {
    pub fn new() -> Self {
        Self { awaited: None, held: VecDeque::with_capacity(HELD_PACKETS) }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add_deque(&self.held)
    }

    pub fn awaits(&self, number: Qpn) -> bool {
        self.awaited == Some(number)
    }

    /// Starts to wait for a queue pair, unless it waits for another. Returns whether it did.
    pub fn begin(&mut self, number: Qpn) -> bool {
        self.awaited.is_none() && self.awaited.replace(number).is_none()
    }

    /// Gives the packet back if there is no room.
    pub fn hold(&mut self, packet: HeldPacket) -> Result<(), HeldPacket> {
        if self.held.len() == HELD_PACKETS {
            return Err(packet);
        }
        self.held.push_back(packet);
        Ok(())
    }

    /// Stops waiting, and returns for whom.
    pub fn end(&mut self) -> Option<Qpn> {
        self.awaited.take()
    }

    pub fn next_held(&mut self) -> Option<HeldPacket> {
        self.held.pop_front()
    }
}
