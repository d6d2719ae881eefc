//! `free` and `realloc`. Other allocators give memory back through the functions of [`super::mappings`],
//! but glibc's calls them from within, where no library can stand in front.
//!
//! A key is lost only if its pages go. Registration caches count on a freed block's key to work for the
//! next block on those pages, as it does on an adapter. glibc lets pages go in three ways:
//!
//! | The block is | Its pages | Here |
//! |---|---|---|
//! | A mapping of its own | Are unmapped or moved with it | They are withdrawn first |
//! | In the main heap | May fall above the break at any later `free` | The break is read after each |
//! | In a thread's heap | May be discarded or unmapped at any later `free` | See [`super::thread_heap`] |

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::anchor::Anchor;
use super::regions::{self, Withdrawn, pages};
use super::thread_heap::ThreadHeap;
use crate::loader::Object;

next! {
    fn free(block: *mut c_void);
    fn realloc(block: *mut c_void, bytes: usize) -> *mut c_void;
    fn malloc_trim(pad: usize) -> c_int;
}

unsafe extern "C" {
    /// The break, as glibc last set it.
    safe static __curbrk: AtomicUsize;
}

/// Whether the allocator is glibc's, and a region has been registered.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// No region that is still whole has a page of the main heap above this.
static HEAP_END: AtomicUsize = AtomicUsize::new(0);

pub(super) fn note_region(pages: &Range<usize>) {
    let heap_end = __curbrk.load(Relaxed);
    if pages.start < heap_end {
        HEAP_END.fetch_max(pages.end.min(heap_end), Relaxed);
    }
    if !IS_WATCHING.load(Relaxed) {
        let object_of = |function: *const c_void| Object::at(function.addr());
        let is_glibc = object_of(next::symbol::free.address()) == object_of(libc::gnu_get_libc_version as _);
        // valgrind runs its own allocator at the addresses of glibc's.
        IS_WATCHING.store(is_glibc && !xroce_datapath::valgrind::is_running(), Relaxed);
    }
}

/// Where a block lies.
enum Block {
    InMainHeap,
    Mapped(Range<usize>),
    In(ThreadHeap),
}

impl Block {
    /// # Safety
    /// `block` is null, or is allocated by glibc.
    #[inline(always)]
    unsafe fn of(block: *mut c_void) -> Self {
        // The two words in front of a block, which have kept their meaning since glibc 2.3.
        const IS_MMAPPED: usize = 2;
        const NON_MAIN_ARENA: usize = 4;
        const FLAGS: usize = 7;
        if block.is_null() {
            return Self::InMainHeap;
        }
        let header = block.cast::<usize>().wrapping_sub(2);
        // SAFETY: as the caller promises. Another thread may change a flag that is not read here.
        let [offset, size] = [0, 1].map(|word| unsafe { AtomicUsize::from_ptr(header.add(word)) });
        let size = size.load(Relaxed);
        if size & IS_MMAPPED != 0 {
            let offset = offset.load(Relaxed);
            Self::Mapped(pages(header.addr().wrapping_sub(offset), offset.wrapping_add(size & !FLAGS)))
        } else if size & NON_MAIN_ARENA != 0 {
            // SAFETY: as the flag says.
            Self::In(unsafe { ThreadHeap::of(block) })
        } else {
            Self::InMainHeap
        }
    }
}

/// If another thread has raised the break again by now, it might as well have been given the old pages.
#[inline(always)]
fn follow_break() {
    #[cold]
    fn lose_above_break() {
        let above = || {
            let heap_end = __curbrk.load(Relaxed);
            pages(0, heap_end).end..pages(0, HEAP_END.fetch_min(heap_end, Relaxed)).end
        };
        Withdrawn::found_by(above).lose();
    }
    if __curbrk.load(Relaxed) < HEAP_END.load(Relaxed) {
        lose_above_break();
    }
}

#[inline(always)]
fn is_watching() -> bool {
    IS_WATCHING.load(Relaxed) && regions::any()
}

/// # Safety
/// As for [`Block::of`].
#[inline(always)]
unsafe fn region_in(block: *mut c_void) -> Option<Range<usize>> {
    // SAFETY: as the caller promises.
    regions::beginning_in(|| block.addr()..block.addr() + unsafe { libc::malloc_usable_size(block) })
}

unsafe extern "C" fn free_block(block: *mut c_void) {
    // SAFETY: the argument is the program's own.
    unsafe {
        if !is_watching() {
            return if next::symbol::free.is_known() { next::free(block) } else { free_first(block) };
        }
        regions::report_freed(region_in(block));
        match Block::of(block) {
            Block::Mapped(pages) => {
                regions::lose(pages);
                next::free(block);
            }
            Block::In(heap) if heap.has_new_region() && heap.needs_anchor() => {
                heap.share(&Anchor::keep_front_of(block))
            }
            Block::In(heap) => heap.follow(|| next::free(block)),
            Block::InMainHeap => next::free(block),
        }
    }
    follow_break();
}

/// `dlsym` frees the text of the last error, and would so come back here for ever. That text is leaked.
#[cold]
unsafe fn free_first(block: *mut c_void) {
    static IS_LOOKING: AtomicBool = AtomicBool::new(false);
    if !IS_LOOKING.swap(true, Relaxed) {
        // SAFETY: the argument is the program's own.
        unsafe { next::free(block) };
    }
}

unsafe extern "C" fn resize_block(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the arguments are the program's own.
    let region = unsafe {
        if !is_watching() {
            return next::realloc(block, bytes);
        }
        region_in(block)
    };
    // SAFETY: as above.
    let resized = unsafe {
        let stays = || (1..=libc::malloc_usable_size(block)).contains(&bytes);
        match Block::of(block) {
            Block::Mapped(old) => {
                let withdrawn =
                    Withdrawn::new(if stays() { pages(block.addr(), bytes).end..old.end } else { old });
                let resized = next::realloc(block, bytes);
                if resized == block {
                    withdrawn.keep_below(block.addr() + libc::malloc_usable_size(block));
                } else {
                    withdrawn.keep_if(resized.is_null() && bytes != 0);
                }
                resized
            }
            Block::In(heap) if heap.has_new_region() && !stays() => move_block(block, bytes),
            Block::In(heap) => heap.follow(|| next::realloc(block, bytes)),
            Block::InMainHeap => next::realloc(block, bytes),
        }
    };
    follow_break();
    regions::report_freed(region.filter(|_| resized != block && !resized.is_null()));
    resized
}

/// A `realloc` that frees the old block where it can be seen.
///
/// # Safety
/// As for `realloc`, to no size or a larger one.
#[cold]
unsafe fn move_block(block: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the new block holds all of the old.
    unsafe {
        let new = if bytes == 0 { std::ptr::null_mut() } else { next::realloc(std::ptr::null_mut(), bytes) };
        if !new.is_null() {
            new.copy_from_nonoverlapping(block, libc::malloc_usable_size(block));
        }
        if !new.is_null() || bytes == 0 {
            free_block(block);
        }
        new
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_trim(pad: usize) -> c_int {
    // SAFETY: the argument is the program's own.
    let result = unsafe { next::malloc_trim(pad) };
    follow_break();
    result
}

interpose!(free "@@" free_block);
interpose!(realloc "@@" resize_block);
