//! Requests to valgrind, which has to be told where xroce is no ordinary library.
//!
//! A request is a few instructions that valgrind recognises, and that change nothing on a real processor.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::{CStr, c_long};

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CLIENT_CALL1: usize = 0x1102;
const CLO_CHANGE: usize = 0x1203;
const MAKE_MEM_DEFINED: usize = 0x4d43_0002;

/// Whether this process runs under it.
pub fn is_running() -> bool {
    // SAFETY: it only answers.
    unsafe { request(RUNNING_ON_VALGRIND, 0, 0) != 0 }
}

/// Gives it one of the options that `valgrind --help-dyn-options` lists.
pub fn set_option(option: &CStr) {
    // SAFETY: it only reads the text.
    unsafe { request(CLO_CHANGE, option.as_ptr().expose_provenance(), 0) };
}

/// Has these bytes count as initialised. A program may send those that are not, and an adapter would not mind.
#[inline]
pub(crate) fn define(bytes: &[u8]) {
    // SAFETY: only valgrind's notes on them change.
    unsafe { request(MAKE_MEM_DEFINED, bytes.as_ptr().expose_provenance(), bytes.len()) };
}

/// Makes a system call that it does not see, and returns what the kernel does. Without valgrind it makes none.
///
/// # Safety
/// As for the call, which must neither write memory nor map any.
pub unsafe fn call_unseen(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Option<isize> {
    /// It runs on the real processor, where this thread has no thread-local memory, and so no libc.
    unsafe extern "C" fn on_processor(_thread: usize, &[number, a, b, c, d, e]: &[usize; 6]) -> isize {
        let result;
        // SAFETY: as the caller of `call_unseen` promises.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("syscall", inout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
                in("r8") e, out("rcx") _, out("r11") _, options(nostack));
            #[cfg(target_arch = "aarch64")]
            asm!("svc 0", in("x8") number, inout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e,
                options(nostack));
        }
        result
    }
    let (function, call) = (on_processor as *const (), [number as usize, a, b, c, d, e]);
    // SAFETY: valgrind passes the function its thread's number, and then the argument.
    let make = || unsafe { request(CLIENT_CALL1, function.addr(), (&raw const call).expose_provenance()) };
    is_running().then(|| make() as isize)
}

/// Returns valgrind's answer, or zero.
///
/// # Safety
/// The arguments suit the request.
#[inline]
unsafe fn request(code: usize, first: usize, second: usize) -> usize {
    let (words, mut answer) = ([code, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to whole turns, and the last instruction copies a register to itself.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &words, inout("rdx") answer, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") &words, inout("x3") answer, options(nostack));
    }
    answer
}
