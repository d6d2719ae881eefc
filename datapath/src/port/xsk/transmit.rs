//! The sending half of a port: chunks for new frames, and one call to the driver for a batch.
//!
//! Each transmit chunk is in exactly one place: in `free`, in `staged`, or with the driver. `staged`
//! never holds more than the ring has room for, so a frame is never put on it in part. Lent chunks
//! pass through `staged` and the driver too, and then go back to their pool.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::rings::{Kick, Rings};
use crate::pages::touched_vec;
use crate::port::arena::{Arena, SEGMENT_BYTES, Segment};
use crate::port::{FrameMut, FramePool, Handover, LentFrame, MAX_FRAME_BYTES, MIN_HEAD_BYTES};

/// A long frame has most of its bytes in its second segment. In copy mode the kernel gives that a whole
/// page anyway, while a full first one would spill into an 8 KiB allocation. The size is whole cache
/// lines of payload and the ICRC.
const TAIL_BYTES: usize = SEGMENT_BYTES - 64 + 4;

pub(super) struct Transmitter {
    arena: Arena,
    /// A stack, so that the chunks in use are few and stay in the cache.
    free: Vec<u32>,
    staged: Vec<Segment>,
    /// The length of the frame that is being built in the top of `free`.
    reserved_bytes: Option<usize>,
    ring_slots: usize,
    /// The ring's free slots when we last looked.
    room: usize,
    /// The chunks that a refused reservation is waiting for.
    wanted_chunks: usize,
    pool: Arc<FramePool>,
    /// The pool's chunks that are staged or with the driver.
    lent_chunks: usize,
    max_frame_bytes: usize,
    pub(super) failed_frames: u64,
}

impl Transmitter {
    /// # Safety
    ///
    /// `chunks` of `arena` are this transmitter's alone, and it is always used with these `rings`,
    /// which are on that arena and still empty. `pool` is on that arena too.
    pub(super) unsafe fn new(
        rings: &mut impl Rings,
        arena: Arena,
        chunks: Range<u32>,
        pool: Arc<FramePool>,
        max_frame_bytes: usize,
    ) -> Self {
        let ring_slots = rings.transmit_room();
        // A whole completion ring of lent chunks may pass through it.
        let mut free = touched_vec(chunks.len() + ring_slots);
        free.extend(chunks.rev());
        Self {
            arena,
            staged: touched_vec(ring_slots),
            free,
            reserved_bytes: None,
            ring_slots,
            room: ring_slots,
            wanted_chunks: 0,
            pool,
            lent_chunks: 0,
            max_frame_bytes,
            failed_frames: 0,
        }
    }

