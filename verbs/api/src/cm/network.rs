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
}

/// The device that has `address`, and its GID index there.
pub(super) fn find_holder(devices: &[Device], address: SocketAddr) -> Option<(Device, u32)> {
    let holds = |entry: &GidEntry| entry.gid.ip() == address.ip().to_canonical() && in_scope(entry, address);
    devices.iter().find_map(|device| Some((device.clone(), find_entry(device, holds)?.index)))
}

pub(super) fn not_local(devices: &[Device], ip: IpAddr) -> Error {
    let entries = devices.iter().flat_map(Device::gids);
    let mut own: Vec<_> =
        entries.filter(|it| it.version == RoceVersion::V2).map(|it| it.gid.to_string()).collect();
    own.dedup();
    let message =
        format!("{ip} is not an address of an RDMA device; use the wildcard or one of {}", own.join(", "));
    Error::new(ErrorKind::AddressNotAvailable, message)
}

/// The device that has either address, or else the first from which the kernel has a route to `peer`.
pub(super) fn find_way(devices: &[Device], source: SocketAddr, peer: SocketAddr, class: u8) -> Result<Way> {
    let way_through = |device: &Device, source, peer| way_through(device, source, peer, class);
    if let Some((device, gid_index)) = find_holder(devices, source) {
        return way_through(&device, Some(device.gid(gid_index)?), peer);
    }
    if !means_this_host(source.ip()) {
        return Err(not_local(devices, source.ip()));
    }
    if let Some((device, gid_index)) = find_holder(devices, peer) {
        return way_through(&device, Some(device.gid(gid_index)?), peer);
    }
    let mut first_error = None;
    for device in devices {
        // Only the scope says which link a link-local address is on.
        let source = find_entry(device, |entry| {
            scope(peer) == Some(entry.interface_index()) && is_link_local(entry.gid.ip())
        });
        if scope(peer).is_none() || source.is_some() {
            match way_through(device, source, peer) {
                Ok(way) => return Ok(way),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
    }
    let no_device =
        || Error::new(ErrorKind::NoDevice, format!("no RDMA device leads to {peer}; open one on its link"));
    Err(first_error.unwrap_or_else(no_device))
}

fn way_through(device: &Device, source: Option<GidEntry>, peer: SocketAddr, class: u8) -> Result<Way> {
    let mut remote = peer.ip().to_canonical();
    if means_this_host(remote) {
        let same_family = |entry: &GidEntry| entry.gid.ip().is_ipv4() == remote.is_ipv4();
        remote =
            source.clone().or_else(|| find_entry(device, same_family)).map_or(remote, |entry| entry.gid.ip());
    }
    let adapter = &device.adapter;
    let flow = Flow {
        traffic_class: adapter.class_for(class),
        source_port: FIRST_SOURCE_PORT,
        destination_port: adapter.config.udp_port,
    };
    let found = adapter.link.route(source.as_ref().map(|entry| &entry.address), remote, flow)?;
    device.adapter.port.check_source(&found.source)?;
    let sends = |entry: &GidEntry| {
        (entry.address.ip, entry.address.ifindex) == (found.source.ip, found.source.ifindex)
    };
    let entry =
        find_entry(device, sends).ok_or_else(|| not_local(std::slice::from_ref(device), found.source.ip))?;
    let route = Route {
        mtu: adapter.port.largest_mtu_by(&found),
        flow_label: xroce_datapath::random().u32(1..1 << 20),
        traffic_class: 0,
        hop_limit: found.hop_limit,
        service_level: 0,
        ack_timeout: ACK_TIMEOUT,
    };
    let path = Path::new(found.source.ip, remote, entry.index);
    Ok(Way { device: device.clone(), path, route, next_hop: found.next_hop })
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
