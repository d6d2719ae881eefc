//! Heap memory that the application shares with workers and peers, reachable only by copying.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::copy::{self, Order};

const OWNED: &str = "a vector's memory stays mapped";

/// The parts of a `Vec<u8>`, held so that no reference to its bytes exists.
#[derive(Debug)]
struct Allocation {
    start: *mut u8,
    bytes: usize,
    capacity: usize,
}

// SAFETY: the bytes are reached only by the routines of `copy`, which tolerate concurrent use.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// # Safety
    /// `self` must not be used or dropped afterwards.
    unsafe fn reassemble(&self) -> Vec<u8> {
        // SAFETY: these are the parts of one vector, and the caller gives them up.
        unsafe { Vec::from_raw_parts(self.start, self.bytes, self.capacity) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        drop(unsafe { self.reassemble() });
    }
}

/// A vector's bytes, in place, under shared ownership.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Allocation>);

impl From<Vec<u8>> for Buffer {
    fn from(vector: Vec<u8>) -> Self {
        let mut vector = ManuallyDrop::new(vector);
        Self(Arc::new(Allocation {
            start: vector.as_mut_ptr(),
            bytes: vector.len(),
            capacity: vector.capacity(),
        }))
    }
}

impl Buffer {
    /// The first byte, to which no reference may be made.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start
    }

    /// In bytes, as the vector had them. Its spare capacity is out of reach.
    pub fn len(&self) -> usize {
        self.0.bytes
    }

    /// An empty one has no address that could be used.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies out from `offset`. Whatever was placed before these bytes is visible afterwards.
    /// Panics if the range reaches past the end.
    #[inline]
    pub fn read_at(&self, offset: usize, target: &mut [u8]) {
        // SAFETY: the range lies inside the allocation, which `self` keeps alive.
        unsafe { copy::load(self.locate(offset, target.len()), target) }.expect(OWNED);
        fence(Ordering::Acquire);
    }

    /// Copies in from `offset`. Panics if the range reaches past the end.
    #[inline]
    pub fn write_at(&self, offset: usize, source: &[u8]) {
        // SAFETY: as for reading.
        unsafe { copy::store(source, self.locate(offset, source.len()), Order::up_to(source.len())) }
            .expect(OWNED);
    }

    /// The vector again, or a copy of it if there is another owner, such as a window that is still bound.
    pub fn into_vec(self) -> Vec<u8> {
        match Arc::try_unwrap(self.0) {
            // SAFETY: the allocation is never dropped or used again.
            Ok(allocation) => unsafe { ManuallyDrop::new(allocation).reassemble() },
            Err(shared) => {
                let mut copy = vec![0; shared.bytes];
                Self(shared).read_at(0, &mut copy);
                copy
            }
        }
    }

    #[inline]
    fn locate(&self, offset: usize, bytes: usize) -> *mut u8 {
        let length = self.len();
        assert!(
            offset <= length && bytes <= length - offset,
            "{bytes} bytes at {offset} reach past the region's {length}"
        );
        self.as_ptr().wrapping_add(offset)
    }
}
