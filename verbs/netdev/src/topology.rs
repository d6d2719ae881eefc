//! Which interface frames pass through for a given name, and which addresses that device answers to.
//!
//! These are pure functions of one reading of the kernel's tables.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::net::IpAddr;

use xroce_datapath::netdev::netlink::Netlink;
use xroce_datapath::port::xsk::Netdev;

use crate::link::{Address, BridgeVlan, Kind, Link, is_link_local};
use crate::{LinkState, LocalAddress, NetdevError};

/// The interface or active-backup bond that frames pass through, and the VLAN above it if the user named one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub ifindex: u32,
    pub named_vlan: Option<u32>,
}

/// An interface whose addresses a device answers to, and the tag that their frames carry.
type Holder<'a> = (&'a Link, Option<u16>);

pub(crate) struct Topology {
    links: Vec<Link>,
    addresses: Vec<Address>,
    bridge_vlans: Vec<BridgeVlan>,
    is_sandboxed: bool,
}

impl Topology {
    pub fn read(netlink: &mut Netlink) -> Result<Self, NetdevError> {
        let mut links = Link::all(netlink).map_err(NetdevError::system("list the interfaces"))?;
        links.sort_by_key(|link| link.ifindex);
        let addresses = Address::all(netlink).map_err(NetdevError::system("list the addresses"))?;
        let bridge_vlans = match links.iter().any(|link| link.kind == Kind::Bridge { is_vlan_aware: true }) {
            true => BridgeVlan::all(netlink).map_err(NetdevError::system("list the bridges' VLANs"))?,
            false => Vec::new(),
        };
        Ok(Self { links, addresses, bridge_vlans, is_sandboxed: netlink.is_sandboxed() })
    }

    pub fn devices(&self) -> impl Iterator<Item = Device> {
        let devices =
            self.links.iter().filter(|link| link.parent().is_none() && self.failover_bond(link).is_none());
        devices.map(|link| Device { ifindex: link.ifindex, named_vlan: None })
    }

    /// The device that `name` stands for.
    pub fn device(&self, name: &str) -> Result<Device, NetdevError> {
        let matches =
            |link: &&Link| link.name == name || link.alternative_names.iter().any(|other| other == name);
        let Some(named) = self.links.iter().find(matches) else {
            return Err(NetdevError::NoSuchInterface {
                name: name.to_owned(),
                existing: self.names(|_| true),
            });
        };
        let parent = named.parent().and_then(|parent| self.link(parent));
        let link = parent.unwrap_or(named);
        let link = self.failover_bond(link).unwrap_or(link);
        Ok(Device { ifindex: link.ifindex, named_vlan: parent.map(|_| named.ifindex) })
    }

    /// The active-backup bond that this is a port of.
    fn failover_bond(&self, port: &Link) -> Option<&Link> {
        self.master(port).filter(|master| matches!(master.kind, Kind::ActiveBackupBond { .. }))
    }

    /// Where a device's frames pass, the active one first. A bond would hand its XDP program to its ports, whose frames
    /// cannot reach a socket that is bound to the bond.
    fn netdevs<'a>(&'a self, link: &'a Link) -> Vec<&'a Link> {
        let mut ports: Vec<_> = self.links.iter().filter(|port| port.master == Some(link.ifindex)).collect();
        match link.kind {
            Kind::ActiveBackupBond { active } if !ports.is_empty() => {
                ports.sort_by_key(|port| Some(port.ifindex) != active);
                ports
            }
            _ => vec![link],
        }
    }

    /// Says why AF_XDP would miss some of a link's traffic, or all.
    fn check_xdp(&self, link: &Link) -> Result<(), NetdevError> {
        let (interface, ports) = (link.name.clone(), self.names(|port| port.master == Some(link.ifindex)));
        match link.kind {
            _ if self.is_sandboxed => Err(NetdevError::Sandbox),
            Kind::NotEthernet => Err(NetdevError::NotEthernet { interface }),
            Kind::RoutedIpvlan => Err(NetdevError::RoutedIpvlan { interface }),
            Kind::Bridge { .. } => Err(NetdevError::Master { interface, kind: "bridge", ports }),
            Kind::ActiveBackupBond { .. } | Kind::BalancedBond if ports.is_empty() => {
                Err(NetdevError::Master { interface, kind: "bond", ports })
            }
            Kind::BalancedBond => Err(NetdevError::BalancedBond { bond: interface, port: ports[0].clone() }),
            _ => match self.master(link).filter(|master| master.kind == Kind::BalancedBond) {
                Some(bond) => Err(NetdevError::BalancedBond { bond: bond.name.clone(), port: interface }),
                None => Ok(()),
            },
        }
    }

    /// The device's state but for its speed and its queues, or `None` if it is gone.
    pub fn state(&self, device: Device) -> Option<LinkState> {
        let link = self.link(device.ifindex)?;
        let (holders, netdevs) = (self.holders(link), self.netdevs(link));
        let addresses = self.local_addresses(&holders, device.named_vlan);
        let host_addresses = self.host_addresses(&holders, &addresses);
        Some(LinkState {
            name: link.name.clone(),
            ifindex: link.ifindex,
            mac: link.mac,
            mtu: link.mtu,
            up: link.up,
            is_hardware: netdevs[0].is_hardware,
            is_retraining: netdevs[0].may_retrain && !(link.up && link.running && netdevs[0].running),
            netdevs: netdevs
                .iter()
                .map(|&&Link { ref name, ifindex, mtu, .. }| Netdev { name: name.clone(), ifindex, mtu })
                .collect(),
            receive_queues: 0,
            exists: true,
            loopback: link.kind == Kind::Loopback,
            has_neighbours: !self.is_sandboxed
                && !matches!(link.kind, Kind::NotEthernet | Kind::RoutedIpvlan),
            xdp_obstacle: self.check_xdp(link).err().map(|obstacle| obstacle.to_string()),
            speed_mbps: None,
            addresses,
            host_addresses,
        })
    }

