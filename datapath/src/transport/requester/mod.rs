//! The requester: turns work requests into packets, and responses into completions.
//!
//! Packets are numbered so that `acknowledged <= next <= sent` always holds. `next` falls back to
//! `acknowledged` when something is lost. A WQE says how many packets it has, so two marks in the
//! send queue are all the state there is for them.

mod completer;
mod lent;
mod packetizer;
mod probes;
mod reads;
mod recovery;
mod runs;

use std::sync::Arc;

use self::lent::Misfit;
use self::packetizer::RequestPacket;
use self::probes::{Gaps, Probe};
use self::reads::Cuts;
use self::recovery::{Expiry, Recovery};
use super::endpoint::{Endpoint, emit};
use super::span::{MIN_PULL_BYTES, Offers, Plan};
use super::window::{Allowance, Epoch};
use super::{Backlog, Context, PathState, Standing, State, Turn, Wait};
use crate::link::{Form, Link, Welcome};
use crate::memory::{AccessError, Stamp};
use crate::port::{FrameMut, Handover};
use crate::queue::{
    Attachment, Cause, Completion, CompletionKind, CompletionWriter, Consumer, Fault, Flags, Overrun,
    Payload, Status, Wqe,
};
use crate::time::{Instant, Nanos};
use crate::wire::{Header, Icrc, Kind, Psn, Qpn, Service, Trailer, copy_summing};

/// Why the requester cannot go on.
pub(super) enum SendFailure {
    /// The request that holds this packet failed.
    Request { status: Status, cause: Box<Cause>, sequence: u64 },
    /// A completion was lost.
    Overrun,
}

impl From<Overrun> for SendFailure {
    fn from(_: Overrun) -> Self {
        Self::Overrun
    }
}

/// A request in the send queue, and the number of its first packet.
#[derive(Clone, Copy, Debug)]
struct Mark {
    index: u32,
    first: u64,
}

impl Mark {
    /// The next request, given this one's packets.
    fn after(self, packets: u32) -> Self {
        Self { index: self.index.wrapping_add(1), first: self.first + u64::from(packets) }
    }
}

pub(super) struct Requester {
    queue: Consumer<Wqe>,
    completions: CompletionWriter,
    /// The request that holds packet `acknowledged`.
    oldest: Mark,
    /// The request that holds packet `next`.
    current: Mark,
    /// The index of the first request that has never been started.
    unstarted: u32,
    acknowledged: u64,
    next: u64,
    sent: u64,
    /// READ and atomic requests before `next` that are not yet answered in full.
    reads: u8,
    cuts: Cuts,
    /// Packets since the last one that asked for an acknowledgement.
    unrequested: u32,
    gaps: Gaps,
    probe: Option<Probe>,
    epoch: Epoch,
    wait: Wait,
    recovery: Recovery,
    offers: Offers,
    /// Changes before a request with an offer out goes back to the program.
    stamp: Stamp,
    /// The end of the last READ that may be pulled. The peer's memory is read only then, so any request that could
    /// lead to a change of it waits, as if it were fenced.
    fenced_until: u64,
}

/// A paced sender asks for an ACK this often, so that its pauses are not taken for loss.
const PACED_ACK_INTERVAL: Nanos = Nanos::micros(50);

const IDLE: Result<Turn, SendFailure> = Ok(Turn::waiting(Backlog::None));

impl Requester {
    pub fn new(queue: Consumer<Wqe>, completions: CompletionWriter) -> Self {
        let mark = Mark { index: queue.tail(), first: 0 };
        Self {
            queue,
            completions,
            oldest: mark,
            current: mark,
            unstarted: mark.index,
            acknowledged: 0,
            next: 0,
            sent: 0,
            reads: 0,
            cuts: Cuts::default(),
            unrequested: 0,
            gaps: Gaps::default(),
            probe: None,
            epoch: Epoch::default(),
            wait: Wait::Nothing,
            recovery: Recovery::default(),
            offers: Offers::default(),
            stamp: Stamp::default(),
            fenced_until: 0,
        }
    }

