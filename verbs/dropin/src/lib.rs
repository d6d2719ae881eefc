//! The C ABI of libibverbs and librdmacm, translated to the `xroce` crate.
//!
//! One shared object holds both libraries, so that they share their devices. `xroce run` puts it in
//! front of the system's own. Nothing here knows the transport: a call is checked for what only C can
//! get wrong, and handed on.
//!
//! Imports run only downward:
//!
//! | Module | Job |
//! |---|---|
//! | [`rdmacm`], [`sysfs`] | librdmacm, and the devices' files |
//! | [`ibverbs`] | libibverbs |
//! | [`watch`] | Taking pages out of regions before the program unmaps them |
//! | [`check`] | The rules of `xroce run --check` |
//! | [`process`], [`run`] | The open devices, and the way to a parent `xroce run` |
//! | [`abi`] | Exporting functions, and forwarding calls to the system's libraries |
//! | [`signals`], [`debuggers`] | What every call needs first: SIGSEGV unblocked, and the sanitizers told |
//! | [`interpose`], [`loader`] | Standing in front of libc, and running code at load and exit |

#![allow(unsafe_code, reason = "this crate is the boundary with C")]

#[macro_use]
mod loader;
#[macro_use]
mod interpose;
#[macro_use]
mod abi;

mod affinity;
mod bitmap;
mod check;
mod debuggers;
mod fallback;
mod hydra;
mod ibverbs;
mod last_thread;
mod per_process;
mod process;
mod rdmacm;
mod run;
mod signals;
mod sysfs;
mod thread_exit;
mod ucx;
mod watch;

/// A C program may use up its memory and carry on.
#[global_allocator]
static ALLOCATOR: xroce::Allocator = xroce::Allocator;
