//! An open interface, and the list of all.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::reserve::Claim;

use crate::link::open_netlink;
use crate::lookup::Question;
use crate::monitor::{Monitor, Shared, state_of};
use crate::namespace::Namespace;
use crate::route::{self, Route};
use crate::topology::Topology;
use crate::{Flow, LinkState, LocalAddress, Membership, NetdevError};

/// How long a link may take to come back. Copper negotiates for up to five seconds, and fast optics for longer.
const RETRAINING_TIME: Duration = Duration::from_secs(15);
/// For one that was down before. An earlier program may have restarted it, or its cable may be out.
const DOUBTFUL_TIME: Duration = Duration::from_secs(5);

/// A network interface, followed by a thread of its own that sleeps until the kernel has news.
pub struct Interface {
    shared: Arc<Shared>,
    namespace: Namespace,
    _monitor: Monitor,
}

impl Interface {
    /// Opens an interface, even one that is not [usable](LinkState::check_usable) yet.
    ///
    /// A VLAN interface stands for its parent. A port of an active-backup bond stands for the bond, and a port of a
    /// bridge uses the bridge's addresses.
    pub fn open(name: &str) -> Result<Self, NetdevError> {
        Claim::check().map_err(NetdevError::system("read the interfaces"))?;
        let namespace = Namespace::current()?;
        let (shared, monitor) = Monitor::start(name)?;
        Ok(Self { shared, namespace, _monitor: monitor })
    }

    /// As the monitor thread last read it.
    pub fn state(&self) -> LinkState {
        self.shared.state.lock().clone()
    }

    /// Waits for a link that may be restarting, as attaching XDP makes many do.
    pub fn await_link(&self, was_up: bool) {
        let deadline = Instant::now() + if was_up { RETRAINING_TIME } else { DOUBTFUL_TIME };
        if !self.shared.state.lock().is_hardware {
            return;
        }
        // The monitor may not have heard yet that it went, or that it has returned.
        let is_unsettled = || {
            let fresh =
                self.shared.read(&mut self.shared.kernel.lock().netlink).ok().and_then(|(state, _)| state);
            fresh.is_some_and(|fresh| fresh.is_retraining || fresh.up != self.state().up)
        };
        while is_unsettled() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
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
        route::find(&self.shared, &state, source, destination.to_canonical(), Flow::default())
    }

    /// Like [`route`](Self::route) for one flow, and exact where several VLANs hold one address, as they do the
    /// link-local one.
    pub fn route_from(
        &self,
        source: Option<&LocalAddress>,
        destination: IpAddr,
        flow: Flow,
    ) -> Result<Route, NetdevError> {
        let state = self.state();
        let current = |source: &LocalAddress| {
            let current =
                state.addresses.iter().find(|own| (own.ip, own.ifindex) == (source.ip, source.ifindex));
            current.ok_or_else(|| route::foreign_source(&state, source.ip))
        };
        route::find(&self.shared, &state, source.map(current).transpose()?, destination.to_canonical(), flow)
    }

    /// The interface, of all the host's, that the routing table names for `destination`. It names none for a
    /// link-local one.
    pub fn kernels_choice(&self, destination: IpAddr, flow: Flow) -> Option<u32> {
        let netlink = &mut self.shared.kernel.lock().netlink;
        let question = Question { source: None, destination: destination.to_canonical(), flow };
        (!netlink.is_sandboxed()).then(|| question.ask(netlink)).flatten().map(|answer| answer.ifindex)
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
/// VLAN interfaces appear through the addresses of their parents, and an active-backup bond stands for its ports.
pub fn interfaces() -> Result<Vec<LinkState>, NetdevError> {
    let mut netlink = open_netlink(&[])?;
    let topology = Topology::read(&mut netlink)?;
    Ok(topology.devices().filter_map(|device| state_of(&topology, device, &netlink)).collect())
}