    /// Forgets everything in flight, and numbers the next packet `psn`.
    pub fn start(&mut self, psn: Psn) {
        let first = u64::from(psn.get());
        self.oldest = Mark { index: self.queue.tail(), first };
        (self.current, self.unstarted) = (self.oldest, self.oldest.index);
        (self.acknowledged, self.next, self.sent) = (first, first, first);
        (self.reads, self.unrequested, self.gaps) = Default::default();
        (self.cuts, self.probe, self.epoch, self.recovery, self.offers, self.fenced_until) =
            Default::default();
        self.wait = Wait::Nothing;
    }

    /// Drops every request without a completion.
    pub fn reset(&mut self) {
        self.stamp.recall();
        (0..self.queue.refresh()).for_each(|_| self.queue.discard_oldest());
        self.completions.note_reset(self.queue.tail());
        self.start(Psn::default());
    }

    pub fn next_psn(&self) -> Psn {
        Psn::of(self.sent)
    }

    #[inline]
    pub fn packets_in_flight(&self) -> u32 {
        (self.next - self.acknowledged) as u32
    }

    /// Whether its packets in flight no longer count against the path's window.
    #[inline]
    pub fn has_lapsed(&self) -> bool {
        self.recovery.has_lapsed() || self.acknowledged < self.gaps.lapsed_until
    }

    /// Whether more is posted than has left, behind packets that a live peer is about to answer.
    pub fn is_behind_own_packets(&mut self) -> bool {
        self.packets_in_flight() != 0 && self.recovery.silences() == 0 && self.has_posts()
    }

    /// Whether more is posted than has left.
    #[inline]
    pub fn has_posts(&mut self) -> bool {
        self.queue.reaches(self.current.index)
    }

    pub fn has_offers_out(&self) -> bool {
        self.acknowledged < self.offers.until
    }

    #[inline]
    pub fn waits_for(&self) -> Wait {
        self.wait
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.recovery.deadline()
    }

