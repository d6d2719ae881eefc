//! The responder: puts a peer's requests in order, and owes it the right answers.
//!
//! Handling a request never transmits. It leaves a reply in the queue or an acknowledgement owed,
//! so one ACK covers however many packets a batch brought, and no ACK passes an earlier reply.

mod acknowledger;
mod execute;
mod rejection;
mod replies;
mod runs;

use std::sync::Arc;

use self::acknowledger::Acknowledger;
use self::execute::Executor;
use self::rejection::Refusal;
pub(super) use self::rejection::Rejected;
use self::replies::Replies;
use super::endpoint::Endpoint;
use super::reorder::{Connection, Place, REACH_PACKETS};
use super::{Backlog, Context, RunOutcome, Turn, span};
use crate::counters::DropReason;
use crate::journal::{Ack, AckTable};
use crate::link::{Link, Origin};
use crate::memory::{Domain, Keys, Source};
use crate::port::Frame;
use crate::queue::{Cause, CompletionWriter, Event, Fault, ReceiveQueue, Status, XrcSrqs};
use crate::time::Instant;
use crate::wire::{Aeth, Bth, Header, Kind, Nak, Opcode, Psn, Service, Syndrome};

/// The application may end as soon as it sees a message, with the ACK still owed.
#[inline]
fn note_delivered(endpoint: &Endpoint, acks: &[Arc<AckTable>], psn: Psn, msn: u32, now: Instant) {
    let ack = Ack { peer: endpoint.settings.peer.get(), psn: psn.get(), msn, at_nanos: now.0 };
    acks.iter().for_each(|table| table.set(endpoint.identity.queue_pair, ack));
}

pub(super) struct Responder {
    executor: Executor,
    replies: Replies,
    acknowledger: Acknowledger,
    connection: Connection,
    expected: u64,
    /// The end of the packets that were seen beyond a gap.
    seen_until: u64,
    /// The last of those to arrive.
    last_early: u64,
    /// Messages completed.
    msn: u32,
    /// Whether a NAK has named `expected`. Only one may (IBA 9.7.5.2.1), for each time that the requester tries.
    complained: bool,
}

impl Responder {
    pub fn new(domain: Domain, receives: Arc<ReceiveQueue>, completions: CompletionWriter) -> Self {
        Self {
            executor: Executor::new(domain, receives, completions),
            replies: Replies::default(),
            acknowledger: Acknowledger::default(),
            connection: Connection::default(),
            expected: 0,
            seen_until: 0,
            last_early: 0,
            msn: 0,
            complained: false,
        }
    }

    pub fn start(&mut self, psn: Psn) {
        self.connection = Connection::default();
        // One lap in, so that a duplicate from before the start still has a number.
        self.expected = (1 << 24) + u64::from(psn.get());
        (self.seen_until, self.msn, self.complained) = (0, 0, false);
    }

    /// Drops everything, posted receives included, without a completion.
    pub fn reset(&mut self) {
        self.executor.reset();
        self.replies.reset();
        (self.acknowledger, self.expected) = Default::default();
    }

    /// Stops reading memory for the peer. An ACK behind an abandoned reply would mislead it.
    pub fn abandon_replies(&mut self) {
        if !self.replies.is_empty() {
            self.replies.reset();
            self.acknowledger.settle();
        }
    }

    pub fn flush(&mut self, endpoint: &Endpoint, fault: &Option<Arc<Fault>>) {
        self.executor.flush(endpoint, fault);
    }

    pub fn make_room(&mut self) {
        self.replies.make_room();
    }

    pub fn shares_receives(&self) -> bool {
        self.executor.shares_receives()
    }

    pub fn expected_psn(&self) -> Psn {
        Psn::of(self.expected)
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.replies.next_deadline().min(self.acknowledger.deadline())
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.replies.handle_timeout(now);
        self.acknowledger.handle_timeout(now);
    }

    #[inline]
    pub fn note_own_request(&mut self) {
        self.acknowledger.note_own_request();
    }

