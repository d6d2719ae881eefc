//! ThreadSanitizer sees this library's calls of `memcpy`, `free` and `close`, but not the atomics that order them.
//!
//! So it is told to ignore what is done inside a verb or on one of xroce's threads. In return it is told of the one
//! order that programs rely on: what a thread did before a call happens before the completion or event that another
//! then takes. Calls that take none order nothing, so the program's races around them are still found.

use std::ffi::{c_char, c_int, c_void};

use libc::{pthread_attr_t, pthread_t};

weak_functions! {
    XROCE_TSAN:
    __tsan_acquire(*const u8);
    __tsan_release(*const u8);
    AnnotateIgnoreWritesBegin(*const c_char, c_int);
    AnnotateIgnoreWritesEnd(*const c_char, c_int);
}

/// Its address stands for all devices.
static ADAPTER: u8 = 0;

/// While it lives, this thread's reads and writes are ignored.
pub(crate) struct Unseen(());

impl Unseen {
    #[inline(always)]
    pub fn enter() -> Option<Self> {
        #[cold]
        fn enter() -> Unseen {
            XROCE_TSAN.__tsan_release.inspect(|release| release(&ADAPTER));
            XROCE_TSAN.AnnotateIgnoreWritesBegin.inspect(|begin| begin(c"".as_ptr(), 0));
            Unseen(())
        }
        XROCE_TSAN.__tsan_release.map(|_| enter())
    }
}

impl Drop for Unseen {
    #[cold]
    fn drop(&mut self) {
        XROCE_TSAN.AnnotateIgnoreWritesEnd.inspect(|end| end(c"".as_ptr(), 0));
    }
}

/// Says that this thread has taken a completion or an event.
#[inline(always)]
pub(crate) fn note_delivery() {
    XROCE_TSAN.__tsan_acquire.inspect(|acquire| acquire(&ADAPTER));
}

/// Ends the process from one of xroce's threads. ThreadSanitizer lets no thread end while it is ignored.
pub(crate) fn exit_from_own_thread(status: c_int) -> ! {
    drop(XROCE_TSAN.__tsan_release.map(|_| Unseen(())));
    std::process::exit(status)
}

type Body = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

unsafe extern "C" {
    fn __real_pthread_create(_: *mut pthread_t, _: *const pthread_attr_t, _: Body, _: *mut c_void) -> c_int;
}

// The linker sends this library's own calls of `pthread_create` here, and no other's.
std::arch::global_asm!(
    ".text",
    ".globl __wrap_pthread_create",
    ".hidden __wrap_pthread_create",
    concat!("__wrap_pthread_create: ", jump!(), " {}"),
    sym create_thread,
);

unsafe extern "C" fn create_thread(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    body: Body,
    argument: *mut c_void,
) -> c_int {
    unsafe extern "C" fn run_unseen(start: *mut c_void) -> *mut c_void {
        let _unseen = Unseen::enter();
        // SAFETY: the box is this thread's, and holds what it was to be started with.
        unsafe {
            let (body, argument) = *Box::from_raw(start.cast::<(Body, *mut c_void)>());
            body(argument)
        }
    }
    // SAFETY: the arguments are the caller's own. Only a thread that starts takes the box.
    unsafe {
        if XROCE_TSAN.__tsan_release.is_none() {
            return __real_pthread_create(thread, attributes, body, argument);
        }
        let start = Box::into_raw(Box::new((body, argument)));
        let code = __real_pthread_create(thread, attributes, run_unseen, start.cast());
        if code != 0 {
            drop(Box::from_raw(start));
        }
        code
    }
}
