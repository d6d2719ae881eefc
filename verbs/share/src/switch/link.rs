//! The link of a process that shares its interface: a NIC, with the switch in front of it.

use std::io;
use std::sync::Arc;

use xroce_datapath::counters::{Counters, Drops};
use xroce_datapath::link::{
    EthernetPort, Filter, Lane, Link, Nic, Outbound, Sink, Sleeper, Welcome, Writer, copy_lent,
};
use xroce_datapath::path::Path;
use xroce_datapath::port::shm::Cursors;
use xroce_datapath::port::{Handover, LentFrame, Port};
use xroce_datapath::time::Instant;
use xroce_datapath::wire::{Header, Qpn, block_of};

use super::forwarding::{Switch, Way};
use super::stall::StallTimer;
use crate::inbox::Inbox;

/// Each worker has one.
pub(crate) struct SharedLink {
    pub(super) nic: Nic,
    pub(super) switch: Switch,
    pub(super) drops: Drops,
    /// For a member's lane to its owner.
    owner: StallTimer,
}

impl SharedLink {
    /// For one of the workers of the process that has `block`. It has no ports or lanes yet.
    pub fn new(block: u8, inbox: &Arc<Inbox>) -> io::Result<Self> {
        let switch = Switch::new(block, Arc::clone(inbox));
        Ok(Self { nic: Nic::new(Vec::new())?, switch, drops: Drops::default(), owner: StallTimer::default() })
    }

    /// How far the owner has read, if this is a member.
    fn cursors_of_owner(&self) -> Option<Cursors> {
        self.nic.ports.first()?.cursors_of_reader()
    }

    /// Sends a datagram that other processes may be among the recipients of.
    #[inline(never)]
    fn send_datagram(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        if self.switch.is_holding() {
            return 0;
        }
        let sent = self.nic.send_datagram(run, write, |frame| self.switch.hold(frame, &run.path.audience));
        self.switch.send_held(self.nic.uplink(), &mut self.drops);
        sent
    }
}

impl Link for SharedLink {
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        if run.to == Qpn::MULTICAST || run.to == Qpn::MANAGEMENT && run.path.local {
            return self.send_datagram(run, write);
        }
        if !run.path.local {
            return self.nic.send_out(run, write);
        }
        match self.switch.way_to(block_of(run.to), run.bytes) {
            Way::Here => self.nic.send(run, write),
            Way::Lane(index) => self.switch.peers[index].lane.send(&mut self.nic.templates, run, write),
            Way::Owner => self.nic.send_out(run, write),
            Way::Wait => 0,
            Way::Drop(reason) => self.nic.discard(run, write, reason),
        }
    }

    fn send_lent(&mut self, path: &Path, header: &Header, bytes: usize, frame: LentFrame<'_>) -> Handover {
        if path.local || header.destination == Qpn::MULTICAST {
            return copy_lent(self, path, header, bytes, &frame);
        }
        self.nic.send_lent(path, header, bytes, frame)
    }

    fn welcome(&self, to: Qpn) -> Welcome {
        self.switch.lane_to(block_of(to)).map_or(Welcome::empty(), Lane::welcome)
    }

    fn cursors(&self, path: &Path, to: Qpn) -> Option<Cursors> {
        match self.switch.lane_to(block_of(to)) {
            Some(lane) if path.local => Some(lane.cursors()),
            _ if path.local && block_of(to) == self.switch.block => None,
            _ => self.cursors_of_owner(),
        }
    }

    fn awaits_process(&mut self, now: Instant) -> bool {
        self.switch.peers.iter_mut().any(|peer| peer.stall.is_catching_up(peer.lane.cursors(), now))
            || self.cursors_of_owner().is_some_and(|cursors| self.owner.is_catching_up(cursors, now))
            || self.switch.members.are_awaited(now)
    }

    fn has_trains(&self) -> bool {
        self.nic.has_trains() && self.switch.peers.is_empty()
    }

    fn flush(&mut self) -> bool {
        if self.switch.is_holding() {
            self.switch.send_held(self.nic.uplink(), &mut self.drops);
        }
        self.switch.peers.iter_mut().for_each(|peer| peer.lane.flush());
        self.switch.members.ports().for_each(|port| _ = port.flush());
        self.nic.flush() | self.switch.is_holding() | self.switch.members.is_backed_up
    }

    fn is_holding(&self) -> bool {
        self.switch.is_holding()
    }

    fn receive(&mut self, sink: &mut dyn Sink, mut filter: Option<&mut Filter<'_>>) -> usize {
        let Self { nic, switch, drops, .. } = self;
        let mut frames = if switch.members.has_company {
            let is_ours: &mut Filter<'_> = &mut |frame| {
                switch.divert(frame, drops, &mut |frame| filter.as_mut().is_none_or(|filter| filter(frame)))
            };
            nic.receive(sink, Some(is_ours)) + switch.relay(nic.uplink(), drops)
        } else {
            nic.receive(sink, filter.as_deref_mut())
        };
        if !switch.peers.is_empty() {
            let mut room = sink.room();
            for peer in &mut switch.peers {
                let records = peer.lane.receive(room, drops, sink, filter.as_deref_mut());
                if records != 0 {
                    (frames, room) = (frames + records, sink.room());
                }
            }
        }
        frames
    }

    fn watch(&mut self, mut sleeper: Option<&mut Sleeper<'_>>) -> bool {
        let mut has_frames = false;
        self.switch.peers.iter_mut().for_each(|peer| has_frames |= peer.lane.watch(&mut sleeper));
        self.switch.members.ports().for_each(|port| has_frames |= port.watch_for(&mut sleeper));
        self.nic.watch(sleeper) | has_frames
    }

    fn set_carrier(&mut self, has_carrier: bool) {
        self.nic.set_carrier(has_carrier);
    }

    fn counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        (counters.drops, counters.relayed_packets) = (self.drops, self.switch.members.relayed_packets);
        self.switch.peers.iter().for_each(|peer| counters.drops.include(peer.lane.drops()));
        self.switch.members.ports().for_each(|port| counters.drops.include(port.drops()));
        counters += self.nic.counters();
        counters
    }
}
