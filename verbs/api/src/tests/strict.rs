//! A peer that goes back N as adapters do. It keeps nothing after a gap, sends everything again from a NAK on, spends
//! a retry on each, and asks for an acknowledgement only at a message's end and once in 256 packets.

use std::collections::VecDeque;

use xroce_datapath::port::sim::Verdict;
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::wire::{Header, Kind, Nak, Opcode, Packet, Position, Syndrome, Trailer};

use super::harness::*;
use super::puppet::*;
use crate::*;

pub const MTU: usize = 1024;
const WINDOW: usize = 256;
const RETRIES: u32 = 7;
const DELAY: Nanos = Nanos::micros(5);
/// Long enough for all the READs that the other end has in flight to be here at once.
const READ_DELAY: Nanos = Nanos::micros(50);
const TIMEOUT: Nanos = Nanos::millis(4);
const RNR_WAIT: Nanos = Nanos::micros(100);

type Parcel = (Header, Vec<u8>);
type Losses = dyn FnMut(&Header, usize) -> bool;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub rewinds: u32,
    pub timeouts: u32,
    pub rnr_naks: u32,
    /// The most READs that were unanswered at once.
    pub most_reads: usize,
}

pub struct StrictPeer {
    pub sim: Sim,
    /// The real end.
    pub end: End,
    /// Any key reaches it, by offset.
    pub memory: Vec<u8>,
    pub tally: Tally,
    /// Is shown each packet in either direction, with its count from the first PSN.
    loses: Box<Losses>,
    arriving: VecDeque<(Instant, Parcel)>,
    requester: Requester,
    responder: Responder,
}

#[derive(Default)]
struct Requester {
    packets: Vec<Parcel>,
    next: usize,
    acknowledged: usize,
    retries: u32,
    waits_until: Instant,
    last_progress: Instant,
}

#[derive(Default)]
struct Responder {
    expected: usize,
    has_complained: bool,
    address: usize,
    replies: VecDeque<(Instant, Parcel)>,
}

fn count(header: &Header) -> usize {
    (header.psn.get().wrapping_sub(Terms::default().psn.get()) & 0xff_ffff) as usize
}

/// The packets of a message, the first of which has this count.
fn packets(end: &End, kind: Kind, first: usize, bytes: &[u8]) -> Vec<Parcel> {
    let last = bytes.len().div_ceil(MTU) - 1;
    let packet = |(index, payload): (usize, &[u8])| {
        let position = Position::new(index == 0, index == last);
        let opcode = Opcode::new(Service::ReliableConnected, kind, position, Trailer::None);
        (header_for(end, opcode.code, (first + index) as u32), payload.to_vec())
    };
    bytes.chunks(MTU).enumerate().map(packet).collect()
}

impl StrictPeer {
    pub fn new(terms: &Terms, loses: impl FnMut(&Header, usize) -> bool + 'static) -> Self {
        let (sim, end) = facing_puppet(terms);
        sim.network.set_filter(|_| Verdict::Drop);
        Self {
            sim,
            end,
            memory: Vec::new(),
            tally: Tally::default(),
            loses: Box::new(loses),
            arriving: VecDeque::new(),
            requester: Requester::default(),
            responder: Responder::default(),
        }
    }

    /// Queues a SEND or a WRITE.
    pub fn post(&mut self, kind: Kind, remote: Remote, bytes: &[u8]) {
        let all = &mut self.requester.packets;
        for (header, payload) in packets(&self.end, kind, all.len(), bytes) {
            let ack_request = header.opcode.position.ends() || all.len() % WINDOW == WINDOW - 1;
            all.push((Header { ack_request, remote, message_bytes: bytes.len() as u32, ..header }, payload));
        }
    }

    /// Runs until all that it posted is acknowledged, and the real end has this many completions.
    pub fn finish(&mut self, completions: usize) -> Vec<Status> {
        let mut statuses = Vec::new();
        for _ in 0..2_000_000 {
            self.step();
            statuses.extend(self.end.statuses());
            if statuses.len() >= completions && self.requester.acknowledged == self.requester.packets.len() {
                return statuses;
            }
        }
        panic!("stuck with {statuses:?} and {:?}", self.tally);
    }

