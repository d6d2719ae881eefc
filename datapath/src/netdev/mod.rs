//! What the links need from the kernel: a NIC's queues and features, and the MAC of the next hop.

pub mod netlink;
mod next_hop;
mod nic;
mod xdp_support;

pub use next_hop::{Mac, NextHop, NoNeighbour, mac_text};
pub use nic::{Nic, Stripping, speed_mbps};
pub use xdp_support::{XdpSupport, attached_program_id};
