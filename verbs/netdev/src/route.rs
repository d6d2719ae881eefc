//! From a destination to a source address, a next hop and a hop limit, by the kernel's routes.

use std::net::IpAddr;
use std::sync::Arc;

use xroce_datapath::netdev::NextHop;
use xroce_datapath::netdev::netlink::Netlink;

use crate::link::{Link, is_link_local};
use crate::lookup::{Answer, Flow, Question};
use crate::monitor::{Kernel, Shared};
use crate::multicast::group_mac;
use crate::{LinkState, LocalAddress, NetdevError};

/// Linux's own default, for when the interface vanishes before it can be asked.
const FALLBACK_HOP_LIMIT: u8 = 64;

/// How frames reach a destination.
#[derive(Clone, Debug)]
pub struct Route {
    /// The address to send from.
    pub source: LocalAddress,
    /// The neighbour to send to, which follows changes of the route.
    pub next_hop: Arc<NextHop>,
    /// The route's hop limit, or else the system's default.
    pub hop_limit: u8,
    /// The IP MTU of the route, or else of the interface that holds the source.
    pub mtu: u32,
    /// Whether the destination is one of the device's own addresses.
    pub local: bool,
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
    flow: Flow,
) -> Result<Route, NetdevError> {
    let sources = possible_sources(state, source, destination)?;
    let Kernel { netlink, neighbours } = &mut *shared.kernel.lock();
    let own = state
        .addresses
        .iter()
        .find(|own| own.ip == destination || state.loopback && destination.is_loopback());
    let (source, next_hop, answer) = if let Some(own) = own {
        let source = sources.iter().find(|source| source.ip == destination).unwrap_or(&sources[0]);
        (*source, NextHop::fixed(destination, own.mac), None)
    } else if destination.is_multicast() {
        (sources[0], NextHop::fixed(destination, group_mac(destination)), None)
    } else if netlink.is_sandboxed() {
        let source = sources.iter().find(|own| is_link_local(own.ip) == is_link_local(destination));
        (*source.unwrap_or(&sources[0]), NextHop::fixed(destination, [0; 6]), None)
    } else {
        // A link that is down has no routes, and is the better explanation.
        let question = Question { source: source.map(|source| source.ip), destination, flow };
        let (source, answer) = look_up(netlink, &sources, question)
            .map_err(|error| state.check_usable().err().unwrap_or(error))?;
        let next_hop = match answer.gateway.unwrap_or(destination) {
            ip if state.has_neighbours => neighbours.next_hop(netlink, question, source, ip, &shared.alarm),
            ip => NextHop::fixed(ip, [0; 6]),
        };
        (source, next_hop, Some(answer))
    };
    let (hop_limit, mtu) = answer.map_or((None, None), |answer| (answer.hop_limit, answer.mtu));
    let hop_limit = hop_limit.or_else(|| match destination {
        IpAddr::V4(_) => rustix::net::sockopt::ip_ttl(&shared.ipv4_socket).ok()?.try_into().ok(),
        IpAddr::V6(_) => Link::get(netlink, source.ifindex).ok()?.ipv6_hop_limit,
    });
    let hop_limit = hop_limit.unwrap_or(FALLBACK_HOP_LIMIT);
    Ok(Route {
        source: source.clone(),
        next_hop,
        hop_limit,
        mtu: source.mtu.min(mtu.unwrap_or(u32::MAX)),
        local: own.is_some(),
    })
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
    question: Question,
) -> Result<(&'a LocalAddress, Answer), NetdevError> {
    let (unbound, destination) = (question.ask(netlink), question.destination);
    let (kind, ifindex) =
        unbound.as_ref().map_or((libc::RTN_UNREACHABLE, 0), |answer| (answer.kind, answer.ifindex));
    let bound = sources.iter().filter_map(|own| question.ask_through(netlink, own.ifindex).ok());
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
