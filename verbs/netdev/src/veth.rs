//! A private link for running both ends of a benchmark on one machine.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{GetLink, NewAddress, NewLink, SetLink};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use xroce_datapath::netdev::netlink::Netlink;

use crate::NetdevError;
use crate::link::{Link, family, open_netlink};
pub use crate::namespace::Namespace;

/// The name of the interface in both namespaces.
pub const INTERFACE: &str = "wire";

/// The addresses of the two ends, from the range reserved for benchmarks (RFC 2544).
pub const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 18, 0, 1), Ipv4Addr::new(198, 18, 0, 2)];

const PREFIX_BITS: u8 = 24;

/// The kernel notices carrier within a second.
const CARRIER_LIMIT: Duration = Duration::from_secs(5);

/// Two new namespaces joined by a veth pair that is ready for traffic. They vanish with the last
/// handle, thread and socket in them. Without privileges this fails with
/// [`NetdevError::NotPermitted`].
pub fn private_pair(mtu: u32, queues: u32) -> Result<[Namespace; 2], NetdevError> {
    if !(68..=65535).contains(&mtu) || !(1..=4096).contains(&queues) {
        return Err(NetdevError::VethShape { mtu, queues });
    }
    let namespaces = [Namespace::create()?, Namespace::create()?];
    let mut sockets = [namespaces[0].run(|| open_netlink(&[]))?, namespaces[1].run(|| open_netlink(&[]))?];
    let [mut near, far] = namespaces.each_ref().map(|namespace| end(namespace, mtu, queues));
    let info = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far)))];
    near.attributes.push(LinkAttribute::LinkInfo(info));
    sockets[0]
        .change(NewLink(near), NLM_F_CREATE | NLM_F_EXCL)
        .map_err(NetdevError::privileged("make a veth pair"))?;

    for (netlink, address) in sockets.iter_mut().zip(ADDRESSES) {
        configure(netlink, address.into()).map_err(NetdevError::privileged("configure a veth pair"))?;
    }
    sockets.iter_mut().try_for_each(wait_for_carrier).map_err(NetdevError::system("bring up a veth pair"))?;
    Ok(namespaces)
}

fn named(name: &str) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.to_owned()));
    message
}

fn end(namespace: &Namespace, mtu: u32, queues: u32) -> LinkMessage {
    let mut message = named(INTERFACE);
    message.attributes.extend([
        LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
        LinkAttribute::Mtu(mtu),
        LinkAttribute::NumTxQueues(queues),
        LinkAttribute::NumRxQueues(queues),
    ]);
    message
}

fn wire(netlink: &mut Netlink) -> io::Result<Link> {
    netlink.get(GetLink(named(INTERFACE)), Link::parse)
}

fn configure(netlink: &mut Netlink, address: IpAddr) -> io::Result<()> {
    for name in ["lo", INTERFACE] {
        let mut message = named(name);
        message.header.flags = LinkFlags::Up;
        message.header.change_mask = LinkFlags::Up;
        netlink.change(SetLink(message), 0)?;
    }
    let mut message = AddressMessage::default();
    message.header.family = family(address);
    message.header.prefix_len = PREFIX_BITS;
    message.header.index = wire(netlink)?.ifindex;
    message.attributes.push(AddressAttribute::Local(address));
    netlink.change(NewAddress(message), NLM_F_CREATE | NLM_F_EXCL)
}

fn wait_for_carrier(netlink: &mut Netlink) -> io::Result<()> {
    let start = Instant::now();
    while !wire(netlink)?.running {
        if start.elapsed() > CARRIER_LIMIT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
