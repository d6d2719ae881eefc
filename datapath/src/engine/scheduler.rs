//! A worker's queue pairs, and whose turn it is.
//!
//! An idle queue pair is on no list and costs nothing. Busy ones take turns of a few packets. Those
//! that find their path's window full wait in line for it, and room goes only to the head of that line.

use std::sync::Arc;

use super::doorbell::Doorbell;
use super::migration::Streak;
use super::numbering::{SLOTS, Slot, by_slot, slot_of};
use super::paths::{PathId, Paths};
use super::timers::Timers;
use crate::link::{Link, Run};
use crate::pages::{LockError, PageLock};
use crate::time::Instant;
use crate::transport::{Backlog, Context, LONE_TURN_PACKETS, QueuePair, Standing, TURN_PACKETS, Wait};
use crate::wire::Qpn;

/// A queue pair, with what its worker knows of it.
pub(super) struct Scheduled {
    pub queue_pair: QueuePair,
    pub streak: Streak,
    doorbell: Arc<Doorbell>,
    path: PathId,
    /// Its part of the packets in flight on its path.
    counted: u32,
}

impl Scheduled {
    pub fn new(queue_pair: QueuePair, doorbell: Arc<Doorbell>) -> Box<Self> {
        Box::new(Self {
            queue_pair,
            streak: Streak::default(),
            doorbell,
            path: PathId::default(),
            counted: 0,
        })
    }
}

/// Slots in order of arrival, each at most once.
struct ReadyList {
    /// A ring, which cannot fill since no queue pair has slot 0.
    slots: Box<[Slot; SLOTS]>,
    head: Slot,
    tail: Slot,
    present: Box<[bool; SLOTS]>,
}

impl ReadyList {
    fn new() -> Self {
        Self { slots: by_slot(Slot::default), head: 0, tail: 0, present: by_slot(bool::default) }
    }

    #[inline]
    fn len(&self) -> Slot {
        self.tail.wrapping_sub(self.head)
    }

    #[inline]
    fn join(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.present[usize::from(slot)], true) {
            self.slots[usize::from(self.tail)] = slot;
            self.tail = self.tail.wrapping_add(1);
        }
    }

    /// The list must not be empty.
    #[inline]
    fn next(&mut self) -> Slot {
        let slot = self.slots[usize::from(self.head)];
        self.present[usize::from(slot)] = false;
        // Back to the start of the buffer, so that a short list stays in one cache line.
        (self.head, self.tail) =
            if self.len() == 1 { (0, 0) } else { (self.head.wrapping_add(1), self.tail) };
        slot
    }
}

/// What came of a turn.
struct TurnOutcome {
    packets: u32,
    backlog: Backlog,
    wait: Wait,
    /// Who may now use the room on the same path.
    next_in_line: Option<Slot>,
}

pub(super) struct Scheduler {
    queue_pairs: Box<[Option<Box<Scheduled>>; SLOTS]>,
    ready: ReadyList,
    paths: Paths,
    timers: Timers,
}

#[inline]
fn find(queue_pairs: &mut [Option<Box<Scheduled>>; SLOTS], number: Qpn) -> Option<&mut Scheduled> {
    queue_pairs[usize::from(slot_of(number))].as_deref_mut().filter(|it| it.queue_pair.number() == number)
}

