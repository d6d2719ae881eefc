//! Which device and which of its addresses serve a socket address.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xroce_datapath::netdev::NextHop;
use xroce_datapath::wire::FIRST_SOURCE_PORT;
use xroce_netdev::{Flow, is_link_local};

use super::Route;
use super::protocol::Path;
use crate::{Device, Error, ErrorKind, GidEntry, Result, RoceVersion};

/// 537 ms, as Linux has it. Lost packets are usually noticed sooner, by other means.
const ACK_TIMEOUT: u8 = 17;

pub(super) struct Way {
    pub device: Device,
    pub path: Path,
    pub route: Route,
    pub next_hop: Arc<NextHop>,
    ifindex: u32,
}

/// The device that has `address`, and its GID index there.
pub(super) fn find_holder(devices: &[Device], address: SocketAddr) -> Option<(Device, u32)> {
    let holds = |entry: &GidEntry| entry.gid.ip() == address.ip().to_canonical() && in_scope(entry, address);
    devices.iter().find_map(|device| Some((device.clone(), find_entry(device, holds)?.index)))
}

pub(super) fn not_local(devices: &[Device], address: SocketAddr) -> Error {
    let ip = address.ip().to_canonical();
    if ip.is_ipv6() && is_link_local(ip) && scope(address).is_none() {
        return Error::invalid(format!(
            "{ip} is link-local, and names no interface; give it a scope, as in {ip}%eth0"
        ));
    }
    let entries = devices.iter().flat_map(Device::gids);
    let mut own: Vec<_> = entries.map(|it| it.gid.to_string()).collect();
    own.sort();
    own.dedup();
    let message =
        format!("{ip} is not an address of an RDMA device; use the wildcard or one of {}", own.join(", "));
    let error = Error::new(ErrorKind::AddressNotAvailable, message);
    let is_hosts = scope(address).is_some()
        || devices.iter().any(|device| device.adapter.link.state().host_addresses.contains(&ip));
    if is_hosts { error.with_errno(libc::ENODEV) } else { error }
}

/// Why an address leads nowhere.
pub(super) enum Obstacle {
    /// The call fails.
    Now(Error),
    /// The host has a route, by an interface that is no device's. Linux tells of that by an event.
    NoDevice(Error),
}

/// Which routes a device may take, beside the one that the routing table names.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Detours {
    /// Those without a gateway, since several interfaces may be on one subnet.
    #[default]
    OnLink,
    /// Any, since the caller has chosen the device.
    Any,
}

/// The device that has either address, or else the one that the routing table names for `peer`.
pub(super) fn find_way(
    devices: &[Device],
    (source, peer): (SocketAddr, SocketAddr),
    class: u8,
    detours: Detours,
) -> Result<Way, Obstacle> {
    let own = find_holder(devices, source);
    if own.is_none() && !means_this_host(source.ip()) {
        return Err(Obstacle::Now(not_local(devices, source)));
    }
    if let Some((device, gid_index)) = own.or_else(|| find_holder(devices, peer)) {
        let way = device.gid(gid_index).and_then(|source| way_through(&device, Some(source), peer, class));
        return way.map_err(Obstacle::Now);
    }
    let through = |device| {
        // Only the scope says which link a link-local address is on.
        let source = find_entry(device, |entry| {
            scope(peer) == Some(entry.interface_index()) && is_link_local(entry.gid.ip())
        });
        (scope(peer).is_none() || source.is_some()).then(|| way_through(device, source, peer, class))
    };
    let (mut ways, mut errors) = (Vec::new(), Vec::new());
    devices
        .iter()
        .filter_map(through)
        .for_each(|way| way.map(|it| ways.push(it)).unwrap_or_else(|it| errors.push(it)));
    let named =
        devices.first().and_then(|device| device.adapter.link.kernels_choice(peer.ip(), flow(device, class)));
    let may_detour =
        |way: &Way| named.is_none() || detours == Detours::Any || way.next_hop.ip() == way.path.remote;
    let best =
        ways.iter().position(|way| Some(way.ifindex) == named).or_else(|| ways.iter().position(may_detour));
    best.map(|best| ways.swap_remove(best)).ok_or_else(|| {
        let message = format!(
            "the route to {} leaves by an interface that has no RDMA device; open one there, add a route, or bind to a \
             device's address first",
            peer.ip()
        );
        let error = errors.into_iter().next().unwrap_or_else(|| Error::new(ErrorKind::NoDevice, message));
        if named.is_some() { Obstacle::NoDevice(error.with_errno(libc::ENODEV)) } else { Obstacle::Now(error) }
    })
}

fn flow(Device { adapter, .. }: &Device, class: u8) -> Flow {
    let (traffic_class, destination_port) = (adapter.class_for(class), adapter.config.udp_port);
    Flow { traffic_class, source_port: FIRST_SOURCE_PORT, destination_port }
}

fn way_through(device: &Device, source: Option<GidEntry>, peer: SocketAddr, class: u8) -> Result<Way> {
    let mut remote = peer.ip().to_canonical();
    if means_this_host(remote) {
        let same_family = |entry: &GidEntry| entry.gid.ip().is_ipv4() == remote.is_ipv4();
        remote =
            source.clone().or_else(|| find_entry(device, same_family)).map_or(remote, |entry| entry.gid.ip());
    }
    let adapter = &device.adapter;
    let found =
        adapter.link.route(source.as_ref().map(|entry| &entry.address), remote, flow(device, class))?;
    device.adapter.port.check_source(&found.source)?;
    let sends = |entry: &GidEntry| {
        (entry.address.ip, entry.address.ifindex) == (found.source.ip, found.source.ifindex)
    };
    let entry = find_entry(device, sends)
        .ok_or_else(|| not_local(std::slice::from_ref(device), (found.source.ip, 0).into()))?;
    let route = Route {
        mtu: adapter.port.largest_mtu_by(&found),
        flow_label: xroce_datapath::random().u32(1..1 << 20),
        traffic_class: 0,
        hop_limit: found.hop_limit,
        service_level: 0,
        ack_timeout: ACK_TIMEOUT,
    };
    let path = Path::new(found.source.ip, remote, entry.index);
    Ok(Way { device: device.clone(), path, route, next_hop: found.next_hop, ifindex: found.source.ifindex })
}

pub(super) fn means_this_host(ip: IpAddr) -> bool {
    ip.to_canonical().is_unspecified() || ip.to_canonical().is_loopback()
}

fn find_entry(device: &Device, suits: impl Fn(&GidEntry) -> bool) -> Option<GidEntry> {
    device.gids().into_iter().find(|entry| entry.version == RoceVersion::V2 && suits(entry))
}

fn in_scope(entry: &GidEntry, address: SocketAddr) -> bool {
    scope(address).is_none_or(|interface| interface == entry.interface_index())
}

/// The interface that a link-local address names.
fn scope(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(v6) if is_link_local(address.ip()) && v6.scope_id() != 0 => Some(v6.scope_id()),
        _ => None,
    }
}
