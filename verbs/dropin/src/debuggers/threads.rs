//! Telling the sanitizers which threads are xroce's own.

use std::ffi::{c_int, c_void};

use libc::{pthread_attr_t, pthread_t};

use super::{lsan, tsan};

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
        let _unseen = tsan::Unseen::enter();
        // SAFETY: the box is this thread's, and holds what it was to be started with.
        unsafe {
            let (body, argument) = *Box::from_raw(start.cast::<(Body, *mut c_void)>());
            lsan::lasting(|| body(argument))
        }
    }
    // SAFETY: the arguments are the caller's own. Only a thread that starts takes the box.
    unsafe {
        if !tsan::is_present() && !lsan::is_present() {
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
