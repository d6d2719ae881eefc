//! The kernel's tables of links and addresses, row by row.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetAddress, GetLink};
use netlink_packet_route::address::{AddressHeader, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkHeader, LinkMessage};
use xroce_datapath::netdev::Mac;
use xroce_datapath::netdev::netlink::{Attributes, Netlink};

use crate::NetdevError;

// From linux/if_link.h, linux/if_bonding.h, linux/if_bridge.h and linux/ipv6.h.
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_EGRESS_QOS: u16 = 3;
const IFLA_VLAN_QOS_MAPPING: u16 = 1;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const BRIDGE_VLAN_INFO_PVID: u16 = 1 << 1;
const BRIDGE_VLAN_INFO_UNTAGGED: u16 = 1 << 2;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_ACTIVE_SLAVE: u16 = 2;
const IFLA_IPVLAN_MODE: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const BOND_MODE_ACTIVEBACKUP: u8 = 1;
const DEVCONF_HOPLIMIT: usize = 1;

pub(crate) fn open_netlink(groups: &[u32]) -> Result<Netlink, NetdevError> {
    Netlink::routing(groups).map_err(NetdevError::system("open a netlink socket"))
}

pub(crate) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// What an interface is, as far as that decides where its frames pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Ethernet,
    Loopback,
    /// 802.1Q, over a parent in this namespace. Any other VLAN is plain Ethernet that the kernel tags.
    Vlan {
        parent: u32,
        id: u16,
    },
    Bridge {
        is_vlan_aware: bool,
    },
    ActiveBackupBond {
        active: Option<u32>,
    },
    BalancedBond,
    /// ipvlan in L3 mode, which takes only packets from the kernel's stack.
    RoutedIpvlan,
    NotEthernet,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub ifindex: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    pub kind: Kind,
    pub master: Option<u32>,
    pub mac: Mac,
    pub mtu: u32,
    /// Set up, with carrier.
    pub up: bool,
    /// The kernel has noticed the carrier, and transmits.
    pub running: bool,
    /// It is a device's, and not made by software.
    pub is_hardware: bool,
    /// It is set up and has had carrier, so a lack of that may be a restart.
    pub may_retrain: bool,
    pub ipv6_hop_limit: Option<u8>,
    /// On a VLAN, the priority in the tag for each of the kernel's first priorities.
    pub egress_map: [u8; 8],
}

impl Link {
    pub fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        // Only with a mask does the kernel allow for a link that has many alternative names.
        netlink.dump(GetLink(masked(AddressFamily::Unspec, LinkExtentMask::SkipStats)), Self::parse)
    }

    pub fn get(netlink: &mut Netlink, ifindex: u32) -> io::Result<Self> {
        let mut request = LinkMessage::default();
        request.header.index = ifindex;
        netlink.get(GetLink(request), Self::parse)
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(payload).ok()?;
        let attributes = Attributes(&payload[header.buffer_len()..]);
        let has = |flags: i32| header.flags.bits() & flags as u32 == flags as u32;
        let alternative_names = attributes.get(libc::IFLA_PROP_LIST).all(libc::IFLA_ALT_IFNAME);
        let ipv6_settings =
            attributes.get(libc::IFLA_AF_SPEC).get(libc::AF_INET6 as u16).get(IFLA_INET6_CONF);
        let hop_limit = ipv6_settings.0.as_chunks().0.get(DEVCONF_HOPLIMIT);
        Some(Self {
            egress_map: egress_map(attributes.get(libc::IFLA_LINKINFO)),
            is_hardware: !attributes.get(libc::IFLA_PARENT_DEV_NAME).0.is_empty(),
            may_retrain: has(libc::IFF_UP) && attributes.get(libc::IFLA_CARRIER_UP_COUNT).u32() > Some(0),
            ifindex: header.index,
            name: attributes.get(libc::IFLA_IFNAME).text(),
            alternative_names: alternative_names.map(Attributes::text).collect(),
            kind: match u16::from(header.link_layer_type) {
                libc::ARPHRD_ETHER => ethernet_kind(attributes),
                libc::ARPHRD_LOOPBACK => Kind::Loopback,
                _ => Kind::NotEthernet,
            },
            master: attributes.get(libc::IFLA_MASTER).u32(),
            mac: attributes.get(libc::IFLA_ADDRESS).array().unwrap_or_default(),
            // gVisor gives none for the host's interfaces.
            mtu: attributes
                .get(libc::IFLA_MTU)
                .u32()
                .filter(|&mtu| mtu != 0)
                .unwrap_or(libc::ETH_DATA_LEN as u32),
            up: has(libc::IFF_UP | libc::IFF_LOWER_UP),
            running: has(libc::IFF_RUNNING),
            ipv6_hop_limit: hop_limit.and_then(|limit| u32::from_ne_bytes(*limit).try_into().ok()),
        })
    }

    /// The interface below, if this is a VLAN.
    pub fn parent(&self) -> Option<u32> {
        if let Kind::Vlan { parent, .. } = self.kind { Some(parent) } else { None }
    }
}

fn masked(family: AddressFamily, mask: LinkExtentMask) -> LinkMessage {
    let mut request = LinkMessage::default();
    request.header.interface_family = family;
    request.attributes.push(LinkAttribute::ExtMask(vec![mask]));
    request
}

