//! A page between two that fault, so that touching one byte beyond either end kills the process.
#![allow(unsafe_code)]

use std::ptr;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::{Access, ProtectionDomain, RawRegion};

/// It is never unmapped before the process ends, so no registration can outlive it.
#[derive(Clone, Copy)]
pub struct GuardedPage(*mut u8);

impl GuardedPage {
    pub fn bytes() -> usize {
        rustix::param::page_size()
    }

    pub fn leak() -> Self {
        let bytes = Self::bytes();
        // SAFETY: the kernel chooses the address, and only the middle of the new mapping is opened.
        unsafe {
            let guard =
                mmap_anonymous(ptr::null_mut(), 3 * bytes, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
            mprotect(guard.add(bytes), bytes, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
            Self(guard.add(bytes).cast())
        }
    }

    /// Registers all but `margin_bytes` at each end, for peers to know as `start`.
    pub fn register(
        self,
        domain: &ProtectionDomain,
        margin_bytes: usize,
        start: u64,
        access: Access,
    ) -> RawRegion {
        let bytes = Self::bytes() - 2 * margin_bytes;
        // SAFETY: the range is inside the page, which stays mapped and lends no reference.
        unsafe { domain.register_raw(self.0.add(margin_bytes), bytes, start, access) }.unwrap()
    }

    pub fn fill(self, range: std::ops::Range<usize>, byte: u8) {
        assert!(range.start <= range.end && range.end <= Self::bytes());
        // SAFETY: the range is inside the page, and simulated workers run on this thread.
        unsafe { self.0.add(range.start).write_bytes(byte, range.len()) }
    }

    pub fn contents(self) -> Vec<u8> {
        // SAFETY: the page is mapped, and simulated workers run on this thread.
        unsafe { std::slice::from_raw_parts(self.0, Self::bytes()) }.to_vec()
    }
}
