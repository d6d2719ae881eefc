//! A queue pair: its two roles, and the state that their failures and the user's transitions move.

use std::sync::Arc;

use super::endpoint::Endpoint;
use super::requester::{Requester, SendFailure};
use super::responder::{Rejected, Responder};
use super::{Backlog, Context, PathState, Settings, SharedState, Standing, State, Turn, Wait, span};
use crate::counters::{DropReason, QueuePairCounters};
use crate::link::{Link, Run, Span};
use crate::memory::{Accessor, Domain, Source};
use crate::port::Frame;
use crate::queue::{Cause, CompletionWriter, Consumer, Event, Fault, Observer, Overrun, ReceiveQueue, Wqe};
use crate::time::Instant;
use crate::wire::{Bth, Header, Kind, Opcode, Psn, Qpn, Service, code};

/// What a queue pair is made of.
#[allow(missing_docs)]
pub struct Parts {
    pub service: Service,
    /// For an XRC target, its XRC domain.
    pub domain: Domain,
    pub sends: Consumer<Wqe>,
    pub receives: Arc<ReceiveQueue>,
    pub send_completions: CompletionWriter,
    pub receive_completions: CompletionWriter,
    pub shared_state: Arc<SharedState>,
    pub observer: Observer,
}

/// What came of a run.
#[derive(Clone, Copy, Debug)]
pub struct Effect {
    /// Whether any request or data was taken.
    pub took_data: bool,
    /// Whether the queue pair must be asked to transmit. If not, only its deadline may have changed.
    pub needs_turn: bool,
}

/// One queue pair, owned by one worker at a time.
///
/// After [`handle_run`](Self::handle_run), [`handle_timeout`](Self::handle_timeout),
/// [`modify`](Self::modify) or a post, call [`transmit`](Self::transmit) until there is no
/// [`Backlog`], and then heed [`next_deadline`](Self::next_deadline).
pub struct QueuePair {
    endpoint: Endpoint,
    requester: Requester,
    responder: Responder,
    shared_state: Arc<SharedState>,
    /// What put it in an error state, for the completions that are flushed.
    fault: Option<Arc<Fault>>,
    draining: bool,
}

impl QueuePair {
    /// A queue pair in the reset state.
    pub fn new(number: Qpn, parts: Parts) -> Self {
        let endpoint = Endpoint {
            identity: Accessor { domain: parts.domain, queue_pair: number },
            service: parts.service,
            state: State::Reset,
            settings: Settings::default(),
            heard: false,
            blocked_source: None,
            counters: QueuePairCounters::default(),
            observer: parts.observer,
            pacer: Default::default(),
            notifier: Default::default(),
        };
        Self {
            endpoint,
            requester: Requester::new(parts.sends, parts.send_completions),
            responder: Responder::new(parts.domain, parts.receives, parts.receive_completions),
            shared_state: parts.shared_state,
            fault: None,
            draining: false,
        }
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.endpoint.identity.queue_pair
    }

    /// Its transport service.
    #[inline]
    pub fn service(&self) -> Service {
        self.endpoint.service
    }

    /// Its state.
    pub fn state(&self) -> State {
        self.endpoint.state
    }

    /// Its attributes.
    pub fn settings(&self) -> &Settings {
        &self.endpoint.settings
    }

    /// The next PSN that it will send, and the next that it expects.
    pub fn next_psns(&self) -> (Psn, Psn) {
        (self.requester.next_psn(), self.responder.expected_psn())
    }

    /// Whether it is in SQD with requests still under way.
    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// Whether a request that it has started has yet to complete.
    pub fn awaits_peer(&self) -> bool {
        !self.requester.is_drained()
    }

    /// Whether it has requests that the peer's next answers will let go.
    pub fn sends_more_when_answered(&mut self) -> bool {
        self.endpoint.state == State::ReadyToSend
            && self.endpoint.settings.rate_limit_kbps == 0
            && self.requester.is_behind_own_packets()
    }

    /// Whether the peer may have yet to pull what counts as sent.
    pub fn has_offers_out(&self) -> bool {
        self.requester.has_offers_out()
    }

