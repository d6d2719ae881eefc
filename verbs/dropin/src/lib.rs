//! The C ABI of libibverbs and librdmacm, translated to the `xroce` crate.
//!
//! One shared object holds both libraries, so that they share their devices. `xroce run` puts it in
//! front of the system's own. Nothing here knows the transport: a call is checked for what only C can
//! get wrong, and handed on.

#![allow(unsafe_code, reason = "this crate is the boundary with C")]

#[macro_use]
mod abi;
#[macro_use]
mod watch;

mod affinity;
mod check;
mod debuggers;
mod fallback;
mod hydra;
mod ibverbs;
mod last_thread;
mod loader;
mod per_process;
mod process;
mod rdmacm;
mod run;
mod sysfs;
mod ucx;

/// A C program may use up its memory and carry on.
#[global_allocator]
static ALLOCATOR: xroce::Allocator = xroce::Allocator;