    #[inline]
    pub fn release_ack(&mut self, now: Instant, is_in_lockstep: bool) {
        self.acknowledger.release(now, is_in_lockstep);
    }

    #[inline]
    pub fn is_holding_ack(&self) -> bool {
        self.acknowledger.is_held()
    }

    /// Whether its program sleeps on events. Such programs, and so their peers, may count on a send completing before
    /// its reply arrives.
    #[inline]
    pub fn is_slept_on(&self) -> bool {
        self.executor.is_slept_on()
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        self.acknowledger.is_due() || !self.replies.is_empty()
    }

    /// An application `cannot_reply` while its send queue is full, so no ACK is then held for a reply.
    #[inline]
    pub fn handle_request(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        origin: &Origin<'_>,
        header: &Header,
        payload: impl Source,
        cannot_reply: bool,
    ) -> Result<(), Rejected> {
        if !endpoint.is_reliable() {
            return match (endpoint.service, payload.packet(), origin.network()) {
                (Service::UnreliableConnected, Some(payload), _) => {
                    self.handle_unreliable(endpoint, &cx.keys, header, payload)
                }
                (_, Some(payload), Some(network)) => {
                    self.executor.datagram(endpoint, &cx.keys, network, header, payload)
                }
                _ => Err(Rejected::Dropped(DropReason::Invalid)),
            };
        }
        let ahead = header.psn.ahead_of(self.expected);
        if ahead != 0 {
            let sequence = self.expected.wrapping_add_signed(ahead.into());
            return if ahead < 0 {
                self.handle_duplicate(endpoint, cx, header, sequence)
            } else {
                self.handle_early(cx, header, payload.packet(), sequence)
            };
        }
        self.accept(
            endpoint,
            (&cx.keys, &cx.xrc_srqs),
            (&cx.acks, cx.now),
            header,
            payload,
            &mut cx.counters.sent_rnr_naks,
        )?;
        self.note_accepted(cx.now, header.opcode, header.ack_request, cannot_reply);
        if self.expected < self.seen_until {
            self.catch_up(endpoint, cx, header.ack_request || !header.opcode.kind.is_acknowledged())?;
        }
        Ok(())
    }

    #[inline]
    fn note_accepted(&mut self, now: Instant, opcode: Opcode, ack_request: bool, cannot_reply: bool) {
        self.acknowledger.note_accepted(now, opcode, ack_request, cannot_reply || self.is_slept_on());
    }

    /// Carries out the request that is next in order.
    #[inline]
    fn accept(
        &mut self,
        endpoint: &Endpoint,
        (keys, xrc_srqs): (&Keys, &XrcSrqs),
        (acks, now): (&[Arc<AckTable>], Instant),
        header: &Header,
        payload: impl Source,
        rnr_naks: &mut u64,
    ) -> Result<(), Rejected> {
        let opcode = header.opcode;
        let msn = self.msn.wrapping_add(opcode.position.ends().into());
        if opcode.has_xrceth() {
            self.executor.select_srq(endpoint, xrc_srqs, header.srq)?;
        }
        self.executor.check_order(opcode)?;
        let span = match payload.packet() {
            Some(payload) if !opcode.kind.is_acknowledged() => self.replies.execute(
                endpoint,
                (keys, self.executor.domain()),
                header,
                payload,
                self.expected,
                msn,
            )?,
            _ => {
                let packets = span::packets_of(&payload, endpoint.settings.mtu);
                let last = Psn::of(self.expected + u64::from(packets - 1));
                let outcome = self.executor.place(endpoint, keys, header, payload, || {
                    note_delivered(endpoint, acks, last, msn, now);
                });
                match outcome {
                    Err(Rejected::Dropped(DropReason::NoReceive)) => {
                        *rnr_naks += 1;
                        self.turn_back(Syndrome::ReceiverNotReady(endpoint.settings.min_rnr_timer));
                    }
                    Err(Rejected::Dropped(DropReason::NotPulled)) => {
                        self.turn_back(Syndrome::Nak(Nak::Sequence))
                    }
                    Err(Rejected::Fatal(_)) => self.executor.claim_receive_for(opcode),
                    _ => {}
                }
                outcome.map(|()| packets)?
            }
        };
        (self.expected, self.msn, self.complained) = (self.expected + u64::from(span), msn, false);
        Ok(())
    }

