//! A queue pair: its two roles, and the state that their failures and the user's transitions move.

mod incoming;

use std::sync::Arc;

pub use self::incoming::Effect;
use super::endpoint::Endpoint;
use super::requester::{Requester, SendFailure};
use super::responder::{Rejected, Responder};
use super::{Backlog, Context, PathState, Settings, SharedState, Standing, State, Turn, Wait};
use crate::counters::{DropReason, QueuePairCounters};
use crate::link::Link;
use crate::memory::{Accessor, Domain};
use crate::queue::{Cause, CompletionWriter, Consumer, Event, Fault, Observer, ReceiveQueue, Wqe};
use crate::time::Instant;
use crate::wire::{Psn, Qpn, Service};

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

#[cfg(test)]
impl Parts {
    /// For a test that only sends. Returns the completion queue too, which holds `entries`.
    pub(crate) fn sending(
        service: Service,
        sends: Consumer<Wqe>,
        entries: u32,
    ) -> (Self, Arc<crate::queue::CompletionQueue>) {
        let observer: Observer = Arc::new(drop);
        let completions =
            Arc::new(crate::queue::CompletionQueue::new(entries, Default::default(), Arc::clone(&observer)));
        let parts = Self {
            service,
            domain: Domain(0),
            sends,
            receives: Arc::new(ReceiveQueue::new(Domain(0), 1, 1, None)),
            send_completions: completions.writer(),
            receive_completions: completions.writer(),
            shared_state: Arc::default(),
            observer,
        };
        (parts, completions)
    }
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

    /// The QPN that peers name in their BTH.
    #[inline]
    pub fn number(&self) -> Qpn {
        self.endpoint.identity.queue_pair
    }

    /// It is fixed when the queue pair is made.
    #[inline]
    pub fn service(&self) -> Service {
        self.endpoint.service
    }

    /// A failure moves it too, with no call of [`modify`](Self::modify).
    pub fn state(&self) -> State {
        self.endpoint.state
    }

    /// As the last transition left them.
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

    /// Since it was made. A reset does not clear them.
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