impl Scheduler {
    pub fn new() -> Self {
        Self {
            queue_pairs: by_slot(|| None),
            ready: ReadyList::new(),
            paths: Paths::new(),
            timers: Timers::new(),
        }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&*self.ready.slots)?;
        lock.add(&*self.ready.present)?;
        self.paths.lock_pages(lock)?;
        lock.add(&*self.queue_pairs)?;
        self.timers.lock_pages(lock)
    }

    pub fn admit(&mut self, mut scheduled: Box<Scheduled>) {
        let slot = slot_of(scheduled.queue_pair.number());
        (scheduled.path, scheduled.counted) = (self.paths.join(&scheduled.queue_pair), 0);
        self.queue_pairs[usize::from(slot)] = Some(scheduled);
        self.answer_doorbell(slot);
    }

    /// The slot may linger in the ready line or the heap, where it is skipped.
    pub fn remove(&mut self, number: Qpn) -> Option<Box<Scheduled>> {
        let scheduled =
            self.queue_pairs[usize::from(slot_of(number))].take_if(|it| it.queue_pair.number() == number)?;
        self.paths.state(scheduled.path).window.in_flight -= scheduled.counted;
        self.paths.leave(scheduled.path, slot_of(number));
        if let Some(next) = self.paths.next_to_send(scheduled.path) {
            self.ready.join(next);
        }
        Some(scheduled)
    }

    /// Moves a queue pair to another path, if its settings now name one.
    pub fn review_path(&mut self, number: Qpn) {
        if let Some(scheduled) = &self.queue_pairs[usize::from(slot_of(number))]
            && !self.paths.suits(scheduled.path, &scheduled.queue_pair)
            && let Some(scheduled) = self.remove(number)
        {
            self.admit(scheduled);
        }
    }

    /// The queue pair, if it lives here. It gets a turn, since whatever is done to it may need one.
    #[inline]
    pub fn touch(&mut self, number: Qpn) -> Option<&mut Scheduled> {
        let scheduled = find(&mut self.queue_pairs, number)?;
        self.ready.join(slot_of(number));
        Some(scheduled)
    }

    /// Gives a run to its queue pair, if that lives here. Returns it, and whether it took any request or data.
    #[inline]
    pub fn handle_run(&mut self, cx: &mut Context, run: &Run<'_>) -> Option<(&mut Scheduled, bool)> {
        let scheduled = find(&mut self.queue_pairs, run.to)?;
        let effect = scheduled.queue_pair.handle_run(cx, self.paths.state(scheduled.path), run);
        if effect.needs_turn {
            self.ready.join(slot_of(run.to));
        } else {
            self.timers.arm(slot_of(run.to), scheduled.queue_pair.next_deadline());
        }
        Some((scheduled, effect.took_data))
    }

    /// Whether the queue pair wants another turn.
    pub fn is_ready(&self, number: Qpn) -> bool {
        self.ready.present[usize::from(slot_of(number))]
    }

    pub fn numbers(&self) -> Vec<Qpn> {
        self.queue_pairs.iter().flatten().map(|scheduled| scheduled.queue_pair.number()).collect()
    }

    /// Returns whether the slot's queue pair lives here.
    #[inline]
    pub fn answer_doorbell(&mut self, slot: Slot) -> bool {
        let Some(scheduled) = &self.queue_pairs[usize::from(slot)] else { return false };
        scheduled.doorbell.lower();
        self.ready.join(slot);
        true
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.timers.earliest()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.ready.len() != 0
    }

    #[inline]
    pub fn fire_timers(&mut self, cx: &mut Context, link: &dyn Link) {
        if self.timers.earliest() <= cx.now {
            self.fire_due_timers(cx, link);
        }
    }

    #[inline(never)]
    fn fire_due_timers(&mut self, cx: &mut Context, link: &dyn Link) {
        while let Some(slot) = self.timers.pop_due(cx.now) {
            let Some(scheduled) = &mut self.queue_pairs[usize::from(slot)] else { continue };
            let (deadline, wait) = (scheduled.queue_pair.next_deadline(), scheduled.queue_pair.waits_for());
            if deadline > cx.now && wait == Wait::Nothing {
                self.timers.arm(slot, deadline);
            } else {
                scheduled.queue_pair.handle_timeout(cx, link, self.paths.state(scheduled.path));
                self.ready.join(slot);
            }
        }
    }

    /// Gives turns until about `limit` packets have left or nobody can send. Returns how many left.
    #[inline(never)]
    pub fn transmit(&mut self, cx: &mut Context, link: &mut dyn Link, limit: u32) -> u32 {
        let mut sent = 0;
        loop {
            let mut again = false;
            let mut turns = self.ready.len();
            while turns != 0 && sent < limit {
                let mut slot = self.ready.next();
                turns -= 1;
                // A turn may free room on its path, and then those that wait for it follow at once.
                while let Some(turn) = self.turn(slot, cx, link) {
                    sent += turn.packets;
                    again |= turn.backlog == Backlog::More;
                    let Some(next) = turn.next_in_line else { break };
                    if turn.wait == Wait::Link || sent >= limit {
                        self.ready.join(next);
                        break;
                    }
                    slot = next;
                }
            }
            if !again || sent >= limit {
                return sent;
            }
        }
    }

    /// `None` if the slot's queue pair has gone.
    #[inline]
    fn turn(&mut self, slot: Slot, cx: &mut Context, link: &mut dyn Link) -> Option<TurnOutcome> {
        let Scheduled { queue_pair, path: id, counted, .. } =
            self.queue_pairs[usize::from(slot)].as_deref_mut()?;
        let (standing, path) = (self.paths.standing(*id, slot), self.paths.state(*id));
        path.window.in_flight -= *counted;
        cx.turn_packets = if self.ready.len() == 0 { LONE_TURN_PACKETS } else { TURN_PACKETS };
        let before = queue_pair.packets_in_flight();
        let (packets, backlog) = queue_pair.transmit(cx, link, path, standing);
        let after = queue_pair.packets_in_flight();
        path.window.in_flight += after;
        *counted = after;
        self.timers.arm(slot, queue_pair.next_deadline());

        let wait = queue_pair.waits_for();
        if wait == Wait::Nothing || standing != Standing::Behind && after > before {
            self.paths.stop_waiting(*id, slot);
        }
        match wait {
            Wait::Nothing | Wait::Link => {}
            Wait::Window => self.paths.wait(*id, slot),
            Wait::WindowUrgently => self.paths.wait_at_head(*id, slot),
        }
        if backlog != Backlog::None {
            self.ready.join(slot);
        }
        let mut next_in_line = self.paths.next_to_send(*id);
        if let Some(next) = next_in_line
            && let opens_at = self.paths.state(*id).window.opens_at()
            && cx.now < opens_at
        {
            self.timers.arm(next, opens_at);
            next_in_line = None;
        }
        Some(TurnOutcome { packets, backlog, wait, next_in_line })
    }
}
