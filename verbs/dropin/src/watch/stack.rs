//! Regions on a thread's stack, which glibc gives to another thread or unmaps once this one has ended.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::ops::Range;

use xroce_datapath::pages::stack_of;

use super::regions;
use crate::thread_exit::AtThreadExit;

thread_local! {
    static STACK: OnceCell<Range<usize>> = const { OnceCell::new() };
}

/// The exit handlers still have the stack of the thread that calls `exit`, so this must not run then.
static AT_END: AtThreadExit = AtThreadExit::new(lose_stack);

extern "C" fn lose_stack(_: *mut c_void) {
    regions::lose(STACK.with(|stack| stack.get().cloned()).unwrap_or_default());
}

pub(super) fn note_region(pages: &Range<usize>) {
    let stack = STACK.with(|stack| stack.get_or_init(own_stack).clone());
    if stack.start <= pages.start && pages.end <= stack.end {
        AT_END.arm_for_this_thread();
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
