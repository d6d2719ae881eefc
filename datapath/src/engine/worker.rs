//! The loop body: receive, read the mail, fire timers, transmit. It allocates nothing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::mailbox::{HeldPacket, Mail, Switchboard};
use super::migration::Adoption;
use super::numbering::slot_of;
use super::outlet::Links;
use super::scheduler::Scheduler;
use crate::counters::{Counters, DropReason};
use crate::memory::Keys;
use crate::port::{Frame, Port};
use crate::time::Instant;
use crate::transport::{Context, ReorderBuffer};
use crate::wire::{Gid, Kind, Packet, Qpn};

/// The most frames that one step takes from a port or the inbox.
const RECEIVE_BATCH: usize = 64;
/// About the most frames that one step sends.
const TRANSMIT_BATCH: u32 = 64;

/// The share of a receive ring beyond which senders are told to slow down.
const CROWDED: f32 = 0.5;

/// What a step did, and what it left.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Frames received and sent.
    pub frames: u32,
    /// Whether another step has work even if nothing arrives.
    pub pending: bool,
}

/// One core's share of a device.
pub struct Worker {
    pub(super) links: Links,
    pub(super) core: Dispatcher,
}

/// A worker without its ports, so that it can work on a frame that one of them still holds.
pub(super) struct Dispatcher {
    pub id: usize,
    pub board: Arc<Switchboard>,
    pub cx: Context,
    pub scheduler: Scheduler,
    /// The queue pairs of all workers that are attached to each multicast group.
    pub groups: FxHashMap<Gid, Arc<[Qpn]>>,
    pub adoption: Adoption,
    /// How full the last ring that gave a whole batch was.
    occupancy: f32,
}

impl Worker {
    pub(super) fn new(id: usize, ports: Vec<Box<dyn Port>>, board: &Arc<Switchboard>) -> Self {
        let cx = Context {
            now: Instant(0),
            keys: Keys::default(),
            counters: Counters::default(),
            reorder: ReorderBuffer::default(),
            acks: Vec::new(),
            dcqcn: None,
            crowded: false,
        };
        let (scheduler, groups, adoption) = (Scheduler::new(), FxHashMap::default(), Adoption::new());
        Self {
            links: Links::new(ports, board),
            core: Dispatcher {
                id,
                board: Arc::clone(board),
                cx,
                scheduler,
                groups,
                adoption,
                occupancy: 0.0,
            },
        }
    }

    /// Does a bounded amount of everything that is due.
    pub fn step(&mut self, now: Instant) -> Activity {
        self.core.cx.now = now;
        self.run_commands();
        let Self { links, core } = self;
        // Frames come before timers, so that a worker that was descheduled sees its ACKs first.
        let received = links.receive(core) + core.read_mail();
        core.answer_doorbells();
        core.scheduler.fire_timers(&mut core.cx);
        self.send(received)
    }

    /// Only the sending half of a step, for a post that should not wait for the rest.
    pub(super) fn transmit(&mut self, now: Instant) -> Activity {
        self.core.cx.now = now;
        self.send(0)
    }

    #[inline]
    fn send(&mut self, received: usize) -> Activity {
        let Self { links, core } = self;
        let sent = if core.scheduler.has_work() {
            core.scheduler.transmit(&mut core.cx, links, TRANSMIT_BATCH)
        } else {
            0
        };
        links.moderation.note_departures(sent);
        let pending =
            links.flush() || core.scheduler.has_work() || !core.board.mailboxes[core.id].inbox.is_empty();
        Activity { frames: received as u32 + sent, pending }
    }

    /// When a step is next needed if nothing arrives and nothing is pending.
    pub fn next_deadline(&self) -> Instant {
        self.core.scheduler.next_deadline()
    }

    /// Its counters, with what its ports dropped.
    pub fn counters(&mut self) -> Counters {
        let mut counters = Counters { drops: self.links.drops, ..Counters::default() };
        counters += self.core.cx.counters;
        counters.relayed_packets = self.links.switch.members.relayed_packets;
        self.links.all_ports().for_each(|port| counters.drops.include(port.drops()));
        counters
    }

    #[inline]
    fn run_commands(&mut self) {
        while let (_, commands) = &self.core.board.mailboxes[self.core.id].commands
            && !commands.is_empty()
            && let Ok(command) = commands.try_recv()
        {
            command(self);
        }
    }
}

