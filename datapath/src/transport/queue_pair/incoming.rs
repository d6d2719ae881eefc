//! A run on its way to the requester or the responder: by a fast path, or packet by packet through every check.

use super::QueuePair;
use crate::counters::DropReason;
use crate::link::{Run, Span};
use crate::memory::Source;
use crate::port::Frame;
use crate::queue::{Cause, Event, Overrun};
use crate::transport::requester::Response;
use crate::transport::{Context, PathState, State, span};
use crate::wire::{Bth, Header, Kind, Opcode, code};

/// What came of a run.
#[derive(Clone, Copy, Debug)]
pub struct Effect {
    /// Whether any request or data was taken.
    pub took_data: bool,
    /// Whether the queue pair must be asked to transmit. If not, only its deadline may have changed.
    pub needs_turn: bool,
}

impl QueuePair {
    /// Takes a run, and counts what it drops.
    #[inline]
    pub fn handle_run(&mut self, cx: &mut Context, path: &mut PathState, run: &Run<'_>) -> Effect {
        let predicted = self.take_predicted(cx, path, run, run.packets);
        let dropped =
            if predicted == run.packets.len() { 0 } else { self.handle_rest(cx, path, run, predicted) };
        let kind = Opcode::from_code(run.packets[0].head[0]).kind;
        // SENDs and WRITEs leave the requester alone.
        let is_quiet = kind.is_acknowledged() && dropped == 0 && self.endpoint.state != State::Error;
        Effect {
            took_data: dropped < run.packets.len() && !matches!(kind, Kind::Acknowledge | Kind::Congestion),
            needs_turn: !is_quiet || self.responder.has_output() || self.endpoint.notifier.owed,
        }
    }

    /// Takes the packets from `next` on, the first of which was not as predicted. Returns how many it dropped.
    #[inline(never)]
    fn handle_rest(
        &mut self,
        cx: &mut Context,
        path: &mut PathState,
        run: &Run<'_>,
        mut next: usize,
    ) -> usize {
        let (mut dropped, mut may_predict) = (0, true);
        while let Some(&packet) = run.packets.get(next) {
            if let Err(reason) = self.handle_packet(cx, path, run, packet) {
                cx.counters.drops.count(reason);
                dropped += 1;
            }
            next += 1;
            if may_predict && next < run.packets.len() {
                let predicted = self.take_predicted(cx, path, run, &run.packets[next..]);
                (next, may_predict) = (next + predicted, predicted != 0);
            }
        }
        dropped
    }

