//! The copies and atomics that touch user memory.
//!
//! The application and its peers may use that memory at any moment, so no Rust reference to it is
//! ever made. Copies go through the C library behind a pointer that the compiler cannot see
//! through. To Rust they are then foreign accesses of single bytes: a race tears the data, as it
//! does under DMA, and is not undefined behaviour.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use crate::port::{Frame, FrameMut};
use crate::wire::Icrc;

static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;

/// # Safety
/// Both ranges must be mapped, and the target writable.
#[inline]
unsafe fn copy(source: *const u8, target: *mut u8, bytes: usize) {
    if bytes != 0 {
        // SAFETY: a static is valid to read, and the caller vouches for the ranges.
        unsafe { std::ptr::read_volatile(&COPY)(target.cast(), source.cast(), bytes) };
    }
}

/// Leave to touch one range that has passed every check.
#[derive(Debug)]
pub struct Grant<'a> {
    start: *mut u8,
    bytes: usize,
    owner: PhantomData<&'a ()>,
}

impl Grant<'_> {
    /// # Safety
    /// The range must stay mapped and free of references while the grant lives, and be writable if
    /// the grant is used to write.
    #[inline]
    pub(super) unsafe fn new(start: *mut u8, bytes: usize) -> Self {
        Self { start, bytes, owner: PhantomData }
    }

    /// Copies the range into `target`, which must be as long, and has `icrc` take it in.
    #[inline(always)]
    pub(crate) fn read(self, target: FrameMut<'_>, icrc: Option<&mut Icrc>) {
        if icrc.is_some() || !target.tail.is_empty() {
            return self.read_in_parts(target, icrc);
        }
        assert_eq!(target.head.len(), self.bytes);
        // SAFETY: the target is exactly as long as the range.
        unsafe { copy(self.start, target.head.as_mut_ptr(), self.bytes) };
    }

    #[inline(never)]
    fn read_in_parts(self, target: FrameMut<'_>, mut icrc: Option<&mut Icrc>) {
        assert_eq!(target.len(), self.bytes);
        let mut source = self.start.cast_const();
        for part in [target.head, target.tail] {
            // SAFETY: the two segments together are exactly as long as the range.
            unsafe {
                let done = if let Some(icrc) = &mut icrc { icrc.copy_front(source, part) } else { 0 };
                copy(source.add(done), part.as_mut_ptr().add(done), part.len() - done);
                if let Some(icrc) = &mut icrc {
                    icrc.update(part[done..].into());
                }
                source = source.add(part.len());
            }
        }
    }

    /// Fills the range from `source`, which must be as long. The last byte becomes visible last:
    /// programs watch it to learn that a message has arrived.
    #[inline(always)]
    pub(crate) fn write(self, source: Frame<'_>) {
        assert_eq!(source.len(), self.bytes);
        let (front, back) =
            if source.tail.is_empty() { (&[][..], source.head) } else { (source.head, source.tail) };
        let Some((&last, back)) = back.split_last() else { return };
        // SAFETY: the three parts together are exactly as long as the range.
        unsafe {
            copy(front.as_ptr(), self.start, front.len());
            copy(back.as_ptr(), self.start.add(front.len()), back.len());
            fence(Ordering::Release);
            copy_last(last, self.start.add(self.bytes - 1));
        }
    }

    /// The range as one word, if it is eight aligned bytes.
    #[inline]
    pub(crate) fn word(&self) -> Option<&AtomicU64> {
        let word = self.start.cast::<u64>();
        // SAFETY: the word is aligned, inside the range, and only ever accessed atomically by Rust.
        (self.bytes == size_of::<u64>() && word.is_aligned()).then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

/// # Safety
/// The target must be mapped and writable.
#[inline]
unsafe fn copy_last(byte: u8, target: *mut u8) {
    // SAFETY: the caller vouches for the byte, and any address suits an `AtomicU8`.
    unsafe { AtomicU8::from_ptr(target) }.store(byte, Ordering::Relaxed);
}
