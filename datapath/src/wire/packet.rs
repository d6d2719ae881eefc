//! A received frame: first its outer headers and its ICRC, and then the packet inside.

use std::ops::Range;

use super::header::{Bth, Header};
use super::icrc::Icrc;
use super::network::{LinkLayer, Network};
use super::numbers::Qpn;
use super::opcode::{BTH_BYTES, Service};
use super::outer::{ETHERNET_BYTES, Framing, ICRC_BYTES, Malformed};
use crate::port::Frame;

/// A frame whose outer headers are checked, with a whole BTH in its head.
#[derive(Clone, Copy, Debug)]
pub struct OpenedFrame<'a> {
    /// The outer headers.
    pub network: Network<'a>,
    /// From the first ethertype on. It reaches past any VLAN tag.
    ethertypes: (u32, u16),
    network_at: usize,
    /// From the IP header or GRH through the ICRC.
    protected: Frame<'a>,
}

impl<'a> OpenedFrame<'a> {
    /// No input makes it panic.
    #[inline]
    pub fn new(frame: Frame<'a>) -> Result<Self, Malformed> {
        Self::behind(LinkLayer::read(frame.head)?, frame)
    }

    /// The same once the link layer is read. It and the larger methods are inlined, so that a caller that
    /// knows the framing gets them with every offset fixed.
    #[inline(always)]
    pub(crate) fn behind(link_layer: LinkLayer, frame: Frame<'a>) -> Result<Self, Malformed> {
        let (network_at, headers_bytes) = (link_layer.bytes(), link_layer.framing.header_bytes() + BTH_BYTES);
        let head = frame.head.get(network_at..).ok_or(Malformed::Truncated)?;
        let (network, length) = Network::read(link_layer, head)?;
        let fits = head.len() >= headers_bytes && length >= headers_bytes + ICRC_BYTES && length % 4 == 0;
        let protected = Frame { head, ..frame }.first(length).filter(|_| fits).ok_or(Malformed::Truncated)?;
        Ok(Self { network, ethertypes: ethertypes(frame.head), network_at, protected })
    }

    #[inline]
    fn bth(&self) -> &'a Bth {
        Bth::of(&self.protected.head[self.network.framing.header_bytes()..]).expect("the head holds it")
    }

    /// The queue pair that its BTH names.
    #[inline]
    pub fn to(&self) -> Qpn {
        self.bth().destination()
    }

    /// Whether the ICRC matches.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        Icrc::of(self.network.framing, self.protected).checks_out()
    }

    /// From the BTH through the padding.
    #[inline(always)]
    pub fn packet(&self) -> Frame<'a> {
        self.protected.slice(self.network.framing.header_bytes()..self.protected.len() - ICRC_BYTES)
    }

    /// Where that lies in the frame.
    #[inline]
    pub fn packet_range(&self) -> Range<usize> {
        self.network_at + self.network.framing.header_bytes()
            ..self.network_at + self.protected.len() - ICRC_BYTES
    }

    /// Whether it may have followers. A datagram's receiver is shown its very own IP header.
    #[inline]
    pub fn leads_a_run(&self) -> bool {
        !self.bth().opcode().belongs_to(Service::UnreliableDatagram)
    }

    /// The packet of a later frame, if that is intact and so like this one that it needs no parsing: it may
    /// differ only in MACs, ports, checksums, the IPv4 identification, and from the PSN on.
    #[inline(always)]
    pub fn follower(&self, frame: Frame<'a>, is_known_intact: bool) -> Option<Frame<'a>> {
        let (framing, transport_at) = (self.network.framing, self.network.framing.header_bytes());
        let head = frame.head.get(self.network_at..).filter(|head| head.len() >= transport_at + BTH_BYTES)?;
        let ours = self.protected.head;
        let is_alike = ethertypes(frame.head) == self.ethertypes
            && part::<8>(head, transport_at) == part(ours, transport_at)
            && match framing {
                Framing::Ipv4 => {
                    part::<4>(head, 0) == part(ours, 0)
                        && part::<4>(head, 6) == part(ours, 6)
                        && part::<8>(head, 12) == part(ours, 12)
                }
                Framing::Ipv6 | Framing::Grh => part::<40>(head, 0) == part(ours, 0),
            };
        if !is_alike {
            return None;
        }
        let follower = Self { protected: Frame { head, ..frame }.first(self.protected.len())?, ..*self };
        if is_known_intact || follower.is_intact() { Some(follower.packet()) } else { None }
    }
}

#[inline]
fn ethertypes(head: &[u8]) -> (u32, u16) {
    (u32::from_ne_bytes(part(head, ETHERNET_BYTES - 2)), u16::from_ne_bytes(part(head, ETHERNET_BYTES + 2)))
}

#[inline]
fn part<const BYTES: usize>(bytes: &[u8], at: usize) -> [u8; BYTES] {
    bytes[at..at + BYTES].try_into().expect("it is that long")
}

/// A frame that is parsed all the way, and whose ICRC has yet to be [checked](Self::is_intact).
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The outer headers.
    pub network: Network<'a>,
    /// The transport headers.
    pub header: Header,
    /// The payload, without its padding.
    pub payload: Frame<'a>,
    opened: OpenedFrame<'a>,
}

impl<'a> Packet<'a> {
    /// No input makes it panic.
    #[inline]
    pub fn parse(frame: Frame<'a>) -> Result<Self, Malformed> {
        let opened = OpenedFrame::new(frame)?;
        let (header, payload) = Header::read(opened.packet())?;
        Ok(Self { network: opened.network, header, payload, opened })
    }

    /// Whether the ICRC matches.
    pub fn is_intact(&self) -> bool {
        self.opened.is_intact()
    }
}
