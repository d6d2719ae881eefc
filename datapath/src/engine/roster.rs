//! A worker's queue pairs, and whose turn it is.
//!
//! An idle queue pair is on no list and costs nothing. Busy ones take turns of a few packets. All of
//! them share one allowance of packets in flight, since together they must not overrun a peer's
//! ring, and those that find it used up wait in line for it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Doorbell;
use super::migration::Streak;
use super::numbering::{SLOTS, Slot, slot_of};
use super::timers::Timers;
use crate::pages::{LockError, PageLock};
use crate::time::Instant;
use crate::transport::{Backlog, Context, Outlet, QueuePair};
use crate::wire::Qpn;

/// Half of the longest frames that a default receive ring holds.
const MAX_PACKETS_IN_FLIGHT: u32 = 512;
const TURN_PACKETS: u32 = 16;

/// A queue pair, with what its worker knows of it.
pub(super) struct Resident {
    pub queue_pair: QueuePair,
    pub streak: Streak,
    doorbell: Arc<Doorbell>,
    /// Its part of the roster's `in_flight`.
    counted: u32,
}

impl Resident {
    pub fn new(queue_pair: QueuePair, doorbell: Arc<Doorbell>) -> Box<Self> {
        Box::new(Self { queue_pair, streak: Streak::default(), doorbell, counted: 0 })
    }
}

/// Slots in order of arrival, each at most once.
struct Line {
    slots: VecDeque<Slot>,
    present: Box<[bool]>,
}

impl Line {
    fn new() -> Self {
        Self { slots: VecDeque::with_capacity(SLOTS), present: vec![false; SLOTS].into() }
    }

    #[inline]
    fn join(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.present[usize::from(slot)], true) {
            self.slots.push_back(slot);
        }
    }

    #[inline]
    fn next(&mut self) -> Option<Slot> {
        let slot = self.slots.pop_front()?;
        self.present[usize::from(slot)] = false;
        if self.slots.is_empty() {
            // Back to the start of the buffer, so that a short line stays in one cache line.
            self.slots.clear();
        }
        Some(slot)
    }
}

pub(super) struct Roster {
    residents: Box<[Option<Box<Resident>>]>,
    ready: Line,
    waiting_for_room: Line,
    timers: Timers,
    in_flight: u32,
}

impl Roster {
    pub fn new() -> Self {
        Self {
            residents: (0..SLOTS).map(|_| None).collect(),
            ready: Line::new(),
            waiting_for_room: Line::new(),
            timers: Timers::new(),
            in_flight: 0,
        }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        for line in [&self.ready, &self.waiting_for_room] {
            lock.add_deque(&line.slots)?;
            lock.add(&line.present)?;
        }
        lock.add(&self.residents)?;
        self.timers.lock_pages(lock)
    }

    pub fn admit(&mut self, mut resident: Box<Resident>) {
        let slot = slot_of(resident.queue_pair.number());
        resident.counted = 0;
        self.residents[usize::from(slot)] = Some(resident);
        self.answer_doorbell(slot);
    }

    /// The slot may linger in a line or the heap, where it is skipped.
    pub fn remove(&mut self, number: Qpn) -> Option<Box<Resident>> {
        let resident =
            self.residents[usize::from(slot_of(number))].take_if(|it| it.queue_pair.number() == number)?;
        self.in_flight -= resident.counted;
        Some(resident)
    }

    /// The queue pair, if it lives here. It gets a turn, since whatever is done to it may need one.
    #[inline]
    pub fn touch(&mut self, number: Qpn) -> Option<&mut Resident> {
        let slot = slot_of(number);
        let resident =
            self.residents[usize::from(slot)].as_deref_mut().filter(|it| it.queue_pair.number() == number)?;
        self.ready.join(slot);
        Some(resident)
    }

    pub fn numbers(&self) -> Vec<Qpn> {
        self.residents.iter().flatten().map(|resident| resident.queue_pair.number()).collect()
    }

    /// Returns whether the slot's queue pair lives here.
    #[inline]
    pub fn answer_doorbell(&mut self, slot: Slot) -> bool {
        let Some(resident) = &self.residents[usize::from(slot)] else { return false };
        resident.doorbell.lower();
        self.ready.join(slot);
        true
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.timers.earliest()
    }

    #[inline]
    pub fn packets_in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.slots.is_empty() || self.has_room() && !self.waiting_for_room.slots.is_empty()
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.in_flight + TURN_PACKETS <= MAX_PACKETS_IN_FLIGHT
    }

    #[inline]
    pub fn fire_timers(&mut self, cx: &mut Context) {
        while let Some(slot) = self.timers.pop_due(cx.now) {
            if let Some(resident) = &mut self.residents[usize::from(slot)] {
                resident.queue_pair.handle_timeout(cx);
                self.ready.join(slot);
            }
        }
    }

    /// Gives turns until about `limit` packets have left or nobody can send. Returns how many left.
    #[inline]
    pub fn transmit(&mut self, cx: &mut Context, outlet: &mut impl Outlet, limit: u32) -> u32 {
        let mut sent = 0;
        loop {
            let mut again = false;
            for _ in 0..self.waiting_for_room.slots.len() {
                let Some(slot) =
                    (self.has_room() && sent < limit / 2).then(|| self.waiting_for_room.next()).flatten()
                else {
                    break;
                };
                if self.turn(slot, cx, outlet, true, &mut sent) == Backlog::Soon {
                    break;
                }
            }
            for _ in 0..self.ready.slots.len() {
                let Some(slot) = (sent < limit).then(|| self.ready.next()).flatten() else { break };
                // Room that comes free belongs to those who have been waiting for it.
                let entitled = self.waiting_for_room.slots.is_empty();
                again |= self.turn(slot, cx, outlet, entitled, &mut sent) == Backlog::More;
            }
            if !again || sent >= limit {
                return sent;
            }
        }
    }

    #[inline]
    fn turn(
        &mut self,
        slot: Slot,
        cx: &mut Context,
        outlet: &mut impl Outlet,
        entitled: bool,
        sent: &mut u32,
    ) -> Backlog {
        let Some(resident) = &mut self.residents[usize::from(slot)] else { return Backlog::None };
        let (queue_pair, others) = (&mut resident.queue_pair, self.in_flight - resident.counted);
        let room = if entitled {
            MAX_PACKETS_IN_FLIGHT.saturating_sub(others + queue_pair.packets_in_flight())
        } else {
            0
        };
        let (packets, backlog) = queue_pair.transmit(cx, outlet, TURN_PACKETS, room);
        resident.counted = queue_pair.packets_in_flight();
        self.in_flight = others + resident.counted;
        self.timers.arm(slot, queue_pair.next_deadline());
        match backlog {
            Backlog::None => {}
            Backlog::Room => self.waiting_for_room.join(slot),
            Backlog::Soon | Backlog::More => self.ready.join(slot),
        }
        *sent += packets;
        backlog
    }
}
