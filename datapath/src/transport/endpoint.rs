//! What a queue pair's roles have in common: who it is, its settings, and the way a packet leaves.

use std::sync::Arc;

use super::congestion::{Notifier, Pacer};
use super::{Context, Outlet, Settings, State};
use crate::counters::QueuePairCounters;
use crate::memory::{AccessError, Accessor, Keys};
use crate::path::Path;
use crate::port::FrameMut;
use crate::queue::{Cause, Event, Fault, Notice, Observer};
use crate::wire::{Header, Icrc, Opcode, Psn, Service};

pub(super) struct Endpoint {
    pub identity: Accessor,
    pub service: Service,
    pub state: State,
    pub settings: Settings,
    /// Whether any packet has come from the peer.
    pub heard: bool,
    pub counters: QueuePairCounters,
    pub observer: Observer,
    pub pacer: Pacer,
    pub notifier: Notifier,
}

impl Endpoint {
    #[inline]
    pub fn is_reliable(&self) -> bool {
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

    /// Sends the CNP that is owed, in its own traffic class so that it passes the queue it reports.
    /// If the link is full it is left out: the next marked packet brings another.
    #[cold]
    pub fn notify_congestion(&mut self, cx: &mut Context, outlet: &mut impl Outlet) {
        self.notifier.owed = false;
        let (Some(dcqcn), Some(path)) = (&cx.dcqcn, &self.settings.path) else { return };
        let envelope = path.envelope.with_traffic_class(dcqcn.notify_dscp << 2);
        let header = Header::new(Opcode::congestion(), self.settings.peer, Psn::default());
        if let Some(mut frame) = outlet.reserve(path, header.destination, envelope.frame_bytes(&header, 0)) {
            envelope.seal(&mut frame, path.next_hop.mac().unwrap_or_default(), &header, 0);
            outlet.commit();
            cx.counters.sent_cnps += 1;
            self.count_sent(cx, 0, false);
        }
    }

    #[inline]
    pub fn count_sent(&mut self, cx: &mut Context, payload_bytes: usize, again: bool) {
        self.counters.sent_packets += 1;
        self.counters.sent_bytes += payload_bytes as u64;
        self.counters.retransmitted_packets += u64::from(again);
        cx.counters.sent_packets += 1;
        cx.counters.sent_bytes += payload_bytes as u64;
        cx.counters.retransmitted_packets += u64::from(again);
    }
}

/// Sends one packet whose payload `fill` provides. Returns whether the link had room.
#[inline(always)]
pub(super) fn emit(
    outlet: &mut impl Outlet,
    keys: &Keys,
    path: &Path,
    header: &Header,
    payload_bytes: usize,
    fill: impl FnOnce(&Keys, FrameMut<'_>, Option<&mut Icrc>) -> Result<(), AccessError>,
) -> Result<bool, AccessError> {
    let envelope = &path.envelope;
    let Some(mut frame) =
        outlet.reserve(path, header.destination, envelope.frame_bytes(header, payload_bytes))
    else {
        return Ok(false);
    };
    let mut icrc = envelope.open(&mut frame, path.next_hop.mac().unwrap_or_default(), header, payload_bytes);
    if payload_bytes != 0 {
        let at = envelope.payload_offset(header);
        fill(keys, frame.slice(at..at + payload_bytes), icrc.as_mut())?;
    }
    envelope.close(&mut frame, payload_bytes, icrc);
    outlet.commit();
    Ok(true)
}

/// Sends one packet with no payload. Returns whether the link had room.
pub(super) fn emit_bare(outlet: &mut impl Outlet, keys: &Keys, path: &Path, header: &Header) -> bool {
    emit(outlet, keys, path, header, 0, |_, _, _| Ok(())) == Ok(true)
}
