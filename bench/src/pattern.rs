//! The bytes that `--verify` expects.
//!
//! Each word depends on the message's direction, size, queue pair and number, and on its own place, so
//! data that is stale, misplaced or meant for another message does not pass.

use crate::workload::Role;

const LOW_BITS: u64 = u64::from_ne_bytes([1; 8]);
/// An odd number with no structure: 2^64 over the golden ratio.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn scramble(value: u64) -> u64 {
    let product = u128::from(value) * u128::from(STEP);
    (product >> 64) as u64 ^ product as u64
}

/// The patterns of one requester's messages at one size.
#[derive(Clone, Copy)]
pub struct Patterns {
    seed: u64,
    slots: u64,
}

impl Patterns {
    pub fn new(requester: Role, message_bytes: usize, slots: u64) -> Self {
        Self { seed: scramble((message_bytes as u64) << 1 | requester as u64), slots }
    }

    pub fn message(&self, qp: usize, sequence: u64) -> Pattern {
        let lap_is_even = (sequence / self.slots).is_multiple_of(2);
        Pattern { seed: self.seed(qp, sequence), low_bits: if lap_is_even { LOW_BITS } else { 0 } }
    }

    /// What a queue pair's atomic word holds after `operations` operations.
    pub fn atomic_value(&self, qp: usize, operations: u64) -> u64 {
        if operations == 0 { 0 } else { self.seed(qp, operations) }
    }

    fn seed(&self, qp: usize, sequence: u64) -> u64 {
        scramble(scramble(self.seed.wrapping_add(qp as u64)).wrapping_add(sequence))
    }
}

/// The content of one message.
#[derive(Clone, Copy)]
pub struct Pattern {
    seed: u64,
    /// Each byte's low bit alternates with every lap of the ring. A byte that was never delivered
    /// therefore differs from what its slot held before, and not only with probability 255/256.
    low_bits: u64,
}

impl Pattern {
    /// Writes the part that starts `start_bytes`, a multiple of eight, into the message.
    pub fn fill(&self, start_bytes: usize, part: &mut [u8]) {
        let word = |index: usize| {
            let place = ((start_bytes / 8 + index) as u64).wrapping_mul(STEP);
            (scramble(self.seed.wrapping_add(place)) & !LOW_BITS | self.low_bits).to_le_bytes()
        };
        let (words, rest) = part.as_chunks_mut();
        for (index, bytes) in words.iter_mut().enumerate() {
            *bytes = word(index);
        }
        rest.copy_from_slice(&word(words.len())[..rest.len()]);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn content(pattern: Pattern) -> [u8; 33] {
        let mut bytes = [0; 33];
        pattern.fill(0, &mut bytes);
        bytes
    }

    #[test]
    fn no_two_words_of_a_run_are_alike() {
        let mut seen = HashSet::new();
        for (role, size) in [(Role::Client, 33), (Role::Server, 33), (Role::Client, 34)] {
            for (qp, sequence) in (0..8).flat_map(|qp| (0..500).map(move |sequence| (qp, sequence))) {
                let bytes = content(Patterns::new(role, size, 4).message(qp, sequence));
                assert!(bytes.as_chunks::<8>().0.iter().all(|word| seen.insert(*word)));
            }
        }
    }

    #[test]
    fn every_byte_differs_from_what_its_slot_held() {
        let patterns = Patterns::new(Role::Client, 33, 4);
        let mut ring = [[0; 33]; 4];
        for sequence in 0..1000 {
            let new = content(patterns.message(0, sequence));
            let old = std::mem::replace(&mut ring[sequence as usize % 4], new);
            assert!(old.iter().zip(new).all(|(old, new)| *old != new));
        }
    }

    #[test]
    fn parts_join_up() {
        let pattern = Patterns::new(Role::Client, 33, 4).message(1, 2);
        let mut tail = [0; 17];
        pattern.fill(16, &mut tail);
        assert_eq!(tail, content(pattern)[16..]);
    }
}
