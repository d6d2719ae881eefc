//! The requester's sending half: a turn, and the general path from a WQE to its packets.

use super::gaps::Probe;
use super::lent::{self, Misfit};
use super::packetizer::RequestPacket;
use super::{Requester, SendFailure};
use crate::link::{Form, Link, Welcome};
use crate::memory::AccessError;
use crate::port::{FrameMut, Handover};
use crate::queue::{Attachment, Cause, CompletionKind, Flags, Payload, Status, Wqe};
use crate::time::{Instant, Nanos};
use crate::transport::endpoint::{Endpoint, emit};
use crate::transport::span::{MIN_PULL_BYTES, SpanPlan};
use crate::transport::window::Allowance;
use crate::transport::{Backlog, Context, PathState, Standing, State, Turn, Wait};
use crate::wire::{Header, Icrc, Kind, Psn, Qpn, Service, Trailer, copy_summing};

/// A paced sender asks for an ACK this often, so that its pauses are not taken for loss.
const PACED_ACK_INTERVAL: Nanos = Nanos::micros(50);

const IDLE: Result<Turn, SendFailure> = Ok(Turn::waiting(Backlog::None));

impl Requester {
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
        let (mut span, mut plan) = (1, SpanPlan::ONE_PACKET);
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
    ) -> Option<SpanPlan> {
        let (Payload::Sges(sges @ [_, ..]), mtu) = (wqe.payload(spare), endpoint.settings.mtu.bytes()) else {
            return Some(SpanPlan::ONE_PACKET);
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
}

/// Builds a packet in the link's room, and sends it.
#[inline]
fn emit_copy(
    link: &mut dyn Link,
    cx: &Context,
    endpoint: &Endpoint,
    (wqe, spare): (&Wqe, &[u8]),
    (packet, plan): (&RequestPacket, &SpanPlan),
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
    match wqe.attachment() {
        Some(Attachment::Destination { path, .. }) => emit(link, (path, Form::Frame), header, bytes, fill),
        _ => plan.emit((endpoint, link), header, bytes, fill),
    }
}
