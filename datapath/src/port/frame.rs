//! Views of bytes that lie in up to two buffers, as a frame longer than one UMEM chunk does.

use std::ops::{Deref, Range};

/// The longest frame that any port carries: RoCE MTU 4096 behind a VLAN tag, IPv6 and the
/// longest transport headers, rounded up to whole cache lines.
pub const MAX_FRAME_BYTES: usize = 4224;
/// What a frame has besides its MTU: the Ethernet header and a VLAN tag.
pub const LINK_HEADER_BYTES: usize = 18;

/// The least that a frame's head holds when it has a tail, so headers never straddle.
pub const MIN_HEAD_BYTES: usize = 128;

/// Bytes that run on from one buffer into another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers<B> {
    /// In a whole frame, it has all the headers.
    pub head: B,
    /// Empty when the head holds it all.
    pub tail: B,
}

/// A received frame, or a part of one.
pub type Frame<'a> = Buffers<&'a [u8]>;

/// Room for a frame that is being built, or a part of it.
pub type FrameMut<'a> = Buffers<&'a mut [u8]>;

/// The parts of `range` that fall in a head of `head_bytes` and in the tail behind it.
#[inline]
fn split(range: Range<usize>, head_bytes: usize) -> (Range<usize>, Range<usize>) {
    (
        range.start.min(head_bytes)..range.end.min(head_bytes),
        range.start.saturating_sub(head_bytes)..range.end.saturating_sub(head_bytes),
    )
}

impl<B: Deref<Target = [u8]>> Buffers<B> {
    /// Of the head and the tail together.
    #[inline]
    pub fn len(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Whether neither has a byte.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<'a> Frame<'a> {
    /// The bytes in `range`. Panics if it reaches past the end.
    #[inline(always)]
    pub fn slice(&self, range: Range<usize>) -> Frame<'a> {
        if range.end <= self.head.len() {
            return self.head[range].into();
        }
        let (head, tail) = split(range, self.head.len());
        Frame { head: &self.head[head], tail: &self.tail[tail] }
    }

    /// Its first `bytes`, if it has that many.
    #[inline(always)]
    pub fn first(&self, bytes: usize) -> Option<Frame<'a>> {
        match self.head.get(..bytes) {
            Some(head) => Some(head.into()),
            None => Some(Frame { head: self.head, tail: self.tail.get(..bytes - self.head.len())? }),
        }
    }

    /// The `N` bytes from `at`. Panics if they reach past the end.
    #[inline]
    pub fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        if let Some(bytes) = self.head.get(at..).and_then(<[u8]>::first_chunk) {
            return *bytes;
        }
        let mut bytes = [0; N];
        self.slice(at..at + N).copy_to(&mut bytes);
        bytes
    }

    /// Copies everything into `target`, which must be as long.
    #[inline]
    pub fn copy_to(&self, target: &mut [u8]) {
        let (head, tail) = target.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
        tail.copy_from_slice(self.tail);
    }

    /// Everything in one new buffer.
    pub fn to_vec(&self) -> Vec<u8> {
        [self.head, self.tail].concat()
    }
}

impl<'a> From<&'a [u8]> for Frame<'a> {
    #[inline]
    fn from(head: &'a [u8]) -> Self {
        Self { head, tail: &[] }
    }
}

impl FrameMut<'_> {
    /// The same bytes, to read.
    #[inline]
    pub fn as_frame(&self) -> Frame<'_> {
        Frame { head: self.head, tail: self.tail }
    }

    /// The bytes in `range`. Panics if it reaches past the end.
    #[inline]
    pub fn slice(&mut self, range: Range<usize>) -> FrameMut<'_> {
        if range.end <= self.head.len() {
            return (&mut self.head[range]).into();
        }
        let (head, tail) = split(range, self.head.len());
        FrameMut { head: &mut self.head[head], tail: &mut self.tail[tail] }
    }

    /// Writes `bytes` from offset `at`. Panics if they reach past the end.
    #[inline]
    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        if let Some(target) = self.head.get_mut(at..at + bytes.len()) {
            return target.copy_from_slice(bytes);
        }
        if let Some(at) = at.checked_sub(self.head.len()) {
            return self.tail[at..][..bytes.len()].copy_from_slice(bytes);
        }
        self.write_across(at, bytes);
    }

    #[inline(never)]
    fn write_across(&mut self, at: usize, bytes: &[u8]) {
        let target = self.slice(at..at + bytes.len());
        let (head, tail) = bytes.split_at(target.head.len());
        target.head.copy_from_slice(head);
        target.tail.copy_from_slice(tail);
    }

    /// Copies all of `source` to the start.
    #[inline]
    pub fn copy_from(&mut self, source: Frame<'_>) {
        self.write(0, source.head);
        self.write(source.head.len(), source.tail);
    }
}

impl<'a> From<&'a mut [u8]> for FrameMut<'a> {
    #[inline]
    fn from(head: &'a mut [u8]) -> Self {
        Self { head, tail: &mut [] }
    }
}
