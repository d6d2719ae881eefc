//! Keeping xroce's threads off the core of a program that polls on it.
//!
//! A thread inherits the cores of the one that starts it, and SPDK, DPDK and OpenMP pin theirs before they open a
//! device. What the user allowed is what the process had when it started.

use std::sync::OnceLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

static AT_START: OnceLock<CpuSet> = OnceLock::new();

at_load!(|| _ = sched_getaffinity(None).map(|cores| AT_START.set(cores)));

/// Runs `open`, whose threads may use the cores that the process started with. Says so if one of the `pinned` workers
/// will spin on the caller's only core.
pub(crate) fn unpinned<T>(pinned: &[u32], open: impl FnOnce() -> T) -> T {
    let Some((own, all)) = sched_getaffinity(None).ok().filter(|own| own.count() == 1).zip(AT_START.get())
    else {
        return open();
    };
    if let Some(core) =
        pinned.iter().find(|&&core| (core as usize) < CpuSet::MAX_CPU && own.is_set(core as usize))
    {
        xroce::diagnostics::say(format_args!(
            "a worker will spin on core {core}, the only one that the program's thread may use; \
             leave that out of XROCE_CPUS"
        ));
    }
    let _ = sched_setaffinity(None, all);
    let opened = open();
    let _ = sched_setaffinity(None, &own);
    opened
}
