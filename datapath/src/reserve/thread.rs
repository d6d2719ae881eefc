//! Room for a new thread. Its stack and its first allocations are libc's own, so no reserve can serve them,
//! and libc aborts if one of the latter fails.
#![allow(unsafe_code)]

use std::io;
use std::thread::Builder;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::Claim;

const STACK_BYTES: usize = 2 << 20;
/// A thread that gets no heap of its own maps a page for each allocation.
const START_BYTES: usize = 1 << 20;

/// Has `spawn` start a thread, if there is room for it to get going.
pub fn start_thread<T>(spawn: impl FnOnce(Builder) -> io::Result<T>) -> io::Result<T> {
    Claim::check()?;
    let (bytes, access) = (STACK_BYTES + START_BYTES, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses the address, and only that mapping is removed.
    unsafe { munmap(mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE)?, bytes) }?;
    spawn(Builder::new().stack_size(STACK_BYTES)).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "the process may have no more threads; raise `ulimit -u`, or its cgroup's pids.max",
        ),
        _ => error,
    })
}
