//! Giving up capabilities, which the kernel keeps for each thread.
//!
//! No call takes them from another thread, so each of xroce's own sheds them as it starts.

use std::io;

pub use rustix::thread::CapabilitySet;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities, set_no_new_privs};
use xroce_datapath::thread::with_prologue;

/// Leaves the calling thread at most `kept`, and no way to gain more by `execve`.
pub fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let kept = capabilities(None)?.permitted & kept;
    set_no_new_privs(true)?;
    let inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?)
}

/// Runs `body` with the caller's capabilities. The threads that it starts keep none, or only CAP_IPC_LOCK.
pub fn confine_new_threads<T>(may_lock_memory: bool, body: impl FnOnce() -> T) -> T {
    // Only a sandbox that forbids the calls makes this fail, and then it sets the limits.
    match may_lock_memory {
        true => with_prologue(|| _ = keep_only(CapabilitySet::IPC_LOCK), body),
        false => with_prologue(|| _ = keep_only(CapabilitySet::empty()), body),
    }
}
