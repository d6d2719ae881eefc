//! What one end of a reliable connection sends. It follows from a seed, so the other end knows it too.
//!
//! Requests go in rounds. Each has a place of its own in an arena, the same at both ends, with blank
//! gaps between. A round ends with a SEND, whose arrival says that all the rest has been placed.

use std::ops::Range;

use fastrand::Rng;

pub const MAX_STEPS: usize = 24;
pub const MAX_PIECES: usize = 3;
pub const INLINE_BYTES: usize = 200;
/// What an arena holds where nothing should have been written.
pub const BLANK: u8 = 0xa5;
const TABLE_BYTES: usize = 1 << 20;
const MAX_GAP_BYTES: usize = 16;

/// The random bytes that all messages are cut from, and that READs read. Every node has the same.
pub fn table(seed: u64) -> Vec<u8> {
    let mut table = vec![0; TABLE_BYTES];
    Rng::with_seed(seed).fill(&mut table);
    table
}

/// A message's size: mostly small, often within a byte of a packet's end, and now and then anything up to `most`.
pub fn size(random: &mut Rng, most: usize) -> usize {
    let bytes = match random.u8(..32) {
        0 => 0,
        1..16 => random.usize(1..=INLINE_BYTES),
        16..24 => random.usize(..4096),
        24..31 => (256 << random.u8(..6)) + random.usize(..3) - 1,
        _ => random.usize(..most),
    };
    bytes.min(most)
}

/// Atomics work on one word of the peer's, so each result shows that those before ran exactly once.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Send { immediate: Option<u32> },
    Write { immediate: Option<u32> },
    Read,
    FetchAdd { add: u64, former: u64 },
    CompareSwap { compare: u64, swap: u64, former: u64 },
    AtomicWrite { value: u64 },
}

#[derive(Clone, Debug)]
pub struct Step {
    pub operation: Operation,
    pub place: Range<usize>,
    pub table_offset: usize,
    pub inline: bool,
    pub signaled: bool,
    pub fenced: bool,
}

/// Which arena, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Posted,
    Completed,
    Received,
}

#[derive(Default)]
pub struct Round {
    pub steps: Vec<Step>,
}

impl Round {
    /// Every byte that an arena must hold.
    pub fn image(&self, view: View, table: &[u8], arena_bytes: usize) -> Vec<u8> {
        let mut image = vec![BLANK; arena_bytes];
        for Step { operation, place, table_offset, .. } in &self.steps {
            let place = &mut image[place.clone()];
            match (operation, view) {
                (Operation::Send { .. } | Operation::Write { .. }, _)
                | (Operation::Read, View::Completed) => {
                    place.copy_from_slice(&table[*table_offset..][..place.len()])
                }
                (
                    Operation::FetchAdd { former, .. } | Operation::CompareSwap { former, .. },
                    View::Completed,
                ) => place.copy_from_slice(&former.to_ne_bytes()),
                _ => {}
            }
        }
        image
    }
}

pub struct Script {
    random: Rng,
    arena_bytes: usize,
    word: u64,
}

impl Script {
    pub fn new(seed: u64, arena_bytes: usize) -> Self {
        Self { random: Rng::with_seed(seed), arena_bytes, word: u64::from_ne_bytes([BLANK; 8]) }
    }

    pub fn next_round(&mut self) -> Round {
        let (mut steps, mut used) = (Vec::new(), 0);
        for left in (0..self.random.usize(1..=MAX_STEPS)).rev() {
            let operation =
                if left == 0 { Operation::Send { immediate: self.immediate() } } else { self.operation() };
            let start = used + self.random.usize(..MAX_GAP_BYTES);
            // Each step to come keeps room for a gap and a word.
            let room = self.arena_bytes - start - left * (MAX_GAP_BYTES + 8);
            let bytes = match operation {
                Operation::Send { .. } | Operation::Write { .. } | Operation::Read => {
                    size(&mut self.random, self.arena_bytes).min(room)
                }
                _ => 8,
            };
            used = start + bytes;
            steps.push(Step {
                operation,
                place: start..used,
                table_offset: self.random.usize(..=TABLE_BYTES - bytes),
                inline: bytes <= INLINE_BYTES && self.random.bool(),
                signaled: left == 0 || self.random.u8(..4) != 0,
                fenced: self.random.u8(..16) == 0,
            });
        }
        Round { steps }
    }

    fn operation(&mut self) -> Operation {
        let (former, value) = (self.word, self.random.u64(..));
        let (operation, word) = match self.random.u8(..16) {
            0..4 => (Operation::Send { immediate: self.immediate() }, former),
            4..9 => (Operation::Write { immediate: self.immediate() }, former),
            9..12 => (Operation::Read, former),
            12 => (Operation::FetchAdd { add: value, former }, former.wrapping_add(value)),
            13 => (Operation::CompareSwap { compare: former, swap: value, former }, value),
            14 => (Operation::CompareSwap { compare: !former, swap: value, former }, former),
            _ => (Operation::AtomicWrite { value }, value),
        };
        self.word = word;
        operation
    }

    fn immediate(&mut self) -> Option<u32> {
        self.random.bool().then(|| self.random.u32(..))
    }
}
