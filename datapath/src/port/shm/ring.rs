//! The two ends of a single-producer, single-consumer ring of records.
//!
//! Records between `consumed` and `produced` are the consumer's, and the rest is the producer's. Each
//! end keeps its true cursor in private and writes the shared one once per batch. It reads the other's
//! no more often, and checks it each time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::mapping::{Control, Depth, FIRST_CURSOR, LINE_BYTES, Ring, record_bytes};
use crate::port::cursors::Cursors;
use crate::port::prefetch;

/// The most frames in one batch.
pub(super) const MAX_BATCH: usize = 256;

/// How much the producer takes from the consumer's cache at once, for frames up to this size.
const CLAIM_BYTES: u32 = 32 * LINE_BYTES;
const SMALL_FRAME_BYTES: u32 = 256;
/// Each length must arrive before the next record can be found, which would be one cache miss after
/// another. Frames come in runs of one size, so the consumer guesses this many records ahead.
const PREFETCH_RECORDS: u32 = 8;

pub(super) struct Producer {
    ring: Ring,
    cursor: u32,
    published: u32,
    free_bytes: u32,
    claimed_bytes: u32,
    /// The length of the frame that is being built.
    reserved: Option<u32>,
    broken: bool,
}

impl Producer {
    pub fn new(ring: Ring) -> Self {
        Self {
            free_bytes: ring.bytes(),
            claimed_bytes: 0,
            ring,
            cursor: FIRST_CURSOR,
            published: FIRST_CURSOR,
            reserved: None,
            broken: false,
        }
    }

    #[inline]
    pub fn has_room(&mut self, bytes: u32) -> bool {
        self.free_bytes >= record_bytes(bytes) || self.reclaim() >= record_bytes(bytes)
    }

    #[inline]
    pub fn cursors(&self) -> Cursors {
        Cursors { sent: self.cursor, read: self.ring.control().consumed.0.load(Relaxed) }
    }

    #[inline]
    pub fn control(&self) -> &Control {
        self.ring.control()
    }

    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Option<&mut [u8]> {
        assert!(bytes <= self.ring.longest_frame() as usize, "no port carries a frame this long");
        let bytes = bytes as u32;
        self.reserved = None;
        if !self.has_room(bytes) {
            return None;
        }
        if self.claimed_bytes < record_bytes(bytes) && bytes <= SMALL_FRAME_BYTES {
            self.claim();
        }
        self.reserved = Some(bytes);
        Some(self.ring.frame_mut(self.cursor, bytes))
    }

    /// Takes lines from the reader's cache, which costs more than building a small frame. Stores that
    /// follow each other closely wait together, and unlike a prefetch they are never dropped.
    #[inline(never)]
    fn claim(&mut self) {
        let (ring, cursor) = (&self.ring, self.cursor);
        if self.free_bytes >= CLAIM_BYTES {
            for line in 0..CLAIM_BYTES / LINE_BYTES {
                ring.length(cursor.wrapping_add(line * LINE_BYTES)).store(0, Relaxed);
            }
        }
        self.claimed_bytes = CLAIM_BYTES;
    }

    /// Learns what the consumer has released, and returns the free bytes.
    #[inline(never)]
    fn reclaim(&mut self) -> u32 {
        let used_bytes = self.cursor.wrapping_sub(self.ring.control().consumed.0.load(Acquire));
        let unpublished_bytes = self.cursor.wrapping_sub(self.published);
        self.broken |= !(unpublished_bytes..=self.ring.bytes()).contains(&used_bytes);
        self.free_bytes = if self.broken { 0 } else { self.ring.bytes() - used_bytes };
        self.free_bytes
    }

    #[inline]
    pub fn commit(&mut self) {
        if let Some(bytes) = self.reserved.take() {
            self.ring.length(self.cursor).store(bytes, Relaxed);
            self.cursor = self.cursor.wrapping_add(record_bytes(bytes));
            self.free_bytes -= record_bytes(bytes);
            self.claimed_bytes = self.claimed_bytes.saturating_sub(record_bytes(bytes));
        }
    }

