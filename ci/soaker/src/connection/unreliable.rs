//! UC and UD traffic. Any message may be lost, but one that arrives must be whole, right and new.
//!
//! A message follows from its sender's seed and its number, which it carries as immediate data or in its
//! first bytes. A round is a burst of them and then an empty SEND, the *mark*. Further marks follow until the
//! receiver says over the control socket that it has had one, so loss only delays a round and a stall shows.
//!
//! The region is a row of buffers: for receives, for the outgoing burst, and on UC for the WRITEs of two
//! rounds, so that a WRITE which its round's mark has overtaken spoils nothing.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use xroce::{
    Access, Completion, CompletionKind, GRH_BYTES, MemoryRegion, ProtectionDomain, Qpn, SendRequest,
};

use super::ledger::Expected;
use super::script::{self, BLANK};
use super::traffic::{FIRST_RECEIVE_ID, Queues, Traffic, find_wrong_byte};
use crate::control::Contact;
use crate::error::Result;
use crate::tally::{Count, Counts, Service};

const BURST: usize = 8;
const RECEIVES: usize = 2 * BURST;
const FIRST_SEND_BUFFER: usize = RECEIVES;
const FIRST_WRITE_BUFFER: usize = FIRST_SEND_BUFFER + BURST;
const MARK_INTERVAL: Duration = Duration::from_millis(50);

/// Which message of which round. Those after the burst are marks.
#[derive(Clone, Copy, Debug)]
struct Number {
    round: u16,
    index: u16,
}

impl Number {
    fn from_bits(bits: u32) -> Self {
        Self { round: (bits >> 16) as u16, index: bits as u16 }
    }

    fn bits(self) -> u32 {
        u32::from(self.round) << 16 | u32::from(self.index)
    }

    fn is_mark(self) -> bool {
        usize::from(self.index) >= BURST
    }

