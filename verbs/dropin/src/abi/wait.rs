//! Calls that wait for an event.
//!
//! Programs destroy a channel or close a context while a thread waits on it, or is about to. So such a call owns
//! nothing while it waits, and each time that it wakes it looks its object up by address.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::{Arc, LazyLock, Weak};

use xroce_datapath::fork;
use xroce_datapath::sync::Mutex;

use super::guard::{Cancellation, catch};
use super::{Argument, Convention, Errno, MinusOne, Pointee, Result, system};
use crate::debuggers::{asan, tsan};

pub(crate) const GONE: Errno = Errno(libc::EBADF);
/// A program whose thread comes too late is about to exit, and rping's thread would have it exit with an error.
const LATECOMER_SECONDS: c_uint = 1;

type Waitables = HashMap<usize, Weak<dyn Any + Send + Sync>>;

fn with_waitables<R>(action: impl FnOnce(&mut Waitables) -> R) -> R {
    static ALL: LazyLock<Mutex<Waitables>> = LazyLock::new(Mutex::default);
    let _forks = fork::postpone();
    action(&mut ALL.lock())
}

/// An argument that may have been destroyed.
pub(crate) struct Waitable<T>(Arc<T>);

impl<T: Pointee + Any + Send + Sync> Waitable<T> {
    /// Lets threads wait on `object`, for as long as it lives.
    pub fn enter(object: &Arc<T>) {
        with_waitables(|all| {
            if all.len() == all.capacity() {
                all.retain(|_, object| object.strong_count() != 0);
                all.reserve(all.len());
            }
            all.insert(object.as_c().addr(), Arc::<T>::downgrade(object));
        });
    }
}

impl<T: Pointee + Any + Send + Sync> Argument for Waitable<T> {
    type Raw = *mut T::C;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        let found = with_waitables(|all| all.get(&raw.addr())?.upgrade());
        let missing = if raw.is_null() { Errno::INVALID } else { GONE };
        let object = found.and_then(|it| it.downcast::<T>().ok()).ok_or(missing)?;
        object.check().map(|()| Self(object))
    }

    /// A destroyed one of xroce's keeps its entry, and so its address, for a while.
    unsafe fn is_systems(raw: Self::Raw) -> bool {
        // SAFETY: what has no entry is alive, as the caller promises.
        system::is_admitted()
            && !with_waitables(|all| all.contains_key(&raw.addr()))
            && unsafe { <&T>::is_systems(raw) }
    }
}

impl<T> Deref for Waitable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// How one try at taking an event ended.
#[derive(Clone, Copy)]
pub(crate) enum Attempt {
    Done,
    /// There is none until this descriptor is readable.
    WaitOn(RawFd),
}

unsafe extern "C-unwind" {
    fn read(descriptor: c_int, buffer: *mut c_void, bytes: usize) -> isize;
    safe fn pause() -> c_int;
    safe fn sleep(seconds: c_uint) -> c_uint;
}

/// Repeats `attempt` until it is done. The wait between is a plain `read`, as in libibverbs, so programs
/// get what they expect of `O_NONBLOCK`, `SA_RESTART` and `pthread_cancel`. Cancellation unwinds through
/// this frame and its caller's, which therefore own nothing.
///
/// As on the kernel's descriptors, a thread goes on waiting when what it waits on is destroyed, though then any
/// signal ends the wait.
pub(crate) fn block_on(attempt: &dyn Fn() -> Result<Attempt>) -> c_int {
    let result = asan::cancellable(|| repeat(attempt));
    if result == 0 {
        tsan::note_delivery();
    }
    result
}

fn repeat(attempt: &dyn Fn() -> Result<Attempt>) -> c_int {
    let mut has_waited = false;
    loop {
        let outcome = catch(|| {
            let _postponed = Cancellation::postpone();
            attempt()
        });
        let descriptor = match outcome {
            Ok(Attempt::WaitOn(descriptor)) => descriptor,
            Err(GONE) if has_waited => return pause(),
            Err(GONE) => break,
            outcome => return MinusOne::fold(outcome.map(drop)),
        };
        // SAFETY: the buffer has that many bytes.
        match unsafe { read(descriptor, [0u8; 8].as_mut_ptr().cast(), 8) } {
            1.. => has_waited = true,
            0 => return pause(),
            _ => match Errno::from(std::io::Error::last_os_error()) {
                Errno(libc::ECONNRESET) => return pause(),
                GONE => break,
                _ => return -1,
            },
        }
    }
    sleep(LATECOMER_SECONDS);
    MinusOne::fold(Err(GONE))
}
