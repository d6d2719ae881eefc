//! Keeping memory resident, so that a worker never waits for a page.
//!
//! The kernel's locks do not nest: one `munlock` undoes every `mlock` of a page. So the process
//! keeps one ledger of how many [`PageLock`]s hold each page, and unlocks a page only when the last
//! lets go, and only if the application had not locked it first.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::{io, ptr};

use rangemap::RangeMap;
use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, mlock, msync, munlock};
use rustix::process::{Resource, getrlimit};

use crate::fork;
use crate::sync::Mutex;

/// Far more stack than a step uses.
const STACK_BYTES: usize = 256 << 10;
/// Of an object's zeroed statics, which in an executable may be the application's vast arrays.
const STATIC_BYTES: usize = 1 << 20;

/// Only touched while forks are postponed, so a child finds it unlocked.
static LEDGER: Mutex<Ledger> = Mutex::new(Ledger(RangeMap::new()));

/// Why memory could not be locked.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LockError {
    #[error(
        "locking {needed_kib} KiB more would pass the locked-memory limit of {limit_kib} KiB; raise `ulimit -l`, grant CAP_IPC_LOCK, or leave out --lock-memory (XROCE_LOCK_MEMORY)"
    )]
    Limit { needed_kib: usize, limit_kib: u64 },
    #[error(
        "cannot lock {needed_kib} KiB of memory: {cause}; free some, or leave out --lock-memory (XROCE_LOCK_MEMORY)"
    )]
    System { needed_kib: usize, cause: io::Error },
}

/// What the ledger says of a page.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Held {
    locks: usize,
    /// Whether the application had locked it, or another of the pages that were first held with it.
    by_application: bool,
}

struct Ledger(RangeMap<usize, Held>);

impl Ledger {
    /// The entries that cover any of `pages`, cut down to those.
    fn within(&self, pages: &Range<usize>) -> Vec<(Range<usize>, Held)> {
        let cut = |entry: &Range<usize>| entry.start.max(pages.start)..entry.end.min(pages.end);
        self.0.overlapping(pages).map(|(entry, &held)| (cut(entry), held)).collect()
    }

    fn hold(&mut self, pages: &Range<usize>) {
        let fresh =
            self.0.gaps(pages).map(|gap| (gap.clone(), Held { locks: 0, by_application: is_locked(gap) }));
        for (part, held) in fresh.chain(self.within(pages)).collect::<Vec<_>>() {
            self.0.insert(part, Held { locks: held.locks + 1, ..held });
        }
    }

    fn release(&mut self, pages: &Range<usize>) {
        for (part, held) in self.within(pages) {
            if held.locks > 1 {
                self.0.insert(part, Held { locks: held.locks - 1, ..held });
                continue;
            }
            if !held.by_application {
                // SAFETY: unlocking changes no byte. It fails only where nothing is mapped any more.
                let _ = unsafe { munlock(ptr::without_provenance_mut(part.start), part.len()) };
            }
            self.0.remove(part);
        }
    }
}

/// Whether any of these whole pages is locked.
pub fn is_locked(pages: Range<usize>) -> bool {
    // SAFETY: on Linux this call does nothing but refuse locked pages.
    let outcome =
        unsafe { msync(ptr::without_provenance_mut(pages.start), pages.len(), MsyncFlags::INVALIDATE) };
    outcome == Err(Errno::BUSY)
}

/// Whether all of these whole pages are mapped.
pub fn is_mapped(pages: Range<usize>) -> bool {
    // SAFETY: on Linux this call does nothing but refuse addresses that are not mapped.
    unsafe { msync(ptr::without_provenance_mut(pages.start), pages.len(), MsyncFlags::ASYNC) }.is_ok()
}

