//! A received frame: first its outer headers and its ICRC, and then the packet inside.

use std::ops::Range;

use super::header::{Bth, Header};
use super::icrc::Icrc;
use super::network::Network;
use super::numbers::Qpn;
use super::opcode::{BTH_BYTES, Service};
use super::outer::{ETHERNET_BYTES, Framing, ICRC_BYTES, Malformed};
use crate::port::Frame;

/// A frame whose outer headers are checked, with a whole BTH in its head.
#[derive(Clone, Copy, Debug)]
pub struct OpenedFrame<'a> {
    /// The outer headers.
    pub network: Network,
    frame: Frame<'a>,
    bth: &'a Bth,
    /// Where the IP header or GRH starts, where the BTH does, and where the ICRC ends.
    network_at: usize,
    transport_at: usize,
    end: usize,
}

impl<'a> OpenedFrame<'a> {
    /// No input makes it panic.
    #[inline]
    pub fn new(frame: Frame<'a>) -> Result<Self, Malformed> {
        let (network, Range { start, end }) = Network::read(frame.head)?;
        let transport_at = start + network.framing.header_bytes();
        let fits =
            (transport_at + BTH_BYTES + ICRC_BYTES..=frame.len()).contains(&end) && (end - start) % 4 == 0;
        let bth = frame.head.get(transport_at..).and_then(Bth::of).filter(|_| fits);
        Ok(Self {
            network,
            frame,
            bth: bth.ok_or(Malformed::Truncated)?,
            network_at: start,
            transport_at,
            end,
        })
    }

    /// The queue pair that its BTH names.
    #[inline]
    pub fn to(&self) -> Qpn {
        self.bth.destination()
    }

    /// Whether the ICRC matches.
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.is_intact_as(self.frame)
    }

    #[inline]
    fn is_intact_as(&self, frame: Frame<'_>) -> bool {
        Icrc::of(self.network.framing, frame.slice(self.network_at..self.end)).checks_out()
    }

    /// From the BTH through the padding.
    #[inline]
    pub fn packet_range(&self) -> Range<usize> {
        self.transport_at..self.end - ICRC_BYTES
    }

    /// The bytes of that range.
    #[inline]
    pub fn packet(&self) -> Frame<'a> {
        self.frame.slice(self.packet_range())
    }

    /// The packet of a later frame, if that is intact and so like this one that it needs no parsing: it may
    /// differ only in MACs, ports, checksums, the IPv4 identification, and from the PSN on. A datagram
    /// has no followers, since its receiver is shown its own IP header.
    #[inline]
    pub fn follower<'b>(&self, frame: Frame<'b>) -> Option<Frame<'b>> {
        let (ours, theirs) = (self.frame.head, frame.head.get(..self.transport_at + BTH_BYTES)?);
        // From the VLAN tag on, if there is one.
        let from = self.network_at - 4;
        let is_alike = same::<2>(ours, theirs, ETHERNET_BYTES - 2)
            && same::<8>(ours, theirs, self.transport_at)
            && match self.network.framing {
                Framing::Ipv4 => {
                    let [ours, theirs] = [ours, theirs].map(|head| &head[from..][..24]);
                    same::<8>(ours, theirs, 0) && same::<4>(ours, theirs, 10) && same::<8>(ours, theirs, 16)
                }
                Framing::Ipv6 | Framing::Grh => same::<44>(ours, theirs, from),
            };
        let follows = is_alike && !self.bth.opcode().belongs_to(Service::UnreliableDatagram);
        (follows && self.end <= frame.len() && self.is_intact_as(frame))
            .then(|| frame.slice(self.packet_range()))
    }
}

#[inline]
fn same<const BYTES: usize>(ours: &[u8], theirs: &[u8], at: usize) -> bool {
    ours[at..][..BYTES] == theirs[at..][..BYTES]
}

/// A frame that is parsed all the way, and whose ICRC has yet to be [checked](Self::is_intact).
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The outer headers.
    pub network: Network,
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
