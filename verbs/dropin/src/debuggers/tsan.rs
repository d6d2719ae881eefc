//! ThreadSanitizer sees this library's calls of `memcpy`, `free` and `close`, but not the atomics that order them.
//!
//! So it is told to ignore what is done inside a verb or on one of xroce's threads. In return it is told of the one
//! order that programs rely on: what a thread did before a call happens before the completion or event that another
//! then takes. Calls that take none order nothing, so the program's races around them are still found.

use std::ffi::{c_char, c_int};

weak_functions! {
    XROCE_TSAN:
    __tsan_acquire(*const u8);
    __tsan_release(*const u8);
    AnnotateIgnoreWritesBegin(*const c_char, c_int);
    AnnotateIgnoreWritesEnd(*const c_char, c_int);
}

/// Its address stands for all devices.
static ADAPTER: u8 = 0;

#[inline(always)]
pub(super) fn is_present() -> bool {
    XROCE_TSAN.__tsan_release.is_some()
}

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
        is_present().then(enter)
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
    drop(is_present().then(|| Unseen(())));
    std::process::exit(status)
}
