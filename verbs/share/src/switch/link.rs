//! The link of a process that shares its interface: a NIC, with the switch in front of it.

use std::io;
use std::os::fd::BorrowedFd;

use xroce_datapath::counters::{Counters, Drops};
use xroce_datapath::link::{EthernetPort, Filter, Link, Nic, Outbound, Sink, Writer, copy_lent};
use xroce_datapath::path::Path;
use xroce_datapath::port::{Handover, LentFrame, Port};
use xroce_datapath::wire::{Header, Qpn};

use super::forwarding::{Switch, Way};

/// One worker's.
pub struct SharedLink {
    pub(super) nic: Nic,
    pub(super) switch: Switch,
    pub(super) drops: Drops,
}

impl SharedLink {
    /// For the process that has `block`. It has no ports or lanes yet.
    pub fn new(block: u8) -> io::Result<Self> {
        Ok(Self { nic: Nic::new(Vec::new())?, switch: Switch::new(block), drops: Drops::default() })
    }

    /// Sends a datagram that other processes may be among the recipients of.
    #[inline(never)]
    fn send_datagram(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        if self.switch.is_holding() {
            return 0;
        }
        let sent = self.nic.send_datagram(run, write, |frame| self.switch.hold(frame));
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
        match self.switch.way_to(run.to, run.path.envelope.outer_bytes() + run.bytes) {
            Way::Here => self.nic.send(run, write),
            Way::Lane(index) => {
                self.switch.lanes[index].port.send_run(self.nic.templates.of(run), run.packets, write)
            }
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

    fn flush(&mut self) -> bool {
        if self.switch.is_holding() {
            self.switch.send_held(self.nic.uplink(), &mut self.drops);
        }
        self.switch.ports().for_each(|lane| _ = lane.flush());
        self.nic.flush() | self.switch.is_holding() | self.switch.members.is_backed_up
    }

    fn is_holding(&self) -> bool {
        self.switch.is_holding()
    }

    fn receive(&mut self, sink: &mut dyn Sink, mut filter: Option<&mut Filter<'_>>) -> usize {
        let Self { nic, switch, drops } = self;
        let mut frames = if switch.members.has_company {
            let is_ours: &mut Filter<'_> = &mut |frame| {
                switch.divert(frame, drops) && filter.as_mut().is_none_or(|filter| filter(frame))
            };
            nic.receive(sink, Some(is_ours)) + switch.relay(nic.uplink(), drops)
        } else {
            nic.receive(sink, filter.as_deref_mut())
        };
        for lane in &mut switch.lanes {
            frames += lane.port.receive_runs(&mut nic.intake, sink, filter.as_deref_mut());
        }
        frames
    }

    fn watch(&mut self, mut sleeper: Option<&mut dyn FnMut(BorrowedFd<'_>)>) {
        self.switch.ports().for_each(|lane| lane.watch_for(&mut sleeper));
        self.nic.watch(sleeper);
    }

    fn set_carrier(&mut self, has_carrier: bool) {
        self.nic.set_carrier(has_carrier);
    }

    fn counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        (counters.drops, counters.relayed_packets) = (self.drops, self.switch.members.relayed_packets);
        self.switch.ports().for_each(|lane| counters.drops.include(lane.drops()));
        counters += self.nic.counters();
        counters
    }
}
