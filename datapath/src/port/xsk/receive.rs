//! The receiving half of a port: segments into frames, and their chunks back to the fill ring.
//!
//! Each receive chunk is in exactly one place: with the driver, in `assembly`, in `batch`, on loan,
//! or in `spent`.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use super::rings::Rings;
use crate::pages::touched_vec;
use crate::port::arena::{Arena, Segment};
use crate::port::loan::{Chunks, Lender};
use crate::port::{Frame, Loan, MAX_FRAME_BYTES, MIN_HEAD_BYTES, prefetch};

/// The most segments taken from the ring at once.
const BURST_SEGMENTS: usize = 64;

/// A frame of which the ring has shown only a part so far.
#[derive(Clone, Copy)]
enum Assembly {
    Idle,
    Head(Segment),
    Discarding,
}

struct Received {
    head: Segment,
    tail: Option<Segment>,
    lent: Cell<bool>,
}

impl Received {
    #[inline]
    fn chunks(&self) -> Chunks {
        [Some(self.head.chunk), self.tail.map(|tail| tail.chunk)]
    }

    /// # Safety
    ///
    /// The chunks stay away from the driver while the result lives.
    #[inline]
    unsafe fn view<'a>(&self, arena: &'a Arena) -> Frame<'a> {
        // SAFETY: only the driver ever writes to a receive chunk.
        unsafe { arena.frame((self.head, self.tail)) }
    }
}

pub(super) struct Receiver {
    arena: Arena,
    burst: [Segment; BURST_SEGMENTS],
    assembly: Assembly,
    batch: Vec<Received>,
    /// Whether the batch is still being read.
    is_in_use: bool,
    /// Chunks on their way to the fill ring.
    spent: Vec<u32>,
    /// Where the next frame will probably be, since chunks come round in order.
    expected_chunk: Option<u32>,
    lender: Lender,
    pub(super) oversize_frames: u64,
}

impl Receiver {
    /// # Safety
    ///
    /// `chunks` of `arena` are this receiver's alone, and it is always used with the same rings,
    /// which are on that arena.
    pub(super) unsafe fn new(arena: Arena, chunks: Range<u32>, loans: u32) -> Self {
        Self {
            burst: [Segment::default(); BURST_SEGMENTS],
            assembly: Assembly::Idle,
            batch: touched_vec(chunks.len()),
            is_in_use: false,
            lender: Lender::new(loans as usize, arena.owner()),
            spent: chunks.collect(),
            expected_chunk: None,
            arena,
            oversize_frames: 0,
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, rings: &mut impl Rings, limit: usize) -> usize {
        self.release(rings);
        self.gather(rings, limit);
        if self.batch.is_empty() && (rings.busy_polls() || rings.fill_needs_wakeup()) {
            rings.wake_receive();
            self.gather(rings, limit);
        }
        // Its page has long left the TLB, and while nothing has arrived the look-up delays nobody.
        if let Some(chunk) = self.expected_chunk.take_if(|_| self.batch.is_empty()) {
            self.arena.warm(chunk);
        }
        self.is_in_use = !self.batch.is_empty();
        self.batch.len()
    }

    #[inline]
    fn gather(&mut self, rings: &mut impl Rings, limit: usize) {
        // A segment ends at most one frame, so no whole frame is ever held back here, where it would
        // not make the descriptor readable.
        while self.batch.len() < limit {
            let wanted = (limit - self.batch.len()).min(BURST_SEGMENTS);
            let taken = rings.receive(&mut self.burst[..wanted]);
            if taken == 0 {
                break;
            }
            for at in 0..taken {
                let start = self.arena.locate(self.burst[at]).cast::<u8>();
                [start, start.wrapping_add(64)].into_iter().for_each(|line| prefetch::to_read(line));
                self.assemble(self.burst[at]);
            }
        }
    }

    #[inline]
    fn assemble(&mut self, segment: Segment) {
        self.assembly = match (self.assembly, segment.continues) {
            (Assembly::Idle, false) => {
                self.batch.push(Received { head: segment, tail: None, lent: false.into() });
                Assembly::Idle
            }
            (Assembly::Idle, true) => Assembly::Head(segment),
            (Assembly::Head(head), false) if is_carried(head, segment) => {
                self.batch.push(Received { head, tail: Some(segment), lent: false.into() });
                Assembly::Idle
            }
            (assembly, continues) => {
                if let Assembly::Head(head) = assembly {
                    self.oversize_frames += 1;
                    self.spent.push(head.chunk);
                }
                self.spent.push(segment.chunk);
                if continues { Assembly::Discarding } else { Assembly::Idle }
            }
        };
    }

    #[inline]
    pub(super) fn frame(&self, index: usize) -> Frame<'_> {
        // SAFETY: chunks reach the driver only in `release`, which needs `&mut self` and ends the batch.
        unsafe { self.batch[index].view(&self.arena) }
    }

    #[inline]
    pub(super) fn lend(&self, index: usize) -> Option<Loan> {
        let received = self.batch.get(index).filter(|received| !received.lent.get())?;
        // SAFETY: the frame is in the arena, and `release` skips a lent one until its chunks are back.
        let loan = unsafe { self.lender.lend(received.view(&self.arena), received.chunks()) }?;
        received.lent.set(true);
        Some(loan)
    }

    /// A lone frame may be a question, whose answer should not wait for the fill ring.
    #[inline]
    pub(super) fn end_batch(&mut self, rings: &mut impl Rings) {
        self.is_in_use = false;
        if self.batch.len() != 1 {
            self.release(rings);
        }
    }

    /// Ends the batch, and gives the driver every chunk that nobody reads any more.
    #[inline]
    pub(super) fn release(&mut self, rings: &mut impl Rings) {
        for received in self.batch.iter().filter(|received| !received.lent.get()) {
            self.spent.push(received.head.chunk);
            if let Some(tail) = received.tail {
                self.spent.push(tail.chunk);
            }
        }
        self.batch.clear();
        while let Some(chunks) = self.lender.reclaim() {
            self.spent.extend(chunks.into_iter().flatten());
        }
        let Some(&last) = self.spent.last() else { return };
        self.expected_chunk = Some(last + 1);
        // SAFETY: spent chunks are ours, and those taken leave the list.
        let taken = unsafe { rings.fill(&self.spent) };
        self.spent.drain(..taken);
        if rings.fill_needs_wakeup() {
            rings.wake_receive();
        }
    }

    /// A driver that has stopped for want of chunks raises no event, so it must run before we sleep.
    pub(super) fn prepare_to_sleep(&mut self, rings: &mut impl Rings) {
        if !self.is_in_use {
            self.release(rings);
        }
        if rings.fill_needs_wakeup() {
            rings.wake_receive();
        }
    }
}

#[inline]
fn is_carried(head: Segment, tail: Segment) -> bool {
    let head_bytes = usize::from(head.bytes);
    head_bytes >= MIN_HEAD_BYTES && head_bytes + usize::from(tail.bytes) <= MAX_FRAME_BYTES
}
