//! An interface's own addresses.

use std::net::IpAddr;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// A MAC as `ip` prints it.
pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// An address that a device answers to, with the interface that holds it: the device itself, a VLAN
/// above it, or the bridge or bond that it is a port of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    /// The address.
    pub ip: IpAddr,
    /// The 802.1Q tag that its frames carry.
    pub vlan: Option<u16>,
    /// The holder's index.
    pub ifindex: u32,
    /// The holder's MAC.
    pub mac: Mac,
    /// The holder's name.
    pub interface: String,
    /// The holder's IP MTU.
    pub mtu: u32,
}
