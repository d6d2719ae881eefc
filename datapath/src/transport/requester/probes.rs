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

use super::{Requester, SendFailure};
use crate::counters::DropReason;
use crate::port::Frame;
use crate::transport::endpoint::Endpoint;
use crate::transport::reorder::{Connection, Place};
use crate::transport::{Context, PathState};
use crate::wire::Header;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// The first after a loss. It goes ahead of other queue pairs, while what followed is still kept.
    Urgent,
    /// Any other. Those of stalled connections go on and on, so they wait their turn.
    Patient,
}

/// What is known of the packets beyond `acknowledged`.
#[derive(Default)]
pub(super) struct Gaps {
    connection: Connection,
    /// The responder has answered every request before this packet.
    pub answered_until: u64,
    /// The request that a sequence NAK said is missing.
    pub nak_sequence: Option<u64>,
    /// The end of the last probe after which the rest was taken to be on its way.
    resumed_from: Option<u64>,
    /// The end of those that a silence had written off, and that then proved to be slow. They stay out of
    /// the window, which has given their room to others.
    pub lapsed_until: u64,
    /// The packets at the end of those sent that asked for no ACK.
    unrequested: u32,
}

impl Gaps {
    pub fn place(&self, sequence: u64) -> Place {
        Place { connection: self.connection, sequence }
    }
}

impl Requester {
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

    #[cold]
    pub(super) fn keep(
        &self,
        cx: &mut Context,
        sequence: u64,
        header: &Header,
        payload: Option<Frame<'_>>,
    ) -> Result<(), DropReason> {
        let place = self.gaps.place(sequence);
        if cx.reorder.find(place).is_some()
            || !payload.is_some_and(|payload| cx.reorder.store(place, header, payload))
        {
            return Err(DropReason::OutOfSequence);
        }
        cx.counters.kept_packets += 1;
        Ok(())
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