    fn write_buffer(self) -> usize {
        FIRST_WRITE_BUFFER + usize::from(self.round % 2) * BURST + usize::from(self.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Opcode {
    Send,
    SendWithImmediate,
    WriteWithImmediate,
}

pub struct Unreliable {
    region: MemoryRegion,
    is_datagram: bool,
    longest_bytes: usize,
    our_seed: u64,
    their_seed: u64,
    next: Number,
    last_post: Instant,
    /// The indices that have arrived, of the peer's current round and of the one before.
    arrived: [HashSet<u16>; 2],
}

impl Unreliable {
    pub fn new(
        domain: &ProtectionDomain,
        [our_seed, their_seed]: [u64; 2],
        service: Service,
    ) -> Result<Self> {
        let is_datagram = service == Service::Ud;
        let (longest_bytes, buffers) =
            if is_datagram { (4096, FIRST_WRITE_BUFFER) } else { (9000, FIRST_WRITE_BUFFER + 2 * BURST) };
        Ok(Self {
            region: domain.register(vec![BLANK; buffers * (GRH_BYTES + longest_bytes)], Access::FULL)?,
            is_datagram,
            longest_bytes,
            our_seed,
            their_seed,
            next: Number { round: 0, index: 0 },
            last_post: Instant::now(),
            arrived: Default::default(),
        })
    }

    fn buffer_bytes(&self) -> usize {
        GRH_BYTES + self.longest_bytes
    }

    fn start_of(&self, buffer: usize) -> usize {
        buffer * self.buffer_bytes()
    }

    fn blank(&self, first_buffer: usize, buffers: usize) {
        self.region.write_at(self.start_of(first_buffer), &vec![BLANK; buffers * self.buffer_bytes()]);
    }

    fn message(&self, seed: u64, number: Number, table: &[u8]) -> (Opcode, Vec<u8>) {
        if number.is_mark() {
            return (Opcode::SendWithImmediate, Vec::new());
        }
        let mut random = Rng::with_seed(seed ^ u64::from(number.bits()));
        let opcode = match random.u8(..4) {
            0 | 1 if !self.is_datagram => Opcode::WriteWithImmediate,
            0 | 2 => Opcode::SendWithImmediate,
            _ => Opcode::Send,
        };
        let mut payload =
            if opcode == Opcode::Send { number.bits().to_ne_bytes().to_vec() } else { Vec::new() };
        let bytes = script::size(&mut random, self.longest_bytes).saturating_sub(payload.len());
        payload.extend(&table[random.usize(..=table.len() - bytes)..][..bytes]);
        (opcode, payload)
    }

    fn post_next(&mut self, queues: &mut Queues, peer: &Contact, table: &[u8]) -> Result {
        let number = self.next;
        let (opcode, payload) = self.message(self.our_seed, number, table);
        let start = self.start_of(FIRST_SEND_BUFFER + usize::from(number.index) % BURST);
        self.region.write_at(start, &payload);
        let source = self.region.slice(start..start + payload.len());
        let (mut request, kind) = match opcode {
            Opcode::Send => (SendRequest::send(source), CompletionKind::Send),
            Opcode::SendWithImmediate => {
                (SendRequest::send_with_immediate(source, number.bits()), CompletionKind::Send)
            }
            Opcode::WriteWithImmediate => {
                let target = peer.region.offset(self.start_of(number.write_buffer()) as u64);
                (SendRequest::write_with_immediate(source, target, number.bits()), CompletionKind::Write)
            }
        };
        if let Some((address, qkey)) = &queues.destination {
            request = request.to(address, Qpn::new(peer.qpn), *qkey);
        }
        let id = queues.sends.enter(Some(Expected { kind, bytes: None, immediate: None, signaled: true }));
        (self.next.index, self.last_post) = (number.index + 1, Instant::now());
        Ok(queues.queue_pair.post_send(request.signaled().id(id))?)
    }

    /// Checks that the datagram in the buffer at `start` names the peer as its sender.
    fn check_sender(&self, queues: &Queues, completion: &Completion, start: usize, peer: &Contact) -> Result {
        let mut grh = [0; GRH_BYTES];
        self.region.read_at(start, &mut grh);
        let ip = queues.queue_pair.domain().device().reply_address(&grh)?.destination.ip();
        if (ip, completion.source()) != (peer.ip, Some(Qpn::new(peer.qpn))) {
            return Err(format!("a datagram from the wrong sender, at {ip}: {completion:?}").into());
        }
        Ok(())
    }

    /// Checks a message whose receive has its payload at `start`, and returns its number.
    fn check_message(
        &self,
        completion: &Completion,
        start: usize,
        table: &[u8],
        counts: &mut Counts,
    ) -> Result<Number> {
        let mut first_bytes = [0; 4];
        self.region.read_at(start, &mut first_bytes);
        let number = Number::from_bits(completion.immediate().unwrap_or(u32::from_ne_bytes(first_bytes)));
        let (opcode, mut expected) = self.message(self.their_seed, number, table);
        let (kind, start, count) = match opcode {
            Opcode::WriteWithImmediate => {
                (CompletionKind::ReceiveWrite, self.start_of(number.write_buffer()), Count::Writes)
            }
            _ => (CompletionKind::Receive, start, Count::Sends),
        };
        let bytes = expected.len();
        if completion.kind != kind
            || completion.immediate().is_none() != (opcode == Opcode::Send)
            || completion.bytes as usize != self.header_bytes() + bytes
        {
            return Err(format!("a wrong completion: {completion:?} for {opcode:?} of {bytes} bytes").into());
        }
        // What follows it must be blank, except in a UC receive, which may have held part of a lost message.
        if self.is_datagram || opcode == Opcode::WriteWithImmediate {
            expected.resize(self.longest_bytes, BLANK);
        }
        if let Some(wrong) = find_wrong_byte(&self.region, start, &expected) {
            return Err(format!("{wrong}, in {opcode:?} of {bytes} bytes, {number:?}").into());
        }
        counts[count] += u64::from(!number.is_mark());
        counts[Count::Bytes] += bytes as u64;
        Ok(number)
    }

    fn header_bytes(&self) -> usize {
        if self.is_datagram { GRH_BYTES } else { 0 }
    }

    /// Checks that a message is new, and ends the round at its first mark.
    fn note_arrival(&mut self, queues: &mut Queues, number: Number, counts: &mut Counts) -> Result {
        let current = queues.rounds_received;
        let age = current.wrapping_sub(number.round.into());
        let arrived = self.arrived.get_mut(age as usize);
        if !arrived.ok_or_else(|| format!("{number:?} arrived in round {current}"))?.insert(number.index) {
            return Err(format!("a message was doubled: {number:?}").into());
        }
        if age == 0 && number.is_mark() {
            counts[Count::Lost] += (BURST + 1 - self.arrived[0].len()) as u64;
            self.arrived = [HashSet::new(), std::mem::take(&mut self.arrived[0])];
            if !self.is_datagram {
                self.blank(Number { round: number.round + 1, index: 0 }.write_buffer(), BURST);
            }
            queues.rounds_received += 1;
        }
        Ok(())
    }
}

impl Traffic for Unreliable {
    fn region(&self) -> &MemoryRegion {
        &self.region
    }

    fn expect(&mut self, queues: &mut Queues) -> Result {
        while queues.receives.len() < RECEIVES {
            let id = queues.receives.enter(None);
            let buffer = id as usize % RECEIVES;
            self.blank(buffer, 1);
            let piece = self.region.slice(self.start_of(buffer)..self.start_of(buffer + 1));
            queues.queue_pair.post_receive(id, &[piece])?;
        }
        Ok(())
    }

    fn post_round(&mut self, queues: &mut Queues, peer: &Contact, table: &[u8]) -> Result {
        self.next = Number { round: queues.rounds_sent.try_into()?, index: 0 };
        (0..=BURST).try_for_each(|_| self.post_next(queues, peer, table))
    }

    fn persist(&mut self, queues: &mut Queues, peer: &Contact) -> Result {
        if self.last_post.elapsed() >= MARK_INTERVAL { self.post_next(queues, peer, &[]) } else { Ok(()) }
    }

    fn check(
        &mut self,
        queues: &mut Queues,
        completion: &Completion,
        peer: &Contact,
        table: &[u8],
        counts: &mut Counts,
    ) -> Result {
        if completion.id < FIRST_RECEIVE_ID {
            return Ok(());
        }
        let start = self.start_of(completion.id as usize % RECEIVES);
        if self.is_datagram {
            self.check_sender(queues, completion, start, peer)?;
        }
        let number = self.check_message(completion, start + self.header_bytes(), table, counts)?;
        self.note_arrival(queues, number, counts)?;
        self.expect(queues)
    }
}
