//! What to send again after a loss, and when to stop.
//!
//! The requester goes back to the first packet that is missing, sends one *probe* for it, and waits.
//! Responses that arrive behind a gap are kept, so a READ's probe asks only for the gap. Gaps are probed
//! oldest first and one at a time, since rxe ignores a retry from before an earlier one of the same READ.
//!
//! The probe's answer tells whether what follows is lost too, or still on its way:
//!
//! - A responder sends the answer to a gap after the replies that it has queued, or drops those. Either way,
//!   what has not come by then never will.
//! - An ACK after a NAK, or of the probe and no more, shows all that the responder has. Any other may only
//!   have been late, with more behind it.
//! - The response to a READ or atomic that had not arrived shows nothing. Only if the very next request
//!   needs a probe too is the responder taken to have kept none.

use std::sync::Arc;

use super::gaps::Probe;
use super::recovery::Expiry;
use super::{Requester, SendFailure};
use crate::link::Link;
use crate::queue::{Cause, Status};
use crate::transport::endpoint::Endpoint;
use crate::transport::{Context, PathState};

impl Requester {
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

    pub(super) fn start_probing(&mut self, probe: Probe) {
        if self.next == self.sent {
            self.gaps.unrequested = self.unrequested;
        }
        (self.probe, self.gaps.lapsed_until, self.offers.until) = (Some(probe), 0, 0);
        self.recovery.note_rewind();
        self.rewind();
    }

    /// Goes back to the first packet that is not acknowledged.
    pub(super) fn rewind(&mut self) {
        (self.next, self.current, self.reads, self.unrequested) = (self.acknowledged, self.oldest, 0, 0);
    }

    /// Answers evidence of a lost packet. Timeouts alone use up retries: a NAK shows a live peer.
    #[cold]
    pub(super) fn go_back(&mut self, cx: &Context, path: &mut PathState) {
        if self.acknowledged < self.sent {
            path.window.note_loss(self.epoch, self.acknowledged, path.rtt.is_short());
            path.rtt.note_loss(cx.now);
            self.offers.note_missing(cx.now, self.acknowledged);
            self.start_probing(Probe::Urgent);
            self.recovery.note_reported_loss();
        }
    }

    /// Works through the answers beyond a gap that has just filled.
    #[cold]
    pub(super) fn catch_up(&mut self, endpoint: &Endpoint, cx: &Context) -> Result<(), SendFailure> {
        loop {
            self.acknowledge(endpoint, self.gaps.answered_until)?;
            let Some((header, payload)) = cx.reorder.find(self.gaps.place(self.acknowledged)) else {
                return Ok(());
            };
            self.place(endpoint, cx, header, payload)?;
        }
    }

    /// There is progress while probing for the packets `asked`, which are none if the probe has yet to leave.
    /// Returns whether more than those seem to have arrived or to be on their way.
    #[cold]
    pub(super) fn end_probe(&mut self, asked: std::ops::Range<u64>, is_ack: bool) -> bool {
        let is_rest_lost = match asked.start < self.gaps.answered_until {
            true if self.acknowledged < asked.end => return false,
            true => true,
            false if is_ack => self.acknowledged == asked.end || self.gaps.nak_sequence == Some(asked.start),
            false => self.gaps.resumed_from == Some(asked.start),
        };
        self.probe = None;
        if is_rest_lost && !asked.is_empty() {
            // A probe for a part of a request still counts as a READ outstanding.
            if self.acknowledged == self.next {
                self.rewind();
            }
            return false;
        }
        self.rewind();
        while self.current.index != self.unstarted
            && let Some((wqe, _)) = self.queue.get(self.current.index)
            && let following = self.current.after(wqe.packets)
            && following.first <= self.sent
        {
            (self.current, self.reads) = (following, self.reads + u8::from(wqe.needs_response()));
        }
        (self.next, self.reads) = (self.sent, self.reads + self.cuts.len());
        (self.unrequested, self.gaps.resumed_from) =
            (self.gaps.unrequested.min(self.packets_in_flight()), Some(asked.end));
        if self.recovery.silences() != 0 {
            self.gaps.lapsed_until = self.sent;
        }
        asked.end < self.sent
    }
}
