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
//! | In a thread's heap | Are unmapped once all that heap is free | An [`Anchor`] keeps it from that |

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use super::regions::{self, Withdrawn, pages};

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

/// A thread's heap has this size and alignment.
const THREAD_HEAP_BYTES: usize = 64 << 20;
/// A bit for each place in 48 bits of addresses where one may lie: whether a region there lacks an anchor.
static ADRIFT: [AtomicU64; (1 << 48) / THREAD_HEAP_BYTES / 64] = [const { AtomicU64::new(0) }; _];

fn adrift(address: usize) -> (&'static AtomicU64, u64) {
    let heap = address / THREAD_HEAP_BYTES;
    (&ADRIFT[heap / 64 % ADRIFT.len()], 1 << (heap % 64))
}

fn thread_heap(block: *mut c_void) -> Range<usize> {
    let start = block.addr() & !(THREAD_HEAP_BYTES - 1);
    start..start + THREAD_HEAP_BYTES
}

pub(super) fn note_region(pages: &Range<usize>) {
    let (word, bit) = adrift(pages.start);
    word.fetch_or(bit, Relaxed);
    let heap_end = __curbrk.load(Relaxed);
    if pages.start < heap_end {
        HEAP_END.fetch_max(pages.end.min(heap_end), Relaxed);
    }
    if !IS_WATCHING.load(Relaxed) {
        let object_of = |function: *const c_void| {
            let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
            // SAFETY: it is all pointers, which may be null.
            unsafe {
                libc::dladdr(function, info.as_mut_ptr());
                info.assume_init().dli_fbase
            }
        };
        let is_glibc = object_of(next::symbol::free.address()) == object_of(libc::gnu_get_libc_version as _);
        IS_WATCHING.store(is_glibc, Relaxed);
    }
}

/// What is special about a block.
enum Block {
    Plain,
    Mapped(Range<usize>),
    /// In a thread's heap that may need an anchor.
    Adrift,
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
            return Self::Plain;
        }
        let header = block.cast::<usize>().wrapping_sub(2);
        // SAFETY: as the caller promises. Another thread may change a flag that is not read here.
        let [offset, size] = [0, 1].map(|word| unsafe { AtomicUsize::from_ptr(header.add(word)) });
        let (size, (word, bit)) = (size.load(Relaxed), adrift(block.addr()));
        if size & IS_MMAPPED != 0 {
            let offset = offset.load(Relaxed);
            Self::Mapped(pages(header.addr().wrapping_sub(offset), offset.wrapping_add(size & !FLAGS)))
        } else if size & NON_MAIN_ARENA != 0 && word.load(Relaxed) & bit != 0 {
            Self::Adrift
        } else {
            Self::Plain
        }
    }
}

/// A few allocated bytes in the same thread's heap as a region, for as long as it is registered.
#[derive(Default)]
pub(super) struct Anchor(AtomicPtr<Holders>);

type Holders = AtomicUsize;

impl Anchor {
    /// Whether a region needs one in the heap of this block. If so, the caller must make it.
    ///
    /// # Safety
    /// The block is allocated in a thread's heap.
    #[cold]
    unsafe fn is_needed(block: *mut c_void) -> bool {
        let ((word, bit), heap) = (adrift(block.addr()), thread_heap(block));
        word.fetch_and(!bit, Relaxed);
        let mut is_lacking = false;
        regions::visit(&heap, |entry| is_lacking |= entry.anchor.0.load(Relaxed).is_null());
        // A thread's first heap is never unmapped. Each starts with its arena and the heap before it.
        // SAFETY: the page is readable, and the word never changes.
        is_lacking
            && regions::probe(heap.start).is_ok()
            && unsafe { block.with_addr(heap.start).cast::<usize>().add(1).read() } != 0
    }

    /// Frees all but the front of a block, and gives that to the regions in its heap that have no anchor.
    ///
    /// # Safety
    /// As for `free`.
    #[cold]
    unsafe fn make_of(block: *mut c_void) {
        // SAFETY: glibc shrinks a block where it lies, and the front is ours from then on.
        let own = unsafe {
            let front = next::realloc(block, size_of::<Holders>()).cast::<Holders>();
            front.write(Holders::new(1));
            Self(front.into())
        };
        let front = own.0.load(Relaxed);
        regions::visit(&thread_heap(block), |entry| {
            if entry.anchor.0.compare_exchange(std::ptr::null_mut(), front, Relaxed, Relaxed).is_ok() {
                // SAFETY: `own` still holds it.
                unsafe { &*front }.fetch_add(1, Relaxed);
            }
        });
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        let front = *self.0.get_mut();
        // SAFETY: it is allocated until its last holder lets go, which is here.
        unsafe {
            if !front.is_null() && (*front).fetch_sub(1, std::sync::atomic::Ordering::AcqRel) == 1 {
                free_block(front.cast());
            }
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
        Withdrawn::found_by(above).settle(false);
    }
    if __curbrk.load(Relaxed) < HEAP_END.load(Relaxed) {
        lose_above_break();
    }
}

#[inline(always)]
fn is_watching() -> bool {
    IS_WATCHING.load(Relaxed) && regions::any()
}

unsafe extern "C" fn free_block(block: *mut c_void) {
    // SAFETY: the argument is the program's own.
    unsafe {
        if !is_watching() {
            return if next::symbol::free.is_known() { next::free(block) } else { free_first(block) };
        }
        match Block::of(block) {
            Block::Mapped(pages) => {
                regions::lose(pages);
                next::free(block);
            }
            Block::Adrift if Anchor::is_needed(block) => Anchor::make_of(block),
            _ => next::free(block),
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
    let resized = unsafe {
        if !is_watching() {
            return next::realloc(block, bytes);
        }
        match Block::of(block) {
            Block::Mapped(old) => {
                // One that shrinks stays where it is.
                let shrunk = pages(block.addr(), bytes).end;
                let withdrawn =
                    Withdrawn::new(if bytes != 0 && shrunk < old.end { shrunk..old.end } else { old });
                let resized = next::realloc(block, bytes);
                if resized == block {
                    withdrawn.settle_below(block.addr() + libc::malloc_usable_size(block));
                } else {
                    withdrawn.settle(resized.is_null() && bytes != 0);
                }
                resized
            }
            Block::Adrift if bytes == 0 || bytes > libc::malloc_usable_size(block) => {
                move_block(block, bytes)
            }
            _ => next::realloc(block, bytes),
        }
    };
    follow_break();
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
