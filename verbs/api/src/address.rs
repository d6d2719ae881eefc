//! Addresses, and turning one into the path that packets take.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use xroce_datapath::netdev::NextHop;
use xroce_datapath::path::{Audience, Path};
use xroce_datapath::reserve::Claim;
use xroce_datapath::wire::{Addressing, Envelope, FIRST_SOURCE_PORT, Framing, GRH_BYTES, Gid, Mtu, Vlan};
use xroce_netdev::{Flow, Route, is_link_local};

use crate::device::{Adapter, QuotaGuard};
use crate::error::Explain;
use crate::limits::Resource;
use crate::{Error, GidEntry, ProtectionDomain, Result, RoceVersion};

const NEXT_HEADER_UDP: u8 = 17;

/// Where packets go, and how they are marked. The hop limit is the route's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The peer, or a multicast group.
    #[doc(alias = "dgid")]
    pub destination: Gid,
    /// The entry of the GID table to send from. Without one, the kernel's route chooses.
    #[doc(alias = "sgid_index")]
    pub source_index: Option<u32>,
    /// The IP traffic class, with the DSCP in its upper six bits. Zero is the
    /// [device's](crate::Config::traffic_class).
    pub traffic_class: u8,
    /// The IPv6 flow label. If it is not zero, it also chooses the UDP source port.
    pub flow_label: u32,
    /// The priority in the VLAN tag, by its low three bits. Zero is what the VLAN's `egress-qos-map` gives the class.
    #[doc(alias = "SL")]
    pub service_level: u8,
    /// The most that is sent there, in Mb/s of whole frames. Zero is no limit.
    pub static_rate_mbps: u32,
}

impl Address {
    /// The peer with this IP address or GID, by the kernel's route and with no special marks.
    pub fn new(destination: impl Into<Gid>) -> Self {
        Self {
            destination: destination.into(),
            source_index: None,
            traffic_class: 0,
            flow_label: 0,
            service_level: 0,
            static_rate_mbps: 0,
        }
    }
}

/// A resolved address, and the route that it takes.
pub(crate) struct Resolved {
    pub path: Path,
    pub route: Route,
}

impl Resolved {
    /// Waits until the next hop's MAC is known.
    pub fn wait(self) -> Result<Self> {
        Claim::check().map_err(Explain::explain)?;
        self.path.next_hop.wait(NextHop::PATIENCE).map_err(Explain::explain)?;
        Ok(self)
    }
}

impl Adapter {
    /// Finds the route, without waiting for the next hop. Flows with different `flow` numbers get
    /// different source ports, so that switches and receive queues spread them.
    pub(crate) fn resolve(&self, address: &Address, flow: u32) -> Result<Resolved> {
        let destination = address.destination.ip();
        if destination.is_unspecified() {
            return Err(Error::invalid(
                "the peer's GID is all zeros; RoCE needs a GRH with the peer's GID in it",
            ));
        }
        let entry = address.source_index.map(|index| self.port.gid(index)).transpose();
        let entry = entry.map_err(|error| error.with_errno(libc::ENODATA))?;
        if let Some(entry) = entry.as_ref().filter(|entry| entry.gid.ip().is_ipv4() != destination.is_ipv4())
        {
            return Err(self.mixed_families(entry, destination));
        }
        let entropy = match address.flow_label & 0xf_ffff {
            0 => flow.wrapping_mul(0x9e37_79b9) >> 18,
            // The fold that Linux uses, so that both directions of a connection agree.
            label => label & 0x3fff ^ label >> 14,
        };
        let flow = Flow {
            // The low bits are ECN's, which are not the application's to set.
            traffic_class: self.class_for(address.traffic_class) & !3,
            source_port: FIRST_SOURCE_PORT | entropy as u16,
            destination_port: self.config.udp_port,
        };
        let route = self.link.route(entry.as_ref().map(|entry| &entry.address), destination, flow)?;
        self.port.check_source(&route.source)?;
        let framing = match entry.map(|entry| entry.version) {
            Some(RoceVersion::V1) if !route.local && route.next_hop.ip() != destination => {
                return Err(Error::invalid(format!(
                    "{destination} is behind a router, which RoCEv1 cannot cross; use a RoCEv2 GID index"
                )));
            }
            Some(RoceVersion::V1) => Framing::Grh,
            _ if destination.is_ipv4() => Framing::Ipv4,
            _ => Framing::Ipv6,
        };
        let priority = Some(address.service_level & 7).filter(|_| address.service_level != 0);
        let priority = priority.unwrap_or_else(|| route.source.priority_of(flow.traffic_class));
        let envelope = Envelope::new(Addressing {
            framing,
            source_mac: route.source.mac,
            vlan: route.source.vlan.map(|id| Vlan { id, priority }),
            source: route.source.ip.into(),
            destination: address.destination,
            traffic_class: flow.traffic_class,
            flow_label: address.flow_label,
            hop_limit: route.hop_limit,
            source_port: flow.source_port,
            destination_port: flow.destination_port,
        });
        let path = Path {
            envelope,
            next_hop: Arc::clone(&route.next_hop),
            local: route.local,
            static_rate_kbps: address.static_rate_mbps.saturating_mul(1000),
            interface: route.source.interface.clone(),
            audience: Audience::default(),
        };
        Ok(Resolved { path, route })
    }