    /// Hands over what was committed, and returns whether there was any.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let any = self.published != self.cursor;
        if any {
            self.published = self.cursor;
            self.ring.control().produced.0.store(self.cursor, Release);
        }
        any
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken
    }
}

/// A frame of the batch, with the length that was checked.
#[derive(Clone, Copy, Default)]
struct Taken {
    cursor: u32,
    bytes: u32,
}

pub(super) struct Consumer {
    ring: Ring,
    cursor: u32,
    released: u32,
    ready_bytes: u32,
    batch: [Taken; MAX_BATCH],
    taken: usize,
    broken: bool,
}

impl Consumer {
    pub fn new(ring: Ring) -> Self {
        let batch = [Taken::default(); MAX_BATCH];
        Self {
            ring,
            cursor: FIRST_CURSOR,
            released: FIRST_CURSOR,
            ready_bytes: 0,
            batch,
            taken: 0,
            broken: false,
        }
    }

    /// Takes up to `limit` frames as the new batch, and returns how many.
    #[inline]
    pub fn take(&mut self, limit: usize) -> usize {
        // The next record's line comes together with the cursor's, and not after it.
        prefetch::to_read(self.ring.line(self.cursor));
        // Only once, or a busy producer would be interrupted for every frame that it publishes.
        self.taken = if self.has_frames() { self.take_ready(limit) } else { 0 };
        self.taken
    }

    /// It fetches only published lines, since the producer is still writing the others.
    #[inline(never)]
    fn take_ready(&mut self, limit: usize) -> usize {
        let (ring, mut cursor, mut ready_bytes, mut taken) = (&self.ring, self.cursor, self.ready_bytes, 0);
        let fetch = |cursor: u32, offset: u32| {
            prefetch::to_read(ring.line(cursor.wrapping_add(offset)));
            prefetch::to_read(ring.line(cursor.wrapping_add(offset + LINE_BYTES)));
        };
        let is_ready = |offset, ready_bytes| offset + LINE_BYTES < ready_bytes;
        let pairs = (0..PREFETCH_RECORDS).map(|pair| 2 * LINE_BYTES * pair);
        pairs.take_while(|&offset| is_ready(offset, ready_bytes)).for_each(|offset| fetch(cursor, offset));
        while ready_bytes > 0 && taken < limit.min(MAX_BATCH) {
            let bytes = ring.length(cursor).load(Relaxed);
            if bytes > ring.longest_frame() || record_bytes(bytes) > ready_bytes {
                self.broken = true;
                break;
            }
            let stride = record_bytes(bytes);
            if is_ready(PREFETCH_RECORDS * stride, ready_bytes) {
                fetch(cursor, PREFETCH_RECORDS * stride);
            }
            self.batch[taken] = Taken { cursor, bytes };
            (cursor, ready_bytes, taken) = (cursor.wrapping_add(stride), ready_bytes - stride, taken + 1);
        }
        self.cursor = cursor;
        taken
    }

    /// Asks the producer whether frames are waiting.
    #[inline]
    pub fn has_frames(&mut self) -> bool {
        self.ready_bytes = self.ring.control().produced.0.load(Acquire).wrapping_sub(self.cursor);
        self.ready_bytes != 0 && {
            self.broken |= self.ready_bytes > self.ring.bytes();
            !self.broken
        }
    }

    #[inline]
    pub fn control(&self) -> &Control {
        self.ring.control()
    }

    /// The share of it that waits, if this is a ring that frames are dropped at.
    pub fn occupancy(&self) -> f32 {
        let waiting_bytes = self.ring.control().produced.0.load(Relaxed).wrapping_sub(self.cursor);
        if self.ring.bytes() == Depth::Deep as u32 {
            waiting_bytes as f32 / self.ring.bytes() as f32
        } else {
            0.0
        }
    }

    #[inline]
    pub fn frame(&self, index: usize) -> &[u8] {
        let Taken { cursor, bytes } = self.batch[..self.taken][index];
        self.ring.frame(cursor, bytes)
    }

    #[inline]
    pub fn release(&mut self) {
        self.taken = 0;
        if self.released != self.cursor {
            self.released = self.cursor;
            self.ring.control().consumed.0.store(self.cursor, Release);
        }
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken
    }
}
