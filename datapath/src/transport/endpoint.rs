//! What a queue pair's roles have in common: who it is, its settings, and the way a packet leaves.

use std::sync::Arc;

use super::congestion::{Notifier, Pacer};
use super::{Context, RunOutcome, Settings, State};
use crate::counters::QueuePairCounters;
use crate::link::{Form, Link, Outbound};
use crate::memory::{AccessError, Accessor};
use crate::path::Path;
use crate::port::{Frame, FrameMut, Handover};
use crate::queue::{Cause, Event, Fault, Notice, Observer};
use crate::wire::{Gid, Header, Icrc, Opcode, Psn, Room, Service};

pub(super) struct Endpoint {
    pub identity: Accessor,
    pub service: Service,
    pub state: State,
    pub settings: Settings,
    /// Whether any packet has come from the peer.
    pub heard: bool,
    /// The address that it last sent to a group from, if it takes no copy of that.
    pub blocked_source: Option<Gid>,
    pub counters: QueuePairCounters,
    pub observer: Observer,
    pub pacer: Pacer,
    pub notifier: Notifier,
}

impl Endpoint {
    #[inline]
    pub fn is_reliable(&self) -> bool {
        self.service.is_reliable()
    }

    /// Whether it is RC, whose headers the fast paths and spans know.
    #[inline]
    pub fn is_rc(&self) -> bool {
        self.service == Service::ReliableConnected
    }

    /// The way to the peer of a connected queue pair.
    #[inline]
    pub fn path(&self) -> &Arc<Path> {
        self.settings.path.as_ref().expect("a connected queue pair has a path from RTR on")
    }

    pub fn raise(&self, event: Event) {
        (self.observer)(Notice::Event(event));
    }

    /// Tells the observer why something failed, and returns the same for its completion.
    #[cold]
    pub fn report(&self, cause: Cause) -> Arc<Fault> {
        let fault = Arc::new(Fault { queue_pair: self.identity.queue_pair, cause });
        (self.observer)(Notice::Fault(Arc::clone(&fault)));
        fault
    }

    /// Sends the CNP that is owed, in its own class and priority so that it passes the queue it reports.
    /// If the link is full it is left out: the next marked packet brings another.
    #[cold]
    pub fn notify_congestion(&mut self, cx: &mut Context, link: &mut dyn Link) {
        self.notifier.owed = false;
        let (Some(dcqcn), Some(path)) = (&cx.dcqcn, &self.settings.path) else { return };
        let header = Header::new(Opcode::congestion(), self.settings.peer, Psn::default());
        let run = Outbound {
            marking: Some((dcqcn.notify_dscp << 2, dcqcn.notify_priority)),
            ..Outbound::one(path, &header, 0)
        };
        let write = &mut |_, room: &mut Room<'_>| {
            room.write_copy(&header, Frame::default());
            true
        };
        if link.send(&run, write) != 0 {
            cx.counters.sent_cnps += 1;
            self.count_sent(cx, 1, 0, false);
        }
    }

    /// Sends the peer packets with so much payload each, as far as `write` makes them.
    #[inline]
    pub fn send_run(
        &self,
        link: &mut dyn Link,
        opcode: Opcode,
        packets: u32,
        payload_bytes: usize,
        write: impl Fn(u32, &mut Room<'_>) -> Option<()>,
    ) -> RunOutcome {
        let (path, bytes, mut was_refused) = (self.path(), opcode.packet_bytes(payload_bytes), false);
        let (run, refusal) = (
            Outbound {
                path,
                to: self.settings.peer,
                packets,
                bytes,
                header_bytes: opcode.header_bytes(),
                marking: None,
                form: Form::Packet,
            },
            &mut was_refused,
        );
        let sent = link
            .send(&run, &mut move |index, room| write(index, room).ok_or_else(|| *refusal = true).is_ok());
        RunOutcome { sent, was_refused }
    }

    /// Counts packets that have left, with this much payload in all.
    #[inline]
    pub fn count_sent(&mut self, cx: &mut Context, packets: u32, payload_bytes: usize, again: bool) {
        let (packets, bytes) = (u64::from(packets), payload_bytes as u64);
        self.counters.sent_packets += packets;
        self.counters.sent_bytes += bytes;
        cx.counters.sent_packets += packets;
        cx.counters.sent_bytes += bytes;
        if again {
            self.counters.retransmitted_packets += packets;
            cx.counters.retransmitted_packets += packets;
        }
    }

    /// The same for packets that obey the pace, and had this much payload copied into each.
    #[inline]
    pub fn note_copied(&mut self, cx: &mut Context, packets: u32, payload_bytes: usize, again: bool) {
        cx.counters.copied_bytes += u64::from(packets) * payload_bytes as u64;
        self.pacer.charge(cx.now, packets, payload_bytes, &cx.dcqcn);
        self.count_sent(cx, packets, packets as usize * payload_bytes, again);
    }
}

/// Sends one packet whose payload `fill` provides.
#[inline]
pub(super) fn emit(
    link: &mut dyn Link,
    (path, form): (&Path, Form),
    header: &Header,
    payload_bytes: usize,
    fill: impl Fn(FrameMut<'_>, Option<&mut Icrc>) -> Result<(), AccessError>,
) -> Result<Handover, AccessError> {
    let mut outcome = Ok(());
    let sent = link.send(&Outbound { form, ..Outbound::one(path, header, payload_bytes) }, &mut |_, room| {
        room.write(header, payload_bytes, &fill).map_err(|error| outcome = Err(error)).is_ok()
    });
    outcome.map(|()| Handover::of_copy(sent != 0))
}
