//! A heap with at most one deadline for each queue pair.
//!
//! Deadlines move later with every ACK, so they are left to fire early and be set again. Only a
//! deadline that moves earlier costs any work.

use super::numbering::{SLOTS, Slot, by_slot};
use crate::pages::{LockError, PageLock};
use crate::time::Instant;

pub(super) struct Timers {
    heap: Vec<(Instant, Slot)>,
    /// Each slot's place in the heap plus one, or zero.
    places: Box<[u32; SLOTS]>,
}

impl Timers {
    pub fn new() -> Self {
        Self { heap: Vec::with_capacity(SLOTS), places: by_slot(u32::default) }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add_vec(&self.heap)?;
        lock.add(&*self.places)
    }

    #[inline]
    pub fn earliest(&self) -> Instant {
        self.heap.first().map_or(Instant::NEVER, |&(at, _)| at)
    }

    /// Makes sure that the slot fires at `at` or before.
    #[inline]
    pub fn arm(&mut self, slot: Slot, at: Instant) {
        let place = self.places[usize::from(slot)] as usize;
        if at < self.heap.get(place.wrapping_sub(1)).map_or(Instant::NEVER, |&(at, _)| at) {
            self.advance(slot, at, place.checked_sub(1));
        }
    }

    #[inline(never)]
    fn advance(&mut self, slot: Slot, at: Instant, place: Option<usize>) {
        let mut place = place.unwrap_or_else(|| {
            self.heap.push((at, slot));
            self.heap.len() - 1
        });
        while place > 0 && self.heap[(place - 1) / 2].0 > at {
            self.put(place, self.heap[(place - 1) / 2]);
            place = (place - 1) / 2;
        }
        self.put(place, (at, slot));
    }

    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<Slot> {
        let &(_, due) = self.heap.first().filter(|(at, _)| *at <= now)?;
        self.places[usize::from(due)] = 0;
        let last = self.heap.pop()?;
        if !self.heap.is_empty() {
            let mut place = 0;
            while let Some(child) =
                (2 * place + 1..self.heap.len().min(2 * place + 3)).min_by_key(|&child| self.heap[child].0)
                && self.heap[child].0 < last.0
            {
                self.put(place, self.heap[child]);
                place = child;
            }
            self.put(place, last);
        }
        Some(due)
    }

    fn put(&mut self, place: usize, timer: (Instant, Slot)) {
        self.heap[place] = timer;
        self.places[usize::from(timer.1)] = place as u32 + 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn each_slot_fires_once_at_its_earliest_deadline() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut timers, mut model) = (Timers::new(), HashMap::<Slot, Instant>::new());
        for now in 0..5000 {
            let (slot, at) = (random.u16(0..200), Instant(now + random.u64(0..500)));
            timers.arm(slot, at);
            model.entry(slot).and_modify(|known| *known = at.min(*known)).or_insert(at);
            while let Some(slot) = timers.pop_due(Instant(now)) {
                assert_eq!(model.remove(&slot), Some(Instant(now)));
            }
            assert_eq!(timers.earliest(), model.values().copied().min().unwrap_or(Instant::NEVER));
        }
    }
}
