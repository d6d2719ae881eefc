//! What can be done with an [`Id`], in the life cycle of an `rdma_cm_id`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use xroce_netdev::NetdevError;

use super::binding::ANYWHERE;
use super::id::{Event, Id, Options, Role, State};
use super::network::{self, Obstacle};
use super::protocol::{CommunicationId, Injected, Manager, Path, Refusal};
use super::service::{Owner, Resolution};
use super::{Channel, Offer, PortSpace, RejectReason, Route, Terms};
use crate::error::Explain;
use crate::faults::Fault;
use crate::{Device, QueuePair, Result};

impl Id {
    /// Sends this id's events to `channel`, those that have not been taken yet included.
    #[doc(alias = "rdma_migrate_id")]
    pub fn report_to(&self, channel: &Channel) {
        self.inbox.redirect(&channel.0);
        self.leave_backlog();
    }

    /// Has a request no longer count against its listener's backlog, while it keeps its events to itself.
    #[doc(hidden)]
    pub fn leave_backlog(&self) {
        self.if_connection(Manager::claim);
    }

    /// Changes the options.
    #[doc(alias = "rdma_set_option")]
    pub fn configure(&self, change: impl FnOnce(&mut Options)) {
        change(&mut self.state.lock().options);
    }

    /// Finds the device and source address that lead to `peer`, and waits up to `timeout` for the next
    /// hop to answer. Reports [`Event::AddressResolved`] or [`Event::AddressFailed`].
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.role != Role::Undecided {
            return Err(Refusal::WrongState.explain("resolve an address"));
        }
        let source = state.local.or(source).unwrap_or(ANYWHERE);
        let way = match network::find_way(
            &state.devices,
            (source, peer),
            state.options.traffic_class,
            state.detours,
        ) {
            Ok(way) => way,
            Err(Obstacle::Now(error)) => return Err(error),
            Err(Obstacle::NoDevice(error)) => {
                self.inbox.post(Event::AddressFailed(error));
                return Ok(());
            }
        };
        let local = SocketAddr::new(way.path.local, source.port());
        let (local, reservations) = match state.local {
            Some(_) => (local, std::mem::take(&mut state.reservations)),
            None => state.reserve(std::slice::from_ref(&way.device), self.space, local)?,
        };
        (state.local, state.peer) = (Some(local), Some((way.path.remote, peer.port()).into()));
        (state.gid_index, state.route, state.reservations) =
            (Some(way.path.gid_index), Some(way.route), reservations);
        way.device.connection_manager().with(|core, now| {
            core.tied.insert(self.key(), Arc::clone(&self.inbox));
            // The kernel gives a neighbour up within seconds, so no longer timeout could matter.
            let deadline = now + timeout.min(Duration::from_secs(3600));
            let resolution = Resolution { inbox: Arc::clone(&self.inbox), next_hop: way.next_hop, deadline };
            if !resolution.conclude(now) {
                core.resolutions.push(resolution);
            }
        });
        state.devices = vec![way.device];
        Ok(())
    }

    /// Whether one of the id's devices has the source address, or else leads to `peer`.
    #[doc(hidden)]
    pub fn has_way(&self, source: Option<SocketAddr>, peer: SocketAddr) -> bool {
        let state = self.state.lock();
        let (source, class) = (state.local.or(source).unwrap_or(ANYWHERE), state.options.traffic_class);
        network::find_holder(&state.devices, source).is_some()
            || network::find_way(&state.devices, (source, peer), class, state.detours).is_ok()
    }

    /// Settles the [`route`](Self::route), and reports [`Event::RouteResolved`].
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self) -> Result<()> {
        let mut state = self.state.lock();
        if state.role != Role::Undecided || state.route.is_none() {
            return Err(Refusal::WrongState.explain("resolve a route"));
        }
        state.role = Role::Routed;
        self.inbox.post(Event::RouteResolved);
        Ok(())
    }

    /// Asks the peer for a connection, or in the UDP port space for its queue pair. Reports
    /// [`Event::Accepted`], [`Event::Found`] or [`Event::Failed`].
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, offer: Offer) -> Result<()> {
        let mut state = self.state.lock();
        let (Role::Routed, Some(local), Some(peer), Some(gid_index), Some(route)) =
            (state.role, state.local, state.peer, state.gid_index, state.own_route())
        else {
            return Err(Refusal::WrongState.explain("connect"));
        };
        let path = Path::new(local.ip(), peer.ip(), gid_index);
        let injection = state.devices[0].adapter.injection.as_ref().filter(|_| self.space == PortSpace::Tcp);
        let strikes = |fault| injection.is_some_and(|injection| injection.strikes(fault).is_some());
        let injected =
            [(Fault::ConnectRejection, Injected::Rejection), (Fault::ConnectTimeout, Injected::Timeout)]
                .into_iter()
                .find_map(|(fault, failure)| strikes(fault).then_some(failure));
        let connection = state.devices[0].connection_manager().with(|core, now| {
            let id =
                core.manager.connect(now, self.space, path, (local.port(), peer.port()), route, offer)?;
            if let Some(failure) = injected {
                core.manager.inject(now, id, failure);
            }
            let (inbox, is_injected) = (Arc::clone(&self.inbox), injected.is_some());
            core.owners.insert(id, Owner { inbox, peer, is_injected, on_end: None });
            Ok(id)
        });
        state.role = Role::Connection(connection.map_err(|refusal: Refusal| refusal.explain("connect"))?);
        Ok(())
    }

    /// Grants a request, once the queue pair has the [`terms`](Self::terms). In the TCP port space it
    /// reports [`Event::Established`] or [`Event::Failed`].
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, offer: Offer) -> Result<()> {
        self.with_connection("accept", |manager, now, id| manager.accept(now, id, offer))
    }

    /// [`accept`](Self::accept) for a caller that will block until the outcome. The peer gets five seconds
    /// to confirm, and cannot ask for more.
    #[doc(hidden)]
    pub fn accept_in_haste(&self, offer: Offer) -> Result<()> {
        self.with_connection("accept", |manager, now, id| {
            manager.accept(now, id, offer).map(|()| manager.hurry(now, id))
        })
    }

    /// Refuses a request, or the peer's acceptance of ours.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.reject_for(RejectReason::REFUSED, private_data)
    }

    /// The same with another reason than the program's refusal.
    #[doc(hidden)]
    pub fn reject_for(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        self.with_connection("reject", |manager, _, id| manager.reject_for(id, reason, private_data))
    }

    /// Completes the connection after [`Event::Accepted`], once the queue pair has the [`terms`](Self::terms).
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        self.with_connection("establish", |manager, _, id| manager.establish(id))
    }

    /// Says that a packet has reached the accepted queue pair, which establishes the connection even if
    /// the peer's confirmation was lost. Returns whether it was not established yet.
    #[doc(alias = "rdma_notify")]
    pub fn notify_first_packet(&self) -> Result<bool> {
        self.with_connection("notify", |manager, _, id| Ok(manager.handle_first_packet(id)))
    }

    /// After [`accept`](Self::accept), has the first packet that reaches `queue_pair` do what
    /// [`notify_first_packet`](Self::notify_first_packet) does.
    pub fn watch_for_first_packet(&self, queue_pair: &QueuePair) {
        let state = self.state.lock();
        if let Role::Connection(id) = state.role {
            let service = state.devices[0].connection_manager();
            service.with(|core, now| core.watch(now, id, queue_pair.shared_state()));
        }
    }

    /// Ends the connection. Both sides get one [`Event::Disconnected`], whichever of them calls this.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.with_connection("disconnect", |manager, now, id| manager.disconnect(now, id))
    }

    /// Whether [`Event::Disconnected`] came only because the peer never answered.
    #[doc(hidden)]
    pub fn has_disconnect_timed_out(&self) -> bool {
        self.if_connection(|manager, id| manager.has_disconnect_timed_out(id)) == Some(true)
    }

    /// Reports [`Event::Joined`]. RoCE has no one to ask: attaching a queue pair is what joins the IP group.
    #[doc(alias = "rdma_join_multicast")]
    pub fn join_multicast(&self, group: IpAddr) -> Result<()> {
        if self.space != PortSpace::Udp || self.device().is_none() {
            return Err(Refusal::WrongState.explain("join a multicast group"));
        }
        if !group.is_multicast() {
            return Err(NetdevError::NotMulticast { group }.explain());
        }
        self.inbox.post(Event::Joined(group));
        Ok(())
    }

    /// Takes back the latest [`Event::Joined`] for a group, if it has not been taken.
    #[doc(hidden)]
    pub fn withdraw_join(&self, group: IpAddr) {
        self.inbox.withdraw_latest(|event| matches!(event, Event::Joined(it) if *it == group));
    }

    /// Whether it was a connection or a request that has ended.
    #[doc(hidden)]
    pub fn is_over(&self) -> bool {
        self.if_connection(|manager, id| manager.is_over(id)) == Some(true)
    }

    /// The address and port on this side, once there are any.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.state.lock().local
    }

    /// The address and port on the other side, once there are any.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.state.lock().peer
    }

    /// The device that has the local address, and that address's index in its GID table.
    pub fn device(&self) -> Option<(Device, u32)> {
        let state = self.state.lock();
        state.gid_index.map(|index| (state.devices[0].clone(), index))
    }

    /// The options as they are now.
    pub fn options(&self) -> Options {
        self.state.lock().options
    }

    /// How packets travel to the peer, once its address is resolved or its request has arrived.
    pub fn route(&self) -> Option<Route> {
        self.terms().map(|terms| terms.route).or_else(|| self.state.lock().own_route())
    }

    /// What the queue pair must be told, once the peer's request or acceptance has arrived.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn terms(&self) -> Option<Terms> {
        let mut terms = self.if_connection(|manager, id| manager.terms(id)).flatten()?;
        terms.route.ack_timeout = self.options().ack_timeout.unwrap_or(terms.route.ack_timeout);
        Some(terms)
    }

    /// Has `on_end` run when the connection ends, whether or not anyone is looking at events.
    pub(super) fn on_end(&self, on_end: Box<dyn FnOnce() + Send>) {
        let state = self.state.lock();
        if let Role::Connection(id) = state.role {
            state.devices[0].connection_manager().with(|core, _| match core.owners.get_mut(&id) {
                Some(owner) if !core.manager.is_over(id) => owner.on_end = Some(on_end),
                _ => on_end(),
            });
        }
    }

    /// Runs `action` if the id is a connection.
    fn if_connection<T>(&self, action: impl FnOnce(&mut Manager, CommunicationId) -> T) -> Option<T> {
        let state = self.state.lock();
        let Role::Connection(id) = state.role else { return None };
        Some(state.devices[0].connection_manager().with(|core, _| action(&mut core.manager, id)))
    }

    fn with_connection<T>(
        &self,
        operation: &'static str,
        action: impl FnOnce(&mut Manager, std::time::Instant, CommunicationId) -> Result<T, Refusal>,
    ) -> Result<T> {
        let state = self.state.lock();
        let Role::Connection(id) = state.role else { return Err(Refusal::WrongState.explain(operation)) };
        let service = state.devices[0].connection_manager();
        service
            .with(|core, now| action(&mut core.manager, now, id))
            .map_err(|refusal| refusal.explain(operation))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let state = self.state.lock();
        if state.devices.iter().any(Device::is_inherited) {
            return;
        }
        for service in state.devices.iter().map(Device::connection_manager) {
            // What they hold is dropped outside the lock.
            drop(service.with(|core, now| {
                core.tied.remove(&self.key());
                match state.role {
                    Role::Listening(binding) => (core.stop_listening(now, binding), None),
                    Role::Connection(id) => {
                        core.manager.release(now, id);
                        (None, core.owners.remove(&id))
                    }
                    Role::Undecided | Role::Routed => (None, None),
                }
            }));
        }
        self.inbox.clear();
    }
}

impl std::fmt::Debug for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Id")
            .field("local", &self.local_address())
            .field("peer", &self.peer_address())
            .finish()
    }
}

impl State {
    /// The route that this side would propose. Options may be set after the address is resolved.
    fn own_route(&self) -> Option<Route> {
        let Options { traffic_class, service_level, mtu, ack_timeout, .. } = self.options;
        let (device, route) = self.devices.first().zip(self.route)?;
        let traffic_class = device.adapter.class_for(traffic_class);
        let derived = || Some(device.gid(self.gid_index?).ok()?.address.priority_of(traffic_class));
        Some(Route {
            traffic_class,
            service_level: if service_level == 0 { derived().unwrap_or(0) } else { service_level & 0xf },
            mtu: route.mtu.min(mtu.unwrap_or(route.mtu)),
            ack_timeout: ack_timeout.unwrap_or(route.ack_timeout),
            ..route
        })
    }
}
