//! What the links need from the kernel: a NIC's queues and features, and the MAC of the next hop.

mod address;
pub mod netlink;
mod next_hop;
mod nic;
mod xdp_support;

pub use address::{LocalAddress, Mac, mac_text};
pub use next_hop::{NextHop, NoNeighbour};
pub use nic::{Nic, Stripping, speed_mbps};
pub use xdp_support::{XdpSupport, attached_program_id};
