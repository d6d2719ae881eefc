//! The requester: turns work requests into packets, and responses into completions.
//!
//! Packets are numbered so that `acknowledged <= next <= sent` always holds. `next` falls back to
//! `acknowledged` when something is lost. A WQE says how many packets it has, so two marks in the
//! send queue are all the state there is for them.

mod completer;
mod cuts;
mod gaps;
mod lent;
mod packetizer;
mod probes;
mod reads;
mod recovery;
mod runs;
mod transmit;

use self::cuts::Cuts;
use self::gaps::{Gaps, Probe};
use self::recovery::Recovery;
use super::Wait;
use super::span::Offers;
use super::window::Epoch;
use crate::memory::Stamp;
use crate::queue::{Cause, CompletionWriter, Consumer, Overrun, Status, Wqe};
use crate::time::Instant;
use crate::wire::Psn;

pub(super) use self::completer::Response;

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

    /// The failure of the oldest request.
    #[cold]
    fn failure(&self, status: Status, cause: Cause) -> SendFailure {
        SendFailure::Request { status, cause: Box::new(cause), sequence: 0 }
    }
}
