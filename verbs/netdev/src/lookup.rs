//! Asking the kernel for one route, as `ip route get` does.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_route::RouteNetlinkMessage::GetRoute;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage};
use xroce_datapath::netdev::netlink::{Attributes, Netlink};

use crate::LocalAddress;
use crate::link::{family, is_link_local};

// From linux/rtnetlink.h.
const RTA_VIA: u16 = 18;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

/// What policy rules and ECMP go by, beside the addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    /// The IP header's DSCP and ECN. The kernel is told only the DSCP.
    pub traffic_class: u8,
    /// The UDP port that tells one connection from another.
    pub source_port: u16,
    /// The UDP port that RoCE is sent to.
    pub destination_port: u16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Question {
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    pub flow: Flow,
}

/// The kernel's answer to `ip route get`.
pub(crate) struct Answer {
    pub kind: u8,
    pub ifindex: u32,
    pub gateway: Option<IpAddr>,
    preferred_source: Option<IpAddr>,
    pub hop_limit: Option<u8>,
    /// The route's own, or what the kernel has learnt of the path.
    pub mtu: Option<u32>,
}

impl Answer {
    fn parse(payload: &[u8]) -> Option<Self> {
        let header = RouteHeader::parse(payload).ok()?;
        let attributes = Attributes(&payload[header.buffer_len()..]);
        // A gateway of the other family comes behind two bytes that name it.
        let via = attributes.get(RTA_VIA).0.get(2..).and_then(|address| Attributes(address).ip());
        let hop_limit = attributes.get(libc::RTA_METRICS).get(RTAX_HOPLIMIT).u32();
        Some(Self {
            kind: header.kind.into(),
            ifindex: attributes.get(libc::RTA_OIF).u32().unwrap_or(0),
            gateway: attributes.get(libc::RTA_GATEWAY).ip().or(via),
            preferred_source: attributes.get(libc::RTA_PREFSRC).ip(),
            mtu: attributes.get(libc::RTA_METRICS).get(RTAX_MTU).u32().filter(|&mtu| mtu != 0),
            hop_limit: hop_limit.and_then(|limit| limit.try_into().ok()),
        })
    }

    /// The best of `sources` for this route, if it leaves by an interface that holds one.
    pub fn source<'a>(&self, sources: &[&'a LocalAddress]) -> Option<&'a LocalAddress> {
        let on_path =
            sources.iter().filter(|own| self.kind == libc::RTN_UNICAST && own.ifindex == self.ifindex);
        on_path.min_by_key(|own| Some(own.ip) != self.preferred_source).copied()
    }
}

impl Question {
    /// The route that an unbound socket would take. Every interface has one to every link-local address, so there the
    /// kernel's pick means nothing.
    pub fn ask(self, netlink: &mut Netlink) -> Option<Answer> {
        let ask = || netlink.get(GetRoute(self.message(None)), Answer::parse).ok();
        (!is_link_local(self.destination)).then(ask).flatten()
    }

    /// The route that a socket bound to one interface would take. Hosts with several NICs on one subnet
    /// depend on it, since an unbound lookup always names the first.
    pub fn ask_through(self, netlink: &mut Netlink, ifindex: u32) -> io::Result<Answer> {
        // Given a source, IPv6 treats the interface as a mere preference.
        let message = Self { source: self.source.filter(IpAddr::is_ipv4), ..self }.message(Some(ifindex));
        // IPv4 assumes that what it has no route to is on the link, unless asked for the matching entry.
        let mut strict = message.clone();
        strict.header.flags = RouteFlags::FibMatch;
        netlink.get(GetRoute(strict), Answer::parse)?;
        netlink.get(GetRoute(message), Answer::parse)
    }

    /// The neighbour on an interface that the route now leads through, if it leaves there.
    pub fn neighbour(self, netlink: &mut Netlink, ifindex: u32) -> Option<IpAddr> {
        let leaves_there = |answer: &Answer| (answer.kind, answer.ifindex) == (libc::RTN_UNICAST, ifindex);
        let answer =
            self.ask(netlink).filter(leaves_there).or_else(|| self.ask_through(netlink, ifindex).ok());
        Some(answer.filter(leaves_there)?.gateway.unwrap_or(self.destination))
    }

    fn message(self, ifindex: Option<u32>) -> RouteMessage {
        let Self { source, destination, flow } = self;
        let bits = if destination.is_ipv4() { 32 } else { 128 };
        let mut message = RouteMessage::default();
        message.header.address_family = family(destination);
        message.header.destination_prefix_length = bits;
        message.header.source_prefix_length = source.map_or(0, |_| bits);
        message.header.tos = flow.traffic_class & !3;
        message.attributes.push(RouteAttribute::Destination(destination.into()));
        message.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
        message.attributes.extend(ifindex.map(RouteAttribute::Oif));
        let transport = [
            (RTA_IP_PROTO, vec![libc::IPPROTO_UDP as u8]),
            (RTA_SPORT, flow.source_port.to_be_bytes().into()),
            (RTA_DPORT, flow.destination_port.to_be_bytes().into()),
        ];
        message
            .attributes
            .extend(transport.map(|(kind, value)| RouteAttribute::Other(DefaultNla::new(kind, value))));
        message
    }
}