impl Dispatcher {
    /// Takes a batch from `port`, and leaves alone the frames that are not `ours`.
    #[inline]
    pub fn receive(&mut self, port: &mut dyn Port, mut ours: impl FnMut(Frame<'_>) -> bool) -> usize {
        // Short steps, so that CNPs can follow each other closely enough to have an effect.
        let limit = if self.occupancy > CROWDED { RECEIVE_BATCH / 4 } else { RECEIVE_BATCH };
        let count = port.receive(limit);
        self.cx.crowded = count == limit && self.is_falling_behind(port);
        for index in 0..count {
            let frame = port.frame(index);
            if ours(frame)
                && let Some(to) = self.take_frame(frame, None, Some(self.id as u8))
            {
                self.cx.counters.handed_over_packets += 1;
                let packet =
                    port.lend(index).map(HeldPacket::Lent).or_else(|| self.board.copy(port.frame(index)));
                self.hand_over(to, packet, Some(self.id as u8));
            }
        }
        if count != 0 {
            port.release();
            self.cx.crowded = false;
        }
        count
    }

    /// A full ring raises no pause frame, so senders are told to slow down well before that, but
    /// only while it is still filling: they would otherwise be cut again and again as it drains.
    fn is_falling_behind(&mut self, port: &mut dyn Port) -> bool {
        let occupancy = port.occupancy();
        std::mem::replace(&mut self.occupancy, occupancy) <= occupancy && occupancy > CROWDED
    }

    #[inline]
    pub fn read_mail(&mut self) -> usize {
        let mut count = 0;
        while count < RECEIVE_BATCH
            && let inbox = &self.board.mailboxes[self.id].inbox
            && !inbox.is_empty()
            && let Some(mail) = inbox.pop()
        {
            match mail {
                Mail::Frame { to, packet, arrived_at } => self.take_held(to, packet, arrived_at),
                Mail::Offer { number, from } => self.consider_offer(number, from),
                Mail::Ready { number, from } => self.release_to(number, from),
                Mail::Arrival(scheduled) => self.welcome(scheduled),
            }
            count += 1;
        }
        count
    }

    #[inline]
    fn answer_doorbells(&mut self) {
        let doorbells = &self.board.mailboxes[self.id].doorbells;
        for slot in (0..doorbells.len()).map_while(|_| doorbells.pop()) {
            if !self.scheduler.answer_doorbell(slot) && self.board.home(slot) != self.id {
                self.board.ring(slot).alert();
            }
        }
    }

    #[inline(never)]
    pub fn take_held(&mut self, to: Qpn, packet: HeldPacket, arrived_at: Option<u8>) {
        match self.take_frame(packet.frame(), Some(to), arrived_at) {
            Some(to) => self.hand_over(to, Some(packet), arrived_at),
            None => self.board.recycle(packet),
        }
    }

    /// Gives a frame to its queue pair, which is the one that it names unless `to` says otherwise.
    /// Returns that queue pair if it lives elsewhere.
    #[inline]
    pub fn take_frame(&mut self, frame: Frame<'_>, to: Option<Qpn>, arrived_at: Option<u8>) -> Option<Qpn> {
        Packet::parse_with(frame, |packet| self.take_packet(frame, packet, to, arrived_at)).unwrap_or_else(
            |malformed| {
                self.cx.counters.drops.count(malformed.into());
                None
            },
        )
    }

    #[inline(always)]
    fn take_packet(
        &mut self,
        frame: Frame<'_>,
        packet: &Packet<'_>,
        to: Option<Qpn>,
        arrived_at: Option<u8>,
    ) -> Option<Qpn> {
        let to = to.unwrap_or(packet.header.destination);
        let Some((scheduled, path)) = self.scheduler.touch_with_path(to) else {
            return self.take_stranger(frame, packet, to);
        };
        let outcome = if packet.is_intact() {
            self.cx.counters.received_packets += 1;
            self.cx.counters.received_bytes += packet.payload.len() as u64;
            scheduled.queue_pair.handle_packet(&mut self.cx, path, packet)
        } else {
            Err(DropReason::BadIcrc)
        };
        match (outcome, arrived_at) {
            (Err(reason), _) => self.cx.counters.drops.count(reason),
            (Ok(()), Some(worker))
                if !matches!(packet.header.opcode.kind, Kind::Acknowledge | Kind::Congestion) =>
            {
                if scheduled.streak.note(worker, self.id as u8)
                    && scheduled.queue_pair.settings().path.is_some()
                {
                    self.offer(to, worker);
                }
            }
            (Ok(()), _) => {}
        }
        None
    }

    /// Takes a frame for a queue pair that does not live here.
    #[inline(never)]
    fn take_stranger(&mut self, frame: Frame<'_>, packet: &Packet<'_>, to: Qpn) -> Option<Qpn> {
        if to != Qpn::MULTICAST && (self.adoption.awaits(to) || self.board.home(slot_of(to)) != self.id) {
            return Some(to);
        }
        match self.groups.get(&packet.network.destination()).filter(|_| to == Qpn::MULTICAST).cloned() {
            Some(members) => members.iter().for_each(|&member| {
                if self.take_frame(frame, Some(member), None).is_some() {
                    self.hand_over(member, self.board.copy(frame), None);
                }
            }),
            None if packet.is_intact() => self.cx.counters.drops.count(DropReason::UnknownQueuePair),
            None => self.cx.counters.drops.count(DropReason::BadIcrc),
        }
        None
    }

    #[inline(never)]
    fn hand_over(&mut self, to: Qpn, packet: Option<HeldPacket>, arrived_at: Option<u8>) {
        let handed = packet.is_some_and(|packet| match self.adoption.awaits(to) {
            true => self.adoption.hold(packet, &self.board),
            false => self.board.forward(self.board.home(slot_of(to)), to, packet, arrived_at),
        });
        if !handed {
            self.cx.counters.drops.count(DropReason::HandOverFull);
        }
    }
}
