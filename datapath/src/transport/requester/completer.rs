//! The requester's receiving half: what each response means, and completing requests in order.

use std::sync::Arc;

use super::gaps::Probe;
use super::{Requester, SendFailure};
use crate::counters::DropReason;
use crate::memory::{AccessError, Source};
use crate::port::Frame;
use crate::queue::{Cause, Completion, Fault, Flags, Overrun, Payload, Status};
use crate::transport::endpoint::Endpoint;
use crate::transport::settings::rnr_delay;
use crate::transport::{Context, PathState, span};
use crate::wire::{Header, Kind, Nak, Psn, Service, Syndrome};

/// What became of a response that failed no request.
pub(in crate::transport) enum Response {
    Taken,
    Dropped(DropReason),
}

/// What became of the payload of the response that was next.
#[derive(PartialEq, Eq)]
pub(super) enum Placement {
    Placed,
    /// It was offered, and could not be read from the peer's memory.
    NotPulled,
}

impl Requester {
    #[inline]
    pub fn handle_response(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        path: &mut PathState,
        header: &Header,
        payload: impl Source,
    ) -> Result<Response, SendFailure> {
        let ahead = header.psn.ahead_of(self.acknowledged);
        if ahead != 0 && header.opcode.kind == Kind::ReadResponse {
            self.recovery.note_other_response(cx.now, &endpoint.settings, &path.rtt);
        }
        let Some(sequence) = u64::try_from(ahead).ok().map(|ahead| self.acknowledged + ahead) else {
            return Ok(Response::Dropped(DropReason::Stale));
        };
        let is_ack = header.opcode.kind == Kind::Acknowledge;
        // A sequence NAK names the packet that is expected, which may be one not yet sent.
        let names_next = is_ack && header.aeth.syndrome == Syndrome::Nak(Nak::Sequence);
        if sequence >= self.sent + u64::from(names_next) || self.acknowledged == self.sent {
            return Ok(Response::Dropped(DropReason::Stale));
        }

        let (asked, syndrome) = (self.acknowledged..self.next, header.aeth.syndrome);
        let (had_gap, has_data) =
            (asked.start < self.gaps.answered_until, !is_ack && syndrome == Syndrome::Ack);
        // Any response vouches for the packets before it, and an ACK for its own too (IBA 9.7.5.1).
        let through = sequence + u64::from(is_ack && syndrome == Syndrome::Ack);
        let reached = self.acknowledge(endpoint, through)?;
        let mut response = Response::Taken;
        if reached && has_data && self.place(endpoint, cx, header, payload)? == Placement::NotPulled {
            response = Response::Dropped(DropReason::NotPulled);
            self.gaps.answered_until = self.gaps.answered_until.max(sequence + 1);
        }
        if self.acknowledged != asked.start {
            if had_gap {
                self.catch_up(endpoint, cx)?;
            }
            let was_late = self.probe.is_some() && self.end_probe(asked.clone(), is_ack);
            self.note_progress(endpoint, cx, path, asked.start, was_late);
            if was_late {
                self.recovery.expect_rest(cx.now, &path.rtt);
            }
        }

        match syndrome {
            Syndrome::Ack if reached => path.window.note_progress(
                cx.now,
                path.rtt.smoothed(),
                (self.acknowledged - asked.start) as u32,
            ),
            Syndrome::Ack if has_data => response = self.keep(cx, sequence, header, payload.packet()),
            Syndrome::Nak(Nak::Sequence) => {
                cx.counters.received_naks += 1;
                self.gaps.nak_sequence = Some(sequence);
            }
            Syndrome::Nak(nak) => {
                cx.counters.received_naks += 1;
                return Err(refusal(endpoint, nak, sequence));
            }
            Syndrome::ReceiverNotReady(timer) if reached => self.wait_for_receiver(endpoint, cx, timer)?,
            Syndrome::Ack | Syndrome::ReceiverNotReady(_) => {}
            Syndrome::Reserved => response = Response::Dropped(DropReason::Invalid),
        }
        // A READ or atomic before this packet went unanswered: an implied NAK (IBA 9.7.6.1.2).
        if !reached && through > self.gaps.answered_until {
            // After a response with data, `answered_until` is its own number, so the next one opens no gap.
            cx.counters.response_gaps += u64::from(has_data && sequence > self.gaps.answered_until + 1);
            self.gaps.answered_until = through;
            self.recovery.note_later_answer(cx.now, &endpoint.settings, &path.rtt);
        }
        let is_missing = match self.probe {
            None => {
                self.acknowledged < self.gaps.answered_until
                    || self.gaps.nak_sequence == Some(self.acknowledged)
            }
            // The rest of a flight says the same as its first, but the probe's own answer may have a gap too.
            Some(_) => !reached && (!had_gap || has_data && sequence + 1 == self.next),
        };
        if is_missing {
            self.go_back(cx, path);
        }
        Ok(response)
    }

