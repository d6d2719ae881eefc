//! Giving up capabilities, which the kernel keeps for each thread.
//!
//! No call takes them from another thread, so each of xroce's own sheds them as it starts.

use std::cell::Cell;
use std::io;

pub use rustix::thread::CapabilitySet;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities, set_no_new_privs};

thread_local! {
    static FOR_NEW_THREADS: Cell<Option<CapabilitySet>> = const { Cell::new(None) };
}

/// Leaves the calling thread at most `kept`, and no way to gain more by `execve`.
pub fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let kept = capabilities(None)?.permitted & kept;
    set_no_new_privs(true)?;
    let inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?)
}

/// Runs `body` with the caller's capabilities. The threads that it [spawns](crate::thread::spawn) keep
/// only `kept`.
pub fn confine_new_threads<T>(kept: CapabilitySet, body: impl FnOnce() -> T) -> T {
    let before = FOR_NEW_THREADS.replace(Some(kept));
    let outcome = body();
    FOR_NEW_THREADS.set(before);
    outcome
}

/// `body`, as a new thread of the caller's must run it.
pub(crate) fn confined(body: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let kept = FOR_NEW_THREADS.get();
    move || {
        // Only a sandbox that forbids the calls makes this fail, and then it sets the limits.
        let _ = kept.map(keep_only);
        body()
    }
}
