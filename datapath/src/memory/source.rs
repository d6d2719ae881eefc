//! What user memory is filled from.

use std::ops::Range;

use super::{AccessError, Grant, Keys, Pull};
use crate::port::Frame;

/// A payload that has arrived, or a part of one. The same checks come before each kind.
pub trait Source: Copy {
    /// The size of the payload, without any padding.
    fn bytes(&self) -> usize;

    /// Panics if `range` reaches past the end.
    fn part(self, range: Range<usize>) -> Self;

    /// Its contents, if it is one packet's.
    fn packet(&self) -> Option<Frame<'_>>;

    /// Fills `target`, which must be as long. It lies at `offset` in its message.
    fn fill(self, keys: &Keys, target: Grant<'_>, offset: u32) -> Result<(), AccessError>;
}

impl Source for Frame<'_> {
    #[inline]
    fn bytes(&self) -> usize {
        self.len()
    }

    #[inline]
    fn part(self, range: Range<usize>) -> Self {
        self.slice(range)
    }

    #[inline]
    fn packet(&self) -> Option<Frame<'_>> {
        Some(*self)
    }

    #[inline]
    fn fill(self, _: &Keys, target: Grant<'_>, offset: u32) -> Result<(), AccessError> {
        target.write(self, offset)
    }
}

/// The payloads of consecutive packets, which a process on this host has left in one piece.
#[derive(Clone, Copy, Debug)]
pub enum Uncut<'a> {
    /// On the ring.
    Copied(&'a [u8]),
    /// In its own memory.
    Offered(Pull),
}

impl Source for Uncut<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Offered(pull) => pull.len(),
        }
    }

    fn part(self, range: Range<usize>) -> Self {
        match self {
            Self::Copied(bytes) => Self::Copied(&bytes[range]),
            Self::Offered(pull) => Self::Offered(pull.part(range)),
        }
    }

    fn packet(&self) -> Option<Frame<'_>> {
        None
    }

    fn fill(self, keys: &Keys, target: Grant<'_>, offset: u32) -> Result<(), AccessError> {
        match self {
            Self::Copied(bytes) => target.write(bytes.into(), offset),
            Self::Offered(pull) => target.pull(pull, &mut keys.bounce.borrow_mut()),
        }
    }
}