    /// The packets from `before` to `acknowledged` have just been answered. If that ends a silence,
    /// `was_late` says that the peer may only have been slow.
    #[inline]
    pub(super) fn note_progress(
        &mut self,
        endpoint: &Endpoint,
        cx: &Context,
        path: &mut PathState,
        before: u64,
        was_late: bool,
    ) {
        let (in_flight, silences) = (self.acknowledged..self.next, self.recovery.silences());
        if self.recovery.note_progress(cx.now, &endpoint.settings, &mut path.rtt, in_flight) && !was_late {
            path.rtt.note_loss(cx.now);
            // Chance seldom takes the resend too.
            path.window.note_loss(self.epoch, before, silences == 1 && path.rtt.is_short());
        }
    }

    /// Puts a response that came behind a gap in the reorder buffer.
    #[cold]
    fn keep(&self, cx: &mut Context, sequence: u64, header: &Header, payload: Option<Frame<'_>>) -> Response {
        let place = self.gaps.place(sequence);
        if cx.reorder.find(place).is_some()
            || !payload.is_some_and(|payload| cx.reorder.store(place, header, payload))
        {
            return Response::Dropped(DropReason::OutOfSequence);
        }
        cx.counters.kept_packets += 1;
        Response::Taken
    }

    #[cold]
    fn wait_for_receiver(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        timer: u8,
    ) -> Result<(), SendFailure> {
        cx.counters.received_rnr_naks += 1;
        if self.recovery.is_paused() {
            return Ok(());
        }
        if !self.recovery.pause(cx.now + rnr_delay(timer), &endpoint.settings) {
            let (peer, path, attempts) =
                (endpoint.settings.peer, Arc::clone(endpoint.path()), endpoint.settings.rnr_retry + 1);
            return Err(self.failure(Status::RnrRetryExceeded, Cause::NeverReady { peer, path, attempts }));
        }
        self.start_probing(Probe::Patient);
        Ok(())
    }

    /// Takes packets before `through` as delivered. Stops, and returns `false`, at a request that
    /// only its own response can complete.
    #[inline]
    pub(super) fn acknowledge(&mut self, endpoint: &Endpoint, through: u64) -> Result<bool, Overrun> {
        if self.acknowledged >= through {
            return Ok(true);
        }
        let mut mark = self.oldest;
        let reached = loop {
            match self.queue.get(mark.index) {
                Some((wqe, _)) if !wqe.needs_response() => mark = mark.after(wqe.packets),
                _ => break false,
            }
            if mark.first >= through {
                break true;
            }
        };
        self.acknowledged = self.acknowledged.max(through.min(mark.first));
        self.retire(endpoint)?;
        Ok(reached)
    }

