//! A few allocated bytes that keep one of glibc's heaps mapped for as long as a region lies in it.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// A share in such bytes, which count their holders. The default has none.
#[derive(Default)]
pub(super) struct Anchor(AtomicPtr<AtomicUsize>);

impl Anchor {
    /// Frees all of a block but its front.
    ///
    /// # Safety
    /// As for `free`, and the block is glibc's.
    pub unsafe fn keep_front_of(block: *mut c_void) -> Self {
        // SAFETY: glibc shrinks a block where it lies, and the front is ours from then on.
        unsafe {
            let front = libc::realloc(block, size_of::<AtomicUsize>()).cast::<AtomicUsize>();
            front.write(1.into());
            Self(front.into())
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    /// Takes a share in another's bytes, unless it has one.
    pub fn fill_from(&self, other: &Self) {
        let front = other.0.load(Relaxed);
        // SAFETY: `other` holds them.
        if let Some(holders) = unsafe { front.as_ref() }
            && self.0.compare_exchange(std::ptr::null_mut(), front, Relaxed, Relaxed).is_ok()
        {
            holders.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        let front = *self.0.get_mut();
        // SAFETY: they are allocated until their last holder lets go, which is here.
        unsafe {
            if !front.is_null() && (*front).fetch_sub(1, AcqRel) == 1 {
                libc::free(front.cast());
            }
        }
    }
}
