//! A set of numbers that `free`, `read` and signal handlers may consult, since it neither locks nor allocates.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// It has room for the numbers below `64 * WORDS`, and never holds a larger one.
pub(crate) struct Bitmap<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Bitmap<WORDS> {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }

    #[inline]
    pub fn contains(&self, number: usize) -> bool {
        self.0.get(number / 64).is_some_and(|word| word.load(Relaxed) & 1 << (number % 64) != 0)
    }

    pub fn insert(&self, number: usize) {
        self.0.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Relaxed));
    }

    pub fn remove(&self, number: usize) {
        self.0.get(number / 64).map(|word| word.fetch_and(!(1 << (number % 64)), Relaxed));
    }
}
