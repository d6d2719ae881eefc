//! The AF_XDP port: one UMEM for the device, and a socket with four rings for each receive queue.
//!
//! [`open`] sets it all up. `receive` and `transmit` track who owns each chunk, and reach the kernel
//! only through the [`Rings`] seam, so the tests can run them against a model of a zero-copy driver.

mod attachment;
mod binding;
mod cloexec;
mod config;
mod error;
mod layout;
#[cfg(test)]
mod lent_tests;
#[cfg(test)]
mod model;
mod pool;
mod port;
mod receive;
mod rings;
mod socket;
#[cfg(test)]
mod tests;
mod transmit;
mod umem;

pub use attachment::{Attachment, Needs, ProgramDescriptors, check_capabilities, needs, open, take_over};
pub use config::{BusyPoll, XskConfig, XskReport, ZeroCopy};
pub use error::XskError;
pub use pool::{FramePool, Handover, Lease, LentFrame, Posted};
pub use port::RingPort;
pub use rings::Rings;
pub use xroce_xdp::Mode as XdpMode;

/// One queue of a network interface. A forked child may drop its copy, and must not use it.
pub type XskPort = RingPort<socket::Socket>;
