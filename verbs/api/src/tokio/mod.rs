//! RDMA as futures for [tokio](https://tokio.rs), with the `tokio` feature.
//!
//! A [`Host`] listens and connects as with TCP, and gives a [`Connection`]. That can be used in three ways:
//!
//! | Type | Carries | The peer is |
//! |---|---|---|
//! | [`Channel`] | Messages of up to 16 MiB, with flow control | A channel |
//! | [`Stream`] | Bytes, as `AsyncRead` and `AsyncWrite` | A stream |
//! | [`Connection`] itself | SEND, receive, READ, WRITE and atomics | Any RoCE program |
//!
//! This is an echo service, and its client:
//!
//! ```no_run
#![doc = include_str!("../../examples/echo.rs")]
//! ```
//!
//! # Cancelling
//!
//! Any future here may be dropped at any point. The buffer of a posted request belongs to its connection, and goes back
//! to the pool when the request completes. A message for a receive that was dropped goes to the next. A channel's message
//! is delivered only if its `send` returned; a connection's own request, once posted, takes place in whole.
//!
//! # Processor time
//!
//! A host has one task, which polls for completions between the runtime's other tasks. After [a short while](Host::set_spin)
//! without any it sleeps, and an idle host uses no processor. The runtime needs its I/O and time drivers, as
//! `#[tokio::main]` has them.

mod channel;
mod connection;
mod flow;
mod host;
mod pool;
mod queues;
mod reactor;
mod readable;
mod shared;
mod stream;
#[cfg(test)]
mod tests;

pub use channel::Channel;
#[doc(alias("QP", "RC", "rdma_cm_id"))]
pub use connection::Connection;
pub use host::{Host, Listener};
pub use pool::Buffer;
pub use stream::Stream;
