//! A [`Port`] made of a receiver, a transmitter and the rings that they share.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::layout::Layout;
use super::receive::Receiver;
use super::rings::Rings;
use super::transmit::Transmitter;
use crate::port::arena::Arena;
use crate::port::{Frame, FrameMut, FramePool, Handover, LentFrame, Loan, Port, PortDrops};

/// What a port is given besides its rings.
pub(super) struct Share {
    pub(super) queue: u32,
    pub(super) arena: Arena,
    pub(super) layout: Layout,
    /// Its receive chunks start here, and its transmit chunks follow.
    pub(super) first_chunk: u32,
    /// The arena's chunks that are lent out, which every port may send.
    pub(super) pool: Arc<FramePool>,
    pub(super) max_frame_bytes: usize,
}

/// The port on one queue's rings.
pub struct RingPort<R> {
    rings: R,
    receiver: Receiver,
    transmitter: Transmitter,
    queue: u32,
    waiting_chunks: u32,
}

impl<R: Rings> RingPort<R> {
    /// # Safety
    ///
    /// The rings are new, they and the pool are on the share's arena, and nothing else uses the share's chunks.
    pub(super) unsafe fn new(mut rings: R, share: Share) -> Self {
        let Share { queue, arena, layout, first_chunk, pool, max_frame_bytes } = share;
        let transmit_chunks = first_chunk + layout.receive_chunks..first_chunk + layout.chunks();
        // SAFETY: by the caller's promise, and since the three stay together from here on.
        let (mut receiver, transmitter) = unsafe {
            (
                Receiver::new(arena.clone(), first_chunk..transmit_chunks.start, layout.loans()),
                Transmitter::new(&mut rings, arena, transmit_chunks, pool, max_frame_bytes),
            )
        };
        receiver.release(&mut rings);
        Self { rings, receiver, transmitter, queue, waiting_chunks: layout.waiting_chunks() }
    }

    pub(super) fn rings(&self) -> &R {
        &self.rings
    }

    /// The interface's queue that this port is bound to.
    pub fn queue(&self) -> u32 {
        self.queue
    }
}

impl<R> std::fmt::Debug for RingPort<R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("RingPort").field("queue", &self.queue).finish_non_exhaustive()
    }
}

impl<R: Rings> Port for RingPort<R> {
    #[inline]
    fn receive(&mut self, limit: usize) -> usize {
        self.receiver.receive(&mut self.rings, limit)
    }

    #[inline]
    fn frame(&self, index: usize) -> Frame<'_> {
        self.receiver.frame(index)
    }

    fn occupancy(&mut self) -> f32 {
        self.rings.waiting() as f32 / self.waiting_chunks as f32
    }

    #[inline]
    fn lend(&self, index: usize) -> Option<Loan> {
        self.receiver.lend(index)
    }

    #[inline]
    fn release(&mut self) {
        self.receiver.end_batch(&mut self.rings);
    }

    #[inline]
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        self.transmitter.reserve(&mut self.rings, bytes)
    }

    #[inline]
    fn commit(&mut self) {
        self.transmitter.commit();
    }

    #[inline]
    fn send_lent(&mut self, frame: LentFrame<'_>) -> Handover {
        self.transmitter
            .send_lent(&mut self.rings, frame)
            .unwrap_or_else(|frame| Handover::of_copy(self.send_frame(frame.frame())))
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.transmitter.flush(&mut self.rings)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.rings.descriptor()
    }

    fn watch(&mut self, watched: bool) -> bool {
        if watched {
            self.receiver.prepare_to_sleep(&mut self.rings);
        }
        false
    }

    fn drops(&self) -> PortDrops {
        let mut drops = self.rings.drops();
        drops.oversize += self.receiver.oversize_frames;
        drops.transmit_failed += self.transmitter.failed_frames;
        drops
    }
}
