//! The seam between a port's bookkeeping and whatever is on the other side of its four rings.
//!
//! A chunk belongs to the driver from the moment it is put on the fill or transmit ring until it is
//! taken from the receive or completion ring. The rest of the time it is the port's.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::layout::{CHUNK_BYTES, HEADROOM_BYTES};
use crate::port::{PortDrops, prefetch};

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

/// How the driver answered a call to transmit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kick {
    /// It has sent everything, or will.
    Accepted,
    /// It stopped early, and wants another call.
    Again,
    /// It dropped a frame and stopped there.
    Dropped,
    /// The interface is down or gone.
    Down,
}

/// The rings of one queue.
///
/// # Safety
///
/// The other side touches a chunk only while it owns it, and hands back only chunks that it owns.
pub unsafe trait Rings: Send {
    /// Takes segments from the receive ring, and returns how many.
    fn receive(&mut self, segments: &mut [Segment]) -> usize;

    /// Whether each call runs the driver, which otherwise runs only when it asks to.
    fn busy_polls(&self) -> bool;

    /// The segments that wait on the receive ring.
    fn waiting(&mut self) -> usize;

    /// Puts the first of `chunks` on the fill ring, and returns how many.
    ///
    /// # Safety
    ///
    /// The caller owns the chunks, and gives up those taken.
    unsafe fn fill(&mut self, chunks: &[u32]) -> usize;

    /// Whether the driver has stopped looking at the fill ring.
    fn fill_needs_wakeup(&self) -> bool;

    /// Makes the driver look at the fill ring.
    fn wake_receive(&mut self);

    /// The free slots of the transmit ring.
    fn transmit_room(&mut self) -> usize;

    /// Puts whole frames on the transmit ring, which has room for them.
    ///
    /// # Safety
    ///
    /// The caller owns the chunks, and gives them up. Each segment is from `Segment::new`.
    unsafe fn transmit(&mut self, segments: &[Segment]);

    /// Whether the driver has stopped looking at the transmit ring.
    fn transmit_needs_wakeup(&self) -> bool;

    /// Makes the driver look at the transmit ring.
    fn wake_transmit(&mut self) -> Kick;

    /// Moves the chunks on the completion ring to `free`.
    fn complete(&mut self, free: &mut Vec<u32>);

    /// Readable while the receive ring is not empty, unless another's stands for it.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// What the other side has dropped.
    fn drops(&self) -> PortDrops;
}

/// The chunks' memory.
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
}
