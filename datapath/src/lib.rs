//! Frames in, frames out: everything between a network interface and the verbs.
//!
//! This crate is the inside of [`xroce`](https://docs.rs/xroce), and promises nothing to other users.
//! Imports run only downward:
//!
//! | Module | Job |
//! |---|---|
//! | [`engine`] | Workers: the loop, doorbells, timers, scheduling |
//! | [`transport`] | Requester and responder; no I/O, no clock, no threads |
//! | [`journal`] | What is owed to peers, kept where it outlives the process |
//! | [`queue`] | Work requests in, completions and events out |
//! | [`memory`] | Regions, windows and keys: the only door to user memory |
//! | [`link`] | Runs of packets, and all that lies below their BTH; UDP sockets |
//! | [`wire`] | Headers, opcodes, ICRC |
//! | [`port`] | Batches of frames: AF_XDP, shared memory, a simulated link |
//! | [`netdev`] | A NIC's queues and features, the next hop's MAC, and netlink |
//! | [`reserve`] | Memory set aside, so that running out of it is an error and no abort |

// The model check is this crate as a program, which uses only a part of it.
#![cfg_attr(loom, allow(dead_code, missing_docs, unused_imports))]

pub mod counters;
pub mod descriptors;
pub mod engine;
pub mod fork;
pub mod journal;
pub mod limits;
pub mod link;
pub mod memory;
#[cfg(loom)]
mod model;
pub mod netdev;
pub mod pages;
pub mod path;
pub mod port;
mod primitives;
pub mod queue;
mod random;
pub mod reserve;
pub mod sync;
pub mod thread;
pub mod time;
pub mod transport;
pub mod trigger;
pub mod valgrind;
pub mod wire;

pub use random::{random, secret};

#[cfg(loom)]
fn main() -> std::process::ExitCode {
    model::check(&[
        queue::ring_models::MODELS,
        port::shm::models::MODELS,
        queue::completion_models::MODELS,
        engine::models::MODELS,
    ])
}
