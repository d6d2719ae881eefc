//! The system calls that unmap, replace or discard pages, whether they are made by name or by number.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::without_provenance_mut;

use libc::off_t;
use rustix::mm::MremapFlags;
use xroce_datapath::fork;
use xroce_datapath::pages::is_mapped;
use xroce_datapath::sync::Mutex;

use super::regions::{self, Withdrawn, pages};
use super::{closing, truncation};
use crate::abi::Errno;
use crate::debuggers::valgrind;
use crate::interpose::keeping_errno;

const FAILED: c_long = -1;
/// Linux 6.13. It discards the pages that it guards.
const MADV_GUARD_INSTALL: c_int = 102;

/// The size of each attached segment by its address, since `shmdt` is told only that. It is touched while
/// forks are postponed, so a child finds it unlocked.
static SEGMENTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Defines functions that are one system call each. In C `mremap` is variadic, which Linux's calling
/// conventions pass like any other argument.
macro_rules! system_calls {
    ($($number:ident: fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        next! {
            $(fn $name($($argument: $type),*) -> $result;)*
            fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
            fn sbrk(increment: isize) -> c_long;
            fn dlclose(handle: *mut c_void) -> c_int;
        }
        $(
            interpose!($name "@" $name);

            #[allow(clippy::unnecessary_cast, reason = "only some are words already")]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the arguments are the program's own for this function.
                let call = || unsafe { next::$name($($argument),*) } as c_long;
                watch(libc::$number, &[$($argument as usize),*], call) as $result
            }
        )*
    };
}

system_calls! {
    SYS_mmap: fn mmap(address: usize, bytes: usize, protection: c_int, flags: c_int, file: c_int, offset: off_t) -> c_long;
    SYS_mmap: fn mmap64(address: usize, bytes: usize, protection: c_int, flags: c_int, file: c_int, offset: off_t) -> c_long;
    SYS_munmap: fn munmap(address: usize, bytes: usize) -> c_int;
    SYS_mremap: fn mremap(address: usize, old_bytes: usize, new_bytes: usize, flags: c_int, target: usize) -> c_long;
    SYS_madvise: fn madvise(address: usize, bytes: usize, advice: c_int) -> c_int;
    SYS_brk: fn brk(end: usize) -> c_int;
    SYS_shmat: fn shmat(id: c_int, address: usize, flags: c_int) -> c_long;
    SYS_shmdt: fn shmdt(address: usize) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: the arguments are the program's own. Those that it did not give are ignored, as in libc.
    let call = |a, b| unsafe { next::syscall(number, a, b, c, d, e, f) };
    let close =
        |last| closing::close_around(a as c_uint, last, |first, last| call(first as usize, last as usize));
    match number {
        libc::SYS_close => close(a as c_uint),
        // With a flag it leaves the process's own descriptors open.
        libc::SYS_close_range if c as c_int == 0 => closing::sweep(|| close(b as c_uint)),
        // SAFETY: as above.
        libc::SYS_bpf => match unsafe { valgrind::call_bpf(a, b, c) } {
            Some(result @ 0..) => result as c_long,
            Some(error) => {
                Errno(-error as c_int).set();
                FAILED
            }
            None => call(a, b),
        },
        _ => watch(number, &[a, b, c, d, e, f], || call(a, b)),
    }
}

interpose!(sbrk "@" sbrk);

unsafe extern "C-unwind" fn sbrk(increment: isize) -> c_long {
    // SAFETY: the argument is the program's own.
    let call = || unsafe { next::sbrk(increment) };
    if increment < 0 { move_break(program_break().saturating_add_signed(increment), call) } else { call() }
}

/// The loader unmaps objects by calls of its own.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dlclose(handle: *mut c_void) -> c_int {
    // SAFETY: the argument is the program's own.
    let result = unsafe { next::dlclose(handle) };
    regions::lose_what_is_gone();
    result
}

