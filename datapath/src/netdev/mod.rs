//! Addresses, routes, neighbours and link state: the kernel's, read over netlink and kept current.
//!
//! An [`Interface`] belongs to the network namespace of the thread that opened it, whichever thread
//! uses it later. Nothing here reads `/sys/class/net`, which shows the namespace of whoever mounted it.

pub mod echo;
mod error;
mod link;
mod monitor;
mod multicast;
mod namespace;
mod neighbour;
mod netlink;
mod next_hop;
mod nic;
mod route;
mod sys;
mod topology;
pub mod veth;
mod xdp_support;

use std::net::IpAddr;
use std::sync::Arc;

pub use error::NetdevError;
pub use link::is_link_local;
use monitor::{Monitor, Shared};
pub use multicast::Membership;
pub use namespace::Namespace;
use netlink::Netlink;
pub use next_hop::NextHop;
pub use nic::{Nic, Stripping};
pub use route::Route;
use topology::Topology;
pub use xdp_support::XdpSupport;

use crate::reserve::Claim;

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

/// A network interface, followed by a thread of its own that sleeps until the kernel has news.
pub struct Interface {
    shared: Arc<Shared>,
    namespace: Namespace,
    _monitor: Monitor,
}

impl Interface {
    /// Opens an interface, even one that is not [usable](LinkState::check_usable) yet.
    ///
    /// A VLAN interface stands for its parent. A port of a bridge, or the active port of an
    /// active-backup bond, uses its master's addresses; the master is refused with the port's name.
    pub fn open(name: &str) -> Result<Self, NetdevError> {
        Claim::check().map_err(NetdevError::system("read the interfaces"))?;
        let namespace = Namespace::current()?;
        let (shared, monitor) = Monitor::start(name)?;
        Ok(Self { shared, namespace, _monitor: monitor })
    }

    /// The latest state.
    pub fn state(&self) -> LinkState {
        self.shared.state.lock().clone()
    }

    /// Has the monitor thread call `on_change` after each change from now on. To miss none, call this
    /// before [`state`](Self::state). Neighbours are not resolved while `on_change` runs.
    pub fn watch(&self, on_change: Box<dyn Fn(&LinkState) + Send + Sync>) {
        self.shared.watchers.lock().push(on_change.into());
    }

    /// How frames reach `destination`, from `source` or else from the address that the kernel would
    /// choose. It starts resolving the next hop, and does not wait for it.
    pub fn route(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<Route, NetdevError> {
        let state = self.state();
        let source = source.map(|ip| route::own_address(&state, ip.to_canonical())).transpose()?;
        route::find(&self.shared, &state, source, destination.to_canonical())
    }

    /// Like [`route`](Self::route), but exact where several VLANs hold one address, as they do the
    /// link-local one.
    pub fn route_from(&self, source: &LocalAddress, destination: IpAddr) -> Result<Route, NetdevError> {
        let state = self.state();
        let current = state.addresses.iter().find(|own| (own.ip, own.ifindex) == (source.ip, source.ifindex));
        let source = current.ok_or_else(|| route::foreign_source(&state, source.ip))?;
        route::find(&self.shared, &state, Some(source), destination.to_canonical())
    }

    /// Joins an IP multicast group on the interface that holds `source`, so that the NIC's filter and
    /// snooping switches let it through.
    pub fn join_multicast(&self, group: IpAddr, source: &LocalAddress) -> Result<Membership, NetdevError> {
        Membership::join(&self.namespace, group.to_canonical(), source)
    }
}

impl std::fmt::Debug for Interface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Interface").field(&self.state()).finish()
    }
}

/// Every Ethernet and loopback interface in the calling thread's namespace, in order of index.
/// VLAN interfaces appear through the addresses of their parents.
pub fn interfaces() -> Result<Vec<LinkState>, NetdevError> {
    let mut netlink = Netlink::open()?;
    let topology = Topology::read(&mut netlink)?;
    let with_speed =
        |state: LinkState| LinkState { speed_mbps: nic::speed_mbps(&netlink, &state.name), ..state };
    Ok(topology.devices().filter_map(|device| topology.state(device)).map(with_speed).collect())
}
