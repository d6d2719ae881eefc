//! The connection manager: reliable connections by IP address and port, to xroce or any other RoCE host.
//!
//! [`Listener`] and [`connect`] take a queue pair from reset or INIT to connected, and block until then:
//!
//! ```
#![doc = include_str!("../../examples/connect.rs")]
//! ```
//!
//! They are built on [`Id`] and [`Channel`], which have the event-driven semantics of rdma_cm, for
//! programs that handle many connections on one thread or look up datagram services.
//!
//! Ports are the connection manager's own: they have nothing to do with the kernel's TCP and UDP ports.

mod binding;
pub(crate) mod blocking;
mod channel;
pub(crate) mod connection;
mod failure;
pub(crate) mod handshake;
mod id;
mod inbox;
mod mailbox;
mod network;
mod operations;
mod ports;
mod protocol;
mod service;
#[cfg(test)]
mod tests;

#[doc(alias("rdma_listen", "rdma_get_request", "rdma_accept"))]
pub use blocking::Listener;
#[doc(alias("rdma_connect", "rdma_create_ep"))]
pub use blocking::connect;
pub use blocking::connect_with;
#[doc(alias("rdma_event_channel", "rdma_create_event_channel"))]
pub use channel::Channel;
pub use connection::Connection;
pub use failure::Failure;
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub use handshake::Request;
#[doc(alias("rdma_cm_event", "rdma_cm_event_type"))]
pub use id::Event;
#[doc(alias("rdma_cm_id", "rdma_destroy_id"))]
pub use id::Id;
pub use id::Options;
pub use inbox::Key;
#[doc(alias = "RDMA_UDP_QKEY")]
pub use protocol::DATAGRAM_QKEY;
#[doc(alias = "rdma_conn_param")]
pub use protocol::Offer;
#[doc(alias = "rdma_port_space")]
pub use protocol::PortSpace;
#[doc(alias = "rdma_route")]
pub use protocol::Route;
pub use protocol::{Counters, Ece, LookupStatus, MAX_BACKLOG, RejectReason, Terms};
pub(crate) use service::Service;

use crate::Device;

/// What the device's connection manager has seen.
pub fn counters(device: &Device) -> Counters {
    device.connection_manager().with(|core, _| core.manager.counters())
}

/// Ends all of the device's connections and listeners, and waits for as long as the peers keep confirming.
/// Closing the device does this, so it is for a process that exits without closing it.
pub fn hang_up(device: &Device) {
    if !device.is_inherited() && !device.engine().are_deaths_silent() {
        device.connection_manager().hang_up();
    }
}
