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

pub mod counters;
pub mod descriptors;
pub mod engine;
pub mod fork;
pub mod journal;
pub mod limits;
pub mod link;
pub mod memory;
pub mod netdev;
pub mod pages;
pub mod path;
pub mod port;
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

pub use random::random;
