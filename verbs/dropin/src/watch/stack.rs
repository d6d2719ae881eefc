//! Regions on a thread's stack, which glibc gives to another thread or unmaps once this one has ended.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::LazyLock;

use xroce_datapath::pages::stack_of;

use super::regions;

thread_local! {
    static STACK: OnceCell<Range<usize>> = const { OnceCell::new() };
}

/// Unlike a thread-local's destructor, a key's does not run in `exit`, whose handlers still have the stack.
static AT_THREAD_EXIT: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
    extern "C" fn lose_stack(_: *mut c_void) {
        regions::lose(STACK.with(|stack| stack.get().cloned()).unwrap_or_default());
    }
    let mut key = 0;
    // SAFETY: the library is never unloaded, so the destructor stays valid.
    (unsafe { libc::pthread_key_create(&mut key, Some(lose_stack)) } == 0).then_some(key)
});

pub(super) fn note_region(pages: &Range<usize>) {
    let stack = STACK.with(|stack| stack.get_or_init(own_stack).clone());
    if stack.start <= pages.start
        && pages.end <= stack.end
        && let Some(key) = *AT_THREAD_EXIT
    {
        // SAFETY: the value is never read. It only has to be other than null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
}

/// Empty for the main thread, whose stack stays.
fn own_stack() -> Range<usize> {
    if rustix::thread::gettid() == rustix::process::getpid() {
        return 0..0;
    }
    // SAFETY: this thread is running.
    unsafe { stack_of(libc::pthread_self()) }.unwrap_or_default()
}
