//! The calls that cut a file short. A copy beyond its end faults, but the file may grow again, and the
//! key would then reach its new pages.

use std::ffi::{c_char, c_int, c_uint};
use std::mem::MaybeUninit;

use libc::{AT_EMPTY_PATH, AT_FDCWD, off_t};

use super::regions;
use crate::interpose::keeping_errno;

/// Defines functions, each with the file that it means and the size that it leaves, if it sets one.
macro_rules! cutting {
    ($(fn [$($name:ident),+] $arguments:tt -> $result:ty = $cut:expr;)*) => {
        cutting!(@each $($($name $arguments $result = $cut;)+)*);
    };
    (@each $($name:ident ($($argument:ident: $type:ty),*) $result:ty = $cut:expr;)*) => {
        next! { $(fn $name($($argument: $type),*) -> $result;)* }
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the arguments are the program's own for this function.
                unsafe { watch(|| $cut, || next::$name($($argument),*)) }
            }
        )*
    };
}

// Those that open a file are in `sysfs`, and call `watch` too.
cutting! {
    fn [truncate, truncate64](path: *const c_char, bytes: off_t) -> c_int = Some((AT_FDCWD, path, bytes));
    fn [ftruncate, ftruncate64](file: c_int, bytes: off_t) -> c_int = Some((file, c"".as_ptr(), bytes));
    fn [creat, creat64](path: *const c_char, mode: c_uint) -> c_int = Some((AT_FDCWD, path, 0));
}

/// A directory, a path from there, and the size that a call gives to that file.
type Cut = (c_int, *const c_char, off_t);

/// Makes a call, and if it has made a file shorter, looks for the regions that this has hit.
#[inline(always)]
pub(crate) fn watch<T>(cut: impl FnOnce() -> Option<Cut>, call: impl FnOnce() -> T) -> T {
    let shortens = regions::any() && cut().is_some_and(shortens);
    let result = call();
    if shortens {
        regions::lose_what_is_gone();
    }
    result
}

fn shortens((directory, path, bytes): Cut) -> bool {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: only the kernel reads the path, and the status is read once it is filled.
    keeping_errno(|| unsafe {
        libc::fstatat(directory, path, status.as_mut_ptr(), AT_EMPTY_PATH) == 0
            && status.assume_init().st_size > bytes
    })
}
