//! What is known of an interface at one moment.

use std::net::IpAddr;

use xroce_datapath::link::udp::Holder;
use xroce_datapath::netdev::Mac;
use xroce_datapath::port::xsk::Netdev;

use crate::NetdevError;

/// An address that a device answers to, with the interface that holds it: the device itself, a VLAN
/// above it, or the bridge or bond that it is a port of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    /// A unicast address that has passed duplicate address detection.
    pub ip: IpAddr,
    /// The 802.1Q tag that its frames carry.
    pub vlan: Option<u16>,
    /// The index of the interface that holds it.
    pub ifindex: u32,
    /// The holder's MAC, which is the source of its frames.
    pub mac: Mac,
    /// The holder's name, which is not escaped.
    pub interface: String,
    /// The holder's IP MTU.
    pub mtu: u32,
    /// Whether its scope ends at the link.
    pub is_link_scoped: bool,
    /// The holder's `egress-qos-map`, for the kernel's first priorities.
    pub egress_map: [u8; 8],
}

impl LocalAddress {
    /// The VLAN priority that Linux gives a traffic class: the old type-of-service bits choose a priority of the
    /// kernel's, which the VLAN maps to one in the tag.
    pub fn priority_of(&self, traffic_class: u8) -> u8 {
        let [best_effort, bulk, interactive_bulk, interactive] = [0, 2, 4, 6];
        let by_service = [best_effort, bulk, interactive, interactive_bulk];
        self.egress_map[by_service[usize::from(traffic_class >> 3 & 3)]]
    }
}

/// A device at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkState {
    /// The name of its interface, which is not escaped.
    pub name: String,
    /// The index of its interface, which survives a change of name.
    pub ifindex: u32,
    /// Where frames pass: that interface, or the ports of an active-backup bond with the active one first.
    pub netdevs: Vec<Netdev>,
    /// How many receive queues the first of those has.
    pub receive_queues: u32,
    /// Zeros on an interface that has none.
    pub mac: Mac,
    /// The IP MTU, which leaves out the Ethernet header.
    pub mtu: u32,
    /// Whether it is set up and has carrier.
    pub up: bool,
    /// Whether frames pass through a NIC.
    pub is_hardware: bool,
    /// Whether it has had carrier and does not send now, as after a restart.
    pub is_retraining: bool,
    /// False for good once it was deleted or left the namespace.
    pub exists: bool,
    /// Whether it is the loopback interface, which reaches only this host and has no owner.
    pub loopback: bool,
    /// Whether a packet needs its next hop's MAC. In a tunnel it does not.
    pub has_neighbours: bool,
    /// Why AF_XDP cannot serve it, with the remedy.
    pub xdp_obstacle: Option<String>,
    /// The speed, when the driver knows it.
    pub speed_mbps: Option<u32>,
    /// Usable addresses, the primary first. A VLAN that was opened by name leads. Otherwise those of link scope come
    /// last, deprecated ones before them, a VLAN's after the device's, IPv6 after IPv4, and temporary after lasting.
    pub addresses: Vec<LocalAddress>,
    /// What no frame from the wire may have as its source: those addresses, and then the host's others
    /// that mean the same host on this link.
    pub host_addresses: Vec<IpAddr>,
}

impl LinkState {
    /// Where frames pass now.
    pub fn netdev(&self) -> &Netdev {
        &self.netdevs[0]
    }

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
