//! RDMA verbs over a kernel-bypass soft RoCE adapter.
//!
//! Open a [`Device`] on a network interface, make a [`ProtectionDomain`], register memory, connect
//! a [`QueuePair`], post [`SendRequest`]s, and poll a [`CompletionQueue`]. This WRITE runs between
//! two devices that are joined in memory, which needs no privileges:
//!
//! ```
#![doc = include_str!("../examples/write.rs")]
//! ```
//!
//! # Memory
//!
//! Workers and peers touch registered memory at any time, so a [`MemoryRegion`] takes its buffer
//! and lends no reference to it: bytes are copied in and out, and the buffer comes back on
//! [deregistering](MemoryRegion::deregister). A [`Slice`] only names memory, and is checked at every
//! use. So nothing that safe code posts or drops, in any order, is unsound.
//!
//! Sending from a region copies each byte once. A [`FrameBuffer`] is sent with no copy.
//!
//! # Lifetimes and threads
//!
//! Every object keeps alive what it was made from, and may be used from any thread. By default the
//! threads that post and poll also move the packets, and a background thread takes over when none
//! does; [`Config::cores`] gives that work to pinned threads.
//!
//! # Running out of memory
//!
//! A call that creates something fails with [`ErrorKind::Exhausted`] while there is still room for all
//! that xroce does later. Rust ends a process whose own code then takes that room, unless it has
//! xroce's [`Allocator`]:
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: xroce::Allocator = xroce::Allocator;
//! # fn main() {}
//! ```
//!
//! # Stability
//!
//! What this documentation shows follows semantic versioning. Items that it hides serve xroce's own
//! command and C library, and may change in any release. So may the text of an error, but not its
//! [kind](ErrorKind).

#![warn(unnameable_types)]

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

mod address;
pub mod cm;
mod completion;
mod config;
mod device;
pub mod diagnostics;
mod domain;
mod error;
mod events;
mod faults;
#[cfg(fuzzing)]
#[allow(missing_docs)]
#[path = "tests/harness.rs"]
pub mod harness;
#[doc(hidden)]
pub mod inspect;
mod limits;
mod loss;
mod memory;
mod named_device;
mod open;
pub mod parse;
mod private_link;
mod queue_pair;
mod server;
#[doc(hidden)]
pub mod settings;
mod shared_receive;
mod signal;
#[cfg(test)]
mod tests;
mod xrc;

pub use address::{Address, AddressHandle};
#[doc(alias = "ibv_comp_channel")]
pub use completion::CompletionChannel;
#[doc(alias("CQ", "ibv_cq", "ibv_create_cq", "ibv_poll_cq"))]
pub use completion::CompletionQueue;
pub use config::Config;
pub use device::{Device, GidEntry, PathReport, PortStatus, RoceVersion};
pub use domain::ProtectionDomain;
pub use error::{Error, ErrorKind, Result};
pub use events::{AsyncEvent, Source};
pub use faults::Faults;
pub use limits::Limits;
#[doc(hidden)]
pub use loss::LossSigns;
#[doc(hidden)]
pub use memory::Paging;
pub use memory::{MemoryRegion, MemoryWindow, RawRegion};
pub use private_link::PrivateLink;
#[doc(alias("WQE", "ibv_send_wr", "ibv_post_send"))]
pub use queue_pair::SendRequest;
pub use queue_pair::{
    Attributes, Capacities, ConnectOptions, Data, Endpoint, FrameBuffer, FrameUse, QueuePair,
    QueuePairOptions, SendBatch,
};
pub use server::Server;
pub use shared_receive::SharedReceiveQueue;
#[doc(hidden)]
pub use xrc::{XrcDomain, XrcTarget};
pub use xroce_datapath::counters::{Counters, DropReason, Drops, QueuePairCounters};
#[doc(alias = "ibv_access_flags")]
pub use xroce_datapath::memory::Access;
#[doc(alias("SGE", "ibv_sge"))]
pub use xroce_datapath::memory::Slice;
pub use xroce_datapath::memory::WindowType;
#[doc(alias("CQE", "ibv_wc"))]
pub use xroce_datapath::queue::Completion;
#[doc(alias = "ibv_wc_status")]
pub use xroce_datapath::queue::Status;
pub use xroce_datapath::queue::{CompletionKind, Event, WorkError};
pub use xroce_datapath::reserve::Allocator;
pub use xroce_datapath::transport::Dcqcn;
#[doc(alias = "ibv_qp_state")]
pub use xroce_datapath::transport::State;
#[doc(alias = "ibv_qp_type")]
pub use xroce_datapath::wire::Service;
pub use xroce_datapath::wire::{GRH_BYTES, Gid, Mtu, Psn, Qpn, Remote};
pub use xroce_share::Backend;