    /// Puts the response to packet `acknowledged` where its request says.
    #[inline]
    pub(super) fn place(
        &mut self,
        endpoint: &Endpoint,
        cx: &Context,
        header: &Header,
        payload: impl Source,
    ) -> Result<Placement, SendFailure> {
        let mismatch = || self.failure(Status::BadResponse, Cause::BadResponse);
        let (wqe, spare) = self.queue.get(self.oldest.index).ok_or_else(mismatch)?;
        let (mtu, index) = (endpoint.settings.mtu, (self.acknowledged - self.oldest.first) as u32);
        let (offset, bytes, packets) =
            (index * mtu.bytes(), payload.bytes(), span::packets_of(&payload, mtu));
        let (domain, end) = (endpoint.identity.domain, self.acknowledged + u64::from(packets));
        let placed = match (wqe.opcode.kind, header.opcode.kind, wqe.payload(spare)) {
            _ if end > self.sent => return Err(mismatch()),
            (Kind::Read, Kind::ReadResponse, Payload::Sges(sges)) => {
                if bytes != (wqe.bytes - offset).min(packets * mtu.bytes()) as usize {
                    return Err(self.failure(Status::BadResponse, Cause::UnequalMtu { bytes, mtu }));
                }
                cx.keys.scatter(domain, sges, offset, payload)
            }
            (Kind::CompareSwap | Kind::FetchAdd, Kind::AtomicAcknowledge, Payload::Sges(sges)) => {
                cx.keys.scatter(domain, sges, offset, Frame::from(&header.operand.to_ne_bytes()[..]))
            }
            (Kind::AtomicWrite | Kind::Flush, Kind::ReadResponse, _) if bytes == 0 => Ok(()),
            _ => return Err(mismatch()),
        };
        match placed {
            Ok(()) => {}
            Err(AccessError::NotPulled) => return Ok(Placement::NotPulled),
            Err(error) => return Err(self.failure(Status::LocalProtection, Cause::Local(error))),
        }
        let is_whole = index + packets == wqe.packets;
        let cuts = (self.acknowledged..end).filter(|&sequence| self.cuts.remove(sequence)).count();
        (self.reads, self.acknowledged) = (self.reads.saturating_sub(cuts as u8 + u8::from(is_whole)), end);
        self.retire(endpoint)?;
        Ok(Placement::Placed)
    }

    /// Completes the requests whose packets are all acknowledged.
    #[inline]
    pub(super) fn retire(&mut self, endpoint: &Endpoint) -> Result<(), Overrun> {
        let (mut oldest, mut must_linger) = (self.oldest, self.is_lingering());
        while oldest.index != self.unstarted
            && let Some((wqe, _)) = self.queue.get(oldest.index)
            && oldest.after(wqe.packets).first <= self.acknowledged
        {
            oldest = oldest.after(wqe.packets);
            if wqe.flags.intersects(Flags::SIGNALED | Flags::ATTACHED) {
                must_linger |= wqe.frames().is_some();
                if wqe.is_signaled() && !must_linger {
                    let (id, kind, bytes, number) =
                        (wqe.id, wqe.kind, wqe.bytes, endpoint.identity.queue_pair);
                    self.oldest = oldest;
                    self.queue.release_to(oldest.index);
                    self.completions
                        .push_send(oldest.index, || Completion::success(id, kind, number, bytes))?;
                }
            }
        }
        self.oldest = oldest;
        if must_linger {
            self.complete_lingering(endpoint)?;
        } else {
            self.queue.release_to(oldest.index);
        }
        // After going back, a late response may show that more had arrived than was thought.
        if self.next < self.acknowledged || (self.current.index.wrapping_sub(self.oldest.index) as i32) < 0 {
            self.rewind();
        }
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

#[cold]
fn refusal(endpoint: &Endpoint, nak: Nak, sequence: u64) -> SendFailure {
    let (status, advice) = match nak {
        Nak::RemoteAccess => {
            (Status::RemoteAccess, "check the remote key, the range, and the rights of its region")
        }
        Nak::InvalidRequest if endpoint.service == Service::XrcInitiator => (
            Status::RemoteInvalidRequest,
            "check that the request names an SRQ of that queue pair's XRC domain and process, and then the path MTU, receive sizes, access flags and max_dest_rd_atomic there",
        ),
        Nak::InvalidRequest => (
            Status::RemoteInvalidRequest,
            "check that both ends have the same path MTU, that its receives are large enough, that its queue pair's access flags allow this, that its max_dest_rd_atomic is not 0, and that atomics are aligned",
        ),
        Nak::RemoteOperation | Nak::Sequence => {
            (Status::RemoteOperation, "check the keys of the receives posted there")
        }
    };
    let cause = Cause::Refused { peer: endpoint.settings.peer, path: Arc::clone(endpoint.path()), advice };
    SendFailure::Request { status, cause: Box::new(cause), sequence }
}