    /// One microsecond, in which it sends at most a request and a reply.
    pub fn step(&mut self) {
        self.sim.run_for(Nanos::micros(1));
        let now = self.sim.now();
        for frame in self.sim.network.take_log().iter().filter(|frame| frame.from == 1) {
            let Packet { header, payload, .. } = Packet::parse(frame.bytes[..].into()).unwrap();
            if !(self.loses)(&header, count(&header)) {
                self.arriving.push_back((now + DELAY, (header, payload.to_vec())));
            }
        }
        while let Some((_, (header, payload))) = self.arriving.pop_front_if(|(due, _)| *due <= now) {
            match header.opcode.kind {
                Kind::Acknowledge => self.hear(&header, now),
                _ => self.serve(&header, &payload, now),
            }
        }
        let reply = self.responder.replies.pop_front_if(|(due, _)| *due <= now).map(|(_, parcel)| parcel);
        for (header, payload) in reply.into_iter().chain(self.next_request(now)) {
            if !(self.loses)(&header, count(&header)) {
                self.sim.puppet_sends(&header, &payload);
            }
        }
    }

    fn next_request(&mut self, now: Instant) -> Option<Parcel> {
        if self.requester.next == self.requester.acknowledged {
            self.requester.last_progress = now;
        } else if now >= self.requester.last_progress + TIMEOUT {
            (self.tally.timeouts, self.requester.last_progress) = (self.tally.timeouts + 1, now);
            self.go_back();
        }
        let it = &mut self.requester;
        let may_send = now >= it.waits_until && it.next < it.acknowledged + WINDOW;
        it.packets.get(it.next).filter(|_| may_send).cloned().inspect(|_| it.next += 1)
    }

    fn go_back(&mut self) {
        let it = &mut self.requester;
        (it.next, it.retries) = (it.acknowledged, it.retries + 1);
        assert!(it.retries <= RETRIES, "retries exceeded at packet {}: {:?}", it.next, self.tally);
    }

    fn hear(&mut self, answer: &Header, now: Instant) {
        let it = &mut self.requester;
        let reached = (count(answer) + usize::from(answer.aeth.syndrome == Syndrome::Ack)) & 0xff_ffff;
        if reached < it.acknowledged {
            return;
        }
        if reached > it.acknowledged {
            (it.acknowledged, it.next, it.retries, it.last_progress) =
                (reached, it.next.max(reached), 0, now);
        }
        match answer.aeth.syndrome {
            Syndrome::Ack => {}
            Syndrome::Nak(Nak::Sequence) => {
                self.tally.rewinds += 1;
                self.go_back();
            }
            Syndrome::ReceiverNotReady(_) => {
                self.tally.rnr_naks += 1;
                (it.next, it.waits_until) = (reached, now + RNR_WAIT);
            }
            fatal => panic!("{fatal:?}: {}", self.end.fault()),
        }
    }

    fn serve(&mut self, request: &Header, payload: &[u8], now: Instant) {
        let (it, at) = (&mut self.responder, count(request));
        let answer =
            |at: usize, syndrome| (now, (acknowledgement(&self.end, at as u32, syndrome), Vec::new()));
        if at > it.expected {
            if !std::mem::replace(&mut it.has_complained, true) {
                it.replies.push_back(answer(it.expected, Syndrome::Nak(Nak::Sequence)));
            }
            return;
        }
        let (is_new, address) = (at == it.expected, request.remote.address as usize);
        it.has_complained &= !is_new;
        if request.opcode.kind == Kind::Read {
            let bytes = &self.memory[address..][..request.message_bytes as usize];
            let responses = packets(&self.end, Kind::ReadResponse, at, bytes);
            assert!(is_new || at + responses.len() <= it.expected, "a repeated READ has grown");
            it.expected = it.expected.max(at + responses.len());
            it.replies.retain(|(_, (reply, _))| is_new || count(reply) < at);
            it.replies.extend(responses.into_iter().map(|parcel| (now + READ_DELAY, parcel)));
            let opcodes = it.replies.iter().map(|(_, (reply, _))| reply.opcode);
            let reads = opcodes.filter(|it| it.kind == Kind::ReadResponse && it.position.ends()).count();
            self.tally.most_reads = self.tally.most_reads.max(reads);
            return;
        }
        if is_new {
            let address = if request.opcode.position.starts() { address } else { it.address };
            self.memory[address..][..payload.len()].copy_from_slice(payload);
            (it.address, it.expected) = (address + payload.len(), at + 1);
        }
        it.replies.extend(request.ack_request.then(|| answer(it.expected - 1, Syndrome::Ack)));
    }
}
