//! Chunks that are lent to the application, and sent from where it filled them.
//!
//! Two flags decide who may touch a chunk. A [`Lease`] is *posted* while a [`Posted`] exists, and a
//! chunk is *claimed* from the making of its [`LentFrame`] until that is dropped or the driver has
//! completed it. Only a claim writes while the lease is posted, and the lease's holder writes only
//! while neither flag is up. Any worker may claim and any port release, so a queue pair can move
//! with frames in flight. A lease that ends early leaves its chunks in the pool still claimed, and
//! they are passed over until the driver is done.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::arena::{Arena, CHUNK_BYTES, SEGMENT_BYTES, Segment};
use super::{Frame, FrameMut};
use crate::fork;
use crate::sync::Mutex;

/// The chunks that a device can lend.
pub struct FramePool {
    arena: Arena,
    chunks: Range<u32>,
    claimed: Box<[AtomicBool]>,
    free: Mutex<Vec<u32>>,
    generation: u64,
}

impl FramePool {
    /// The memory that one chunk takes.
    pub const CHUNK_BYTES: usize = CHUNK_BYTES;
    /// The part of a frame that one chunk holds.
    pub const SEGMENT_BYTES: usize = SEGMENT_BYTES;

    /// # Safety
    ///
    /// `chunks` of `arena` are this pool's alone.
    pub(super) unsafe fn new(arena: Arena, chunks: Range<u32>) -> Arc<Self> {
        Arc::new(Self {
            arena,
            claimed: chunks.clone().map(|_| AtomicBool::new(false)).collect(),
            free: Mutex::new(chunks.clone().collect()),
            chunks,
            generation: fork::generation(),
        })
    }

    /// A pool for a device that has no UMEM. Its frames are copied to their port.
    pub fn on_heap(chunks: u32) -> Arc<Self> {
        // SAFETY: the arena is new.
        unsafe { Self::new(Arena::on_heap(chunks), 0..chunks) }
    }

    /// How many chunks it has, lent or not.
    pub fn capacity(&self) -> usize {
        self.chunks.len()
    }

    /// Lends `count` zeroed chunks, with a `label` for whoever sends them. If too few are free,
    /// returns how many are.
    pub fn lend<L>(self: &Arc<Self>, count: usize, label: L) -> Result<Lease<L>, usize> {
        let mut free = self.free.lock();
        // Idle chunks gather at the end of the list, from where they are taken.
        let mut idle_from = free.len();
        for at in (0..free.len()).rev() {
            if free.len() - idle_from == count {
                break;
            }
            if !self.flag(free[at]).load(Acquire) {
                idle_from -= 1;
                free.swap(at, idle_from);
            }
        }
        if free.len() - idle_from < count {
            return Err(free.len() - idle_from);
        }
        let chunks: Box<[u32]> = free.drain(idle_from..).collect();
        drop(free);
        for &chunk in &chunks {
            // SAFETY: the chunk is neither claimed nor in any lease.
            unsafe { &mut *self.locate(chunk, SEGMENT_BYTES) }.fill(0);
        }
        Ok(Lease(Arc::new(Holding { pool: Arc::clone(self), chunks, posted: AtomicBool::new(false), label })))
    }

    #[inline]
    pub(super) fn contains(&self, chunk: u32) -> bool {
        self.chunks.contains(&chunk)
    }

    /// # Safety
    ///
    /// The caller holds the chunk's claim, and neither it nor a driver uses the chunk any more.
    #[inline]
    pub(super) unsafe fn release(&self, chunk: u32) {
        self.flag(chunk).store(false, Release);
    }

    #[inline]
    fn flag(&self, chunk: u32) -> &AtomicBool {
        &self.claimed[(chunk - self.chunks.start) as usize]
    }

    #[inline]
    fn locate(&self, chunk: u32, bytes: usize) -> *mut [u8] {
        self.arena.locate(Segment::new(chunk, bytes, false))
    }
}

struct Holding<L> {
    pool: Arc<FramePool>,
    chunks: Box<[u32]>,
    posted: AtomicBool,
    label: L,
}

impl<L> Holding<L> {
    /// The last chunks leave last, so those are looked at first.
    #[inline]
    fn is_claimed(&self) -> bool {
        self.chunks.iter().rev().any(|&chunk| self.pool.flag(chunk).load(Acquire))
    }
}

impl<L> Drop for Holding<L> {
    fn drop(&mut self) {
        // In a forked child, the lock may belong to a thread that is not there.
        if self.pool.generation == fork::generation() {
            self.pool.free.lock().extend(&self.chunks);
        }
    }
}

/// The application's hold on some chunks. They go back once this and any [`Posted`] are dropped.
pub struct Lease<L>(Arc<Holding<L>>);

