//! What stands for `mapping` in the model check: two records each way, and loom sees every access to a frame.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use loom::cell::UnsafeCell;

use crate::fork::NotInherited;
use crate::primitives::atomic::AtomicU32;

pub const LINE_BYTES: u32 = 64;
pub const FIRST_CURSOR: u32 = LINE_BYTES.wrapping_neg();
pub const MAX_SPAN_BYTES: u32 = 1;
const RECORDS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Shallow,
    Deep,
}

pub const fn record_offset(_: usize) -> usize {
    0
}

pub const fn record_bytes(_: u32) -> u32 {
    LINE_BYTES
}

#[derive(Clone, Copy)]
pub enum Side {
    Creator,
    Adopter,
}

impl Side {
    pub fn other(self) -> Self {
        [Self::Adopter, Self::Creator][self as usize]
    }
}

pub struct Control {
    pub produced: (AtomicU32,),
    pub consumed: (AtomicU32,),
    pub watched: (AtomicU32,),
    pub word: (AtomicU32,),
    records: [(AtomicU32, UnsafeCell<[u8; 1]>); RECORDS],
}

pub struct Mapping([Control; 2]);

// SAFETY: loom fails the model at any access to a frame that races with another.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn create(_: Depth, _: bool) -> io::Result<(Arc<Self>, NotInherited<OwnedFd>)> {
        let control = |_| Control {
            produced: (AtomicU32::new(FIRST_CURSOR),),
            consumed: (AtomicU32::new(FIRST_CURSOR),),
            watched: Default::default(),
            word: Default::default(),
            records: Default::default(),
        };
        let unused = NotInherited::new(io::stderr().as_fd().try_clone_to_owned()?);
        Ok((Arc::new(Self(std::array::from_fn(control))), unused))
    }

    pub fn adopt(_: &OwnedFd, _: Depth) -> io::Result<Arc<Self>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn ring_from(self: &Arc<Self>, sender: Side) -> Ring {
        Ring(Arc::clone(self), sender)
    }
}

pub struct Ring(Arc<Mapping>, Side);

impl Ring {
    pub fn bytes(&self) -> u32 {
        RECORDS as u32 * LINE_BYTES
    }

    pub fn longest_frame(&self) -> u32 {
        1
    }

    pub fn control(&self) -> &Control {
        &self.0.0[self.1 as usize]
    }

    fn record(&self, cursor: u32) -> &(AtomicU32, UnsafeCell<[u8; 1]>) {
        &self.control().records[(cursor / LINE_BYTES) as usize % RECORDS]
    }

    pub fn length(&self, cursor: u32) -> &AtomicU32 {
        &self.record(cursor).0
    }

    pub fn frame(&self, cursor: u32, bytes: u32) -> &[u8] {
        // SAFETY: as for `Sync`. The models use a frame before their next operation.
        &self.record(cursor).1.with(|frame| unsafe { &*frame })[..bytes as usize]
    }

    pub fn frame_mut(&mut self, cursor: u32, bytes: u32) -> &mut [u8] {
        // SAFETY: as in `frame`.
        &mut self.record(cursor).1.with_mut(|frame| unsafe { &mut *frame })[..bytes as usize]
    }

    pub fn line(&self, _: u32) -> *const u8 {
        std::ptr::null()
    }
}
