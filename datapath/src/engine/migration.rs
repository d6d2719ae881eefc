//! Moving a connected queue pair to the worker where its data arrives, with nothing reordered.
//!
//! 1. Its home sees a long streak of packets handed over by one worker, and *offers* it.
//! 2. That worker stops handing over, holds what arrives, and says that it is *ready*. This mail
//!    queues behind every frame that it handed over before.
//! 3. The home, having taken those frames, sends the queue pair, and the held frames follow them.

use std::collections::VecDeque;

use super::mailbox::{HeldPacket, Mail, Switchboard};
use super::scheduler::Scheduled;
use super::worker::Dispatcher;
use crate::pages::{LockError, PageLock};
use crate::wire::Qpn;

const FIRST_STREAK_PACKETS: u32 = 128;
const HELD_FRAMES: usize = 1024;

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
}

/// The one queue pair that a worker is waiting for, and its frames meanwhile.
pub(super) struct Adoption {
    awaited: Option<Qpn>,
    held: VecDeque<HeldPacket>,
}

impl Adoption {
    pub fn new() -> Self {
        Self { awaited: None, held: VecDeque::with_capacity(HELD_FRAMES) }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add_deque(&self.held)
    }

    pub fn awaits(&self, number: Qpn) -> bool {
        self.awaited == Some(number)
    }

    /// Returns whether there was room.
    pub fn hold(&mut self, packet: HeldPacket, board: &Switchboard) -> bool {
        let fits = self.held.len() < HELD_FRAMES;
        if fits {
            self.held.push_back(packet)
        } else {
            board.recycle(packet)
        }
        fits
    }
}

impl Dispatcher {
    #[cold]
    pub fn offer(&self, number: Qpn, worker: u8) {
        self.board.send(worker.into(), Mail::Offer { number, from: self.id as u8 });
    }

    /// An offer that is passed over comes again after another streak.
    pub fn consider_offer(&mut self, number: Qpn, home: u8) {
        if self.adoption.awaited.is_none() && self.scheduler.touch(number).is_none() {
            self.adoption.awaited = Some(number);
            self.board.send(home.into(), Mail::Ready { number, from: self.id as u8 });
        }
    }

    /// The queue pair may have been destroyed since the offer, and the other worker must hear that too.
    pub fn release_to(&mut self, number: Qpn, worker: u8) {
        let scheduled = self.scheduler.remove(number);
        if scheduled.is_some() {
            self.board.set_home(number, worker.into());
        }
        self.board.send(worker.into(), Mail::Arrival(scheduled));
    }

    pub fn welcome(&mut self, scheduled: Option<Box<Scheduled>>) {
        if let Some(mut scheduled) = scheduled {
            scheduled.streak.moves = (scheduled.streak.moves + 1).min(16);
            self.scheduler.admit(scheduled);
            self.cx.counters.moved_queue_pairs += 1;
        }
        let Some(number) = self.adoption.awaited.take() else { return };
        while let Some(packet) = self.adoption.held.pop_front() {
            self.take_held(number, packet, Some(self.id as u8));
        }
    }
}
