//! What AddressSanitizer does not see by itself: the device's accesses, and `pthread_cancel`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use xroce_datapath::memory::Observer;

weak_functions! {
    XROCE_ASAN:
    __asan_handle_no_return();
    __asan_loadN(usize, usize);
    __asan_storeN(usize, usize);
}

/// Has AddressSanitizer judge the device's accesses to a region as if they were the program's own.
pub(crate) fn observer() -> Option<Observer> {
    XROCE_ASAN.__asan_storeN.and(Some(|addresses, writes| {
        if let Some(judge) = if writes { XROCE_ASAN.__asan_storeN } else { XROCE_ASAN.__asan_loadN } {
            judge(addresses.start, addresses.len());
        }
    }))
}

/// glibc's `struct _pthread_cleanup_buffer`.
type Cleanup = MaybeUninit<[usize; 4]>;

unsafe extern "C" {
    fn _pthread_cleanup_push(cleanup: &mut Cleanup, handler: extern "C" fn(), argument: *mut c_void);
    fn _pthread_cleanup_pop(cleanup: &mut Cleanup, executes: c_int);
}

/// Runs `wait`, and has the guard zones of the thread's frames cleared if it is cancelled there, as programs do to threads
/// that wait for events. Otherwise gcc's runtime trips over them as the thread ends.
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
