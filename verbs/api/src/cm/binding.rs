//! Giving an [`Id`] its port, and listening there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use xroce_share::BindMode;

use super::id::{Id, Role, State};
use super::ports::{self, Reservation, Unavailable};
use super::protocol::{Binding, Refusal, Scope};
use super::service::Listener;
use super::{PortSpace, network};
use crate::{Device, Result};

pub(super) const ANYWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

impl Id {
    /// Takes a port on one address, or on all of them. Port 0 asks for a free one. A loopback address that no device
    /// has stands for all of them too, but admits only requests from the address that they are for.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let mut state = self.state.lock();
        if state.local.is_some() {
            return Err(Refusal::WrongState.explain("bind"));
        }
        state.bind(self.space, address)?;
        for (device, reservation) in state.devices.iter().zip(&state.reservations) {
            // Programs such as qperf tell their peer the port before they listen.
            reservation.keep_requests_coming();
            device.connection_manager().with(|core, now| {
                core.manager.expect_listener(now, reservation.binding.port);
                core.tied.extend(state.gid_index.map(|_| (self.key(), Arc::clone(&self.inbox))));
            });
        }
        Ok(())
    }

    /// Admits requests, of which up to `backlog` wait untaken; 0 asks for the [most](super::MAX_BACKLOG).
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: usize) -> Result<()> {
        let mut state = self.state.lock();
        if !matches!(state.role, Role::Undecided | Role::Listening(_)) || state.peer.is_some() {
            return Err(Refusal::WrongState.explain("listen"));
        }
        if state.local.is_none() {
            state.bind(self.space, ANYWHERE)?;
        }
        let address = state.local.unwrap_or(ANYWHERE);
        for reservation in &mut state.reservations {
            reservation.make_exclusive().map_err(|unavailable| unavailable.explain(address))?;
        }
        let mut binding = state.reservations[0].binding;
        if binding.scope == Scope::Any && state.options.ipv6_only {
            binding.scope = Scope::AnyIpv6;
        }
        (state.role, state.backlog) = (Role::Listening(binding), backlog);
        state.devices.iter().for_each(|device| self.listen_on(device, &state, binding));
        Ok(())
    }

    /// If this comes to listen on all devices, it hears nothing of one's removal. That calls `on_removal` instead,
    /// which must not wait for the connection manager.
    #[doc(hidden)]
    pub fn outlive_devices(&self, on_removal: fn()) {
        self.state.lock().on_removal = Some(on_removal);
    }

    /// Has an id that listens on all devices do so on one more, and let go of those whose interface is gone. Any other
    /// id stays as it is.
    #[doc(hidden)]
    pub fn add_device(&self, device: &Device) -> Result<()> {
        let mut state = self.state.lock();
        let (Role::Listening(binding), None) = (state.role, state.gid_index) else { return Ok(()) };
        if !state.devices.contains(device) {
            let explain = |unavailable: Unavailable| unavailable.explain(state.local.unwrap_or(ANYWHERE));
            let ports = &device.connection_manager().ports;
            let mut reservation = ports.reserve(binding, BindMode::Exclusive).map_err(explain)?;
            reservation.make_exclusive().map_err(explain)?;
            self.listen_on(device, &state, binding);
            state.reservations.push(reservation);
            state.devices.push(device.clone());
        }
        while let Some(index) = state.devices.iter().position(|it| it != device && it.is_removed()) {
            let (removed, _reservation) = (state.devices.remove(index), state.reservations.remove(index));
            removed.connection_manager().with(|core, now| core.stop_listening(now, binding));
        }
        Ok(())
    }

    fn listen_on(&self, device: &Device, state: &State, binding: Binding) {
        let (inbox, is_everywhere) = (Arc::clone(&self.inbox), state.gid_index.is_none());
        let listener =
            Listener { inbox, device: device.clone(), is_everywhere, on_removal: state.on_removal };
        device.connection_manager().with(|core, now| {
            if is_everywhere && state.local.is_some_and(|local| local.ip().to_canonical().is_loopback()) {
                core.manager.keep_to_this_host(binding);
            }
            core.manager.listen(now, binding, state.backlog);
            core.listeners.insert(binding, listener);
        });
    }
}

impl State {
    fn bind(&mut self, space: PortSpace, mut address: SocketAddr) -> Result<()> {
        let ip = address.ip().to_canonical();
        let (devices, gid_index, covered) = match network::find_holder(&self.devices, address) {
            Some((device, gid_index)) => (vec![device], Some(gid_index), ip),
            None if network::means_this_host(ip) && !self.devices.is_empty() => {
                let any = if ip.is_ipv4() { ANYWHERE.ip() } else { Ipv6Addr::UNSPECIFIED.into() };
                (self.devices.clone(), None, any)
            }
            None => return Err(network::not_local(&self.devices, address)),
        };
        let (taken, reservations) = self.reserve(&devices, space, (covered, address.port()).into())?;
        address.set_port(taken.port());
        (self.devices, self.local, self.gid_index, self.reservations) =
            (devices, Some(address), gid_index, reservations);
        Ok(())
    }

    /// Takes the port on all of `devices` or on none. Returns the address with the port that it got.
    pub(super) fn reserve(
        &self,
        devices: &[Device],
        space: PortSpace,
        mut address: SocketAddr,
    ) -> Result<(SocketAddr, Vec<Reservation>)> {
        let scope = self.scope(address.ip());
        let take = |port, mode| {
            let reserve = |device: &Device| {
                device.connection_manager().ports.reserve(Binding { space, scope, port }, mode)
            };
            devices.iter().map(reserve).collect::<Result<Vec<_>, _>>().map(|all| (port, all))
        };
        let is_shared = self.options.reuse_address;
        let taken = match address.port() {
            0 => ports::choose(devices[0].connection_manager().ports.spare(space), |port| {
                let alone = take(port, BindMode::Chosen)?;
                if !is_shared {
                    return Ok(alone);
                }
                // A port that is chosen is had alone, so one to share is taken anew.
                drop(alone);
                take(port, BindMode::Shared)
            }),
            port => take(port, if is_shared { BindMode::Shared } else { BindMode::Exclusive }),
        };
        let (port, reservations) = taken.map_err(|unavailable| unavailable.explain(address))?;
        address.set_port(port);
        Ok((address, reservations))
    }

    fn scope(&self, ip: IpAddr) -> Scope {
        match ip.to_canonical() {
            ip if !ip.is_unspecified() => Scope::Address(ip),
            IpAddr::V4(_) => Scope::AnyIpv4,
            IpAddr::V6(_) if self.options.ipv6_only => Scope::AnyIpv6,
            IpAddr::V6(_) => Scope::Any,
        }
    }
}
