//! The AF_XDP port: a socket with four rings for each receive queue.
//!
//! [`open`] sets it all up. `receive` and `transmit` track who owns each chunk, and reach the kernel
//! only through the [`Rings`] seam, so the tests can run them against a model of a zero-copy driver.
#![cfg_attr(not(feature = "xdp"), allow(dead_code))]

#[cfg(not(feature = "xdp"))]
mod absent;
#[cfg(feature = "xdp")]
mod attachment;
#[cfg(feature = "xdp")]
mod binding;
#[cfg(feature = "xdp")]
mod cloexec;
mod config;
mod error;
mod layout;
#[cfg(test)]
mod lent_tests;
#[cfg(test)]
mod model;
#[cfg(test)]
mod nic_tests;
mod plan;
mod port;
#[cfg(feature = "xdp")]
mod queues;
mod receive;
mod rings;
#[cfg(feature = "xdp")]
mod socket;
#[cfg(test)]
mod tests;
mod transmit;
#[cfg(feature = "xdp")]
mod umem;

#[cfg(not(feature = "xdp"))]
pub use absent::{Attachment, XskPort, open, take_over};
#[cfg(feature = "xdp")]
pub use attachment::{Attachment, open, take_over};
pub use config::{BusyPoll, ProgramDescriptors, XdpMode, XskConfig, XskReport, ZeroCopy};
pub use error::XskError;
pub use plan::{Needs, Netdev, check, check_capabilities, lockable_bytes, needs};
pub use port::RingPort;
pub use rings::Rings;
#[cfg(feature = "xdp")]
pub use socket::XskPort;
