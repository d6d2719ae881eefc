//! Functions that C calls. None of them unwinds: a panic is printed and becomes `EIO`.
//!
//! A function is written with [`Argument`](super::Argument) types for its parameters and a
//! [`Convention`] for its return type, and its body gives a `Result`:
//!
//! ```text
//! export! {
//!     "IBVERBS_1.1":
//!     fn ibv_resize_cq(cq: &Cq, entries: c_int) -> Code { cq.resize(entries) }
//! }
//! ```

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Convention, Errno, Result};

/// Defines functions for the tables of pointers in contexts, queue pairs and completion queues.
macro_rules! callback {
    ($($(#[$meta:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        -> $convention:ty $body:block)*) => {$(
        $(#[$meta])*
        $visibility unsafe extern "C" fn $name(
            $($argument: <$type as $crate::abi::Argument>::Raw),*
        ) -> <$convention as $crate::abi::Convention>::Raw {
            $crate::abi::guard::<$convention>(|| {
                $(
                    // SAFETY: the program keeps to the manual page of the function that it calls.
                    let $argument = unsafe { <$type as $crate::abi::Argument>::from_c($argument) }?;
                )*
                $body
            })
        }
    )*};
}

/// Defines functions that the library exports under one symbol version.
macro_rules! export {
    ($version:literal: $($(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        -> $convention:ty $body:block)*) => {$(
        callback! {
            $(#[$meta])*
            #[unsafe(no_mangle)]
            pub(crate) fn $name($($argument: $type),*) -> $convention {
                let _postponed = $crate::abi::Cancellation::postpone();
                $body
            }
        }
        symbol_version!($name, $version);
    )*};
}

/// Like `export!`, for a function that waits for an event and returns 0 or -1. Its body gives an
/// [`Attempt`](super::Attempt), and runs again after each wait. See [`block_on`](super::block_on).
macro_rules! export_blocking {
    ($version:literal: $(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        $body:block) => {
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name(
            $($argument: <$type as $crate::abi::Argument>::Raw),*
        ) -> std::ffi::c_int {
            $crate::abi::block_on(&|| {
                $(
                    // SAFETY: the program keeps to the manual page of the function that it calls.
                    let $argument = unsafe { <$type as $crate::abi::Argument>::from_c($argument) }?;
                )*
                $body
            })
        }
        symbol_version!($name, $version);
    };
}

/// Exports functions that fail with `EOPNOTSUPP`, whatever their arguments.
macro_rules! unsupported {
    ($version:literal -> $convention:ty: $($name:ident)*) => {$(
        export! { $version: fn $name() -> $convention { Err($crate::abi::Errno::UNSUPPORTED) } }
    )*};
}

/// Like `unsupported!`, with a line that names the call: no program makes these only to learn what a device can do.
macro_rules! refused {
    ($version:literal -> $convention:ty, $remedy:literal: $($name:ident)*) => {$(
        export! { $version: fn $name() -> $convention {
            Err($crate::abi::Errno::UNSUPPORTED.because(concat!(stringify!($name), " is not supported; ", $remedy)))
        } }
    )*};
}

/// Gives a symbol its default version, or none for `""`. The directive is lost without a word unless it is
/// assembled together with the function, so it must be in the same module.
macro_rules! symbol_version {
    ($name:ident, $version:literal) => {
        std::arch::global_asm!(
            concat!(".ifnb ", $version),
            concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@@", $version),
            ".endif",
        );
    };
}

/// Runs a function's body and tells C the outcome.
#[inline(always)]
pub(crate) fn guard<C: Convention>(body: impl FnOnce() -> Result<C::Value>) -> C::Raw {
    C::fold(catch(body))
}

#[inline(always)]
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    crate::watch::unblock_faults();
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
