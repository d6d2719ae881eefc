//! RC traffic, in which every request of the script must arrive, once and in order.
//!
//! The region holds a word for atomics, an outbox, and two inboxes that the peer's rounds take in turn.
//! Receives for a round are posted only once the one before has been checked. A round cannot complete
//! without them, so the peer is never more than one inbox ahead.

use std::ops::Range;

use fastrand::Rng;
use xroce::{Access, Completion, CompletionKind, Data, MemoryRegion, ProtectionDomain, SendRequest, Slice};

use super::ledger::Expected;
use super::script::{BLANK, MAX_PIECES, Operation, Round, Script, Step, View};
use super::traffic::{FIRST_RECEIVE_ID, Queues, Traffic, find_wrong_byte};
use crate::control::Contact;
use crate::error::Result;
use crate::tally::{Count, Counts};

const OUTBOX: usize = 8;

/// The rounds that go one way.
struct Direction {
    script: Script,
    round: Round,
}

pub struct Reliable {
    region: MemoryRegion,
    outgoing: Direction,
    incoming: Direction,
    arena_bytes: usize,
    random: Rng,
}

impl Reliable {
    /// The peer has the same two seeds the other way round.
    pub fn new(domain: &ProtectionDomain, seeds: [u64; 2], arena_bytes: usize) -> Result<Self> {
        let region = domain.register(vec![BLANK; OUTBOX + 3 * arena_bytes], Access::FULL)?;
        let [outgoing, incoming] =
            seeds.map(|seed| Direction { script: Script::new(seed, arena_bytes), round: Round::default() });
        Ok(Self { region, outgoing, incoming, arena_bytes, random: Rng::with_seed(seeds[0]).fork() })
    }

    /// A step's request, and the kind and size that its completion must have.
    fn request<'a>(
        &self,
        step: &Step,
        source: Data<'a>,
        target: &'a [Slice],
        peer: &Contact,
        round: u64,
    ) -> (SendRequest<'a>, CompletionKind, Option<usize>) {
        use {CompletionKind as Kind, SendRequest as Request};
        let (word, table) = (peer.region, peer.table);
        let place = word.offset((self.inbox(round) + step.place.start) as u64);
        let fetched = Some(step.place.len());
        match step.operation {
            Operation::Send { immediate: None } => (Request::send(source), Kind::Send, None),
            Operation::Send { immediate: Some(it) } => {
                (Request::send_with_immediate(source, it), Kind::Send, None)
            }
            Operation::Write { immediate: None } => (Request::write(source, place), Kind::Write, None),
            Operation::Write { immediate: Some(it) } => {
                (Request::write_with_immediate(source, place, it), Kind::Write, None)
            }
            Operation::Read => {
                (Request::read(target, table.offset(step.table_offset as u64)), Kind::Read, fetched)
            }
            Operation::FetchAdd { add, .. } => {
                (Request::fetch_add(target, word, add), Kind::FetchAdd, fetched)
            }
            Operation::CompareSwap { compare, swap, .. } => {
                (Request::compare_swap(target, word, compare, swap), Kind::CompareSwap, fetched)
            }
            Operation::AtomicWrite { value } => (Request::atomic_write(value, word), Kind::AtomicWrite, None),
        }
    }

    fn check_arena(&self, arena: usize, round: &Round, view: View, table: &[u8]) -> Result {
        let expected = round.image(view, table, self.arena_bytes);
        let Some(wrong) = find_wrong_byte(&self.region, arena, &expected) else { return Ok(()) };
        let step = round.steps.iter().find(|step| step.place.contains(&wrong.offset));
        let place = step.map_or("a gap".to_owned(), |step| format!("{step:?}"));
        Err(format!("{wrong}, in {place} ({view:?})").into())
    }

    fn inbox(&self, round: u64) -> usize {
        OUTBOX + (1 + round as usize % 2) * self.arena_bytes
    }

    /// A place in an arena, cut at random.
    fn pieces(&mut self, arena: usize, place: &Range<usize>) -> Vec<Slice> {
        let (mut start, mut pieces) = (place.start, Vec::new());
        for left in (0..self.random.usize(1..=MAX_PIECES)).rev() {
            let end = if left == 0 { place.end } else { self.random.usize(start..=place.end) };
            pieces.push(self.region.slice(arena + start..arena + end));
            start = end;
        }
        pieces
    }
}

impl Traffic for Reliable {
    fn region(&self) -> &MemoryRegion {
        &self.region
    }

    fn expect(&mut self, queues: &mut Queues) -> Result {
        let round = self.incoming.script.next_round();
        for step in &round.steps {
            let (kind, immediate, pieces) = match step.operation {
                Operation::Send { immediate } => {
                    let pieces = self.pieces(self.inbox(queues.rounds_received), &step.place);
                    (CompletionKind::Receive, immediate, pieces)
                }
                Operation::Write { immediate: immediate @ Some(_) } => {
                    (CompletionKind::ReceiveWrite, immediate, Vec::new())
                }
                _ => continue,
            };
            let expected = Expected { kind, bytes: Some(step.place.len()), immediate, signaled: true };
            queues.queue_pair.post_receive(queues.receives.enter(Some(expected)), &pieces)?;
        }
        self.incoming.round = round;
        Ok(())
    }

    fn post_round(&mut self, queues: &mut Queues, peer: &Contact, table: &[u8]) -> Result {
        let round = self.outgoing.script.next_round();
        self.region.write_at(OUTBOX, &round.image(View::Posted, table, self.arena_bytes));
        let mut batch = queues.queue_pair.send_batch();
        for step in &round.steps {
            let pieces = self.pieces(OUTBOX, &step.place);
            let inline = &table[step.table_offset..][..step.place.len()];
            let source = if step.inline { Data::Inline(inline) } else { Data::Pieces(&pieces) };
            let (mut request, kind, bytes) = self.request(step, source, &pieces, peer, queues.rounds_sent);
            request = if step.signaled { request.signaled() } else { request };
            request = if step.fenced { request.fenced() } else { request };
            let expected = Expected { kind, bytes, immediate: None, signaled: step.signaled };
            batch.push(request.id(queues.sends.enter(Some(expected))))?;
            if self.random.u8(..4) == 0 {
                drop(batch);
                batch = queues.queue_pair.send_batch();
            }
        }
        self.outgoing.round = round;
        Ok(())
    }

    /// Checks every byte of a round at its last completion.
    fn check(
        &mut self,
        queues: &mut Queues,
        completion: &Completion,
        _peer: &Contact,
        table: &[u8],
        counts: &mut Counts,
    ) -> Result {
        if completion.id < FIRST_RECEIVE_ID {
            if queues.sends.is_empty() {
                self.check_arena(OUTBOX, &self.outgoing.round, View::Completed, table)?;
                queues.rounds_sent += 1;
                self.outgoing.round.steps.iter().for_each(|step| count(step, counts));
            }
        } else if queues.receives.is_empty() {
            let inbox = self.inbox(queues.rounds_received);
            self.check_arena(inbox, &self.incoming.round, View::Received, table)?;
            self.region.write_at(inbox, &vec![BLANK; self.arena_bytes]);
            queues.rounds_received += 1;
            self.expect(queues)?;
        }
        Ok(())
    }
}

fn count(step: &Step, counts: &mut Counts) {
    let count = match step.operation {
        Operation::Send { .. } => Count::Sends,
        Operation::Write { .. } => Count::Writes,
        Operation::Read => Count::Reads,
        _ => Count::Atomics,
    };
    counts[count] += 1;
    counts[Count::Bytes] += step.place.len() as u64;
}