/// Makes a system call, with whatever must come before and after it.
#[inline(always)]
fn watch(number: c_long, arguments: &[usize], call: impl FnOnce() -> c_long) -> c_long {
    match (number, arguments) {
        (libc::SYS_shmat, &[id, address, flags, ..]) => attach(id as c_int, address, flags as c_int, call),
        (libc::SYS_shmdt, &[address, ..]) => detach(address, call),
        _ if !regions::any() => call(),
        (libc::SYS_mmap, &[address, bytes, _, flags, ..]) => {
            let flags = flags as c_int & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
            map(address, bytes, flags == libc::MAP_FIXED, call)
        }
        (libc::SYS_munmap, &[address, bytes, ..]) => {
            regions::report_freed(regions::beginning_in(|| pages(address, bytes)));
            unmap(address, bytes, call)
        }
        (libc::SYS_mremap, &[address, old_bytes, new_bytes, flags, target, ..]) => {
            remap(address, [old_bytes, new_bytes], flags as c_int, target, call)
        }
        (libc::SYS_madvise, &[address, bytes, advice, ..]) if discards(address, bytes, advice as c_int) => {
            unmap(address, bytes, call)
        }
        (libc::SYS_brk, &[end, ..]) if end != 0 => move_break(end, call),
        (libc::SYS_truncate, &[path, bytes, ..]) => {
            truncation::watch(|| Some((libc::AT_FDCWD, path as _, bytes as _)), call)
        }
        (libc::SYS_ftruncate, &[file, bytes, ..]) => {
            truncation::watch(|| Some((file as _, c"".as_ptr(), bytes as _)), call)
        }
        _ => call(),
    }
}

fn unmap(address: usize, bytes: usize, call: impl FnOnce() -> c_long) -> c_long {
    let withdrawn = Withdrawn::new(pages(address, bytes));
    let result = call();
    // A mapping that fails may have removed the old one first.
    withdrawn.keep_if(result == FAILED && is_mapped(pages(address, bytes)));
    result
}

fn map(address: usize, bytes: usize, replaces: bool, call: impl FnOnce() -> c_long) -> c_long {
    if replaces {
        return unmap(address, bytes, call);
    }
    let result = call();
    if result != FAILED {
        // A region that has these addresses lost them by a call that went round libc.
        regions::lose(pages(result as usize, bytes));
    }
    result
}

fn remap(
    address: usize,
    [old_bytes, new_bytes]: [usize; 2],
    flags: c_int,
    target: usize,
    call: impl FnOnce() -> c_long,
) -> c_long {
    let (old, resized) = (pages(address, old_bytes), pages(address, new_bytes));
    let must_move = flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    let may_move = must_move || flags & libc::MREMAP_MAYMOVE != 0 && resized.end > old.end;
    let withdrawn = Withdrawn::new(if may_move { old.clone() } else { resized.end..old.end });
    let result = if flags & libc::MREMAP_FIXED != 0 { unmap(target, new_bytes, call) } else { call() };
    match result {
        FAILED => withdrawn.keep_below(old.end),
        _ if result as usize == address => withdrawn.keep_below(resized.end),
        _ => withdrawn.lose(),
    }
    result
}

/// Whether the addresses will have other pages after this advice, and a region has some of them.
fn discards(address: usize, bytes: usize, advice: c_int) -> bool {
    match advice {
        libc::MADV_REMOVE => true,
        // Shared pages come back from the page cache, and are the same.
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => {
            regions::visit(&pages(address, bytes), |_| {}) && !is_shared(address)
        }
        _ => false,
    }
}

/// Only a shared mapping can be given a second address.
fn is_shared(page: usize) -> bool {
    // SAFETY: with an old size of zero nothing moves, and the new address is ours alone.
    unsafe {
        let alias = rustix::mm::mremap(without_provenance_mut(page), 0, 1, MremapFlags::MAYMOVE);
        alias.and_then(|alias| rustix::mm::munmap(alias, 1)).is_ok()
    }
}

fn program_break() -> usize {
    // SAFETY: it moves nothing.
    unsafe { next::syscall(libc::SYS_brk, 0, 0, 0, 0, 0, 0) as usize }
}

/// `brk` has one way to fail in libc and another in the kernel, so the break itself is asked for.
fn move_break(end: usize, call: impl FnOnce() -> c_long) -> c_long {
    let withdrawn = Withdrawn::new(pages(0, end).end..pages(0, program_break()).end);
    let result = call();
    withdrawn.keep_below(pages(0, program_break()).end);
    result
}

fn attach(id: c_int, address: usize, flags: c_int, call: impl FnOnce() -> c_long) -> c_long {
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: it is all integers. Whoever may attach a segment may ask for its size.
    let bytes = keeping_errno(|| unsafe {
        libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr());
        status.assume_init().shm_segsz
    });
    let result = map(pages(address, 0).start, bytes, flags & libc::SHM_REMAP != 0, call);
    if result != FAILED {
        let _forks = fork::postpone();
        SEGMENTS.lock().insert(result as usize, bytes);
    }
    result
}

fn detach(address: usize, call: impl FnOnce() -> c_long) -> c_long {
    let bytes = keeping_errno(|| {
        let _forks = fork::postpone();
        SEGMENTS.lock().remove(&address)
    });
    unmap(address, bytes.unwrap_or(0), call)
}