/// Faults pages in, from a page's start. It fails where a read, or a write, would.
pub fn populate(pages: Range<usize>, writable: bool) -> Result<(), Errno> {
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes neither a byte nor a mapping.
    let ask = |start, bytes| unsafe { madvise(ptr::without_provenance_mut(start), bytes, advice) };
    let page_bytes = rustix::param::page_size();
    match ask(pages.start, pages.len()) {
        // gVisor does not know the advice, and so refuses it for our very stack.
        Err(Errno::INVAL) if ask((&raw const advice).addr() & !(page_bytes - 1), 1).is_err() => {
            pages.step_by(page_bytes).try_for_each(|page| touch(page, writable))
        }
        outcome => outcome,
    }
}

/// Has the kernel read a page's first word, or atomically add nothing to it.
fn touch(page: usize, writable: bool) -> Result<(), Errno> {
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let operation = if writable { libc::FUTEX_WAKE_OP } else { libc::FUTEX_CMP_REQUEUE };
    let (operation, nobody) = (operation | libc::FUTEX_PRIVATE_FLAG, 0usize);
    // SAFETY: no byte changes. A waiter may wake for nothing, as any may.
    let outcome =
        unsafe { libc::syscall(libc::SYS_futex, page, operation, nobody, nobody, page, add_nothing) };
    match outcome < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
        true if is_mapped(page..page + 1) => Err(Errno::INVAL),
        true => Err(Errno::NOMEM),
        false => Ok(()),
    }
}

/// Where a thread's stack lies.
///
/// # Safety
/// The thread is running, or has yet to be joined.
pub unsafe fn stack_of(thread: libc::pthread_t) -> io::Result<Range<usize>> {
    let (mut attributes, mut lowest, mut bytes) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the caller answers for the thread, and the attributes are read only once filled.
    unsafe {
        let status = libc::pthread_getattr_np(thread, attributes.as_mut_ptr());
        if status != 0 {
            return Err(io::Error::from_raw_os_error(status));
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut lowest, &mut bytes);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Ok(lowest.addr()..lowest.addr() + bytes)
}

/// Memory that stays resident until this is dropped. Adding to it never changes a byte.
#[derive(Debug, Default)]
pub struct PageLock(Vec<Range<usize>>);

impl PageLock {
    /// Faults in and locks the pages of a mapped range. New pages come from the caller's NUMA node.
    pub fn add_range(&mut self, address: usize, bytes: usize) -> Result<(), LockError> {
        if bytes == 0 {
            return Ok(());
        }
        let page_bytes = rustix::param::page_size();
        let pages = address / page_bytes * page_bytes..(address + bytes).next_multiple_of(page_bytes);
        {
            let _forks = fork::postpone();
            LEDGER.lock().hold(&pages);
        }
        // Held first, since a failure may leave some of them locked.
        self.0.push(pages.clone());
        let needed_kib = pages.len() / 1024;
        // SAFETY: locking changes no byte.
        unsafe { mlock(ptr::without_provenance_mut(pages.start), pages.len()) }.map_err(|errno| {
            match (errno, getrlimit(Resource::Memlock).current) {
                (Errno::NOMEM | Errno::PERM, Some(limit)) => {
                    LockError::Limit { needed_kib, limit_kib: limit / 1024 }
                }
                _ => LockError::System { needed_kib, cause: errno.into() },
            }
        })
    }

    pub(crate) fn add<T>(&mut self, table: &[T]) -> Result<(), LockError> {
        self.add_range(table.as_ptr().addr(), size_of_val(table))
    }

    /// Adds all the room of a vector that never grows.
    pub(crate) fn add_vec<T>(&mut self, vector: &Vec<T>) -> Result<(), LockError> {
        self.add_range(vector.as_ptr().addr(), vector.capacity() * size_of::<T>())
    }

    /// The same for a queue that has not been used, and so starts where its room does.
    pub(crate) fn add_deque<T>(&mut self, queue: &VecDeque<T>) -> Result<(), LockError> {
        self.add_range(queue.as_slices().0.as_ptr().addr(), queue.capacity() * size_of::<T>())
    }

    /// Adds the part of a thread's stack that it will use.
    pub(crate) fn add_stack(&mut self, thread: &JoinHandle<()>) -> Result<(), LockError> {
        // SAFETY: joining it would take the handle.
        let stack = unsafe { stack_of(thread.as_pthread_t()) }
            .map_err(|cause| LockError::System { needed_kib: STACK_BYTES / 1024, cause })?;
        let bytes = stack.len().min(STACK_BYTES);
        self.add_range(stack.end - bytes, bytes)
    }

    /// Adds the code and statics of the object that xroce is linked into, and of the C library.
    pub(crate) fn add_code(&mut self) -> Result<(), LockError> {
        let needed = [is_locked as *const (), libc::memmove as *const ()].map(<*const ()>::addr);
        let is_needed =
            |object: &Object| object.iter().any(|segment| needed.iter().any(|at| segment.contains(at)));
        loaded_objects()
            .into_iter()
            .filter(is_needed)
            .flatten()
            .try_for_each(|it| self.add_range(it.start, it.len()))
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let (_forks, mut ledger) = (fork::postpone(), LEDGER.lock());
            self.0.iter().for_each(|pages| ledger.release(pages));
        }
    }
}

