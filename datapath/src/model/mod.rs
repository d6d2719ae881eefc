//! The model check: a machine whose atomics, threads, descriptors and clock loom controls.
//!
//! The models lie beside the code that they check, which reaches this machine through `primitives`. Each runs once
//! as it is, and must pass; then once for each line that it is said to rest on, with that line broken, and must fail.
//!
//! Loom runs all threads on one, and switches only just before one of its own operations. So plain
//! state that is changed right after such an operation changes in the same instant.
//!
//! A model's first thread has a stack of 32 KiB, which making an engine nearly fills. Running the model on a roomier
//! second thread is no remedy, since loom then tries fewer executions within the same preemptions.
//!
//! Usage: `cargo run --example model-check [PART-OF-A-NAME]`. `LOOM_MAX_PREEMPTIONS` sets how deep every model
//! is searched.

pub mod atomic;
mod check;
pub mod crossbeam;
pub mod descriptor;
mod memory;
mod sabotage;
pub mod sync;
pub mod thread;
mod waiters;

pub(crate) use check::{Model, check, models};
pub use memory::Memory;
