//! RDMA for Rust, with no adapter, no libibverbs and no `unsafe`.
//!
//! xroce is a RoCE adapter made of software, which runs inside your process. It speaks the standard protocol on any
//! interface: through AF_XDP where it has the privileges, on UDP sockets where it has none, and in shared memory
//! within one host.
//!
//! | To | Use |
//! |---|---|
//! | Write a service: connections, messages, streams and one-sided requests, as futures | `xroce::tokio`, with the `tokio` feature |
//! | Own the polling loop, or use UC, UD, windows or shared receive queues | The verbs, below |
//! | Connect the verbs by address and port | [`cm`] |
//!
//! If you know libibverbs, search these pages for its names: `ibv_reg_mr` finds [`ProtectionDomain::register`].
//!
//! # The model
//!
//! A socket takes bytes, and copies them while you wait. RDMA takes *requests* that name memory, carries them out while
//! you do something else, and tells you when each is done. Five objects do that:
//!
//! | Object | What it is |
//! |---|---|
//! | [`Device`] | An interface, opened |
//! | [`MemoryRegion`] | A buffer that requests may use. Its [`Access`] says what a peer that knows its key may do |
//! | [`QueuePair`] | One end of a connection, to which you post [`SendRequest`]s and receives |
//! | [`CompletionQueue`] | Where a [`Completion`] appears when a request is done, or has failed |
//! | [`ProtectionDomain`] | Regions and queue pairs that belong together. A key opens nothing in another |
//!
//! There are two kinds of request:
//!
//! - A [SEND](SendRequest::send) is a message. It lands in a buffer that the peer has [posted](QueuePair::post_receive)
//!   for it, and the peer gets a completion.
//! - A [WRITE](SendRequest::write), [READ](SendRequest::read) or [atomic](SendRequest::fetch_add) is *one-sided*. It
//!   reaches into the peer's region, at a [`Remote`] that the peer has told you, and the peer's program takes no part.
//!
//! This is a WRITE between two devices that are joined in memory:
//!
//! ```
#![doc = include_str!("../examples/write.rs")]
//! ```
//!
//! Four rules cover most mistakes:
//!
//! 1. Leave a request's memory alone until it has completed.
//! 2. A success completes only if it is [signaled](SendRequest::signaled), and only polling that completion frees the
//!    places of the requests up to it.
//! 3. Post a receive before the SEND that needs it, or the sender must wait and try again.
//! 4. A request that fails ends its connection, and the others complete as flushed. [`Completion::ok`] says why.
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
#[doc(alias("rdma_cm", "librdmacm"))]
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
#[cfg(feature = "tokio")]
pub mod tokio;
mod xrc;

// A type's aliases stand here, since rustdoc drops those at its definition when it inlines a re-export.

