//! The system's allocator, and behind it the blocks that claims have set aside.
//!
//! Ordinarily that is one block, of which only the first page was ever touched, and which is resized as
//! claims come and go. A block with something in it cannot move, so after a shortage there may be more.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use linked_list_allocator::Heap;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::fork;
use crate::sync::Mutex;

/// For all that is too small or too brief to be claimed: errors, messages, readings of the kernel's tables.
const FLOOR_BYTES: usize = 2 << 20;
const MAX_BLOCKS: usize = 16;
const SEED_BYTES: usize = 128 << 10;
/// More than libc or the standard library takes for itself at once.
const SMALL_BYTES: usize = 4096;

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
static RESERVE: Mutex<Reserve> =
    Mutex::new(Reserve { blocks: [const { None }; MAX_BLOCKS], claimed_bytes: FLOOR_BYTES, room_bytes: 0 });
/// The first block. It serves a process that has no memory when it first calls, until that call has failed.
static mut SEED: [MaybeUninit<u128>; SEED_BYTES / size_of::<u128>()] = [MaybeUninit::uninit(); _];

/// Where each block that is in use starts and ends, so that freeing anything else takes no lock.
static SPANS: [[AtomicUsize; 2]; MAX_BLOCKS] = [const { [const { AtomicUsize::new(0) }; 2] }; MAX_BLOCKS];

/// A global allocator with which xroce outlives a program that has used up its memory.
///
/// It is the system's allocator, with a reserve for when that fails. Every call that creates something
/// tops the reserve up first, or fails. So polling, destroying, closing and answering peers go on.
#[derive(Debug)]
pub struct Allocator;