    /// Whether every request that was started has completed.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.queue.tail() == self.unstarted
    }

    /// Whether the application must wait for a new completion before it can post again.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.queue.is_full_from(self.completions.reported())
    }

    /// Sends packets until `sent` makes a turn, while the window and the fences allow.
    #[inline]
    pub fn transmit(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &mut PathState,
        standing: Standing,
        sent: &mut u32,
    ) -> Result<Backlog, SendFailure> {
        self.wait = Wait::Nothing;
        // What is posted during a turn rings for another.
        self.queue.refresh();
        if self.queue.get(self.current.index).is_none() || self.recovery.is_paused() {
            return Ok(Backlog::None);
        }
        let allowance = self.begin_turn(cx.now, path, standing);
        while *sent < cx.turn_packets {
            if self.queue.get(self.current.index).is_none() {
                return Ok(Backlog::None);
            }
            let limits = (allowance.limit(), cx.turn_packets - *sent);
            let turn = match cx.is_fast.then(|| self.transmit_run(endpoint, cx, link, path, limits)).flatten()
            {
                Some(turn) => turn,
                None => self.transmit_next(endpoint, cx, link, path, allowance)?,
            };
            *sent += turn.sent;
            if let Some(backlog) = turn.then {
                return Ok(backlog);
            }
        }
        Ok(Backlog::More)
    }

    /// The general path: one packet of the current WQE, or all of one that has none.
    #[inline(never)]
    fn transmit_next(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &PathState,
        allowance: Allowance,
    ) -> Result<Turn, SendFailure> {
        let Some((wqe, _)) = self.queue.get(self.current.index) else { return IDLE };
        let unstarted = self.current.index == self.unstarted;
        if unstarted && endpoint.state == State::SendQueueDrained {
            return Ok(self.wait_for_earlier());
        }
        let is_fenced = wqe.flags.contains(Flags::FENCED) && self.reads != 0
            || self.acknowledged < self.fenced_until && wqe.opcode.kind != Kind::Read;
        if unstarted && is_fenced {
            return IDLE;
        }
        if !wqe.is_local() {
            return self.transmit_packet(endpoint, cx, link, path, allowance);
        }
        if unstarted {
            let outcome = match wqe.kind {
                CompletionKind::Bind => cx.keys.bind(endpoint.identity, wqe.bind()),
                _ => cx.keys.invalidate(endpoint.identity, wqe.reth.key.get()),
            };
            if let Err(error) = outcome {
                return self.fail_in_turn(Status::WindowBind, Cause::Local(error));
            }
            self.unstarted = self.unstarted.wrapping_add(1);
        }
        self.current = self.current.after(0);
        self.retire(endpoint)?;
        Ok(Turn::sent(0))
    }

    #[inline]
    fn begin_turn(&mut self, now: Instant, path: &PathState, standing: Standing) -> Allowance {
        let mut allowance = path.window.allowance(now, self.packets_in_flight(), standing);
        if self.probe.is_some() || self.has_lapsed() {
            allowance.share = 1;
        } else {
            path.window.note_turn(&mut self.epoch, self.next);
        }
        allowance
    }

    #[inline]
    fn transmit_packet(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &PathState,
        allowance: Allowance,
    ) -> Result<Turn, SendFailure> {
        let Some((wqe, spare)) = self.queue.get(self.current.index) else { return IDLE };
        let settings = &endpoint.settings;
        if endpoint.service == Service::UnreliableDatagram {
            if wqe.bytes > settings.mtu.bytes() {
                let cause = Cause::DatagramTooLong { bytes: wqe.bytes, mtu: settings.mtu };
                return self.fail_in_turn(Status::LocalLength, cause);
            }
            if wqe.attachment().is_none() {
                return self.fail_in_turn(Status::LocalOperation, Cause::ForeignAddressHandle);
            }
        }
        let (again, needs_response) = (self.next < self.sent, wqe.needs_response());
        let (index, flying) = ((self.next - self.current.first) as u32, self.packets_in_flight());
        // A retry does not wait for the pace, since its timer is running.
        let is_retry = again && flying == 0;
        if !endpoint.pacer.admits(cx.now) && !is_retry {
            return IDLE;
        }
        let limit = allowance.limit();
        // Stopping is safe only once an ACK has been asked for. Unreliable packets are never in flight.
        if flying >= limit && self.unrequested == 0 {
            return if flying < allowance.share { self.wait_for_window(cx.now) } else { IDLE };
        }
        let (left, room) = (wqe.packets - index, limit.saturating_sub(flying));
        let (mut span, mut plan) = (1, Plan::ONE_PACKET);
        if needs_response {
            let Some(responses) = self.responses_to_ask_for(endpoint, cx, allowance.piece, left, room) else {
                return IDLE;
            };
            span = responses;
        } else if left > 1
            && !again
            && let welcome = endpoint.welcome(link, wqe.bytes - index * settings.mtu.bytes())
            && !welcome.is_empty()
        {
            let Some(planned) = self.plan_span((endpoint, cx, welcome), (wqe, spare), index, room) else {
                return IDLE;
            };
            (span, plan) = (planned.packets, planned);
        }
        let packet = RequestPacket::new(endpoint, wqe, index, span);
        let mut header = packet.header(endpoint, wqe, Psn::of(self.next));
        if endpoint.is_reliable() {
            let next = || self.queue.get(self.current.index.wrapping_add(1)).map(|(next, _)| next);
            header.ack_request = needs_response
                || span > 1
                || flying + 1 >= limit
                || self.unrequested + 1 >= path.window.ack_interval()
                || endpoint.pacer.gap().times((self.unrequested + 1).into()) >= PACED_ACK_INTERVAL
                || packet.ends
                    && (wqe.is_signaled()
                        || !next().is_some_and(Wqe::follows_at_once)
                        || endpoint.state == State::SendQueueDrained);
        }

        let emitted = match wqe.frames() {
            None => emit_copy(link, cx, endpoint, (wqe, spare), (&packet, &plan), &header)
                .map_err(|error| (Status::LocalProtection, Cause::Local(error))),
            Some(frames) => lent::emit(link, endpoint, frames, wqe.bytes, &packet, &header)
                .map_err(|Misfit| (Status::LocalOperation, Cause::FramesMisfit)),
        };
        match emitted {
            Ok(Handover::Copied) if plan.offer.is_none() => {
                cx.counters.copied_bytes += packet.payload_bytes() as u64
            }
            Ok(Handover::Copied | Handover::InPlace) => {}
            Ok(Handover::Full) => {
                self.wait = Wait::Link;
                return Ok(Turn::waiting(Backlog::Soon));
            }
            Err((status, cause)) => return self.fail_in_turn(status, cause),
        }
        if let Some(Attachment::Destination { path, queue_pair, .. }) = wqe.attachment() {
            if endpoint.settings.blocks_own_multicast && *queue_pair == Qpn::MULTICAST {
                endpoint.blocked_source = Some(path.envelope.addressing().source);
            }
            endpoint.pacer.limit_next([endpoint.settings.rate_limit_kbps, path.static_rate_kbps]);
        }
        endpoint.pacer.charge(cx.now, 1, packet.payload_bytes(), &cx.dcqcn);
        endpoint.count_sent(cx, plan.packets, packet.payload_bytes(), again);

        let sequence = self.next;
        if self.current.index == self.unstarted {
            self.unstarted = self.unstarted.wrapping_add(1);
        }
        self.next += u64::from(span);
        self.sent = self.sent.max(self.next);
        if plan.offer.is_some() {
            self.offers.until = self.next;
        } else if needs_response && packet.bytes >= MIN_PULL_BYTES && endpoint.is_on_lane() {
            self.fenced_until = self.fenced_until.max(self.next);
        }
        if packet.ends {
            self.current = self.current.after((self.next - self.current.first) as u32);
        } else if needs_response && !again {
            self.cuts.insert(self.next - 1);
        }
        if endpoint.is_reliable() {
            self.reads += u8::from(needs_response);
            self.unrequested = if header.ack_request { 0 } else { self.unrequested + 1 };
            let measurable = (header.ack_request && !again).then_some(sequence);
            self.recovery.note_sent(cx.now, &endpoint.settings, &path.rtt, measurable);
        } else {
            self.acknowledged = self.next;
            self.retire(endpoint)?;
        }
        Ok(Turn::sent(plan.packets))
    }

    /// How the packets of a SEND or WRITE from `index` on go to a process on this host. `None` if the window has
    /// `room` for only a part of a span, and answers are about to make more.
    #[inline(never)]
    fn plan_span(
        &self,
        (endpoint, cx, welcome): (&Endpoint, &Context, Welcome),
        (wqe, spare): (&Wqe, &[u8]),
        index: u32,
        room: u32,
    ) -> Option<Plan> {
        let (Payload::Sges(sges @ [_, ..]), mtu) = (wqe.payload(spare), endpoint.settings.mtu.bytes()) else {
            return Some(Plan::ONE_PACKET);
        };
        // A key can be invalidated only once, and a span that cannot be pulled comes again.
        let end = if wqe.opcode.trailer == Trailer::Invalidate { (wqe.packets - 1) * mtu } else { wqe.bytes };
        let offset = index * mtu;
        let offer = |bytes| cx.keys.offer_part(endpoint.identity.domain, sges, (offset, bytes), &self.stamp);
        let plan = |bytes| self.offers.plan((endpoint, cx.now, welcome), bytes, offer);
        match plan(end - offset) {
            whole if whole.packets <= room => Some(whole),
            _ if self.packets_in_flight() != 0 && self.unrequested == 0 => None,
            _ => Some(plan(room.max(1) * mtu)),
        }
    }

    fn wait_for_window(&mut self, now: Instant) -> Result<Turn, SendFailure> {
        self.wait = if self.probe == Some(Probe::Urgent) { Wait::WindowUrgently } else { Wait::Window };
        if self.packets_in_flight() == 0 {
            self.recovery.note_waiting(now);
        }
        IDLE
    }

    /// Fails the current request, but only once those before it have completed (IBA 10.7.3).
    #[cold]
    fn fail_in_turn(&mut self, status: Status, cause: Cause) -> Result<Turn, SendFailure> {
        if self.current.index == self.queue.tail() {
            return Err(self.failure(status, cause));
        }
        Ok(self.wait_for_earlier())
    }

    /// Stops short of the current request. If the packets before it left it to ask for their ACK,
    /// a probe asks instead.
    #[cold]
    fn wait_for_earlier(&mut self) -> Turn {
        if self.unrequested == 0 || self.packets_in_flight() == 0 {
            return Turn::waiting(Backlog::None);
        }
        self.start_probing(Probe::Patient);
        Turn::waiting(Backlog::More)
    }

    /// The failure of the oldest request.
    #[cold]
    fn failure(&self, status: Status, cause: Cause) -> SendFailure {
        SendFailure::Request { status, cause: Box::new(cause), sequence: 0 }
    }

    pub fn handle_timeout(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        link: &dyn Link,
        path: &mut PathState,
    ) -> Result<(), SendFailure> {
        let settings = &endpoint.settings;
        self.recovery.wait_for_reader(cx.now, || link.cursors(settings.path.as_ref()?, settings.peer));
        match self.recovery.expire(cx.now, &endpoint.settings, &mut path.rtt) {
            Expiry::None => return Ok(()),
            Expiry::Early => cx.counters.early_retransmissions += 1,
            Expiry::Timeout => {
                cx.counters.timeouts += 1;
                endpoint.path().next_hop.suspect();
            }
            Expiry::Exhausted => {
                cx.counters.timeouts += 1;
                let (peer, path) = (endpoint.settings.peer, Arc::clone(endpoint.path()));
                let (attempts, heard) = (endpoint.settings.retry_count + 1, endpoint.heard);
                return Err(
                    self.failure(Status::RetryExceeded, Cause::NoAnswer { peer, path, attempts, heard })
                );
            }
        }
        self.start_probing(if self.recovery.silences() == 1 { Probe::Urgent } else { Probe::Patient });
        Ok(())
    }

    /// Completes the request that holds packet `sequence` with `status`, and flushes those before.
    pub fn fail(&mut self, endpoint: &Endpoint, sequence: u64, status: Status, fault: &Arc<Fault>) {
        let _ = self.complete_lingering(endpoint);
        // Success would promise that their frames are back.
        while self.is_lingering() {
            self.abandon_oldest(endpoint, Status::Flushed, Some(Arc::clone(fault)));
        }
        while let Some((wqe, _)) = self.queue.get(self.oldest.index) {
            self.oldest = self.oldest.after(wqe.packets);
            let culprit = sequence == 0 || sequence < self.oldest.first;
            self.abandon_oldest(
                endpoint,
                if culprit { status } else { Status::Flushed },
                Some(Arc::clone(fault)),
            );
            if culprit {
                break;
            }
        }
    }

    /// Completes every request as flushed.
    pub fn flush(&mut self, endpoint: &Endpoint, fault: &Option<Arc<Fault>>) {
        for _ in 0..self.queue.refresh() {
            self.abandon_oldest(endpoint, Status::Flushed, fault.clone());
        }
        self.start(Psn::of(self.sent));
    }

    fn abandon_oldest(&mut self, endpoint: &Endpoint, status: Status, fault: Option<Arc<Fault>>) {
        let Some((wqe, _)) = self.queue.get(self.queue.tail()) else { return };
        self.stamp.recall();
        let completion = Completion::failure(wqe.id, wqe.kind, endpoint.identity.queue_pair, status, fault);
        self.queue.discard_oldest();
        // An overrun has raised its own event, and this queue pair is failing already.
        let _ = self.completions.push_send(self.queue.tail(), || completion);
    }
}

