//! The requests that are in flight on one queue pair, as its program must count them: from the post until their
//! completion, or a later one, has been polled.

use std::cell::OnceCell;
use std::collections::VecDeque;

use xroce::{Device, QueuePair};

use super::cards::{Card, Terms};
use super::finding::Finding;
use super::trace::Trace;
use crate::abi::sys::*;

/// A change beyond this much of a message is not seen.
const WATCHED_BYTES: usize = 64 << 10;

/// What matters here about an opcode.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Takes a receive at the peer.
    Message,
    Write,
    /// Or an atomic.
    Read,
    Other,
}

/// A request of the send queue, as the program has put it.
pub(super) struct Request {
    pub id: u64,
    pub kind: Kind,
    pub flags: ibv_send_flags,
    pub pieces: Vec<ibv_sge>,
}

/// The circumstances of a post.
#[derive(Clone)]
pub(super) struct Occasion {
    pub trace: Trace,
    /// The payload that had reached the queue pair, and its device.
    pub received_bytes: [u64; 2],
    /// The receive completions that the process had polled.
    pub receives: u64,
}

pub(super) struct Flight {
    request: Request,
    is_signaled: bool,
    /// Of the bytes that an adapter may have yet to read.
    checksum: Option<u32>,
    pub occasion: Occasion,
}

impl Flight {
    pub fn has_changed(&self) -> bool {
        self.checksum.is_some_and(|then| checksum(&self.request.pieces).is_some_and(|now| now != then))
    }

    pub fn is_message(&self) -> bool {
        self.request.kind == Kind::Message
    }
}

/// None if the addresses are not this process's, as in a zero-based region.
fn checksum(pieces: &[ibv_sge]) -> Option<u32> {
    let vector = |piece: &ibv_sge| libc::iovec { iov_base: piece.addr as _, iov_len: piece.length as usize };
    let theirs: Vec<_> = pieces.iter().map(vector).collect();
    let mut bytes = vec![0u8; theirs.iter().map(|it| it.iov_len).sum::<usize>().min(WATCHED_BYTES)];
    let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel writes no more than `bytes` holds, and fails where a read would fault.
    let read =
        unsafe { libc::process_vm_readv(libc::getpid(), &ours, 1, theirs.as_ptr(), theirs.len() as _, 0) };
    (read == bytes.len() as isize).then(|| crc32fast::hash(&bytes))
}

/// A program may post until it is refused, so going beyond the depth counts only if it never was.
#[derive(Default)]
pub(super) enum Excess {
    #[default]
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

pub(super) struct Queues {
    pub pair: QueuePair,
    pub device: Device,
    pub asked: ibv_qp_cap,
    /// The addresses of the send and the receive completion queue.
    pub completion_queues: [usize; 2],
    pub card: Option<Card>,
    pub peer: Option<u32>,
    pub max_reads: u32,
    /// They are looked up at the first request, by when the peer must be ready for it.
    peers_terms: OnceCell<Option<Terms>>,
    /// The batch of the `ibv_wr_*` calls.
    pub draft: Option<(Occasion, Vec<Request>)>,
    sends: VecDeque<Flight>,
    signaled: usize,
    reads: u32,
    receives: usize,
    /// Of sends and of receives.
    pub excess: [Excess; 2],
    /// In the error state nothing is counted, since a failed completion does not say which queue it is of.
    pub has_failed: bool,
}

impl Queues {
    pub fn new(pair: QueuePair, device: Device, asked: ibv_qp_cap, completion_queues: [usize; 2]) -> Self {
        Self {
            pair,
            device,
            asked,
            completion_queues,
            card: None,
            max_reads: 0,
            peer: None,
            peers_terms: OnceCell::new(),
            draft: None,
            sends: VecDeque::new(),
            signaled: 0,
            reads: 0,
            receives: 0,
            excess: Default::default(),
            has_failed: false,
        }
    }

    /// The completions that may come to each of its completion queues.
    pub fn promised(&self) -> [usize; 2] {
        [self.signaled, self.receives]
    }

    pub fn latest(&self) -> Option<&Flight> {
        self.sends.back()
    }

    pub fn forget_requests(&mut self) {
        (self.sends, self.signaled, self.reads, self.receives) = Default::default();
        self.peers_terms.take();
    }

    pub fn post_send(&mut self, request: Request, occasion: &Occasion) {
        let (number, trace) = (self.pair.number().get(), &occasion.trace);
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = self.asked;
        let carries_data = matches!(request.kind, Kind::Message | Kind::Write);
        let is_inline = carries_data && request.flags & IBV_SEND_INLINE != 0;
        let bytes: u64 = request.pieces.iter().map(|piece| u64::from(piece.length)).sum();
        if is_inline && bytes > max_inline_data.into() {
            Finding::LongInline.report(trace, format_args!(
                "queue pair {number} sends {bytes} bytes inline, and asked for {max_inline_data}; raise cap.max_inline_data"
            ));
        } else if !is_inline {
            self.check_pieces(request.pieces.len(), max_send_sge, "max_send_sge");
        }
        if self.sends.len() >= max_send_wr as usize {
            self.excess[0].note(|| trace.clone());
            if self.signaled == 0 && !self.sends.is_empty() {
                Finding::NeverSignals.report(trace, format_args!(
                    "queue pair {number} has filled its send queue of {max_send_wr} with requests that give no completion, \
                     so it never drains; set IBV_SEND_SIGNALED on at least one in every {max_send_wr}"
                ));
                self.excess[0] = Excess::Refused;
                // No completion ever will.
                self.sends.pop_front().inspect(|flight| self.discount(flight));
            }
        }
        self.reads += u32::from(request.kind == Kind::Read);
        self.check_terms(trace);
        let is_signaled = request.flags & IBV_SEND_SIGNALED != 0 || self.pair.options().signal_all;
        self.signaled += usize::from(is_signaled);
        // An earlier READ or atomic may still be filling the buffer of a fenced request.
        let is_watched = carries_data
            && request.flags & (IBV_SEND_INLINE | IBV_SEND_FENCE) == 0
            && !Finding::ChangedBuffer.is_reported();
        let checksum = is_watched.then(|| checksum(&request.pieces)).flatten();
        self.sends.push_back(Flight { request, is_signaled, checksum, occasion: occasion.clone() });
    }

    pub fn post_receive(&mut self, pieces: usize) {
        self.check_pieces(pieces, self.asked.max_recv_sge, "max_recv_sge");
        self.receives += 1;
        if self.receives > self.asked.max_recv_wr as usize {
            self.excess[1].note(Trace::here);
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
        let flights = self.sends.split_off(self.sends.len().saturating_sub(count));
        flights.iter().for_each(|flight| self.discount(flight));
    }

    /// They are complete, or were refused.
    pub fn retire_receives(&mut self, count: usize) {
        self.receives = self.receives.saturating_sub(count);
    }

    /// The requests that a completion ends.
    pub fn retire_sends(&mut self, id: u64) -> Vec<Flight> {
        let last = self.sends.iter().position(|it| it.is_signaled && it.request.id == id);
        let flights: Vec<_> = self.sends.drain(..last.map_or(0, |last| last + 1)).collect();
        flights.iter().for_each(|flight| self.discount(flight));
        flights
    }

    fn discount(&mut self, flight: &Flight) {
        self.signaled -= usize::from(flight.is_signaled);
        self.reads -= u32::from(flight.request.kind == Kind::Read);
    }

    /// At the end of its life, or of the process's.
    pub fn report_excess(&self) {
        let [sends, receives] = &self.excess;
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
