//! Which interface frames pass through for a given name, and which addresses that device answers to.
//!
//! These are pure functions of one reading of the kernel's tables.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use xroce_datapath::netdev::netlink::Netlink;

use crate::link::{Address, Kind, Link, is_link_local};
use crate::{LinkState, LocalAddress, NetdevError};

/// The interface that frames pass through, and the VLAN above it if the user named one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub ifindex: u32,
    pub named_vlan: Option<u32>,
}

pub(crate) struct Topology {
    links: Vec<Link>,
    addresses: Vec<Address>,
    is_sandboxed: bool,
}

impl Topology {
    pub fn read(netlink: &mut Netlink) -> Result<Self, NetdevError> {
        let mut links = Link::all(netlink).map_err(NetdevError::system("list the interfaces"))?;
        links.sort_by_key(|link| link.ifindex);
        let addresses = Address::all(netlink).map_err(NetdevError::system("list the addresses"))?;
        Ok(Self { links, addresses, is_sandboxed: netlink.is_sandboxed() })
    }

    pub fn devices(&self) -> impl Iterator<Item = Device> {
        let devices = self.links.iter().filter(|link| link.parent().is_none());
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
        Ok(Device { ifindex: link.ifindex, named_vlan: parent.map(|_| named.ifindex) })
    }

    /// Says why AF_XDP would miss some of a link's traffic, or all.
    fn check_xdp(&self, link: &Link) -> Result<(), NetdevError> {
        match link.kind {
            _ if self.is_sandboxed => Err(NetdevError::Sandbox),
            Kind::NotEthernet => Err(NetdevError::NotEthernet { interface: link.name.clone() }),
            Kind::RoutedIpvlan => Err(NetdevError::RoutedIpvlan { interface: link.name.clone() }),
            _ => self.refuse_master(link).and_then(|()| self.refuse_partial_port(link)),
        }
    }

    /// A bond hands its XDP program to its ports, whose frames cannot reach a socket bound to the
    /// bond, and a bridge has no native XDP at all.
    fn refuse_master(&self, link: &Link) -> Result<(), NetdevError> {
        let ports = || self.names(|port| port.master == Some(link.ifindex));
        let (kind, ports) = match link.kind {
            Kind::Bridge => ("bridge", ports()),
            Kind::ActiveBackupBond { active: Some(active) } => {
                ("bond", self.names(|port| port.ifindex == active))
            }
            Kind::ActiveBackupBond { active: None } => ("bond", ports()),
            Kind::BalancedBond => match ports().into_iter().next() {
                Some(port) => return Err(NetdevError::BalancedBond { bond: link.name.clone(), port }),
                None => ("bond", Vec::new()),
            },
            _ => return Ok(()),
        };
        Err(NetdevError::Master { interface: link.name.clone(), kind, ports })
    }

    /// Refuses a port that only some of its bond's frames arrive on, or none.
    fn refuse_partial_port(&self, port: &Link) -> Result<(), NetdevError> {
        let Some(master) = self.master(port) else { return Ok(()) };
        let (interface, bond) = (port.name.clone(), master.name.clone());
        match master.kind {
            Kind::BalancedBond => Err(NetdevError::BalancedBond { bond, port: interface }),
            Kind::ActiveBackupBond { active: Some(active) } if active != port.ifindex => {
                let active = self.names(|link| link.ifindex == active).concat();
                Err(NetdevError::StandbyPort { interface, bond, active })
            }
            _ => Ok(()),
        }
    }

    /// The device's state but for its speed, or `None` if it is gone.
    pub fn state(&self, device: Device) -> Option<LinkState> {
        let link = self.link(device.ifindex)?;
        let holders = self.holders(link);
        let usable = self.addresses.iter().filter(|address| !address.tentative && !address.ip.is_multicast());
        let mut addresses: Vec<_> = usable
            .clone()
            .filter_map(|address| {
                let &(holder, vlan) = holders.iter().find(|(holder, _)| holder.ifindex == address.ifindex)?;
                let Link { ifindex, mac, mtu, .. } = *holder;
                Some(LocalAddress { ip: address.ip, vlan, ifindex, mac, interface: holder.name.clone(), mtu })
            })
            .collect();
        // The sort is stable, which keeps the kernel's primary address ahead of its secondaries.
        addresses.sort_by_key(|own| {
            (
                Some(own.ifindex) != device.named_vlan,
                is_link_local(own.ip),
                own.vlan.is_some(),
                own.ip.is_ipv6(),
            )
        });
        // The master of an interface that has addresses is its VRF, and each VRF is as another host.
        let shares_routes = |ifindex| {
            self.link(ifindex)
                .is_some_and(|other| holders.iter().any(|(holder, _)| holder.master == other.master))
        };
        let others =
            usable.filter(|it| !is_link_local(it.ip) && !it.ip.is_loopback() && shares_routes(it.ifindex));
        let mut seen = HashSet::new();
        let all = addresses.iter().map(|own| own.ip).chain(others.map(|other| other.ip));
        let host_addresses = all.filter(|&ip| seen.insert(ip)).collect();
        Some(LinkState {
            name: link.name.clone(),
            ifindex: link.ifindex,
            mac: link.mac,
            mtu: link.mtu,
            up: link.up,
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

    /// The indexes of every interface that the device's state depends on.
    pub fn related(&self, device: Device) -> Vec<u32> {
        let holders = self.link(device.ifindex).map(|link| self.holders(link)).unwrap_or_default();
        holders.iter().map(|(holder, _)| holder.ifindex).chain([device.ifindex]).collect()
    }

    /// The interfaces whose addresses the device answers to, each with its tag. A port's own
    /// addresses are dead: untagged frames go to its master.
    fn holders<'a>(&'a self, device: &'a Link) -> Vec<(&'a Link, Option<u16>)> {
        let masters = std::iter::successors(Some(device), |link| self.master(link));
        let stack: Vec<_> = masters.take(self.links.len()).collect();
        let vlans = self.links.iter().filter_map(|link| match link.kind {
            Kind::Vlan { parent, id } if stack.iter().any(|below| below.ifindex == parent) => {
                Some((self.master(link).unwrap_or(link), Some(id)))
            }
            _ => None,
        });
        stack.last().map(|&top| (top, None)).into_iter().chain(vlans).collect()
    }

    /// The bridge or bond that takes `link`'s frames. A VRF is a master too, but takes none.
    fn master(&self, link: &Link) -> Option<&Link> {
        let master = self.link(link.master?)?;
        matches!(master.kind, Kind::Bridge | Kind::ActiveBackupBond { .. } | Kind::BalancedBond)
            .then_some(master)
    }

    fn link(&self, ifindex: u32) -> Option<&Link> {
        self.links.binary_search_by_key(&ifindex, |link| link.ifindex).ok().map(|at| &self.links[at])
    }

    fn names(&self, wanted: impl Fn(&Link) -> bool) -> Vec<String> {
        self.links.iter().filter(|link| wanted(link)).map(|link| link.name.clone()).collect()
    }
}
