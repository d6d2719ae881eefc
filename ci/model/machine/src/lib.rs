//! The standard library of a machine that loom schedules: its atomics, threads and descriptors are
//! modelled, and the rest is the real one.
//!
//! Loom runs all threads on one, and switches only just before one of its own operations. So plain
//! state that is changed right after such an operation changes in the same instant.

mod atomic;
mod descriptor;
mod once;
pub mod sabotage;
mod waiters;

pub use std::*;

pub use waiters::Waiters;

pub mod hint {
    pub use loom::hint::spin_loop;
}

pub mod os {
    pub mod fd {
        pub use crate::descriptor::*;
    }
}

pub mod sync {
    pub use std::sync::Arc;

    pub use crate::once::OnceLock;

    /// For a stand-in's own state. The model does not see it, so it orders nothing.
    pub type Unseen<T> = std::sync::Mutex<T>;

    pub mod atomic {
        pub use crate::atomic::{Atomic, AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering, fence};
    }
}

pub mod thread {
    pub use loom::thread::{JoinHandle, yield_now};

    pub fn sleep(_: core::time::Duration) {
        yield_now();
    }

    pub fn spawn<T: 'static>(body: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
        crate::atomic::end_solitude();
        loom::thread::spawn(body)
    }
}

/// Runs `model` in every way that has at most so many preemptions, and returns how many they were.
pub fn explore(preemptions: Option<usize>, model: fn()) -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static RUNS: AtomicUsize = AtomicUsize::new(0);

    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        RUNS.fetch_add(1, Relaxed);
        atomic::reset();
        descriptor::reset();
        model();
    });
    RUNS.swap(0, Relaxed)
}