    /// The traffic class of whatever asks for this one.
    pub(crate) fn class_for(&self, asked: u8) -> u8 {
        if asked == 0 { self.config.traffic_class } else { asked }
    }

    fn mixed_families(&self, ours: &GidEntry, destination: IpAddr) -> Error {
        let gids = self.port.gids();
        let mut suitable = gids.iter().filter(|entry| {
            entry.version == ours.version && entry.gid.ip().is_ipv4() == destination.is_ipv4()
        });
        let best = suitable
            .clone()
            .find(|entry| is_link_local(entry.gid.ip()) == is_link_local(destination))
            .or(suitable.next());
        let (theirs, wanted) = if destination.is_ipv4() { ("IPv4", "IPv6") } else { ("IPv6", "IPv4") };
        let here = best
            .map_or(format!("add an {theirs} address here"), |entry| format!("use GID index {entry} here"));
        let hint = if destination.is_ipv6() { " (index 1 on rxe)" } else { "" };
        Error::invalid(format!(
            "GID index {ours} is {wanted} and the peer's GID {destination} is {theirs}; {here}, or have the peer use its {wanted} GID{hint}"
        ))
    }
}

/// A resolved [`Address`], which a UD queue pair [sends datagrams to](crate::SendRequest::to).
pub struct AddressHandle {
    pub(crate) path: Arc<Path>,
    pub(crate) domain: ProtectionDomain,
    _quota: QuotaGuard,
}

impl ProtectionDomain {
    /// Resolves an address, waiting for the next hop to answer.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        let adapter = &self.device().adapter;
        let quota = adapter.quotas.take(self.charge(Resource::AddressHandle))?;
        let path = Arc::new(adapter.resolve(address, quota.serial as u32)?.wait()?.path);
        Ok(AddressHandle { path, domain: self.clone(), _quota: quota })
    }

    /// The same without waiting. Nothing should be sent to it before `path.next_hop` has a MAC. Also the
    /// largest MTU on the way.
    pub(crate) fn create_unresolved_address_handle(&self, address: &Address) -> Result<(AddressHandle, Mtu)> {
        let adapter = &self.device().adapter;
        let Resolved { path, route } = adapter.resolve(address, 1)?;
        let handle = AddressHandle {
            path: Arc::new(path),
            domain: self.clone(),
            _quota: adapter.quotas.take(Resource::Internal)?,
        };
        Ok((handle, adapter.port.largest_mtu_by(&route)))
    }
}

impl crate::Device {
    /// The way back to the sender of a datagram, from the first 40 bytes of its receive buffer.
    #[doc(alias("ibv_init_ah_from_wc", "ibv_create_ah_from_wc"))]
    pub fn reply_address(&self, grh: &[u8; GRH_BYTES]) -> Result<Address> {
        let field = |at: usize| Gid::new(std::array::from_fn(|index| grh[at + index]));
        let ipv4 =
            |at: usize| Gid::from(IpAddr::V4(Ipv4Addr::new(grh[at], grh[at + 1], grh[at + 2], grh[at + 3])));
        let class_and_flow = u32::from_be_bytes([grh[0], grh[1], grh[2], grh[3]]);
        let (sender, receiver, traffic_class, flow_label, version) = match (grh[0] >> 4, grh[20] >> 4) {
            (6, _) => {
                let version = if grh[6] == NEXT_HEADER_UDP { RoceVersion::V2 } else { RoceVersion::V1 };
                (field(8), field(24), (class_and_flow >> 20) as u8, class_and_flow & 0xf_ffff, version)
            }
            (_, 4) => (ipv4(32), ipv4(36), grh[21], 0, RoceVersion::V2),
            _ => {
                return Err(Error::invalid(
                    "these 40 bytes hold no IP header; pass the start of a datagram's receive buffer",
                ));
            }
        };
        // A datagram to a group names no address of ours, so the route chooses one.
        let entry = self.gids().into_iter().find(|entry| entry.gid == receiver && entry.version == version);
        Ok(Address {
            source_index: entry.map(|entry| entry.index),
            traffic_class,
            flow_label,
            ..Address::new(sender)
        })
    }
}

impl std::fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AddressHandle").field(&self.path).finish()
    }
}
