//! The seam between a port's bookkeeping and whatever is on the other side of its four rings.
//!
//! A chunk belongs to the driver from the moment it is put on the fill or transmit ring until it is
//! taken from the receive or completion ring. The rest of the time it is the port's.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use crate::port::PortDrops;
use crate::port::arena::Segment;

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