    /// Its counters.
    pub fn counters(&self) -> QueuePairCounters {
        self.endpoint.counters
    }

    /// The packets that it has sent or asked for, and that may still be on their way.
    #[inline]
    pub fn packets_in_flight(&self) -> u32 {
        if self.requester.has_lapsed() { 0 } else { self.requester.packets_in_flight() }
    }

    /// What held up its requests in its last turn.
    #[inline]
    pub fn waits_for(&self) -> Wait {
        self.requester.waits_for()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.requester.next_deadline().min(self.responder.next_deadline()).min(self.endpoint.pacer.deadline())
    }

    /// Makes a transition that the caller has found legal.
    pub fn modify(&mut self, state: State, settings: Settings) {
        let from = self.endpoint.state;
        let static_rate_kbps = settings.path.as_ref().map_or(0, |path| path.static_rate_kbps);
        self.endpoint.pacer.set_limits([settings.rate_limit_kbps, static_rate_kbps]);
        self.endpoint.settings = settings;
        match (from, state) {
            (_, State::Error) => {
                self.responder.abandon_replies();
                return self.fail(None);
            }
            (_, State::Reset) => {
                self.requester.reset();
                self.responder.reset();
                self.shared_state.set_heard(false);
                (self.endpoint.pacer, self.endpoint.notifier) = Default::default();
                (self.endpoint.settings, self.endpoint.heard, self.fault) =
                    (Settings::default(), false, None);
            }
            (State::Init, State::ReadyToReceive) => self.responder.start(self.endpoint.settings.receive_psn),
            (State::ReadyToReceive, State::ReadyToSend) => {
                self.requester.start(self.endpoint.settings.send_psn)
            }
            (State::SendQueueError, _) => self.requester.flush(&self.endpoint, &self.fault.take()),
            _ => {}
        }
        self.draining = state == State::SendQueueDrained && (self.draining || from == State::ReadyToSend);
        self.enter(state);
        self.notice_drained();
    }

    /// Changes [`Settings::forgoes_dcqcn`], unless it is connected.
    pub fn forgo_dcqcn(&mut self, forgoes: bool) {
        if matches!(self.endpoint.state, State::Reset | State::Init) {
            self.endpoint.settings.forgoes_dcqcn = forgoes;
        }
    }

    /// Allocates now what the first READ or atomic would, and so might fault on.
    pub fn make_room(&mut self) {
        self.responder.make_room();
    }

    /// Fails the queue pair for a reason outside the protocol.
    pub fn abort(&mut self, cause: Cause) {
        if self.endpoint.state.takes_packets() {
            let fault = self.endpoint.report(cause);
            self.endpoint.raise(Event::QueuePairFatal);
            self.fail(Some(fault));
        }
    }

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