    /// Has the next packet come again, and with it all that was seen beyond it.
    fn turn_back(&mut self, syndrome: Syndrome) {
        (self.complained, self.seen_until, self.last_early) = (true, 0, 0);
        self.acknowledger.owe(syndrome);
    }

    /// Works through the packets kept beyond a gap that has just filled, and names the next gap if it `is_asked`.
    /// A requester that does not ask is sending all the rest again, and a NAK would only make it start over.
    #[cold]
    fn catch_up(&mut self, endpoint: &Endpoint, cx: &mut Context, is_asked: bool) -> Result<(), Rejected> {
        let gap = self.expected;
        while let Some((header, payload)) =
            cx.reorder.find(Place { connection: self.connection, sequence: self.expected })
        {
            match self.accept(endpoint, (&cx.keys, &cx.xrc_srqs), (&cx.acks, cx.now), header, payload, &mut 0)
            {
                // A requester that goes back is about to send it again, and each RNR NAK would cost it a retry.
                Err(Rejected::Dropped(DropReason::NoReceive)) => {
                    self.complained = false;
                    self.acknowledger.owe(Syndrome::Ack);
                    return Ok(());
                }
                outcome => outcome?,
            }
        }
        // While a gap is still being filled, another NAK would only send the requester back again.
        if self.expected != gap {
            self.complained = self.expected < self.seen_until;
            self.acknowledger.owe(if self.complained && is_asked {
                Syndrome::Nak(Nak::Sequence)
            } else {
                Syndrome::Ack
            });
        }
        Ok(())
    }

    #[cold]
    fn handle_early(
        &mut self,
        cx: &mut Context,
        header: &Header,
        payload: Option<Frame<'_>>,
        sequence: u64,
    ) -> Result<(), Rejected> {
        let place = Place { connection: self.connection, sequence };
        // The requester has gone back, and the packet that it began with is lost again. It would wait out its timeout.
        let is_another_try =
            sequence <= std::mem::replace(&mut self.last_early, sequence) && cx.reorder.find(place).is_some();
        if !std::mem::replace(&mut self.complained, true) || is_another_try {
            self.acknowledger.owe(Syndrome::Nak(Nak::Sequence));
        }
        if sequence - self.expected > REACH_PACKETS
            || !payload.is_some_and(|payload| cx.reorder.store(place, header, payload))
        {
            return Err(Rejected::Dropped(DropReason::OutOfSequence));
        }
        cx.counters.kept_packets += 1;
        self.seen_until = self.seen_until.max(sequence + 1);
        Ok(())
    }

    /// A duplicate has no effect again, but is answered again (IBA 9.7.5.1.4), whether or not it asks:
    /// mlx5 asks only once in 256 packets.
    #[cold]
    fn handle_duplicate(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        header: &Header,
        sequence: u64,
    ) -> Result<(), Rejected> {
        cx.counters.duplicate_packets += 1;
        if !header.opcode.kind.is_acknowledged() {
            return self.replies.replay(endpoint, cx, header, sequence..self.expected, self.msn);
        }
        if self.acknowledger.owed().is_none() {
            self.acknowledger.owe(Syndrome::Ack);
        }
        Ok(())
    }

