//! AddressSanitizer does not see `pthread_cancel` unwind a thread. The guard zones of its frames stay, and gcc's
//! runtime then trips over them itself as the thread ends. Programs cancel the threads that wait for events.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

weak_functions! {
    XROCE_ASAN:
    __asan_handle_no_return();
}

/// glibc's `struct _pthread_cleanup_buffer`.
type Cleanup = MaybeUninit<[usize; 4]>;

unsafe extern "C" {
    fn _pthread_cleanup_push(cleanup: &mut Cleanup, handler: extern "C" fn(), argument: *mut c_void);
    fn _pthread_cleanup_pop(cleanup: &mut Cleanup, executes: c_int);
}

/// Runs `wait`, and has the guard zones cleared if the thread is cancelled in it.
pub(crate) fn cancellable<T>(wait: impl FnOnce() -> T) -> T {
    let Some(clear_stack) = XROCE_ASAN.__asan_handle_no_return else { return wait() };
    let mut cleanup = Cleanup::uninit();
    // SAFETY: the buffer stays in place from the one call to the other, and the handler ignores its argument.
    unsafe {
        _pthread_cleanup_push(&mut cleanup, clear_stack, std::ptr::null_mut());
        let outcome = wait();
        _pthread_cleanup_pop(&mut cleanup, 0);
        outcome
    }
}
