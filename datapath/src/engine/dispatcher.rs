//! A worker without its link: it gives each run to its queue pair, here or on another worker.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::held::HeldPacket;
use super::mailbox::{Mail, Mailboxes};
use super::migration::Adoption;
use super::numbering::slot_of;
use super::scheduler::{Scheduled, Scheduler};
use crate::counters::{Counters, DropReason};
use crate::link::{Run, Sink};
use crate::memory::Keys;
use crate::queue::XrcSrqs;
use crate::time::Instant;
use crate::transport::{Context, ReorderBuffer};
use crate::wire::{Gid, Qpn};

/// The most that one step takes from the inbox, or from a link that can keep the rest.
const BATCH_PACKETS: usize = 64;

pub(super) struct Dispatcher {
    pub id: usize,
    pub mailboxes: Arc<Mailboxes>,
    pub cx: Context,
    pub scheduler: Scheduler,
    /// The queue pairs of all workers that are attached to each multicast group.
    pub groups: FxHashMap<Gid, Arc<[Qpn]>>,
    pub adoption: Adoption,
}

impl Sink for Dispatcher {
    fn take(&mut self, run: &Run<'_>) {
        let arrived_at = (!run.looped).then_some(self.id as u8);
        if !self.deliver(run, arrived_at) {
            self.take_for_others(run, arrived_at);
        }
    }

    fn room(&self) -> usize {
        match self.mailboxes.len() {
            1 => BATCH_PACKETS,
            workers => BATCH_PACKETS.min(self.mailboxes.spares.free() / workers),
        }
    }
}

impl Dispatcher {
    pub fn new(id: usize, mailboxes: &Arc<Mailboxes>) -> Self {
        let cx = Context {
            now: Instant(0),
            keys: Keys::default(),
            xrc_srqs: XrcSrqs::default(),
            counters: Counters::default(),
            reorder: ReorderBuffer::default(),
            acks: Vec::new(),
            dcqcn: None,
            turn_packets: 0,
            is_fast: true,
        };
        let (scheduler, groups, adoption) = (Scheduler::new(), FxHashMap::default(), Adoption::new());
        Self { id, mailboxes: Arc::clone(mailboxes), cx, scheduler, groups, adoption }
    }

    /// Gives a run to its queue pair, and returns whether that lives here. `arrived_at` is the worker whose
    /// port it came from, if any.
    fn deliver(&mut self, run: &Run<'_>, arrived_at: Option<u8>) -> bool {
        let Some((scheduled, took_data)) = self.scheduler.handle_run(&mut self.cx, run) else { return false };
        if took_data
            && let Some(worker) = arrived_at
            && scheduled.streak.note(worker, self.id as u8)
            && scheduled.queue_pair.settings().path.is_some()
        {
            self.mailboxes.send(worker.into(), Mail::Offer { number: run.to, from: self.id as u8 });
        }
        true
    }

    fn is_elsewhere(&self, number: Qpn) -> bool {
        self.adoption.awaits(number) || self.mailboxes.home(slot_of(number)) != self.id
    }

    /// Takes a run for a multicast group, or for a queue pair that does not live here.
    #[inline(never)]
    fn take_for_others(&mut self, run: &Run<'_>, arrived_at: Option<u8>) {
        if run.to != Qpn::MULTICAST && self.is_elsewhere(run.to) {
            self.cx.counters.handed_over_packets += arrived_at.map_or(0, |_| run.packets.len() as u64);
            for index in 0..run.packets.len() {
                self.hand_over(run.to, self.mailboxes.spares.hold(run, index), arrived_at);
            }
        } else if run.to == Qpn::MULTICAST
            && let Some(network) = run.origin.network()
            && let Some(members) = self.groups.get(&network.destination()).cloned()
        {
            members.iter().for_each(|&to| self.take(&Run { to, looped: true, ..*run }));
        } else {
            self.cx.counters.drops.add(DropReason::UnknownQueuePair, run.packets.len() as u64);
        }
    }

    fn hand_over(&mut self, to: Qpn, packet: Option<HeldPacket>, arrived_at: Option<u8>) {
        let handed = packet.map(|packet| match self.adoption.awaits(to) {
            true => self.adoption.hold(packet),
            false => self.mailboxes.forward(to, packet, arrived_at),
        });
        if !matches!(handed, Some(Ok(()))) {
            self.cx.counters.drops.count(DropReason::HandOverFull);
            handed.and_then(Result::err).into_iter().for_each(|packet| self.mailboxes.spares.recycle(packet));
        }
    }

    fn take_held(&mut self, to: Qpn, held: HeldPacket, arrived_at: Option<u8>) {
        if !self.deliver(&Run::one(held.origin.get(), to, &held.packet()), arrived_at) {
            if self.is_elsewhere(to) {
                return self.hand_over(to, Some(held), arrived_at);
            }
            self.cx.counters.drops.count(DropReason::UnknownQueuePair);
        }
        self.mailboxes.spares.recycle(held);
    }

    /// Takes a batch from the inbox, and returns its size.
    pub fn read_mail(&mut self) -> usize {
        let mut count = 0;
        while count < BATCH_PACKETS
            && let inbox = &self.mailboxes[self.id].inbox
            && !inbox.is_empty()
            && let Some(mail) = inbox.pop()
        {
            match mail {
                Mail::Packet { to, packet, arrived_at } => self.take_held(to, packet, arrived_at),
                Mail::Offer { number, from } => self.consider_offer(number, from),
                Mail::Ready { number, from } => self.release_to(number, from),
                Mail::Arrival(scheduled) => self.welcome(scheduled),
            }
            count += 1;
        }
        count
    }

    pub fn answer_doorbells(&mut self) {
        let doorbells = &self.mailboxes[self.id].doorbells;
        for slot in (0..doorbells.len()).map_while(|_| doorbells.pop()) {
            if !self.scheduler.answer_doorbell(slot) && self.mailboxes.home(slot) != self.id {
                self.mailboxes.ring(slot).alert();
            }
        }
    }

    /// An offer that is passed over comes again after another streak.
    fn consider_offer(&mut self, number: Qpn, home: u8) {
        if self.scheduler.touch(number).is_none() && self.adoption.begin(number) {
            self.mailboxes.send(home.into(), Mail::Ready { number, from: self.id as u8 });
        }
    }

    /// The queue pair may have been destroyed since the offer, and the other worker must hear that too.
    fn release_to(&mut self, number: Qpn, worker: u8) {
        let scheduled = self.scheduler.remove(number);
        if scheduled.is_some() {
            self.mailboxes.set_home(number, worker.into());
        }
        self.mailboxes.send(worker.into(), Mail::Arrival(scheduled));
    }

    fn welcome(&mut self, scheduled: Option<Box<Scheduled>>) {
        if let Some(mut scheduled) = scheduled {
            scheduled.streak.note_move();
            self.scheduler.admit(scheduled);
            self.cx.counters.moved_queue_pairs += 1;
        }
        let Some(number) = self.adoption.end() else { return };
        while let Some(packet) = self.adoption.next_held() {
            self.take_held(number, packet, Some(self.id as u8));
        }
    }
}
