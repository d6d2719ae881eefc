//! The descriptors that a program must not close, since xroce would go on to use whatever got their numbers.
//!
//! A daemon closes all that it did not open itself, and the drop-in has that pass over these. It may ask in a
//! signal handler, so they are bits in a fixed table.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// As many descriptors as Linux allows a process by default. Only the pages in use take memory.
static BITS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
/// Whose they are. The child of a `vfork` shares the table, and has descriptors of its own.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// The owner of a descriptor that is xroce's.
#[derive(Debug)]
pub struct Kept<T: AsFd>(T);

impl<T: AsFd> Kept<T> {
    /// Enters it in the table until it is dropped.
    pub fn new(owner: T) -> Self {
        set_kept(owner.as_fd().as_raw_fd(), true);
        Self(owner)
    }
}

impl<T: AsFd> Drop for Kept<T> {
    fn drop(&mut self) {
        set_kept(self.as_fd().as_raw_fd(), false);
    }
}

impl<T: AsFd> AsFd for Kept<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Kept<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub(crate) fn set_kept(descriptor: RawFd, is_kept: bool) {
    let (index, bit) = (descriptor as usize / 64, 1 << (descriptor as usize % 64));
    let Some(word) = BITS.get(index) else { return };
    if is_kept {
        PROCESS.store(std::process::id(), Relaxed);
        WORDS_IN_USE.fetch_max(index + 1, Relaxed);
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}

/// For a forked child, which uses none of its parent's.
pub(crate) fn forget_kept() {
    BITS[..WORDS_IN_USE.swap(0, Relaxed)].iter().for_each(|word| word.store(0, Relaxed));
}

/// The first of these descriptors that is kept.
pub fn next_kept(descriptors: std::ops::RangeInclusive<u32>) -> Option<u32> {
    let is_kept =
        |&descriptor: &u32| BITS[descriptor as usize / 64].load(Relaxed) >> (descriptor % 64) & 1 != 0;
    let end = WORDS_IN_USE.load(Relaxed) as u32 * 64;
    let found = descriptors.take_while(|&descriptor| descriptor < end).find(is_kept);
    found.filter(|_| PROCESS.load(Relaxed) == std::process::id())
}
