//! The heaps that glibc maps for threads other than the main one.
//!
//! A thread's first heap stays mapped, and discards its top as it shrinks. A further one is unmapped once
//! all of it is free, at moments that no library sees, so an [`Anchor`] keeps that from happening.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::anchor::Anchor;
use super::regions::{self, Withdrawn};
use crate::bitmap::Bitmap;

/// A heap has this size and alignment.
const HEAP_BYTES: usize = 64 << 20;

/// The places where a heap may lie. Linux maps nothing beyond 48 bits unless it is asked to, and glibc does not ask.
type Places = Bitmap<{ (1 << 48) / HEAP_BYTES / 64 }>;

/// Where a region has been registered, and no block freed since.
static UNSEEN: Places = Places::new();
/// The first heaps that have had a region.
static FIRST: Places = Places::new();

pub(super) fn note_region(pages: &Range<usize>) {
    UNSEEN.insert(pages.start / HEAP_BYTES);
}

/// The words at the start of a heap.
#[repr(C)]
struct Header {
    arena: usize,
    previous_heap: usize,
    used_bytes: AtomicUsize,
}

/// A heap, by its start.
#[derive(Clone, Copy)]
pub(super) struct ThreadHeap(*const Header);

impl ThreadHeap {
    /// # Safety
    /// The block is allocated in a thread's heap.
    #[inline(always)]
    pub unsafe fn of(block: *mut c_void) -> Self {
        Self(block.map_addr(|address| address & !(HEAP_BYTES - 1)).cast())
    }

    fn place(self) -> usize {
        self.0.addr() / HEAP_BYTES
    }

    fn addresses(self) -> Range<usize> {
        self.0.addr()..self.0.addr() + HEAP_BYTES
    }

    /// Whether the heap may need an anchor before a block of it is freed.
    #[inline(always)]
    pub fn has_new_region(self) -> bool {
        UNSEEN.contains(self.place())
    }

    /// Whether it does. If so, the caller must make one.
    #[cold]
    pub fn needs_anchor(self) -> bool {
        UNSEEN.remove(self.place());
        let mut is_lacking = false;
        regions::visit(&self.addresses(), |entry| is_lacking |= entry.anchor.is_empty());
        // With glibc's tunable for huge pages, heaps have another size and this may be no header.
        if !is_lacking || regions::probe(self.0.addr()).is_err() {
            return false;
        }
        // SAFETY: the page is readable, and these words never change.
        let (arena, previous_heap) = unsafe { ((*self.0).arena, (*self.0).previous_heap) };
        if previous_heap == 0 && self.addresses().contains(&arena) {
            FIRST.insert(self.place());
        } else {
            FIRST.remove(self.place());
        }
        previous_heap != 0
    }

    /// Gives an anchor to each of its regions that has none.
    #[cold]
    pub fn share(self, anchor: &Anchor) {
        regions::visit(&self.addresses(), |entry| entry.anchor.fill_from(anchor));
    }

    /// Makes a call that may shrink the heap, and loses the pages that it has discarded.
    #[inline(always)]
    pub fn follow<T>(self, call: impl FnOnce() -> T) -> T {
        if !FIRST.contains(self.place()) {
            return call();
        }
        // SAFETY: a first heap is never unmapped.
        let end = || self.0.addr() + unsafe { &(*self.0).used_bytes }.load(Relaxed);
        let (before, result) = (end(), call());
        if end() < before {
            Withdrawn::found_by(|| end()..before).lose();
        }
        result
    }
}
