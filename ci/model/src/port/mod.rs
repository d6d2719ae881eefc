//! The real shared-memory port, and as much of the port interface as it needs.

#[rustfmt::skip]
#[allow(unused_imports)]
pub mod shm;

use std::os::fd::BorrowedFd;

pub mod prefetch {
    pub fn to_read(_: u32) {}
}

pub const MAX_FRAME_BYTES: usize = 1;

pub trait Port {
    fn receive(&mut self, limit: usize) -> usize;
    fn frame(&self, index: usize) -> Frame<'_>;
    fn occupancy(&mut self) -> f32;
    fn release(&mut self);
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>>;
    fn commit(&mut self);
    fn flush(&mut self) -> bool;
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
    fn watch(&mut self, watched: bool) -> bool;
    fn silence(&mut self);
    fn cursors_of_reader(&self) -> Option<shm::Cursors>;
    fn drops(&self) -> PortDrops;
}

#[derive(Default)]
pub struct PortDrops {
    pub invalid_descriptor: u64,
    pub others: u64,
}

pub struct FrameMut<'a>(pub &'a mut [u8]);

impl<'a> From<&'a mut [u8]> for FrameMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(bytes)
    }
}

pub struct Frame<'a>(pub &'a [u8]);

impl<'a> From<&'a [u8]> for Frame<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }
}

impl Frame<'_> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn copy_to(&self, target: &mut [u8]) {
        target.copy_from_slice(self.0);
    }
}

pub struct Loan;

impl Loan {
    pub fn frame(&self) -> Frame<'_> {
        Frame(&[])
    }
}