    /// Offers packets of a run to the fast path for their opcode, and returns how many it took.
    #[inline(always)]
    fn take_predicted(
        &mut self,
        cx: &mut Context,
        path: &mut PathState,
        run: &Run<'_>,
        packets: &[Frame<'_>],
    ) -> usize {
        let Self { endpoint, requester, responder, .. } = self;
        let is_usual = cx.is_fast
            && endpoint.heard
            && endpoint.is_rc()
            && matches!(endpoint.state, State::ReadyToSend | State::ReadyToReceive)
            && !run.crowded
            && !run.origin.met_congestion()
            && run.origin.span().is_none()
            && endpoint
                .settings
                .path
                .as_ref()
                .is_some_and(|path| run.origin.is_peer(path, endpoint.settings.peer));
        let Some(bth) = Bth::of(packets[0].head).filter(|_| is_usual) else { return 0 };
        let (opcode, Ok(bytes)) = (bth.opcode(), bth.payload_bytes(packets[0].len())) else { return 0 };
        let is_full = || {
            bytes == endpoint.settings.mtu.bytes() as usize && packets[0].len() == size_of::<Bth>() + bytes
        };
        let taken = match opcode.code {
            code::WRITE_ONLY => {
                Ok(responder.place_writes(endpoint, cx, (opcode, bytes), packets, requester.is_full()))
            }
            code::SEND_ONLY | code::SEND_ONLY_WITH_IMMEDIATE => {
                responder.place_sends(endpoint, cx, (opcode, bytes), packets, requester.is_full())
            }
            code::SEND_MIDDLE | code::WRITE_MIDDLE if is_full() => {
                Ok(responder.place_middles(endpoint, cx, opcode, packets))
            }
            code::READ_RESPONSE_MIDDLE if is_full() => {
                Ok(requester.place_middles(endpoint, cx, path, packets))
            }
            code::ACKNOWLEDGE => requester.take_acks(endpoint, cx, path, packets),
            _ => return 0,
        };
        let taken = taken.unwrap_or_else(|Overrun| {
            self.abort(Cause::Overrun);
            packets.len()
        });
        self.count_received(cx, taken, taken * bytes);
        taken
    }

    #[inline]
    fn count_received(&mut self, cx: &mut Context, packets: usize, payload_bytes: usize) {
        let (packets, bytes) = (packets as u64, payload_bytes as u64);
        self.endpoint.counters.received_packets += packets;
        self.endpoint.counters.received_bytes += bytes;
        cx.counters.received_packets += packets;
        cx.counters.received_bytes += bytes;
    }

    /// The general path, which defines what is right.
    fn handle_packet(
        &mut self,
        cx: &mut Context,
        path: &mut PathState,
        run: &Run<'_>,
        packet: Frame<'_>,
    ) -> Result<(), DropReason> {
        let (header, payload) = &Header::read(packet)?;
        let outcome = match run.origin.span() {
            Some(span) => self.handle_span(cx, path, run, (header, *payload), span),
            None => {
                self.count_received(cx, 1, payload.len());
                self.dispatch(cx, path, run, header, *payload)
            }
        };
        outcome.inspect_err(|_| self.endpoint.counters.dropped_packets += 1)
    }

    #[inline(never)]
    fn handle_span(
        &mut self,
        cx: &mut Context,
        path: &mut PathState,
        run: &Run<'_>,
        (header, payload): (&Header, Frame<'_>),
        span: Span,
    ) -> Result<(), DropReason> {
        let payload =
            span::open(span, self.endpoint.settings.mtu, header, payload).ok_or(DropReason::Invalid)?;
        self.count_received(cx, span::packets_of(&payload, span.mtu) as usize, payload.bytes());
        self.dispatch(cx, path, run, header, payload)?;
        cx.counters.pulled_bytes += span.holder.map_or(0, |_| payload.bytes() as u64);
        Ok(())
    }

    #[inline]
    fn dispatch(
        &mut self,
        cx: &mut Context,
        path: &mut PathState,
        Run { origin, crowded, .. }: &Run<'_>,
        header: &Header,
        payload: impl Source,
    ) -> Result<(), DropReason> {
        let (endpoint, opcode) = (&mut self.endpoint, header.opcode);
        if !endpoint.state.takes_packets() {
            return Err(DropReason::WrongState);
        }
        if endpoint.settings.path.as_ref().is_some_and(|path| !origin.is_peer(path, endpoint.settings.peer)) {
            return Err(DropReason::WrongPeer);
        }
        if opcode.kind == Kind::Congestion {
            cx.counters.received_cnps += 1;
            // A datagram queue pair has no peer to trust, so anyone could slow it down.
            if let (Some(dcqcn), Some(_)) = (&cx.dcqcn, &endpoint.settings.path)
                && !endpoint.settings.forgoes_dcqcn
            {
                endpoint.pacer.slow_down(cx.now, dcqcn);
            }
            return Ok(());
        }
        let marked = origin.met_congestion();
        if (marked || *crowded) && opcode.kind != Kind::Acknowledge {
            cx.counters.marked_packets += u64::from(marked);
            if let Some(dcqcn) = &cx.dcqcn
                && !endpoint.settings.forgoes_dcqcn
            {
                endpoint.notifier.note_congestion(cx.now, dcqcn);
            }
        }
        if !opcode.is_taken_by(endpoint.service) {
            return Err(DropReason::WrongService);
        }
        if !endpoint.heard {
            endpoint.heard = true;
            self.shared_state.set_heard(true);
            if endpoint.state == State::ReadyToReceive && endpoint.settings.path.is_some() {
                endpoint.raise(Event::Established);
            }
        }
        if opcode.is_response() {
            let outcome = self.requester.handle_response(endpoint, cx, path, header, payload);
            self.notice_drained();
            match outcome {
                Ok(Response::Taken) => {}
                Ok(Response::Dropped(reason)) => return Err(reason),
                Err(failure) => self.fail_send(failure),
            }
            return Ok(());
        }
        let outcome =
            self.responder.handle_request(endpoint, cx, origin, header, payload, self.requester.is_full());
        outcome.map_err(|rejected| self.reject(rejected))
    }
}