/// The segments of an executable or shared library.
type Object = Vec<Range<usize>>;

fn loaded_objects() -> Vec<Object> {
    unsafe extern "C" fn collect(object: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given below.
        let (object, objects) = unsafe { (&*object, &mut *objects.cast::<Vec<Object>>()) };
        // SAFETY: the description holds that many program headers.
        let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + (header.p_memsz as usize).min(header.p_filesz as usize + STATIC_BYTES)
        });
        objects.push(segments.collect());
        0
    }
    let mut objects = Vec::<Object>::new();
    // SAFETY: `collect` runs only during this call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut objects).cast()) };
    objects
}

/// An empty vector whose room has been written, so that filling it takes no fault.
pub(crate) fn touched_vec<T>(capacity: usize) -> Vec<T> {
    let mut vector = Vec::with_capacity(capacity);
    // Hidden from the compiler, which would otherwise ask for zeroed pages and touch none.
    std::hint::black_box(vector.spare_capacity_mut()).fill_with(MaybeUninit::zeroed);
    std::hint::black_box(vector)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_stays_locked_for_as_long_as_anyone_holds_it_and_keeps_its_bytes() {
        const PAGES: usize = 12;
        let (page_bytes, mut random) = (rustix::param::page_size(), fastrand::Rng::with_seed(1));
        let memory: Vec<u8> = (0..(PAGES + 1) * page_bytes).map(|at| at as u8).collect();
        let base = memory.as_ptr().addr().next_multiple_of(page_bytes);
        let page = |number: usize| base + number * page_bytes..base + (number + 1) * page_bytes;
        let mut locks: Vec<(PageLock, Range<usize>)> = Vec::new();
        for _ in 0..300 {
            if random.usize(..4) < locks.len() {
                locks.swap_remove(random.usize(..locks.len()));
            } else {
                let start = random.usize(page(0).start..page(PAGES).start);
                let (mut lock, range) =
                    (PageLock::default(), start..random.usize(start..page(PAGES).start) + 1);
                lock.add_range(range.start, range.len()).unwrap();
                locks.push((lock, range));
            }
            for page in (0..PAGES).map(page) {
                let held = locks.iter().any(|(_, range)| range.start < page.end && page.start < range.end);
                assert_eq!(is_locked(page), held);
            }
        }
        locks.clear();

        // SAFETY: locking changes no byte.
        unsafe { mlock(ptr::without_provenance_mut(base), page_bytes) }.unwrap();
        PageLock::default().add_range(base, page_bytes).unwrap();
        assert!(is_locked(page(0)), "the application's own lock was undone");
        assert!(memory.iter().enumerate().all(|(at, &byte)| byte == at as u8));
    }
}
