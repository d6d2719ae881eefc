//! Leave to touch one range of user memory, and the copies and atomics that use it.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::AccessError;
use super::copy::{self, Fault, Order};
use super::gate::Pass;
use super::pull::{Bounce, Pull};
use crate::port::{Frame, FrameMut};
use crate::wire::Icrc;

const WORD_BYTES: usize = size_of::<u64>();

/// A range that has passed every check. It stays the registered memory until this is dropped, though a
/// fault may show that it is no longer there.
#[derive(Debug)]
pub struct Grant<'a, P = Pass<'a>> {
    start: *mut u8,
    bytes: usize,
    key: u32,
    /// Its own, or that of an [`OpenRegion`](super::OpenRegion).
    _pass: P,
    _region: PhantomData<&'a ()>,
}

/// Where a frame's two buffers meet inside a word of the user's, that word goes by way of a third.
struct SplitWord {
    /// The word's bytes in the head, and in the tail.
    before: usize,
    after: usize,
}

impl SplitWord {
    fn new(user: *const u8, frame: Frame<'_>) -> Self {
        let into_word = (user.addr() + frame.head.len()) % WORD_BYTES;
        Self {
            before: into_word.min(frame.head.len()),
            after: ((WORD_BYTES - into_word) % WORD_BYTES).min(frame.tail.len()),
        }
    }
}

impl<P> Grant<'_, P> {
    /// # Safety
    /// The range was registered as `key`, for writing if the grant is used to write, and was found to be
    /// present while `pass` was held.
    #[inline]
    pub(super) unsafe fn new(start: *mut u8, bytes: usize, key: u32, pass: P) -> Self {
        Self { start, bytes, key, _pass: pass, _region: PhantomData }
    }

    /// Copies the range into `target`, which must be as long, and has `icrc` take it in.
    #[inline(always)]
    pub(crate) fn read(self, target: FrameMut<'_>, icrc: Option<&mut Icrc>) -> Result<(), AccessError> {
        assert!(target.len() == self.bytes);
        // SAFETY: the target is exactly as long as the range.
        self.explain(unsafe {
            match icrc {
                _ if !target.tail.is_empty() => read_in_parts(self.start, target.head, target.tail, icrc),
                Some(icrc) => copy::load_summing(self.start, target.head, icrc),
                None => copy::load_to_send(self.start, target.head),
            }
        })
    }

    /// Fills the range from `source`, which must be as long, and lies at `offset` in its message.
    #[inline(always)]
    pub(crate) fn write(self, source: Frame<'_>, offset: u32) -> Result<(), AccessError> {
        assert!(source.len() == self.bytes);
        let order = Order::up_to(offset as usize + self.bytes);
        // SAFETY: the source is exactly as long as the range.
        self.explain(unsafe {
            if source.tail.is_empty() {
                copy::store(source.head, self.start, order)
            } else {
                write_in_parts(source.head, source.tail, self.start, order)
            }
        })
    }

    /// Fills the range from another process.
    pub(super) fn pull(self, pull: Pull, bounce: &mut Bounce) -> Result<(), AccessError> {
        assert!(pull.len() == self.bytes);
        // SAFETY: the pull is exactly as long as the range.
        if unsafe { pull.land(self.start, bounce) } { Ok(()) } else { Err(AccessError::NotPulled) }
    }

    /// Where the range is in this process.
    pub(super) fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    /// Whether the range is one aligned word, as an atomic needs.
    pub(crate) fn is_word(&self) -> bool {
        self.bytes == WORD_BYTES && self.start.cast::<u64>().is_aligned()
    }

    /// Adds to the word, and returns what it was.
    pub(crate) fn fetch_add(self, addend: u64) -> Result<u64, AccessError> {
        assert!(self.is_word());
        // SAFETY: the range is that word.
        self.explain(unsafe { copy::fetch_add(self.start.cast(), addend) })
    }

    /// Replaces the word if it is as expected, and returns what it was.
    pub(crate) fn compare_swap(self, expected: u64, new: u64) -> Result<u64, AccessError> {
        assert!(self.is_word());
        // SAFETY: the range is that word.
        self.explain(unsafe { copy::compare_swap(self.start.cast(), expected, new) })
    }

    #[inline]
    fn explain<T>(&self, outcome: Result<T, Fault>) -> Result<T, AccessError> {
        outcome.map_err(|Fault| AccessError::Gone { key: self.key })
    }
}

/// # Safety
/// `source` is granted for the length of both parts.
#[inline(never)]
pub(super) unsafe fn read_in_parts(
    mut source: *const u8,
    head: &mut [u8],
    tail: &mut [u8],
    mut icrc: Option<&mut Icrc>,
) -> Result<(), Fault> {
    let SplitWord { before, after } = SplitWord::new(source, Frame { head, tail });
    let ((head, word_start), (word_end, tail)) =
        (head.split_at_mut(head.len() - before), tail.split_at_mut(after));
    let word = &mut [0; WORD_BYTES][..before + after];
    for part in [head, word, tail].into_iter().filter(|part| !part.is_empty()) {
        // SAFETY: the three parts together are the granted range.
        unsafe {
            match &mut icrc {
                Some(icrc) => copy::load_summing(source, part, icrc)?,
                None => copy::load(source, part)?,
            }
            source = source.add(part.len());
        }
    }
    FrameMut { head: word_start, tail: word_end }.write(0, word);
    Ok(())
}

/// # Safety
/// `target` is granted for writing, for the length of both parts.
#[inline(never)]
pub(super) unsafe fn write_in_parts(
    head: &[u8],
    tail: &[u8],
    mut target: *mut u8,
    order: Order,
) -> Result<(), Fault> {
    let SplitWord { before, after } = SplitWord::new(target, Frame { head, tail });
    let ((head, word_start), (word_end, tail)) = (head.split_at(head.len() - before), tail.split_at(after));
    let word = &mut [0; WORD_BYTES][..before + after];
    Frame { head: word_start, tail: word_end }.copy_to(word);
    for part in [head, word, tail] {
        // SAFETY: the three parts together are the granted range.
        unsafe {
            copy::store(part, target, order)?;
            target = target.add(part.len());
        }
    }
    Ok(())
}
