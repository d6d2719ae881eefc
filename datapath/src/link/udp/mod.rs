//! RoCEv2 on UDP sockets, which need no privileges and work on any interface.
//!
//! Datagrams of one flow and size pass the kernel as a *train*, in one buffer. Runs are written into trains and read
//! from them in place. To a capture and to the switch this is one more Ethernet port: the headers of a frame that is
//! sent become the arguments of a system call, and those of one that is received are made from what the kernel tells.

mod error;
mod guard;
mod port;
mod port_users;
mod receive;
mod send;
mod socket;
mod sockets;
mod split;
mod table;
#[cfg(test)]
mod tests;

pub use self::error::UdpError;
pub use self::guard::Guard;
pub use self::port::UdpPort;
pub use self::port_users::{is_port_bound, port_holder};
pub use self::socket::Arrival;
pub use self::sockets::{UdpConfig, UdpReport, UdpSockets};
pub use self::split::Splitter;
pub use self::table::{Holder, Table};
