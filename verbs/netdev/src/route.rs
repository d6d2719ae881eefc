//! From a destination to a source address, a next hop and a hop limit, by the kernel's routes.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use netlink_packet_route::RouteNetlinkMessage::GetRoute;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteMessageBuffer};
use xroce_datapath::netdev::NextHop;
use xroce_datapath::netdev::netlink::{Attributes, Netlink};

use crate::link::{Link, family, is_link_local};
use crate::monitor::{Kernel, Shared};
use crate::multicast::group_mac;
use crate::{LinkState, LocalAddress, NetdevError};

// From linux/rtnetlink.h.
const RTA_VIA: u16 = 18;
const RTAX_HOPLIMIT: u16 = 10;

/// Linux's own default, for when the interface vanishes before it can be asked.
const FALLBACK_HOP_LIMIT: u8 = 64;

/// How frames reach a destination.
#[derive(Clone, Debug)]
pub struct Route {
    /// The address to send from.
    pub source: LocalAddress,
    /// The neighbour to send to.
    pub next_hop: Arc<NextHop>,
    /// The route's hop limit, or else the system's default.
    pub hop_limit: u8,
    /// Whether the destination is one of the device's own addresses.
    pub local: bool,
}

/// The kernel's answer to `ip route get`.
struct Answer {
    kind: u8,
    ifindex: u32,
    gateway: Option<IpAddr>,
    preferred_source: Option<IpAddr>,
    hop_limit: Option<u8>,
}

impl Answer {
    fn parse(payload: &[u8]) -> Option<Self> {
        let message = RouteMessageBuffer::new_checked(payload).ok()?;
        let attributes = Attributes(message.payload());
        // A gateway of the other family comes behind two bytes that name it.
        let via = attributes.get(RTA_VIA).0.get(2..).and_then(|address| Attributes(address).ip());
        let hop_limit = attributes.get(libc::RTA_METRICS).get(RTAX_HOPLIMIT).u32();
        Some(Self {
            kind: message.kind(),
            ifindex: attributes.get(libc::RTA_OIF).u32().unwrap_or(0),
            gateway: attributes.get(libc::RTA_GATEWAY).ip().or(via),
            preferred_source: attributes.get(libc::RTA_PREFSRC).ip(),
            hop_limit: hop_limit.and_then(|limit| limit.try_into().ok()),
        })
    }

    /// The best of `sources` for this route, if it leaves by an interface that holds one.
    fn source<'a>(&self, sources: &[&'a LocalAddress]) -> Option<&'a LocalAddress> {
        let on_path =
            sources.iter().filter(|own| self.kind == libc::RTN_UNICAST && own.ifindex == self.ifindex);
        on_path.min_by_key(|own| Some(own.ip) != self.preferred_source).copied()
    }
}

fn question(source: Option<IpAddr>, destination: IpAddr, ifindex: Option<u32>) -> RouteMessage {
    let bits = if destination.is_ipv4() { 32 } else { 128 };
    let mut message = RouteMessage::default();
    message.header.address_family = family(destination);
    message.header.destination_prefix_length = bits;
    message.header.source_prefix_length = source.map_or(0, |_| bits);
    message.attributes.push(RouteAttribute::Destination(destination.into()));
    message.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
    message.attributes.extend(ifindex.map(RouteAttribute::Oif));
    message
}

/// The route that a socket bound to one interface would take. Hosts with several NICs on one subnet
/// depend on it, since an unbound lookup always names the first.
fn ask_through(
    netlink: &mut Netlink,
    source: Option<IpAddr>,
    destination: IpAddr,
    ifindex: u32,
) -> io::Result<Answer> {
    // Given a source, IPv6 treats the interface as a mere preference.
    let message = question(source.filter(IpAddr::is_ipv4), destination, Some(ifindex));
    // IPv4 assumes that what it has no route to is on the link, unless asked for the matching entry.
    let mut strict = message.clone();
    strict.header.flags = RouteFlags::FibMatch;
    netlink.get(GetRoute(strict), Answer::parse)?;
    netlink.get(GetRoute(message), Answer::parse)
}

pub(crate) fn own_address(state: &LinkState, ip: IpAddr) -> Result<&LocalAddress, NetdevError> {
    state.addresses.iter().find(|own| own.ip == ip).ok_or_else(|| foreign_source(state, ip))
}

pub(crate) fn foreign_source(state: &LinkState, address: IpAddr) -> NetdevError {
    let foreign = || NetdevError::ForeignSource { address, interface: state.name.clone() };
    state.check_usable().err().unwrap_or_else(foreign)
}

