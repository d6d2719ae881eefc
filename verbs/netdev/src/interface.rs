//! An open interface, and the list of all.

use std::net::IpAddr;
use std::sync::Arc;

use xroce_datapath::netdev::speed_mbps;
use xroce_datapath::reserve::Claim;

use crate::link::open_netlink;
use crate::monitor::{Monitor, Shared};
use crate::route::{self, Route};
use crate::topology::Topology;
use crate::{LinkState, LocalAddress, Membership, Namespace, NetdevError};

/// A network interface, followed by a thread of its own that sleeps until the kernel has news.
pub struct Interface {
    shared: Arc<Shared>,
    namespace: Namespace,
    _monitor: Monitor,
}

impl Interface {
    /// Opens an interface, even one that is not [usable](LinkState::check_usable) yet.
    ///
    /// A VLAN interface stands for its parent. A port of a bridge or a bond uses its master's addresses.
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

/// Every interface in the calling thread's namespace, in order of index.
/// VLAN interfaces appear through the addresses of their parents.
pub fn interfaces() -> Result<Vec<LinkState>, NetdevError> {
    let mut netlink = open_netlink(&[])?;
    let topology = Topology::read(&mut netlink)?;
    let with_speed = |state: LinkState| LinkState { speed_mbps: speed_mbps(&netlink, &state.name), ..state };
    Ok(topology.devices().filter_map(|device| topology.state(device)).map(with_speed).collect())
}