    fn usable_addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| !address.tentative && !address.ip.is_multicast())
    }

    /// See [`LinkState::addresses`].
    fn local_addresses(&self, holders: &[Holder<'_>], named_vlan: Option<u32>) -> Vec<LocalAddress> {
        let holder = |address: &Address| holders.iter().find(|(holder, _)| holder.ifindex == address.ifindex);
        let mut held: Vec<_> =
            self.usable_addresses().filter_map(|address| Some((address, holder(address)?))).collect();
        held.sort_by_key(|&(it, (_, vlan))| {
            let is_unnamed = Some(it.ifindex) != named_vlan;
            let is_temporary = it.ip.is_ipv6() && it.is_secondary;
            (is_unnamed, it.is_link_scoped, it.is_deprecated, vlan.is_some(), it.ip.is_ipv6(), is_temporary)
        });
        let local = |(&Address { ip, is_link_scoped, .. }, &(holder, vlan)): (&Address, &Holder<'_>)| {
            let (&Link { ifindex, mac, mtu, egress_map, .. }, interface) = (holder, holder.name.clone());
            LocalAddress { ip, vlan, ifindex, mac, interface, mtu, is_link_scoped, egress_map }
        };
        held.into_iter().map(local).collect()
    }

    /// See [`LinkState::host_addresses`].
    fn host_addresses(&self, holders: &[Holder<'_>], own: &[LocalAddress]) -> Vec<IpAddr> {
        // The master of an interface that has addresses is its VRF, and each VRF is as another host.
        let shares_routes = |ifindex| {
            self.link(ifindex)
                .is_some_and(|other| holders.iter().any(|(holder, _)| holder.master == other.master))
        };
        let others = self
            .usable_addresses()
            .filter(|it| !is_link_local(it.ip) && !it.ip.is_loopback() && shares_routes(it.ifindex));
        let mut seen = HashSet::new();
        let all = own.iter().map(|own| own.ip).chain(others.map(|other| other.ip));
        all.filter(|&ip| seen.insert(ip)).collect()
    }

    /// The indexes of every interface that the device's state depends on.
    pub fn related(&self, device: Device) -> Vec<u32> {
        let Some(link) = self.link(device.ifindex) else { return vec![device.ifindex] };
        let above =
            self.stack(link).into_iter().chain(self.holders(link).into_iter().map(|(holder, _)| holder));
        above.chain(self.netdevs(link)).map(|link| link.ifindex).collect()
    }

    /// The device, and the masters above it in turn.
    fn stack<'a>(&'a self, device: &'a Link) -> Vec<&'a Link> {
        std::iter::successors(Some(device), |link| self.master(link)).take(self.links.len()).collect()
    }

    /// A port of a bridge or bond is not among its own, since untagged frames go to its master.
    fn holders<'a>(&'a self, device: &'a Link) -> Vec<Holder<'a>> {
        let stack = self.stack(device);
        let vlans = self.links.iter().filter_map(|link| match link.kind {
            Kind::Vlan { parent, id } if stack.iter().any(|below| below.ifindex == parent) => {
                Some((self.master(link).unwrap_or(link), Some(id), parent))
            }
            _ => None,
        });
        let holders = stack.last().map(|&top| (top, None, top.ifindex)).into_iter().chain(vlans);
        let on_the_wire = |(holder, tag, carrier)| match stack[..] {
            [.., port, bridge]
                if bridge.ifindex == carrier && bridge.kind == Kind::Bridge { is_vlan_aware: true } =>
            {
                Some((holder, self.vlan_on_port(bridge, port, tag)?.tag()))
            }
            _ => Some((holder, tag)),
        };
        holders.filter_map(on_the_wire).collect()
    }

    /// How a port carries a VLAN-aware bridge's own frames that have this tag, if it does.
    fn vlan_on_port(&self, bridge: &Link, port: &Link, tag: Option<u16>) -> Option<&BridgeVlan> {
        let vlans = |link: &Link| {
            let ifindex = link.ifindex;
            self.bridge_vlans.iter().filter(move |vlan| vlan.ifindex == ifindex)
        };
        let id = tag.or_else(|| Some(vlans(bridge).find(|vlan| vlan.is_default)?.id))?;
        vlans(port).find(|vlan| vlan.id == id)
    }

    /// The bridge or bond that takes `link`'s frames. A VRF is a master too, but takes none.
    fn master(&self, link: &Link) -> Option<&Link> {
        let master = self.link(link.master?)?;
        matches!(master.kind, Kind::Bridge { .. } | Kind::ActiveBackupBond { .. } | Kind::BalancedBond)
            .then_some(master)
    }

    fn link(&self, ifindex: u32) -> Option<&Link> {
        self.links.binary_search_by_key(&ifindex, |link| link.ifindex).ok().map(|at| &self.links[at])
    }

    fn names(&self, wanted: impl Fn(&Link) -> bool) -> Vec<String> {
        self.links.iter().filter(|link| wanted(link)).map(|link| link.name.clone()).collect()
    }
}
