//! Memory that is cut into chunks, as AF_XDP has it. A frame takes one chunk or two.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Frame, FrameMut, MAX_FRAME_BYTES, prefetch};

/// The largest chunk that every kernel takes.
pub(super) const CHUNK_BYTES: usize = 4096;
/// What the kernel keeps in front of a received frame. xsk-rs starts sent frames there too.
pub(super) const HEADROOM_BYTES: usize = 256;
/// The part of a chunk that holds a frame.
pub(super) const SEGMENT_BYTES: usize = CHUNK_BYTES - HEADROOM_BYTES;

const _: () = assert!(MAX_FRAME_BYTES <= 2 * SEGMENT_BYTES);

/// A piece of a frame, within one chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub(super) chunk: u32,
    pub(super) offset: u16,
    pub(super) bytes: u16,
    /// The frame goes on in the next segment.
    pub(super) continues: bool,
}

impl Segment {
    /// The first `bytes` behind the headroom of `chunk`.
    #[inline]
    pub(super) fn new(chunk: u32, bytes: usize, continues: bool) -> Self {
        Self { chunk, offset: HEADROOM_BYTES as u16, bytes: bytes as u16, continues }
    }
}

/// A UMEM, or heap memory that stands in for one.
#[derive(Clone)]
pub(super) struct Arena {
    base: *mut u8,
    chunks: u32,
    owner: Arc<dyn Send + Sync>,
}

// SAFETY: `owner` keeps the memory alive on any thread, and every access is `unsafe`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// # Safety
    ///
    /// That many initialised, writable chunks lie at `base` for as long as `owner` lives.
    pub(super) unsafe fn new(base: *mut u8, chunks: u32, owner: Arc<dyn Send + Sync>) -> Self {
        Self { base, chunks, owner }
    }

    /// Zeroed chunks that no driver can reach.
    pub(super) fn on_heap(chunks: u32) -> Self {
        let mut memory = vec![0; chunks as usize * CHUNK_BYTES];
        // SAFETY: the vector is of that size, and from here on is only ever dropped.
        unsafe { Self::new(memory.as_mut_ptr(), chunks, Arc::new(memory)) }
    }

    pub(super) fn owner(&self) -> Arc<dyn Send + Sync> {
        self.owner.clone()
    }

    /// Has the processor look up a chunk's page, by way of the headroom, which the driver leaves alone.
    #[inline]
    pub(super) fn warm(&self, chunk: u32) {
        prefetch::to_read(self.base.wrapping_add(chunk as usize * CHUNK_BYTES));
    }

    /// Where a segment's bytes are. Only the chunk's owner may follow the pointer.
    #[inline]
    pub(super) fn locate(&self, segment: Segment) -> *mut [u8] {
        let (offset, bytes) = (usize::from(segment.offset), usize::from(segment.bytes));
        assert!(segment.chunk < self.chunks && offset + bytes <= CHUNK_BYTES);
        let start = self.base.wrapping_add(segment.chunk as usize * CHUNK_BYTES + offset);
        std::ptr::slice_from_raw_parts_mut(start, bytes)
    }

    /// The frame that lies in these segments.
    ///
    /// # Safety
    ///
    /// Nothing writes to their chunks while the result lives.
    #[inline]
    pub(super) unsafe fn frame(&self, (head, tail): (Segment, Option<Segment>)) -> Frame<'_> {
        // SAFETY: as the caller promises.
        let bytes = |segment| unsafe { &*self.locate(segment) };
        Frame { head: bytes(head), tail: tail.map_or(&[], bytes) }
    }

    /// The same, to write.
    ///
    /// # Safety
    ///
    /// The chunks are distinct, and nothing else touches them while the result lives.
    #[inline]
    pub(super) unsafe fn frame_mut(&self, (head, tail): (Segment, Option<Segment>)) -> FrameMut<'_> {
        // SAFETY: as the caller promises.
        let bytes = |segment| unsafe { &mut *self.locate(segment) };
        FrameMut { head: bytes(head), tail: tail.map_or(&mut [], bytes) }
    }
}