pub(crate) fn find(
    shared: &Shared,
    state: &LinkState,
    source: Option<&LocalAddress>,
    destination: IpAddr,
) -> Result<Route, NetdevError> {
    let sources = possible_sources(state, source, destination)?;
    let Kernel { netlink, neighbours } = &mut *shared.kernel.lock();
    let own = state
        .addresses
        .iter()
        .find(|own| own.ip == destination || state.loopback && destination.is_loopback());
    let (source, next_hop, hop_limit) = if let Some(own) = own {
        let source = sources.iter().find(|source| source.ip == destination).unwrap_or(&sources[0]);
        (*source, NextHop::fixed(destination, own.mac), None)
    } else if destination.is_multicast() {
        (sources[0], NextHop::fixed(destination, group_mac(destination)), None)
    } else if netlink.is_sandboxed() {
        let source = sources.iter().find(|own| is_link_local(own.ip) == is_link_local(destination));
        (*source.unwrap_or(&sources[0]), NextHop::fixed(destination, [0; 6]), None)
    } else {
        // A link that is down has no routes, and is the better explanation.
        let (source, answer) = look_up(netlink, &sources, source.map(|source| source.ip), destination)
            .map_err(|error| state.check_usable().err().unwrap_or(error))?;
        let next_hop = match answer.gateway.unwrap_or(destination) {
            ip if state.has_neighbours => neighbours.next_hop(netlink, source, ip, &shared.alarm),
            ip => NextHop::fixed(ip, [0; 6]),
        };
        (source, next_hop, answer.hop_limit)
    };
    let hop_limit = hop_limit.or_else(|| match destination {
        IpAddr::V4(_) => rustix::net::sockopt::ip_ttl(&shared.ipv4_socket).ok()?.try_into().ok(),
        IpAddr::V6(_) => Link::get(netlink, source.ifindex).ok()?.ipv6_hop_limit,
    });
    let hop_limit = hop_limit.unwrap_or(FALLBACK_HOP_LIMIT);
    Ok(Route { source: source.clone(), next_hop, hop_limit, local: own.is_some() })
}

/// The addresses that could send to `destination`, best first. There is at least one.
fn possible_sources<'a>(
    state: &'a LinkState,
    source: Option<&'a LocalAddress>,
    destination: IpAddr,
) -> Result<Vec<&'a LocalAddress>, NetdevError> {
    if destination.is_unspecified() {
        return Err(NetdevError::NotAHost { destination });
    }
    let same_family = |own: &&LocalAddress| own.ip.is_ipv4() == destination.is_ipv4();
    let sources: Vec<_> = match source {
        Some(source) if same_family(&source) => vec![source],
        Some(source) => return Err(NetdevError::MixedFamilies { from: source.ip, destination }),
        None => state.addresses.iter().filter(same_family).collect(),
    };
    if sources.is_empty() {
        state.check_usable()?;
        return Err(NetdevError::NoAddressOfFamily { interface: state.name.clone(), destination });
    }
    Ok(sources)
}

fn look_up<'a>(
    netlink: &mut Netlink,
    sources: &[&'a LocalAddress],
    given: Option<IpAddr>,
    destination: IpAddr,
) -> Result<(&'a LocalAddress, Answer), NetdevError> {
    // Every interface has a route to every link-local address, so the kernel's pick means nothing.
    let unbound = (!is_link_local(destination))
        .then(|| netlink.get(GetRoute(question(given, destination, None)), Answer::parse).ok())
        .flatten();
    let (kind, ifindex) =
        unbound.as_ref().map_or((libc::RTN_UNREACHABLE, 0), |answer| (answer.kind, answer.ifindex));
    let bound = sources.iter().filter_map(|own| ask_through(netlink, given, destination, own.ifindex).ok());
    let found = unbound.into_iter().chain(bound).find_map(|answer| Some((answer.source(sources)?, answer)));
    found.ok_or_else(|| {
        let interface = sources[0].interface.clone();
        match (kind, Link::get(netlink, ifindex)) {
            (libc::RTN_UNICAST, Ok(other)) => {
                NetdevError::OtherInterface { destination, interface, other: other.name }
            }
            (libc::RTN_LOCAL, _) => NetdevError::OtherLocalAddress { destination, interface },
            (libc::RTN_BROADCAST, _) => NetdevError::NotAHost { destination },
            _ => NetdevError::NoRoute { destination, interface },
        }
    })
}