#[doc(alias("ibv_ah_attr", "ibv_global_route"))]
pub use address::Address;
#[doc(alias("AH", "ibv_ah", "ibv_destroy_ah"))]
pub use address::AddressHandle;
#[doc(alias("ibv_comp_channel", "ibv_destroy_comp_channel"))]
pub use completion::CompletionChannel;
#[doc(alias("CQ", "ibv_cq", "ibv_destroy_cq"))]
pub use completion::CompletionQueue;
pub use config::Config;
#[doc(alias("ibv_context", "HCA", "ibv_device", "ibv_close_device"))]
pub use device::Device;
#[doc(alias = "ibv_gid_entry")]
pub use device::GidEntry;
pub use device::PathReport;
#[doc(alias = "ibv_port_attr")]
pub use device::PortStatus;
#[doc(alias = "ibv_gid_type")]
pub use device::RoceVersion;
#[doc(alias("PD", "ibv_pd", "ibv_dealloc_pd"))]
pub use domain::ProtectionDomain;
pub use error::{Error, ErrorKind, Result};
#[doc(alias = "ibv_async_event")]
pub use events::AsyncEvent;
pub use events::Source;
pub use faults::Faults;
#[doc(alias = "ibv_device_attr")]
pub use limits::Limits;
#[doc(hidden)]
pub use loss::LossSigns;
#[doc(alias("MR", "ibv_mr"))]
pub use memory::MemoryRegion;
#[doc(alias("MW", "ibv_mw", "ibv_dealloc_mw"))]
pub use memory::MemoryWindow;
#[doc(hidden)]
pub use memory::Paging;
#[doc(alias("MR", "ibv_mr"))]
pub use memory::RawRegion;
pub use private_link::PrivateLink;
#[doc(alias = "ibv_qp_attr")]
pub use queue_pair::Attributes;
#[doc(alias = "ibv_qp_cap")]
pub use queue_pair::Capacities;
#[doc(alias("QP", "ibv_qp", "ibv_destroy_qp"))]
pub use queue_pair::QueuePair;
#[doc(alias = "ibv_qp_init_attr")]
pub use queue_pair::QueuePairOptions;
#[doc(alias("ibv_qp_ex", "ibv_wr_complete"))]
pub use queue_pair::SendBatch;
#[doc(alias("WR", "WQE", "ibv_send_wr", "ibv_wr_opcode"))]
pub use queue_pair::SendRequest;
pub use queue_pair::{ConnectOptions, Data, Endpoint, FrameBuffer, FrameUse};
pub use server::Server;
#[doc(alias("SRQ", "ibv_srq", "ibv_destroy_srq"))]
pub use shared_receive::SharedReceiveQueue;
#[doc(hidden)]
pub use xrc::{XrcDomain, XrcTarget};
pub use xroce_datapath::counters::{Counters, DropReason, Drops, QueuePairCounters};
#[doc(alias("ibv_access_flags", "IBV_ACCESS_LOCAL_WRITE", "IBV_ACCESS_REMOTE_WRITE"))]
#[doc(alias("IBV_ACCESS_REMOTE_READ", "IBV_ACCESS_REMOTE_ATOMIC", "IBV_ACCESS_MW_BIND"))]
#[doc(alias = "IBV_ACCESS_ZERO_BASED")]
pub use xroce_datapath::memory::Access;
#[doc(alias("SGE", "ibv_sge"))]
pub use xroce_datapath::memory::Slice;
#[doc(alias("ibv_mw_type", "IBV_MW_TYPE_1", "IBV_MW_TYPE_2"))]
pub use xroce_datapath::memory::WindowType;
#[doc(alias("CQE", "ibv_wc"))]
pub use xroce_datapath::queue::Completion;
#[doc(alias("ibv_wc_opcode", "IBV_WC_SEND", "IBV_WC_RDMA_WRITE"))]
#[doc(alias("IBV_WC_RDMA_READ", "IBV_WC_COMP_SWAP"))]
#[doc(alias("IBV_WC_FETCH_ADD", "IBV_WC_BIND_MW", "IBV_WC_LOCAL_INV", "IBV_WC_FLUSH"))]
#[doc(alias("IBV_WC_ATOMIC_WRITE", "IBV_WC_RECV", "IBV_WC_RECV_RDMA_WITH_IMM"))]
pub use xroce_datapath::queue::CompletionKind;
#[doc(alias("ibv_event_type", "IBV_EVENT_CQ_ERR", "IBV_EVENT_QP_FATAL", "IBV_EVENT_QP_REQ_ERR"))]
#[doc(alias("IBV_EVENT_QP_ACCESS_ERR", "IBV_EVENT_COMM_EST", "IBV_EVENT_SQ_DRAINED"))]
#[doc(alias("IBV_EVENT_DEVICE_FATAL", "IBV_EVENT_PORT_ACTIVE", "IBV_EVENT_PORT_ERR"))]
#[doc(alias("IBV_EVENT_SRQ_LIMIT_REACHED", "IBV_EVENT_QP_LAST_WQE_REACHED", "IBV_EVENT_GID_CHANGE"))]
pub use xroce_datapath::queue::Event;
#[doc(alias("ibv_wc_status", "ibv_wc_status_str", "IBV_WC_SUCCESS", "IBV_WC_LOC_LEN_ERR"))]
#[doc(alias("IBV_WC_LOC_QP_OP_ERR", "IBV_WC_LOC_PROT_ERR"))]
#[doc(alias("IBV_WC_WR_FLUSH_ERR", "IBV_WC_MW_BIND_ERR"))]
#[doc(alias("IBV_WC_BAD_RESP_ERR", "IBV_WC_LOC_ACCESS_ERR", "IBV_WC_REM_INV_REQ_ERR"))]
#[doc(alias("IBV_WC_REM_ACCESS_ERR", "IBV_WC_REM_OP_ERR", "IBV_WC_RETRY_EXC_ERR"))]
#[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
pub use xroce_datapath::queue::Status;
pub use xroce_datapath::queue::WorkError;
pub use xroce_datapath::reserve::Allocator;
pub use xroce_datapath::transport::Dcqcn;
#[doc(alias("ibv_qp_state", "RTR", "RTS", "SQD"))]
#[doc(alias("SQE", "IBV_QPS_RESET", "IBV_QPS_INIT", "IBV_QPS_RTR"))]
#[doc(alias("IBV_QPS_RTS", "IBV_QPS_SQD", "IBV_QPS_SQE", "IBV_QPS_ERR"))]
pub use xroce_datapath::transport::State;
#[doc(alias = "ibv_grh")]
pub use xroce_datapath::wire::GRH_BYTES;
#[doc(alias = "ibv_gid")]
pub use xroce_datapath::wire::Gid;
#[doc(alias("ibv_mtu", "IBV_MTU_256", "IBV_MTU_512", "IBV_MTU_1024", "IBV_MTU_2048", "IBV_MTU_4096"))]
pub use xroce_datapath::wire::Mtu;
#[doc(alias("remote_addr", "rkey"))]
pub use xroce_datapath::wire::Remote;
#[doc(alias("ibv_qp_type", "RC", "UC", "UD", "IBV_QPT_RC", "IBV_QPT_UC", "IBV_QPT_UD"))]
pub use xroce_datapath::wire::Service;
pub use xroce_datapath::wire::{Psn, Qpn};
pub use xroce_share::Backend;