    #[inline]
    pub(super) fn reserve(&mut self, rings: &mut impl Rings, bytes: usize) -> Option<FrameMut<'_>> {
        self.reserved_bytes = None;
        if bytes > MAX_FRAME_BYTES {
            return None;
        }
        let chunks = if bytes > SEGMENT_BYTES { 2 } else { 1 };
        if !self.has_space(chunks) {
            self.catch_up(rings);
            if !self.has_space(chunks) {
                self.wanted_chunks = chunks;
                return None;
            }
        }
        self.reserved_bytes = Some(bytes);
        // SAFETY: free chunks are ours and distinct, and the borrow of `self` keeps them so.
        Some(unsafe { self.arena.frame_mut(self.next_segments(bytes)) })
    }

    #[inline]
    pub(super) fn commit(&mut self) {
        let Some(bytes) = self.reserved_bytes.take() else { return };
        // The kernel would call such a descriptor invalid, and older ones never give its chunk back.
        if bytes == 0 || bytes > self.max_frame_bytes {
            self.failed_frames += 1;
            return;
        }
        let (head, tail) = self.next_segments(bytes);
        self.staged.push(head);
        if let Some(tail) = tail {
            self.staged.push(tail);
        }
        self.free.truncate(self.free.len() - 1 - usize::from(tail.is_some()));
    }

    /// Stages a frame where it lies, or gives it back if it is from another pool.
    #[inline]
    pub(super) fn send_lent<'a>(
        &mut self,
        rings: &mut impl Rings,
        frame: LentFrame<'a>,
    ) -> Result<Handover, LentFrame<'a>> {
        if !frame.is_from(&self.pool) {
            return Err(frame);
        }
        self.reserved_bytes = None;
        if !(1..=self.max_frame_bytes).contains(&frame.frame().len()) {
            self.failed_frames += 1;
            return Ok(Handover::InPlace);
        }
        let (head, tail) = frame.segments();
        let chunks = 1 + usize::from(tail.is_some());
        if self.staged.len() + chunks > self.room {
            self.catch_up(rings);
            if self.staged.len() + chunks > self.room {
                return Ok(Handover::Full);
            }
        }
        frame.surrender();
        self.staged.push(head);
        self.staged.extend(tail);
        self.lent_chunks += chunks;
        Ok(Handover::InPlace)
    }

    #[inline]
    pub(super) fn flush(&mut self, rings: &mut impl Rings) -> bool {
        if !self.staged.is_empty() {
            // SAFETY: staged chunks are ours, and are forgotten until the completion ring names them.
            unsafe { rings.transmit(&self.staged) };
            self.room -= self.staged.len();
            self.staged.clear();
        }
        self.is_unfinished() && self.drive(rings)
    }

    /// Calls the driver for as long as it asks for more and gets somewhere.
    fn drive(&mut self, rings: &mut impl Rings) -> bool {
        // Completions change the top of `free`.
        self.reserved_bytes = None;
        loop {
            let asleep = rings.busy_polls() || rings.transmit_needs_wakeup();
            let kick = if asleep { rings.wake_transmit() } else { Kick::Accepted };
            self.failed_frames += u64::from(kick == Kick::Dropped);
            let room_before = self.room;
            self.catch_up(rings);
            if self.has_space(self.wanted_chunks) {
                self.wanted_chunks = 0;
            }
            match kick {
                // Spinning will not bring the link back. The frames wait for a later flush.
                Kick::Down => return false,
                Kick::Again | Kick::Dropped if room_before < self.room && self.room < self.ring_slots => {}
                _ => return self.is_unfinished(),
            }
        }
    }

    /// Nothing wakes a sleeping worker for a completion, so one that waits for space, or for lent chunks,
    /// must keep calling.
    #[inline]
    fn is_unfinished(&self) -> bool {
        self.room < self.ring_slots || self.wanted_chunks + self.lent_chunks > 0
    }

    #[inline]
    fn has_space(&self, chunks: usize) -> bool {
        chunks <= self.free.len() && self.staged.len() + chunks <= self.room
    }

    #[inline]
    fn catch_up(&mut self, rings: &mut impl Rings) {
        let known = self.free.len();
        rings.complete(&mut self.free);
        if self.lent_chunks != 0 {
            self.return_lent(known);
        }
        self.room = rings.transmit_room();
    }

    /// Takes the pool's chunks out of those just completed, which lie in `free` from `first` on.
    fn return_lent(&mut self, first: usize) {
        for chunk in self.free.extract_if(first.., |chunk| self.pool.contains(*chunk)) {
            // SAFETY: `send_lent` took the claim over, and the driver has given the chunk back.
            unsafe { self.pool.release(chunk) };
            self.lent_chunks -= 1;
        }
    }

    /// Where a frame of `bytes` goes: in the top one or two of `free`.
    #[inline]
    fn next_segments(&self, bytes: usize) -> (Segment, Option<Segment>) {
        let top = self.free.len() - 1;
        if bytes <= SEGMENT_BYTES {
            return (Segment::new(self.free[top], bytes, false), None);
        }
        let head_bytes = (bytes - TAIL_BYTES).max(MIN_HEAD_BYTES);
        let tail = Segment::new(self.free[top - 1], bytes - head_bytes, false);
        (Segment::new(self.free[top], head_bytes, true), Some(tail))
    }
}
