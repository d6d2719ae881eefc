//! What the links need from the kernel: a NIC's queues and features, and the MAC of the next hop.

pub mod drivers;
mod ethtool;
pub mod netlink;
mod next_hop;
mod nic;
mod xdp_support;

pub use next_hop::{Mac, NextHop, NoNeighbour, mac_text};
pub use nic::{Channels, Nic, PortRule, Stripping, receive_queues, speed_mbps};
pub use xdp_support::{AttachedProgram, XdpSupport, attached_program};