/// A VLAN that a port of a VLAN-aware bridge carries, or that the bridge itself is on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BridgeVlan {
    pub ifindex: u32,
    pub id: u16,
    /// Untagged frames come in on it.
    pub is_default: bool,
    /// Its frames go out untagged.
    pub is_untagged: bool,
}

impl BridgeVlan {
    /// The tag that its frames go out with.
    pub fn tag(&self) -> Option<u16> {
        (!self.is_untagged).then_some(self.id)
    }

    pub fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let request = GetLink(masked(AddressFamily::Bridge, LinkExtentMask::Brvlan));
        Ok(netlink.dump(request, Self::parse)?.concat())
    }

    fn parse(payload: &[u8]) -> Option<Vec<Self>> {
        let header = LinkHeader::parse(payload).ok()?;
        let rows =
            Attributes(&payload[header.buffer_len()..]).get(libc::IFLA_AF_SPEC).all(IFLA_BRIDGE_VLAN_INFO);
        let vlan = |row: [u8; 4]| {
            let [flags, id]: [u16; 2] = zerocopy::transmute!(row);
            let (is_default, is_untagged) =
                (flags & BRIDGE_VLAN_INFO_PVID != 0, flags & BRIDGE_VLAN_INFO_UNTAGGED != 0);
            Self { ifindex: header.index, id, is_default, is_untagged }
        };
        Some(rows.filter_map(Attributes::array).map(vlan).collect())
    }
}

/// Zeros, unless `info` is a VLAN's.
fn egress_map(info: Attributes<'_>) -> [u8; 8] {
    let mut map = [0; 8];
    if info.get(libc::IFLA_INFO_KIND).text() == "vlan" {
        let mappings = info.get(libc::IFLA_INFO_DATA).get(IFLA_VLAN_EGRESS_QOS).all(IFLA_VLAN_QOS_MAPPING);
        for mapping in mappings.filter_map(Attributes::array::<8>) {
            let [from, to]: [u32; 2] = zerocopy::transmute!(mapping);
            if let Some(priority) = map.get_mut(from as usize) {
                *priority = to as u8 & 7;
            }
        }
    }
    map
}

fn ethernet_kind(attributes: Attributes<'_>) -> Kind {
    let info = attributes.get(libc::IFLA_LINKINFO);
    let data = info.get(libc::IFLA_INFO_DATA);
    match info.get(libc::IFLA_INFO_KIND).text().as_str() {
        "vlan" => {
            let dot1q = data.get(IFLA_VLAN_PROTOCOL).0 == (libc::ETH_P_8021Q as u16).to_be_bytes();
            let parent_is_here = attributes.get(libc::IFLA_LINK_NETNSID).0.is_empty();
            match (attributes.get(libc::IFLA_LINK).u32(), data.get(IFLA_VLAN_ID).array()) {
                (Some(parent), Some(id)) if dot1q && parent_is_here => {
                    Kind::Vlan { parent, id: u16::from_ne_bytes(id) }
                }
                _ => Kind::Ethernet,
            }
        }
        "bridge" => Kind::Bridge { is_vlan_aware: data.get(IFLA_BR_VLAN_FILTERING).0 == [1] },
        "bond" if data.get(IFLA_BOND_MODE).0 == [BOND_MODE_ACTIVEBACKUP] => {
            Kind::ActiveBackupBond { active: data.get(IFLA_BOND_ACTIVE_SLAVE).u32() }
        }
        "ipvlan" if data.get(IFLA_IPVLAN_MODE).array().is_some_and(|mode| mode != [0; 2]) => {
            Kind::RoutedIpvlan
        }
        "bond" | "team" => Kind::BalancedBond,
        _ => Kind::Ethernet,
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub ifindex: u32,
    pub ip: IpAddr,
    /// Duplicate address detection has not cleared it.
    pub tentative: bool,
    /// Its scope ends at the link.
    pub is_link_scoped: bool,
    /// It is on its way out.
    pub is_deprecated: bool,
    /// It is secondary, or for IPv6 temporary.
    pub is_secondary: bool,
}

impl Address {
    pub fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        netlink.dump(GetAddress(AddressMessage::default()), Self::parse)
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = AddressHeader::parse(payload).ok()?;
        let attributes = Attributes(&payload[header.buffer_len()..]);
        // Where there are both, IFA_ADDRESS is the far end of a point-to-point link.
        let ip = attributes.get(libc::IFA_LOCAL).ip().or(attributes.get(libc::IFA_ADDRESS).ip())?;
        let has = |flags| u32::from(header.flags.bits()) & flags != 0;
        Some(Self {
            ifindex: header.index,
            ip,
            tentative: has(libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED),
            is_link_scoped: u8::from(header.scope) == libc::RT_SCOPE_LINK
                || matches!(ip, IpAddr::V4(ip) if ip.is_link_local()),
            is_deprecated: has(libc::IFA_F_DEPRECATED),
            is_secondary: has(libc::IFA_F_SECONDARY),
        })
    }
}

/// Whether `ip` means something only on one link, and so is found by no route.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
