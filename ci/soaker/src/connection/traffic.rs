//! One end's requests and memory, and the checks on both.
//!
//! The region holds a word for atomics, an outbox, and two inboxes that the peer's rounds take in turn.
//! Receives for a round are posted only once the one before has been checked. A round cannot complete
//! without them, so the peer is never more than one inbox ahead.

use std::ops::Range;

use fastrand::Rng;
use xroce::{
    Access, Completion, CompletionKind, Data, MemoryRegion, ProtectionDomain, QueuePair, Remote, SendRequest,
    Slice, Status,
};

use crate::Result;
use crate::control::Card;
use crate::ledger::{Expected, Ledger};
use crate::script::{BLANK, MAX_PIECES, Operation, Round, Script, Step, View};
use crate::tally::Tally;

const OUTBOX: usize = 8;
const FIRST_RECEIVE_ID: u64 = 1 << 62;

/// The rounds that go one way.
pub struct Direction {
    script: Script,
    round: Round,
    pub ledger: Ledger,
    pub rounds_checked: u64,
}

impl Direction {
    fn new(seed: u64, arena_bytes: usize, first_id: u64) -> Self {
        let (script, ledger) = (Script::new(seed, arena_bytes), Ledger::new(first_id));
        Self { script, round: Round::default(), ledger, rounds_checked: 0 }
    }
}

pub struct Traffic {
    pub region: MemoryRegion,
    pub outgoing: Direction,
    pub incoming: Direction,
    arena_bytes: usize,
    random: Rng,
}

impl Traffic {
    /// The peer has the same two seeds the other way round.
    pub fn new(domain: &ProtectionDomain, [ours, theirs]: [u64; 2], arena_bytes: usize) -> Result<Self> {
        Ok(Self {
            region: domain.register(vec![BLANK; OUTBOX + 3 * arena_bytes], Access::FULL)?,
            outgoing: Direction::new(ours, arena_bytes, 0),
            incoming: Direction::new(theirs, arena_bytes, FIRST_RECEIVE_ID),
            arena_bytes,
            random: Rng::with_seed(ours).fork(),
        })
    }

    pub fn post_round(&mut self, queue_pair: &QueuePair, peer: &Card, table: &[u8]) -> Result {
        let round = self.outgoing.script.next_round();
        self.region.write_at(OUTBOX, &round.image(View::Posted, table, self.arena_bytes));
        let mut batch = queue_pair.send_batch();
        for step in &round.steps {
            let pieces = self.pieces(OUTBOX, &step.place);
            let inline = &table[step.table_offset..][..step.place.len()];
            let source = if step.inline { Data::Inline(inline) } else { Data::Pieces(&pieces) };
            let (mut request, kind, bytes) = self.request(step, source, &pieces, peer);
            request = if step.signaled { request.signaled() } else { request };
            request = if step.fenced { request.fenced() } else { request };
            let expected = Expected { kind, bytes, immediate: None, signaled: step.signaled };
            batch.push(request.id(self.outgoing.ledger.enter(expected)))?;
            if self.random.u8(..4) == 0 {
                drop(batch);
                batch = queue_pair.send_batch();
            }
        }
        self.outgoing.round = round;
        Ok(())
    }

    /// A step's request, and the kind and size that its completion must have.
    fn request<'a>(
        &self,
        step: &Step,
        source: Data<'a>,
        target: &'a [Slice],
        peer: &Card,
    ) -> (SendRequest<'a>, CompletionKind, Option<usize>) {
        use {CompletionKind as Kind, SendRequest as Request};
        let [word, table] = [peer.region, peer.table].map(|(address, key)| Remote { address, key });
        let place = word.offset((self.inbox(self.outgoing.rounds_checked) + step.place.start) as u64);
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

    /// Posts the receives for the peer's next round.
    pub fn expect_round(&mut self, queue_pair: &QueuePair) -> Result {
        let round = self.incoming.script.next_round();
        for step in &round.steps {
            let (kind, immediate, pieces) = match step.operation {
                Operation::Send { immediate } => {
                    let pieces = self.pieces(self.inbox(self.incoming.rounds_checked), &step.place);
                    (CompletionKind::Receive, immediate, pieces)
                }
                Operation::Write { immediate: immediate @ Some(_) } => {
                    (CompletionKind::ReceiveWrite, immediate, Vec::new())
                }
                _ => continue,
            };
            let expected = Expected { kind, bytes: Some(step.place.len()), immediate, signaled: true };
            queue_pair.post_receive(self.incoming.ledger.enter(expected), &pieces)?;
        }
        self.incoming.round = round;
        Ok(())
    }

    /// Accounts for a completion, and checks every byte of a round that it ends.
    pub fn complete(
        &mut self,
        completion: &Completion,
        queue_pair: &QueuePair,
        table: &[u8],
        tally: &mut Tally,
    ) -> Result {
        let received = completion.id >= FIRST_RECEIVE_ID;
        let ledger = if received { &mut self.incoming.ledger } else { &mut self.outgoing.ledger };
        ledger.settle(completion)?;
        match completion.status {
            Status::Success if !ledger.is_empty() => {}
            Status::Success if received => {
                let inbox = self.inbox(self.incoming.rounds_checked);
                self.check(inbox, &self.incoming.round, View::Received, table)?;
                self.region.write_at(inbox, &vec![BLANK; self.arena_bytes]);
                self.incoming.rounds_checked += 1;
                self.expect_round(queue_pair)?;
            }
            Status::Success => {
                self.check(OUTBOX, &self.outgoing.round, View::Completed, table)?;
                self.outgoing.rounds_checked += 1;
                self.outgoing.round.steps.iter().for_each(|step| count(step, tally));
            }
            Status::Flushed => tally.flushed += 1,
            _ => tally.timed_out += 1,
        }
        Ok(())
    }

    fn check(&self, arena: usize, round: &Round, view: View, table: &[u8]) -> Result {
        let (expected, mut found) = (round.image(view, table, self.arena_bytes), vec![0; self.arena_bytes]);
        self.region.read_at(arena, &mut found);
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(&expected).take_while(|(found, expected)| found == expected).count();
        let step = round.steps.iter().find(|step| step.place.contains(&at));
        let place = step.map_or("a gap".to_owned(), |step| format!("{step:?}"));
        let (found, expected) = (found[at], expected[at]);
        Err(format!("a wrong byte: {found:#04x} for {expected:#04x} at {at}, in {place} ({view:?})").into())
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

fn count(step: &Step, tally: &mut Tally) {
    tally.bytes += step.place.len() as u64;
    *match step.operation {
        Operation::Send { .. } => &mut tally.sends,
        Operation::Write { .. } => &mut tally.writes,
        Operation::Read => &mut tally.reads,
        _ => &mut tally.atomics,
    } += 1;
}