    /// UC answers nothing. A message that loses a packet or fails a check is dropped, and the next
    /// one that starts sets the PSN (IBA 9.8.2).
    fn handle_unreliable(
        &mut self,
        endpoint: &Endpoint,
        keys: &Keys,
        header: &Header,
        payload: Frame<'_>,
    ) -> Result<(), Rejected> {
        if header.opcode.kind == Kind::Unsupported {
            return Err(Rejected::Dropped(DropReason::Invalid));
        }
        if header.opcode.position.starts() || header.psn != self.expected_psn() {
            self.executor.abandon_message();
        }
        self.expected = u64::from(header.psn.get()) + 1;
        if !self.executor.is_in_order(header.opcode) {
            self.executor.abandon_message();
            return Err(Rejected::Dropped(DropReason::OutOfSequence));
        }
        self.executor.place(endpoint, keys, header, payload, || ()).map_err(|rejected| {
            self.executor.abandon_message();
            match rejected {
                Rejected::Fatal(refusal) if refusal.receive == Some(Status::LocalLength) => {
                    self.executor.drop_long_message(endpoint, refusal.cause)
                }
                Rejected::Fatal(refusal) if refusal.receive.is_none() => {
                    let reason = refusal.drop_reason();
                    endpoint.report(refusal.cause);
                    Rejected::Dropped(reason)
                }
                rejected => rejected,
            }
        })
    }

    /// Tells both the peer and the application why the connection ends.
    pub fn refuse(&mut self, endpoint: &Endpoint, refusal: Refusal) -> Arc<Fault> {
        if endpoint.is_reliable() {
            self.acknowledger.owe(Syndrome::Nak(refusal.nak));
        }
        let fault = endpoint.report(refusal.cause);
        let (status, event) = match refusal.nak {
            Nak::RemoteAccess => (Status::LocalAccess, Event::AccessViolation),
            _ => (Status::RemoteInvalidRequest, Event::InvalidRequest),
        };
        self.executor.drop_destroyed_receive();
        // An error that a receive can report raises no event (IBA 9.9.3.1.3).
        if self.executor.holds_receive() {
            self.executor.fail_receive(endpoint, refusal.receive.unwrap_or(status), Some(Arc::clone(&fault)));
        } else {
            endpoint.raise(event);
        }
        fault
    }

    /// Sends up to `most` packets of the next reply, or else the acknowledgement if it is due.
    #[inline]
    pub fn transmit(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        most: u32,
    ) -> Result<Turn, Rejected> {
        if !self.replies.is_empty() {
            return self.replies.transmit(endpoint, cx, link, most).map_err(|(sequence, error)| {
                // The memory went away in the middle of a READ, so the NAK names that packet.
                self.expected = sequence;
                Rejected::fatal(Nak::RemoteAccess, Cause::Denied(error), None)
            });
        }
        if !self.acknowledger.is_due() {
            return Ok(Turn::waiting(Backlog::None));
        }
        let is_sent = self.flush_acknowledgement(endpoint, cx, link);
        Ok(Turn { sent: is_sent.into(), then: Some(if is_sent { Backlog::None } else { Backlog::Soon }) })
    }

    /// Sends what is owed, due or not. Returns whether it did.
    #[inline(never)]
    pub fn flush_acknowledgement(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
    ) -> bool {
        let Some(syndrome) = self.acknowledger.owed().filter(|_| self.replies.is_empty()) else {
            return false;
        };
        // An ACK names the last packet taken, and a NAK the one that was not.
        let psn = Psn::of(self.expected - u64::from(syndrome == Syndrome::Ack));
        let (opcode, aeth) = (Opcode::acknowledge(endpoint.service), Aeth { syndrome, msn: self.msn });
        let bth = Bth::new(opcode, endpoint.settings.peer, false, 0).numbered(psn, false);
        let RunOutcome { sent, .. } = endpoint.send_run(link, opcode, 1, 0, move |_, room| {
            *bth.write(room.headers()).first_chunk_mut()? = aeth.to_bytes();
            room.seal(size_of::<Bth>() + 4, 0, |_, _| Err(())).ok()
        });
        if sent != 0 {
            cx.counters.sent_naks += u64::from(matches!(syndrome, Syndrome::Nak(_)));
            endpoint.count_sent(cx, 1, 0, false);
            self.acknowledger.settle();
        }
        sent != 0
    }
}
