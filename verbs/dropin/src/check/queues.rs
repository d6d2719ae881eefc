//! The requests that are in flight on one queue pair, as its program must count them: from the post until their
//! completion, or a later one, has been polled.

use std::cell::OnceCell;
use std::collections::VecDeque;

use xroce::{Device, QueuePair};

use super::buffers::{Answers, LentBuffer};
use super::cards::{Card, Terms};
use super::finding::Finding;
use super::trace::Trace;
use crate::abi::sys::*;

/// What matters here about an opcode.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Takes a receive at the peer.
    Message,
    Write,
    /// Or an atomic.
    Read,
    Other,
}

/// A request of the send queue, as the program has put it.
pub(crate) struct Request {
    pub id: u64,
    pub kind: Kind,
    pub flags: ibv_send_flags,
    pub pieces: Vec<ibv_sge>,
}

impl Request {
    fn carries_data(&self) -> bool {
        matches!(self.kind, Kind::Message | Kind::Write)
    }

    /// Whether its buffer must stay as it is. An earlier READ or atomic may still be filling that of a fenced request.
    pub(super) fn lends_its_buffer(&self) -> bool {
        self.carries_data() && self.flags & (IBV_SEND_INLINE | IBV_SEND_FENCE) == 0
    }
}

/// What the requests of one post share.
pub(super) struct Occasion {
    pub trace: Trace,
    /// None if their buffers are not watched.
    pub answers: Option<Answers>,
}

pub(super) struct SendInFlight {
    pub request: Request,
    pub trace: Trace,
    pub buffer: Option<LentBuffer>,
    is_signaled: bool,
}

/// A program may post until it is refused, so going beyond the depth counts only if it never was.
pub(super) enum Excess {
    None,
    At(Trace),
    Refused,
}

impl Excess {
    fn note(&mut self, trace: impl FnOnce() -> Trace) {
        if matches!(self, Self::None) {
            *self = Self::At(trace());
        }
    }
}

/// A queue pair's send queue and receive queue.
pub(super) struct WorkQueues {
    pub pair: QueuePair,
    pub device: Device,
    pub asked: ibv_qp_cap,
    /// The addresses of the send and the receive completion queue.
    pub completion_queues: [usize; 2],
    pub card: Option<Card>,
    /// The peer's number, if it has one of this device's addresses.
    pub local_peer: Option<u32>,
    pub max_reads: u32,
    /// They are looked up at the first request, by when the peer must be ready for it.
    peers_terms: OnceCell<Option<Terms>>,
    /// What the `ibv_wr_*` calls have built so far.
    pub batch: Option<(Occasion, Vec<Request>)>,
    sends: VecDeque<SendInFlight>,
    signaled: usize,
    reads: u32,
    receives: usize,
    pub excess_sends: Excess,
    pub excess_receives: Excess,
    /// In the error state nothing is counted, since a failed completion does not say which queue it is of.
    pub has_failed: bool,
}

impl WorkQueues {
    pub fn new(pair: QueuePair, device: Device, asked: ibv_qp_cap, completion_queues: [usize; 2]) -> Self {
        Self {
            pair,
            device,
            asked,
            completion_queues,
            card: None,
            max_reads: 0,
            local_peer: None,
            peers_terms: OnceCell::new(),
            batch: None,
            sends: VecDeque::new(),
            signaled: 0,
            reads: 0,
            receives: 0,
            excess_sends: Excess::None,
            excess_receives: Excess::None,
            has_failed: false,
        }
    }

    /// The completions that may come to each of its completion queues.
    pub fn promised(&self) -> [usize; 2] {
        [self.signaled, self.receives]
    }

    pub fn latest(&self) -> Option<&SendInFlight> {
        self.sends.back()
    }

    pub fn forget_requests(&mut self) {
        (self.sends, self.signaled, self.reads, self.receives) = Default::default();
        self.peers_terms.take();
    }

