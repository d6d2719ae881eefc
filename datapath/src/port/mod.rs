//! Ports move batches of Ethernet frames, and know nothing of what the frames mean.

mod frame;
mod loan;
mod prefetch;
pub mod shm;
pub mod sim;
pub mod xsk;

use std::os::fd::BorrowedFd;

pub use frame::{Frame, FrameMut};
pub use loan::Loan;
pub use xsk::{FramePool, Handover, Lease, LentFrame, Posted};

/// The longest frame that any port carries: RoCE MTU 4096 behind a VLAN tag, IPv6 and the
/// longest transport headers, rounded up to whole cache lines.
pub const MAX_FRAME_BYTES: usize = 4224;

/// The least that a frame's first segment holds when there is a second, so headers never straddle.
pub const MIN_HEAD_BYTES: usize = 128;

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

    /// Keeps a frame of the batch out of [`release`](Self::release), for another worker to read. `None`
    /// if this port does not lend, has too many loans out, or has lent that frame already.
    fn lend(&self, _index: usize) -> Option<Loan> {
        None
    }

    /// How much of the receive ring is still waiting, from 0 to 1, on a link that drops when it is full.
    fn occupancy(&mut self) -> f32 {
        0.0
    }

    /// Gives the batch's buffers back to the link.
    fn release(&mut self);

    /// Room for a frame of exactly `bytes`, or `None` while the link is full. The room holds stale
    /// bytes. A reservation that is not committed costs nothing, and repeating it gives the same room.
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>>;

    /// Queues the frame last reserved.
    fn commit(&mut self);

    /// Queues a frame that is complete in lent chunks, and ends any reservation.
    fn send_lent(&mut self, frame: LentFrame<'_>) -> Handover {
        copy_lent(self, &frame)
    }

    /// Sends what was committed. Returns whether the port needs another call to finish the job.
    /// With nothing to do it makes no system call.
    fn flush(&mut self) -> bool;

    /// Becomes readable when a frame arrives while the port is [watched](Self::watch). It may be
    /// another for each sleep.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Says whether a thread is about to sleep on the [descriptor](Self::descriptor). Once watched,
    /// frames that are already waiting make the descriptor readable too.
    fn watch(&mut self, _watched: bool) {}

    /// What the link has dropped so far. May make a system call.
    fn drops(&self) -> PortDrops {
        PortDrops::default()
    }
}

/// Sends a lent frame on a port that cannot reach its pool.
fn copy_lent(port: &mut (impl Port + ?Sized), frame: &LentFrame<'_>) -> Handover {
    let Some(mut room) = port.reserve(frame.frame().len()) else { return Handover::Full };
    room.copy_from(frame.frame());
    port.commit();
    Handover::Copied
}

/// Frames lost below the transport, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortDrops {
    /// The receive ring was full.
    pub receive_ring_full: u64,
    /// No buffer was on the fill ring.
    pub no_receive_buffer: u64,
    /// The frame was longer than [`MAX_FRAME_BYTES`], or came in pieces that no RoCE frame has.
    pub oversize: u64,
    /// The kernel or the other end found a descriptor invalid.
    pub invalid_descriptor: u64,
    /// The driver took the frame and did not send it.
    pub transmit_failed: u64,
    /// Its source was an address of this host.
    pub forged_source: u64,
    /// Its destination was an address of this host that is not steered on its VLAN.
    pub no_gid: u64,
    /// It arrived on a queue that has no port.
    pub unbound_queue: u64,
}
