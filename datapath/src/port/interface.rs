//! What a port is.

use std::os::fd::BorrowedFd;

use super::cursors::Cursors;
use super::{Frame, FrameMut, Handover, LentFrame, Loan, PortDrops};

/// One end of a link, owned by one worker. No method blocks or allocates.
///
/// To receive: [`receive`](Self::receive), [`frame`](Self::frame) for each, then
/// [`release`](Self::release). To send: [`reserve`](Self::reserve) and [`commit`](Self::commit) for
/// each frame, then one [`flush`](Self::flush) for the batch.
pub trait Port: Send {
    /// Takes up to `limit` whole frames from the link, and returns how many.
    fn receive(&mut self, limit: usize) -> usize;

    /// A frame of the batch that [`receive`](Self::receive) took.
    fn frame(&self, index: usize) -> Frame<'_>;

    /// Whether the port has itself found the ICRC of that frame right.
    #[inline]
    fn vouches_for(&self, _index: usize) -> bool {
        false
    }

    /// Keeps a frame of the batch out of [`release`](Self::release), for another worker to read. `None`
    /// if this port does not lend, has too many loans out, or has lent that frame already.
    fn lend(&self, _index: usize) -> Option<Loan> {
        None
    }

    /// How much of the receive ring is still waiting, from 0 to 1, on a link that drops when it is full.
    fn occupancy(&mut self) -> f32 {
        0.0
    }

    /// Ends the batch. Its buffers are back with the link by the next receive or sleep.
    fn release(&mut self);

    /// Room for a frame of exactly `bytes`, or `None` while the link is full. The room holds stale
    /// bytes. A reservation that is not committed costs nothing, and repeating it gives the same room.
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>>;

    /// Queues the frame last reserved.
    fn commit(&mut self);

    /// Queues a copy of `frame`, and returns whether there was room.
    #[inline]
    fn send_frame(&mut self, frame: Frame<'_>) -> bool {
        let Some(mut room) = self.reserve(frame.len()) else { return false };
        room.copy_from(frame);
        self.commit();
        true
    }

    /// Queues a frame that is complete in lent chunks, and ends any reservation.
    fn send_lent(&mut self, frame: LentFrame<'_>) -> Handover {
        Handover::of_copy(self.send_frame(frame.frame()))
    }

    /// Sends what was committed. Returns whether the port needs another call to finish the job.
    /// With nothing to do it makes no system call.
    fn flush(&mut self) -> bool;

    /// Becomes readable when a frame arrives while the port is [watched](Self::watch).
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Says whether a thread is about to sleep on the [descriptor](Self::descriptor). Returns whether it must
    /// not, since frames are waiting that will not make that readable.
    fn watch(&mut self, _watched: bool) -> bool {
        false
    }

    /// Says that the descriptor has ended a sleep, which it may have done without a frame.
    fn silence(&mut self) {}

    /// How far the other end has read, where that is a process on this host.
    fn cursors_of_reader(&self) -> Option<Cursors> {
        None
    }

    /// What the link has dropped so far. May make a system call.
    fn drops(&self) -> PortDrops {
        PortDrops::default()
    }
}