    /// The general path.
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
            let dropped = outcome.map_err(|failure| self.fail_send(failure)).ok().flatten();
            return dropped.map_or(Ok(()), Err);
        }
        let outcome =
            self.responder.handle_request(endpoint, cx, origin, header, payload, self.requester.is_full());
        outcome.map_err(|rejected| self.reject(rejected))
    }

    /// Does what is due at `cx.now`; being early is harmless.
    pub fn handle_timeout(&mut self, cx: &mut Context, link: &dyn Link, path: &mut PathState) {
        self.responder.handle_timeout(cx.now);
        self.endpoint.pacer.handle_timeout(cx.now);
        if let Err(failure) = self.requester.handle_timeout(&self.endpoint, cx, link, path) {
            self.fail_send(failure);
        }
    }

    /// Takes one turn, with its own packets left out of the path's window. Returns how many it sent,
    /// and what is left.
    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &mut PathState,
        standing: Standing,
    ) -> (u32, Backlog) {
        let mut sent = 0;
        if self.endpoint.notifier.owed {
            self.endpoint.notify_congestion(cx, link);
        }
        // An ACK that the peer waits for goes ahead of the reply that it was held for. The peer can then answer that.
        if self.responder.is_holding_ack() && self.requester.has_posts() {
            self.responder.release_ack(cx.now, self.requester.is_full());
            if self.responder.has_output() {
                sent += u32::from(self.responder.flush_acknowledgement(&mut self.endpoint, cx, link));
            }
        } else if self.responder.has_output() && self.responder.is_slept_on() {
            self.responder.flush_acknowledgement(&mut self.endpoint, cx, link);
        }
        let requests = self.transmit_requests(cx, link, path, standing, &mut sent);
        if sent != 0 {
            self.responder.note_own_request();
        }
        if !self.responder.has_output() {
            return (sent, requests);
        }
        let limit = sent + cx.turn_packets;
        while sent < limit {
            match self.responder.transmit(&mut self.endpoint, cx, link, limit - sent) {
                Ok(Turn { sent: more, then: None }) => sent += more,
                Ok(Turn { sent: more, then: Some(backlog) }) => return (sent + more, backlog.max(requests)),
                Err(rejected) => cx.counters.drops.count(self.reject(rejected)),
            }
        }
        (sent, Backlog::More)
    }

    /// Sends an ACK that is being held back, as must happen before the queue pair goes away.
    pub fn flush_acknowledgement(&mut self, cx: &mut Context, link: &mut dyn Link) {
        self.responder.flush_acknowledgement(&mut self.endpoint, cx, link);
    }

    #[inline]
    fn transmit_requests(
        &mut self,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &mut PathState,
        standing: Standing,
        sent: &mut u32,
    ) -> Backlog {
        match self.endpoint.state {
            State::ReadyToSend | State::SendQueueDrained => {
                let outcome =
                    match self.requester.transmit(&mut self.endpoint, cx, link, path, standing, sent) {
                        Ok(backlog) if self.requester.is_lingering() => {
                            self.requester.linger(&self.endpoint, backlog)
                        }
                        outcome => outcome,
                    };
                self.notice_drained();
                match outcome {
                    Ok(backlog) => return backlog,
                    Err(failure) => self.fail_send(failure),
                }
            }
            State::SendQueueError | State::Error => self.flush(),
            State::Reset | State::Init | State::ReadyToReceive => {}
        }
        Backlog::None
    }

    #[inline]
    fn notice_drained(&mut self) {
        if self.draining && self.requester.is_drained() {
            self.draining = false;
            if self.endpoint.settings.notify_drained {
                self.endpoint.raise(Event::SendQueueDrained);
            }
        }
    }

    fn enter(&mut self, state: State) {
        self.endpoint.state = state;
        self.shared_state.set(state);
    }

    /// The state changes before the failed completion appears, so whoever sees one sees the other.
    #[cold]
    fn fail_send(&mut self, failure: SendFailure) {
        let SendFailure::Request { status, cause, sequence } = failure else {
            return self.abort(Cause::Overrun);
        };
        let fault = self.endpoint.report(*cause);
        let reliable = self.endpoint.is_reliable();
        self.shared_state.set(if reliable { State::Error } else { State::SendQueueError });
        self.requester.fail(&self.endpoint, sequence, status, &fault);
        if reliable {
            return self.fail(Some(fault));
        }
        (self.fault, self.draining) = (Some(fault), false);
        self.enter(State::SendQueueError);
        self.flush();
    }

    #[cold]
    fn reject(&mut self, rejected: Rejected) -> DropReason {
        let refusal = match rejected {
            Rejected::Dropped(reason) => return reason,
            Rejected::Overrun => {
                self.abort(Cause::Overrun);
                return DropReason::NoReceive;
            }
            Rejected::Fatal(refusal) => refusal,
        };
        let reason = refusal.drop_reason();
        self.shared_state.set(State::Error);
        let fault = self.responder.refuse(&self.endpoint, *refusal);
        self.fail(Some(fault));
        reason
    }

    fn fail(&mut self, fault: Option<Arc<Fault>>) {
        let first = self.endpoint.state != State::Error;
        if first {
            (self.fault, self.draining) = (fault, false);
            self.enter(State::Error);
        }
        self.flush();
        if first && self.responder.shares_receives() {
            self.endpoint.raise(Event::LastReceiveReached);
        }
    }

    fn flush(&mut self) {
        self.requester.flush(&self.endpoint, &self.fault);
        if self.endpoint.state == State::Error {
            self.responder.flush(&self.endpoint, &self.fault);
        }
    }
}
