//! Where long READs were cut into several requests; see [`super::reads`].

use crate::transport::window::MAX_FLIGHT_PACKETS;

const WORDS: usize = (MAX_FLIGHT_PACKETS / u64::BITS) as usize;

/// The packets in flight that end a request but not its READ, as a bit for each.
#[derive(Default)]
pub(super) struct Cuts([u64; WORDS]);

impl Cuts {
    fn place(sequence: u64) -> (usize, u64) {
        ((sequence / 64) as usize % WORDS, 1 << (sequence % 64))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == [0; WORDS]
    }

    pub fn len(&self) -> u8 {
        self.0.iter().map(|word| word.count_ones() as u8).sum()
    }

    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        let (word, bit) = Self::place(sequence);
        self.0[word] & bit != 0
    }

    #[inline]
    pub fn insert(&mut self, sequence: u64) {
        let (word, bit) = Self::place(sequence);
        self.0[word] |= bit;
    }

    /// Returns whether it was there.
    #[inline]
    pub fn remove(&mut self, sequence: u64) -> bool {
        let ((word, bit), found) = (Self::place(sequence), self.contains(sequence));
        self.0[word] &= !bit;
        found
    }
}
