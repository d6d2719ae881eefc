//! Reading a frame's outer headers. They are checked once, and their fields read only when asked for.

use std::mem::offset_of;
use std::net::IpAddr;
use std::ops::Range;

use zerocopy::FromBytes;

use super::outer::{
    CONGESTION_EXPERIENCED, ETHERNET_BYTES, ETHERTYPE_VLAN, FRAGMENT_BITS, IPV4_NO_OPTIONS, Ipv4, Ipv6,
    NEXT_HEADER_BTH, PROTOCOL_UDP, TAG_BYTES, Udp,
};
use super::{Addressing, Framing, GRH_BYTES, Gid, Malformed, Vlan};

/// The outer headers of a received frame.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// How the packet was carried.
    pub framing: Framing,
    tag: Option<u16>,
    /// From the IP header or GRH on. With the BTH, no packet is shorter.
    front: [u8; GRH_BYTES],
    /// RoCEv1 has none.
    destination_port: u16,
}

impl Network {
    /// Returns the headers, and the part of the frame from the IP header through the ICRC, as the
    /// headers state it: Ethernet may have padded the frame beyond that.
    #[inline]
    pub(super) fn read(head: &[u8]) -> Result<(Self, Range<usize>), Malformed> {
        const IPV4: u16 = Framing::Ipv4 as u16;
        const IPV6: u16 = Framing::Ipv6 as u16;
        const GRH: u16 = Framing::Grh as u16;
        let word = |at: usize| match head.get(at..at + 2) {
            Some(&[high, low]) => Ok(u16::from_be_bytes([high, low])),
            _ => Err(Malformed::Truncated),
        };
        let (tag, start) = match word(ETHERNET_BYTES - 2)? {
            ETHERTYPE_VLAN => (Some(word(ETHERNET_BYTES)?), ETHERNET_BYTES + TAG_BYTES),
            _ => (None, ETHERNET_BYTES),
        };
        let framing = match word(start - 2)? {
            IPV4 => Framing::Ipv4,
            IPV6 => Framing::Ipv6,
            GRH => Framing::Grh,
            _ => return Err(Malformed::NotRoce),
        };
        let front = *head[start..].first_chunk().ok_or(Malformed::Truncated)?;
        let network = Self { framing, tag, front, destination_port: 0 };
        let port_behind = |ip_bytes: usize| word(start + ip_bytes + offset_of!(Udp, destination_port));

        let (destination_port, length) = if framing == Framing::Ipv4 {
            let ip = network.ipv4();
            if ip.version != IPV4_NO_OPTIONS
                || ip.protocol != PROTOCOL_UDP
                || ip.fragment.get() & FRAGMENT_BITS != 0
            {
                return Err(Malformed::NotRoce);
            }
            (port_behind(size_of::<Ipv4>())?, usize::from(ip.length.get()))
        } else {
            let ip = network.ipv6();
            let next_header = if framing == Framing::Grh { NEXT_HEADER_BTH } else { PROTOCOL_UDP };
            if ip.version_class_flow.get() >> 28 != 6 || ip.next_header != next_header {
                return Err(Malformed::NotRoce);
            }
            (port_behind(size_of::<Ipv6>())?, size_of::<Ipv6>() + usize::from(ip.payload_length.get()))
        };
        Ok((Self { destination_port, ..network }, start..start + length))
    }

    #[inline]
    fn ipv4(&self) -> &Ipv4 {
        Ipv4::ref_from_prefix(&self.front).expect("it is shorter than a GRH, and unaligned").0
    }

    #[inline]
    fn ipv6(&self) -> &Ipv6 {
        zerocopy::transmute_ref!(&self.front)
    }

    /// Its tag, if it had one on the wire.
    pub fn vlan(&self) -> Option<Vlan> {
        self.tag.map(|tag| Vlan { id: tag & 0xfff, priority: (tag >> 13) as u8 })
    }

    /// The sender.
    pub fn source(&self) -> Gid {
        match self.framing {
            Framing::Ipv4 => IpAddr::from(self.ipv4().source).into(),
            Framing::Ipv6 | Framing::Grh => Gid::new(self.ipv6().source),
        }
    }

    /// The address that it was sent to.
    pub fn destination(&self) -> Gid {
        match self.framing {
            Framing::Ipv4 => IpAddr::from(self.ipv4().destination).into(),
            Framing::Ipv6 | Framing::Grh => Gid::new(self.ipv6().destination),
        }
    }

    /// Whether it comes from the far end of `flow`, and is for the near one.
    #[inline]
    pub fn answers(&self, flow: &Addressing) -> bool {
        let (far, near) = (flow.destination.octets(), flow.source.octets());
        if self.framing == Framing::Ipv4 && flow.framing == Framing::Ipv4 {
            return self.ipv4().source == far[12..] && self.ipv4().destination == near[12..];
        }
        self.source() == flow.destination && self.destination() == flow.source
    }

    /// DSCP and ECN.
    #[inline]
    pub fn traffic_class(&self) -> u8 {
        match self.framing {
            Framing::Ipv4 => self.ipv4().traffic_class,
            Framing::Ipv6 | Framing::Grh => (self.ipv6().version_class_flow.get() >> 20) as u8,
        }
    }

    /// Whether a switch on the way marked the packet as having met congestion.
    #[inline]
    pub fn met_congestion(&self) -> bool {
        self.framing != Framing::Grh
            && self.traffic_class() & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED
    }

    /// The UDP destination port; RoCEv1 has none.
    pub fn destination_port(&self) -> Option<u16> {
        (self.framing != Framing::Grh).then_some(self.destination_port)
    }

    /// What precedes a datagram in its receive buffer. An IPv4 header takes the last 20 bytes.
    pub fn grh(&self) -> [u8; GRH_BYTES] {
        let bytes = if self.framing == Framing::Ipv4 { size_of::<Ipv4>() } else { GRH_BYTES };
        let mut grh = [0; GRH_BYTES];
        grh[GRH_BYTES - bytes..].copy_from_slice(&self.front[..bytes]);
        grh
    }
}
