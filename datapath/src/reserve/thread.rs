//! Room for a new thread. Its stack and its first allocations are libc's own, so no reserve can serve them,
//! and libc aborts if one of the latter fails.

use std::io;
use std::thread::Builder;

use super::Claim;
use super::allocator::try_mapping;

const STACK_BYTES: usize = 2 << 20;
/// A thread that gets no heap of its own maps a page for each allocation.
const START_BYTES: usize = 1 << 20;

/// Has `spawn` start a thread, if there is room for it to get going.
pub fn start_thread<T>(spawn: impl FnOnce(Builder) -> io::Result<T>) -> io::Result<T> {
    Claim::check()?;
    try_mapping(STACK_BYTES + START_BYTES)?;
    spawn(Builder::new().stack_size(STACK_BYTES)).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "the process may have no more threads; raise `ulimit -u`, or its cgroup's pids.max",
        ),
        _ => error,
    })
}