    pub fn post_send(&mut self, request: Request, occasion: &Occasion) {
        let (number, trace) = (self.pair.number().get(), &occasion.trace);
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = self.asked;
        let is_inline = request.carries_data() && request.flags & IBV_SEND_INLINE != 0;
        let bytes: u64 = request.pieces.iter().map(|piece| u64::from(piece.length)).sum();
        if is_inline && bytes > max_inline_data.into() {
            Finding::LongInline.report(trace, format_args!(
                "queue pair {number} sends {bytes} bytes inline, and asked for {max_inline_data}; raise cap.max_inline_data"
            ));
        } else if !is_inline {
            self.check_pieces(request.pieces.len(), max_send_sge, "max_send_sge");
        }
        if self.sends.len() >= max_send_wr as usize {
            self.excess_sends.note(|| trace.clone());
            if self.signaled == 0 && !self.sends.is_empty() {
                Finding::NeverSignals.report(trace, format_args!(
                    "queue pair {number} has filled its send queue of {max_send_wr} with requests that give no completion, \
                     so it never drains; set IBV_SEND_SIGNALED on at least one in every {max_send_wr}"
                ));
                self.excess_sends = Excess::Refused;
                // No completion will ever retire them, so the list must not grow.
                self.sends.pop_front().inspect(|send| self.discount(send));
            }
        }
        self.reads += u32::from(request.kind == Kind::Read);
        self.check_terms(trace);
        let is_signaled = request.flags & IBV_SEND_SIGNALED != 0 || self.pair.options().signal_all;
        self.signaled += usize::from(is_signaled);
        let answers = occasion.answers.as_ref().filter(|_| request.lends_its_buffer());
        let buffer = answers.and_then(|answers| LentBuffer::new(&request.pieces, answers));
        self.sends.push_back(SendInFlight { request, trace: trace.clone(), buffer, is_signaled });
    }

    pub fn post_receive(&mut self, pieces: usize) {
        self.check_pieces(pieces, self.asked.max_recv_sge, "max_recv_sge");
        self.receives += 1;
        if self.receives > self.asked.max_recv_wr as usize {
            self.excess_receives.note(Trace::here);
        }
    }

    fn check_pieces(&self, pieces: usize, asked: u32, field: &str) {
        if pieces > asked as usize {
            Finding::ManyPieces.report_here(format_args!(
                "a request of queue pair {} has num_sge {pieces}, and it asked for {asked}; raise cap.{field}",
                self.pair.number().get()
            ));
        }
    }

    fn check_terms(&self, trace: &Trace) {
        let Some(card) = &self.card else { return };
        let Some(peers) = self.peers_terms.get_or_init(|| card.peers_terms()) else { return };
        let (number, at_once) = (self.pair.number().get(), self.reads.min(self.max_reads));
        if card.terms.mtu_bytes != peers.mtu_bytes {
            Finding::UnequalMtus.report(trace, format_args!(
                "queue pair {number} has an MTU of {} and its peer one of {}, so longer messages fail; give both ends \
                 the same path_mtu",
                card.terms.mtu_bytes, peers.mtu_bytes
            ));
        }
        if at_once > peers.reads {
            Finding::ManyReads.report(trace, format_args!(
                "queue pair {number} has {at_once} READs or atomics in flight, and its peer allows {}; keep \
                 max_rd_atomic within the peer's max_dest_rd_atomic",
                peers.reads
            ));
        }
    }

    /// Takes back the last sends, which the queue pair has refused.
    pub fn withdraw_sends(&mut self, count: usize) {
        let sends = self.sends.split_off(self.sends.len().saturating_sub(count));
        sends.iter().for_each(|send| self.discount(send));
    }

    /// They are complete, or were refused.
    pub fn retire_receives(&mut self, count: usize) {
        self.receives = self.receives.saturating_sub(count);
    }

    /// The requests that a completion ends.
    pub fn retire_sends(&mut self, id: u64) -> Vec<SendInFlight> {
        let last = self.sends.iter().position(|it| it.is_signaled && it.request.id == id);
        let sends: Vec<_> = self.sends.drain(..last.map_or(0, |last| last + 1)).collect();
        sends.iter().for_each(|send| self.discount(send));
        sends
    }

    fn discount(&mut self, send: &SendInFlight) {
        self.signaled -= usize::from(send.is_signaled);
        self.reads -= u32::from(send.request.kind == Kind::Read);
    }

    /// At the end of its life, or of the process's.
    pub fn report_excess(&self) {
        let (sends, receives) = (&self.excess_sends, &self.excess_receives);
        for (finding, excess, asked, what, field) in [
            (Finding::DeepSends, sends, self.asked.max_send_wr, "sends", "max_send_wr"),
            (Finding::DeepReceives, receives, self.asked.max_recv_wr, "receives", "max_recv_wr"),
        ] {
            if let Excess::At(trace) = excess {
                finding.report(trace, format_args!(
                    "queue pair {} had more than the {asked} {what} posted that it asked for; raise cap.{field}, or poll first",
                    self.pair.number().get()
                ));
            }
        }
    }
}
