//! The heaps that glibc maps for threads other than the main one.
//!
//! A thread's first heap stays mapped, and discards its top as it shrinks. A further one is unmapped once
//! all of it is free, at moments that no library sees, so an [`Anchor`] keeps that from happening.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::anchor::Anchor;
use super::regions::{self, Withdrawn};

/// A heap has this size and alignment.
const HEAP_BYTES: usize = 64 << 20;

/// Where a region has been registered, and no block freed since.
static UNSEEN: Places = Places::new();
/// The first heaps that have had a region.
static FIRST: Places = Places::new();

/// A set of the places in 48 bits of addresses where a heap may lie. `free` consults it with no lock.
struct Places([AtomicU64; (1 << 48) / HEAP_BYTES / 64]);

impl Places {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    #[inline(always)]
    fn bit(&self, address: usize) -> (&AtomicU64, u64) {
        let place = address / HEAP_BYTES;
        (&self.0[place / 64 % self.0.len()], 1 << (place % 64))
    }

    #[inline(always)]
    fn has(&self, address: usize) -> bool {
        let (word, bit) = self.bit(address);
        word.load(Relaxed) & bit != 0
    }

    fn set(&self, address: usize, is_in: bool) {
        let (word, bit) = self.bit(address);
        if is_in {
            word.fetch_or(bit, Relaxed)
        } else {
            word.fetch_and(!bit, Relaxed)
        };
    }
}

pub(super) fn note_region(pages: &Range<usize>) {
    UNSEEN.set(pages.start, true);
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

    fn addresses(self) -> Range<usize> {
        self.0.addr()..self.0.addr() + HEAP_BYTES
    }

    /// Whether the heap may need an anchor before a block of it is freed.
    #[inline(always)]
    pub fn has_new_region(self) -> bool {
        UNSEEN.has(self.0.addr())
    }

    /// Whether it does. If so, the caller must make one.
    #[cold]
    pub fn needs_anchor(self) -> bool {
        UNSEEN.set(self.0.addr(), false);
        let mut is_lacking = false;
        regions::visit(&self.addresses(), |entry| is_lacking |= entry.anchor.is_empty());
        // With glibc's tunable for huge pages, heaps have another size and this may be no header.
        if !is_lacking || regions::probe(self.0.addr()).is_err() {
            return false;
        }
        // SAFETY: the page is readable, and these words never change.
        let (arena, previous_heap) = unsafe { ((*self.0).arena, (*self.0).previous_heap) };
        FIRST.set(self.0.addr(), previous_heap == 0 && self.addresses().contains(&arena));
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
        if !FIRST.has(self.0.addr()) {
            return call();
        }
        // SAFETY: a first heap is never unmapped.
        let end = || self.0.addr() + unsafe { &(*self.0).used_bytes }.load(Relaxed);
        let (before, result) = (end(), call());
        if end() < before {
            Withdrawn::found_by(|| end()..before).settle(false);
        }
        result
    }
}
