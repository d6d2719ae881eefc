//! What is known of an interface at one moment.

use std::net::IpAddr;

use xroce_datapath::link::udp::Holder;
use xroce_datapath::netdev::Mac;

use crate::NetdevError;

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

/// A device at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkState {
    /// The name of the interface that frames pass through.
    pub name: String,
    /// Its index.
    pub ifindex: u32,
    /// Its MAC.
    pub mac: Mac,
    /// Its IP MTU.
    pub mtu: u32,
    /// Whether it is set up and has carrier.
    pub up: bool,
    /// False for good once it was deleted or left the namespace.
    pub exists: bool,
    /// Whether it is the loopback interface.
    pub loopback: bool,
    /// Whether a packet needs its next hop's MAC. In a tunnel it does not.
    pub has_neighbours: bool,
    /// Why AF_XDP cannot serve it, with the remedy.
    pub xdp_obstacle: Option<String>,
    /// The speed, when the driver knows it.
    pub speed_mbps: Option<u32>,
    /// Usable addresses, the primary first. A VLAN that was opened by name leads. Otherwise
    /// link-local addresses come last, a VLAN's after the device's, and IPv6 after IPv4.
    pub addresses: Vec<LocalAddress>,
    /// What no frame from the wire may have as its source: those addresses, and then the host's others
    /// that mean the same host on this link.
    pub host_addresses: Vec<IpAddr>,
}

impl LinkState {
    /// The holder of each address.
    pub fn holders(&self) -> Vec<Holder> {
        self.addresses
            .iter()
            .map(|&LocalAddress { ifindex, vlan, mac, .. }| Holder { ifindex, vlan, mac })
            .collect()
    }

    /// Says what keeps the device from carrying traffic, and the command that mends it.
    pub fn check_usable(&self) -> Result<(), NetdevError> {
        let interface = self.name.clone();
        match self {
            Self { exists: false, .. } => Err(NetdevError::Removed { interface }),
            Self { up: false, .. } => Err(NetdevError::LinkDown { interface }),
            _ if self.addresses.is_empty() => Err(NetdevError::NoAddress { interface }),
            _ => Ok(()),
        }
    }
}
