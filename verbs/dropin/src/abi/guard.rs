//! What surrounds the body of every call from C, so that neither a panic nor a cancellation unwinds through it.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::outcome::{Convention, Errno, Result};
use crate::debuggers::tsan;
use crate::signals::unblock_faults;

/// Runs a function's body and tells C the outcome.
#[inline(always)]
pub(crate) fn guard<C: Convention>(body: impl FnOnce() -> Result<C::Value>) -> C::Raw {
    C::fold(catch(body))
}

#[inline(always)]
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    unblock_faults();
    let _unseen = tsan::Unseen::enter();
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno(libc::EIO)))
}

/// Holds off `pthread_cancel` until dropped. glibc cancels a thread by unwinding it from inside calls
/// such as `write` and `close`, and aborts the process if that meets [`guard`].
pub(crate) struct Cancellation(c_int);

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

impl Cancellation {
    pub fn postpone() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut previous = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
        Self(previous)
    }
}

impl Drop for Cancellation {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}
