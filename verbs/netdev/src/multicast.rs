//! Membership of IP multicast groups, and their MACs.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use rustix::net::sockopt::{set_ip_add_membership_with_ifindex, set_ipv6_add_membership};
use xroce_datapath::descriptors::Kept;
use xroce_datapath::netdev::Mac;

use crate::namespace::Namespace;
use crate::{LocalAddress, NetdevError, sys};

/// Keeps an interface in a multicast group until it is dropped.
#[derive(Debug)]
pub struct Membership {
    /// One socket each, since the kernel allows a socket only twenty groups. It is bound to no port,
    /// so it receives nothing.
    _socket: Kept<OwnedFd>,
}

impl Membership {
    pub(crate) fn join(
        namespace: &Namespace,
        group: IpAddr,
        source: &LocalAddress,
    ) -> Result<Self, NetdevError> {
        if !group.is_multicast() {
            return Err(NetdevError::NotMulticast { group });
        }
        let join = || -> io::Result<Self> {
            let socket = sys::udp_socket(group)?;
            match group {
                IpAddr::V4(group) => {
                    set_ip_add_membership_with_ifindex(
                        &socket,
                        &group,
                        &Ipv4Addr::UNSPECIFIED,
                        source.ifindex,
                    )?;
                }
                IpAddr::V6(group) => set_ipv6_add_membership(&socket, &group, source.ifindex)?,
            }
            Ok(Self { _socket: socket })
        };
        namespace.run(|| join().map_err(NetdevError::system("join a multicast group")))
    }
}

/// The group's low 23 bits under 01:00:5e (RFC 1112), or its low 32 under 33:33 (RFC 2464).
pub(crate) fn group_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
