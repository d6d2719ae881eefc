//! A block is the 65,536 queue pair numbers with one top byte. Each device on an interface has one, which names it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use serde::{Deserialize, Serialize};

/// Those that a process may have.
pub(crate) const BLOCKS: Range<u8> = 1..u8::MAX;

/// A server has no queue pair but the connection manager's.
pub(crate) const SERVER_BLOCK: u8 = 0;

/// A set of blocks, which iterates in ascending order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Blocks([u64; 4]);

/// The same, where several threads read it. Each word changes by itself.
pub(crate) type AtomicBlocks = [AtomicU64; 4];

impl Blocks {
    pub fn only(block: u8) -> Self {
        let mut blocks = Self::default();
        blocks.insert(block);
        blocks
    }

    pub fn insert(&mut self, block: u8) {
        let (word, bit) = place(block);
        self.0[word] |= bit;
    }

    /// Returns whether it was in.
    pub fn remove(&mut self, block: u8) -> bool {
        let ((word, bit), was_in) = (place(block), self.has(block));
        self.0[word] &= !bit;
        was_in
    }

    pub fn has(&self, block: u8) -> bool {
        let (word, bit) = place(block);
        self.0[word] & bit != 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == [0; 4]
    }

    pub fn load(from: &AtomicBlocks) -> Self {
        Self(from.each_ref().map(|word| word.load(Acquire)))
    }

    pub fn store(self, into: &AtomicBlocks) {
        into.iter().zip(self.0).for_each(|(word, bits)| word.store(bits, Release));
    }

    /// As `load(blocks).has(block)`, with one load.
    #[inline]
    pub fn is_stored(blocks: &AtomicBlocks, block: u8) -> bool {
        let (word, bit) = place(block);
        blocks[word].load(Acquire) & bit != 0
    }
}

#[inline]
fn place(block: u8) -> (usize, u64) {
    (usize::from(block / 64), 1 << (block % 64))
}

impl Iterator for Blocks {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        let word = self.0.iter().position(|&word| word != 0)?;
        let block = word as u8 * 64 + self.0[word].trailing_zeros() as u8;
        self.remove(block);
        Some(block)
    }
}

impl FromIterator<u8> for Blocks {
    fn from_iter<T: IntoIterator<Item = u8>>(members: T) -> Self {
        let mut blocks = Self::default();
        members.into_iter().for_each(|block| blocks.insert(block));
        blocks
    }
}
