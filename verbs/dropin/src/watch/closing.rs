//! A daemon closes every descriptor that it did not open. An adapter goes on working then, through its mappings, and
//! xroce would write to whatever files got its numbers next. So these calls pass over xroce's own.

use std::ffi::{c_int, c_long, c_uint};

use xroce_datapath::descriptors::next_kept;
use xroce_datapath::fork;

next! {
    fn close(descriptor: c_int) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(descriptor: c_int) -> c_int {
    let number = descriptor as c_uint;
    // SAFETY: the argument is the program's own.
    if next_kept(number..=number).is_some() { 0 } else { unsafe { next::close(descriptor) } }
}

/// Not every libc has a function for the call, so it goes by this library's `syscall`.
#[unsafe(no_mangle)]
unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: the arguments are the program's own.
    unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) as c_int }
}

/// A range takes in the numbers that xroce's threads are opening just then, so it waits for them.
pub(super) fn sweep(close: impl FnOnce() -> c_long) -> c_long {
    if next_kept(0..=c_uint::MAX).is_some() { fork::between_openings(close) } else { close() }
}

/// Has `close` close each range between xroce's descriptors.
pub(super) fn close_around(
    mut first: c_uint,
    last: c_uint,
    close: impl Fn(c_uint, c_uint) -> c_long,
) -> c_long {
    while let Some(kept) = next_kept(first..=last) {
        if kept > first && close(first, kept - 1) != 0 {
            return -1;
        }
        if kept == last {
            return 0;
        }
        first = kept + 1;
    }
    close(first, last)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closefrom(first: c_int) {
    // SAFETY: they are the program's to close.
    unsafe {
        // It cannot fail, and a sandbox may forbid the call.
        if close_range(first.max(0) as c_uint, c_uint::MAX, 0) != 0 {
            (first.max(0)..libc::getdtablesize()).for_each(|descriptor| _ = close(descriptor));
        }
    }
}
