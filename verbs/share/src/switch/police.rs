//! What a member may send. It has no right to raw frames, so it gets none through the owner.

use std::collections::BTreeSet;

use xroce_datapath::port::{Frame, LINK_HEADER_BYTES};
use xroce_datapath::wire::{Gid, Packet, Qpn, Service, block_of};
use xroce_netdev::LocalAddress;

const SOURCE_MAC: usize = 6;

/// The rules that hold for all members.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    /// The addresses that frames may come from.
    pub addresses: Vec<LocalAddress>,
    /// The UDP port that they may go to.
    pub udp_port: u16,
    /// The longest that the interface's ports carry.
    pub max_frame_bytes: usize,
    /// Whether a member's connected packets may go only to its [`Target`]s.
    pub isolated: bool,
}

/// A queue pair that a member may send to.
///
/// A connected packet does not say which queue pair it comes from. Its receiver takes it to be from the
/// one that it is connected to, so to send from a queue pair is to send to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    number: Qpn,
    host: Option<u128>,
}

impl Target {
    /// One on another host.
    #[inline]
    pub fn remote(host: Gid, number: Qpn) -> Self {
        Self { number, host: Some(u128::from_ne_bytes(host.octets())) }
    }

    /// One on this host, at any of its addresses.
    #[inline]
    pub fn local(number: Qpn) -> Self {
        Self { number, host: None }
    }

    pub(super) fn is_local_in(&self, block: u8) -> bool {
        self.host.is_none() && block_of(self.number) == block
    }
}

impl Policy {
    /// Whether `ip` is this host's.
    #[inline]
    pub(super) fn is_local(&self, ip: Gid) -> bool {
        self.addresses.iter().any(|own| Gid::from(own.ip) == ip)
    }

    /// Parses a member's frame if it may be sent. The member must be unable to change its head. What a
    /// connection manager's message says is [judged](crate::sorting) later.
    #[inline]
    pub(super) fn admit<'a>(
        &self,
        frame: Frame<'a>,
        block: u8,
        targets: &BTreeSet<Target>,
    ) -> Option<Packet<'a>> {
        let packet = Packet::parse(frame).ok()?;
        let (network, header) = (&packet.network, &packet.header);
        let source = (network.source(), network.vlan().map(|vlan| vlan.id), frame.array(SOURCE_MAC));
        let own = self.addresses.iter().find(|own| (own.ip.into(), own.vlan, own.mac) == source)?;
        let is_roce = network.destination_port().is_none_or(|port| port == self.udp_port);
        let fits = frame.len() <= self.max_frame_bytes.min(own.mtu as usize + LINK_HEADER_BYTES);
        let is_its_own = if header.opcode.belongs_to(Service::UnreliableDatagram) {
            (header.source, header.destination) == (Qpn::MANAGEMENT, Qpn::MANAGEMENT)
                || block_of(header.source) == block
        } else if self.isolated {
            let (host, number) = (network.destination(), header.destination);
            targets.contains(&if self.is_local(host) {
                Target::local(number)
            } else {
                Target::remote(host, number)
            })
        } else {
            true
        };
        (is_roce && fits && is_its_own).then_some(packet)
    }
}