impl<L> Lease<L> {
    /// What it was lent with.
    #[inline]
    pub fn label(&self) -> &L {
        &self.0.label
    }

    /// Whether neither a worker nor a driver has it.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.0.posted.load(Acquire) && !self.0.is_claimed()
    }

    /// Each chunk's room for a frame, if the lease is idle.
    #[inline]
    pub fn segments_mut(&mut self) -> Option<impl Iterator<Item = &mut [u8]>> {
        let Holding { pool, chunks, .. } = &*self.0;
        // SAFETY: the chunks are distinct and idle, and posting them needs a borrow of `self`.
        self.is_idle().then(|| chunks.iter().map(|&chunk| unsafe { &mut *pool.locate(chunk, SEGMENT_BYTES) }))
    }

    /// Puts the chunks out of reach until the result is dropped. `None` if they already are.
    #[inline]
    pub fn post(&self) -> Option<Posted<L>> {
        (!self.0.posted.swap(true, Acquire)).then(|| Posted(Arc::clone(&self.0)))
    }
}

/// A work request's hold on a [`Lease`]'s chunks.
pub struct Posted<L>(Arc<Holding<L>>);

impl<L> Posted<L> {
    /// What the chunks were lent with.
    #[inline]
    pub fn label(&self) -> &L {
        &self.0.label
    }

    /// Whether any of its frames has yet to come back from a driver.
    #[inline]
    pub fn is_with_driver(&self) -> bool {
        self.0.is_claimed()
    }

    /// The frame of `bytes` that starts in the lease's chunk number `position`, unless a driver has
    /// it. Panics if the lease ends before the frame.
    #[inline]
    pub fn claim(&self, position: usize, bytes: usize) -> Option<LentFrame<'_>> {
        assert!(bytes <= 2 * SEGMENT_BYTES);
        let Holding { pool, chunks, .. } = &*self.0;
        let wanted = &chunks[position..][..bytes.div_ceil(SEGMENT_BYTES).max(1)];
        let mut frame = LentFrame { pool, chunks: &[], bytes };
        for (index, &chunk) in wanted.iter().enumerate() {
            pool.flag(chunk).compare_exchange(false, true, Acquire, Relaxed).ok()?;
            frame.chunks = &wanted[..=index];
        }
        Some(frame)
    }
}

impl<L> Drop for Posted<L> {
    #[inline]
    fn drop(&mut self) {
        self.0.posted.store(false, Release);
    }
}

impl<L> std::fmt::Debug for Posted<L> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Posted").field("chunks", &self.0.chunks.len()).finish_non_exhaustive()
    }
}

/// The sole right to one frame in lent chunks.
pub struct LentFrame<'a> {
    pool: &'a FramePool,
    chunks: &'a [u32],
    bytes: usize,
}

/// What became of a [`LentFrame`] that was offered to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// The link has the frame itself.
    InPlace,
    /// The link cannot reach the pool, and has a copy.
    Copied,
    /// The link has no room.
    Full,
}

impl Handover {
    /// For a frame that had to be copied, given whether there was room.
    #[inline]
    pub fn of_copy(had_room: bool) -> Self {
        if had_room { Self::Copied } else { Self::Full }
    }
}

impl LentFrame<'_> {
    /// From the Ethernet header through the ICRC, whether or not those are written yet.
    #[inline]
    pub fn frame(&self) -> Frame<'_> {
        // SAFETY: the chunks are claimed by `self`.
        unsafe { self.pool.arena.frame(self.segments()) }
    }

    /// The same, to write around its payload.
    #[inline]
    pub fn frame_mut(&mut self) -> FrameMut<'_> {
        // SAFETY: the chunks are distinct, and claimed by `self`.
        unsafe { self.pool.arena.frame_mut(self.segments()) }
    }

    #[inline]
    pub(super) fn is_from(&self, pool: &FramePool) -> bool {
        std::ptr::eq(self.pool, pool)
    }

    #[inline]
    pub(super) fn segments(&self) -> (Segment, Option<Segment>) {
        let tail = self.chunks.get(1).map(|&chunk| Segment::new(chunk, self.bytes - SEGMENT_BYTES, false));
        (Segment::new(self.chunks[0], self.bytes.min(SEGMENT_BYTES), tail.is_some()), tail)
    }

    /// Passes the claim to the caller, who must [release](FramePool::release) each chunk.
    #[inline]
    pub(super) fn surrender(self) {
        std::mem::forget(self);
    }
}

impl Drop for LentFrame<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: these are the chunks that `self` claimed, and it never went to a driver.
        self.chunks.iter().for_each(|&chunk| unsafe { self.pool.release(chunk) });
    }
}