// SAFETY: each allocation is the system's or one heap's, and goes back to where it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !IS_INSTALLED.load(Relaxed) {
            IS_INSTALLED.store(true, Relaxed);
        }
        // SAFETY: the caller's promise is the same.
        let memory = unsafe { System.alloc(layout) };
        if memory.is_null() { with_reserve(|reserve| reserve.take(layout)) } else { memory }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`, and what the reserve gives has that size.
        unsafe {
            let mut memory = System.alloc_zeroed(layout);
            if memory.is_null() {
                memory = with_reserve(|reserve| reserve.take(layout));
                NonNull::new(memory).inspect(|memory| memory.write_bytes(0, layout.size()));
            }
            memory
        }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as in `alloc`. A failure leaves the old allocation as it was.
        unsafe {
            if !may_be_ours(old)
                && let Some(new) = NonNull::new(System.realloc(old, layout, bytes))
            {
                return new.as_ptr();
            }
            let new = self.alloc(Layout::from_size_align_unchecked(bytes, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(old, layout.size().min(bytes));
                self.dealloc(old, layout);
            }
            new
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: it is allocated with this layout, by the system unless a block holds it.
        unsafe {
            if !(may_be_ours(memory) && with_reserve(|reserve| reserve.give_back(memory, layout))) {
                System.dealloc(memory, layout);
            }
        }
    }
}

/// Whether the system's allocator fails even small requests. libc and the standard library go straight to
/// it for a thread's own state, as when the thread first sleeps on a channel, and abort if it does.
pub(super) fn is_short() -> bool {
    !is_free(SMALL_BYTES)
}

/// Fails unless the process may map so much more.
pub(super) fn try_mapping(bytes: usize) -> rustix::io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, and only that mapping is removed.
    unsafe { munmap(mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE)?, bytes) }
}

fn is_free(bytes: usize) -> bool {
    // SAFETY: the size is not zero, and the memory is freed as it was allocated.
    unsafe {
        let trial = NonNull::new(black_box(System.alloc(layout_of(bytes))));
        trial.inspect(|trial| System.dealloc(trial.as_ptr(), layout_of(bytes))).is_some()
    }
}

/// Whether all that is claimed can be allocated, with `bytes` more: from now on with the allocator, and
/// without it just now. If so they count as claimed.
pub(super) fn claim(bytes: usize) -> bool {
    with_reserve(|reserve| {
        let total = reserve.claimed_bytes + bytes;
        let is_granted = match IS_INSTALLED.load(Relaxed) {
            true => reserve.room_bytes >= total || reserve.secure(total),
            // The kernel is asked first, since freeing a large block retunes the program's allocator.
            false => try_mapping(total).is_ok() || is_free(total),
        };
        if is_granted {
            reserve.claimed_bytes = total;
        }
        is_granted
    })
}

pub(super) fn release(bytes: usize) {
    with_reserve(|reserve| {
        reserve.claimed_bytes -= bytes;
        if reserve.room_bytes / 2 > reserve.claimed_bytes {
            reserve.secure(reserve.claimed_bytes);
        }
    });
}

/// A span changes only while nothing lies in it, so this is never wrong about what does.
fn may_be_ours(memory: *mut u8) -> bool {
    SPANS.iter().any(|[start, end]| (start.load(Relaxed)..end.load(Relaxed)).contains(&memory.addr()))
}

/// A forked child finds it unlocked.
fn with_reserve<T>(work: impl FnOnce(&mut Reserve) -> T) -> T {
    let _forks = fork::postpone();
    work(&mut RESERVE.lock())
}

struct Reserve {
    blocks: [Option<Heap>; MAX_BLOCKS],
    claimed_bytes: usize,
    /// So many bytes are free in one piece. Zero when that has to be looked into.
    room_bytes: usize,
}

/// Heaps keep sizes that are a multiple of this as they are.
const ALIGNMENT: usize = 2 * size_of::<usize>();

fn layout_of(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, ALIGNMENT).expect("claims are far below the address space")
}

impl Reserve {
    fn take(&mut self, layout: Layout) -> *mut u8 {
        // SAFETY: nothing else refers to the seed, and this happens once.
        self.blocks[0].get_or_insert_with(|| unsafe { Heap::new((&raw mut SEED).cast(), SEED_BYTES) });
        self.room_bytes = 0;
        for (heap, [start, end]) in self.blocks.iter_mut().zip(&SPANS) {
            if let Some(heap) = heap
                && let Ok(memory) = heap.allocate_first_fit(layout)
            {
                start.store(heap.bottom().addr(), Relaxed);
                end.store(heap.top().addr(), Relaxed);
                return memory.as_ptr();
            }
        }
        ptr::null_mut()
    }

    /// Returns whether it was from a block.
    ///
    /// # Safety
    /// `memory` is allocated with this layout.
    unsafe fn give_back(&mut self, memory: *mut u8, layout: Layout) -> bool {
        for (heap, [_, end]) in self.blocks.iter_mut().zip(&SPANS) {
            if let Some(heap) = heap.as_mut().filter(|heap| (heap.bottom()..heap.top()).contains(&memory)) {
                // SAFETY: it lies in this heap, so this heap gave it.
                unsafe { heap.deallocate(NonNull::new_unchecked(memory), layout) };
                if heap.used() == 0 {
                    end.store(0, Relaxed);
                }
                return true;
            }
        }
        false
    }

    /// Sees to it that `bytes` are free in one block, and not much more.
    fn secure(&mut self, bytes: usize) -> bool {
        let blocks = &mut self.blocks[1..];
        // One empty block is kept at most. With an eighth to spare, most claims find it large enough.
        let is_empty = |block: &Option<Heap>| block.as_ref().is_some_and(|heap| heap.used() == 0);
        let largest = (0..blocks.len())
            .filter(|&at| is_empty(&blocks[at]))
            .max_by_key(|&at| blocks[at].as_ref().map(Heap::size));
        for (at, block) in blocks.iter_mut().enumerate().filter(|(_, block)| is_empty(block)) {
            if Some(at) != largest {
                resize(block, 0);
            }
        }
        if let Some(at) = largest.or_else(|| blocks.iter().position(Option::is_none))
            && [bytes + bytes / 8, bytes].into_iter().any(|bytes| resize(&mut blocks[at], bytes))
        {
            self.room_bytes = blocks[at].as_ref().map_or(0, Heap::size);
            return true;
        }
        blocks.iter_mut().flatten().any(|heap| {
            let room = heap.allocate_first_fit(layout_of(bytes));
            // SAFETY: this heap has just given it.
            room.map(|room| unsafe { heap.deallocate(room, layout_of(bytes)) }).is_ok()
        })
    }
}

/// Makes, resizes or frees a block that has nothing in it. A failure leaves it as it was.
fn resize(block: &mut Option<Heap>, bytes: usize) -> bool {
    let bytes = bytes.next_multiple_of(ALIGNMENT);
    // SAFETY: the block is the system's, with the layout of its size, and the new heap is its only user.
    unsafe {
        let memory = match block {
            Some(heap) if bytes == 0 => {
                System.dealloc(heap.bottom(), layout_of(heap.size()));
                return block.take().is_some();
            }
            Some(heap) => System.realloc(heap.bottom(), layout_of(heap.size()), bytes),
            None => System.alloc(layout_of(bytes)),
        };
        if !memory.is_null() {
            *block = Some(Heap::new(memory, bytes));
        }
        !memory.is_null()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests' own allocator is the system's, so nothing else touches the spans or the seed.
    #[test]
    fn what_was_secured_can_be_taken_through_many_shortages_and_keeps_its_bytes() {
        let mut reserve = Reserve { blocks: [const { None }; MAX_BLOCKS], claimed_bytes: 0, room_bytes: 0 };
        let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for round in 0..2000_usize {
            let mut left = random.usize(1..1 << 20).next_multiple_of(ALIGNMENT);
            assert!(reserve.secure(left), "round {round}");
            while left != 0 && random.bool() {
                let layout = layout_of(random.usize(1..=left).next_multiple_of(ALIGNMENT));
                let memory = reserve.take(layout);
                assert!(may_be_ours(memory), "round {round}");
                // SAFETY: it has that size.
                unsafe { memory.write_bytes(round as u8, layout.size()) };
                live.push((memory, layout, round as u8));
                left -= layout.size();
            }
            while live.len() > if round == 1999 { 0 } else { 8 } {
                let (memory, layout, mark) = live.swap_remove(random.usize(..live.len()));
                // SAFETY: it is allocated until it is given back.
                unsafe {
                    assert_eq!([*memory, *memory.add(layout.size() - 1)], [mark; 2]);
                    assert!(reserve.give_back(memory, layout));
                }
            }
        }
        assert!(reserve.secure(4096));
        assert_eq!(reserve.blocks.iter().flatten().map(Heap::size).sum::<usize>(), SEED_BYTES + 4096 + 512);
    }
}