/// Builds a packet in the link's room, and sends it.
#[inline]
fn emit_copy(
    link: &mut dyn Link,
    cx: &Context,
    endpoint: &Endpoint,
    (wqe, spare): (&Wqe, &[u8]),
    (packet, plan): (&RequestPacket, &Plan),
    header: &Header,
) -> Result<Handover, AccessError> {
    let (domain, payload, bytes) = (endpoint.identity.domain, wqe.payload(spare), packet.payload_bytes());
    // The response must have somewhere to go before the request has any effect.
    if let Payload::Sges(sges) = payload
        && wqe.opcode.kind.fetches()
    {
        cx.keys.check_writable(domain, sges)?;
    }
    let fill = |target: FrameMut<'_>, icrc: Option<&mut Icrc>| match payload {
        Payload::Sges(sges) => cx.keys.gather(domain, sges, packet.offset, target, icrc),
        Payload::Inline(data) => {
            copy_summing(data[packet.offset as usize..][..bytes].into(), target, icrc);
            Ok(())
        }
    };
    let sent = match wqe.attachment() {
        Some(Attachment::Destination { path, .. }) => emit(link, (path, Form::Frame), header, bytes, fill)?,
        _ => plan.emit((endpoint, link), header, bytes, fill)?,
    };
    Ok(Handover::of_copy(sent))
}
