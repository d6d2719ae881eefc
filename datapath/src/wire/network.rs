//! Reading a frame's outer headers. They are checked once, and their fields read only when asked for.

use std::mem::offset_of;
use std::net::IpAddr;

use zerocopy::FromBytes;

use super::outer::{
    CONGESTION_EXPERIENCED, ETHERNET_BYTES, ETHERTYPE_VLAN, FRAGMENT_BITS, IPV4_NO_OPTIONS, Ipv4, Ipv6,
    NEXT_HEADER_BTH, PROTOCOL_UDP, TAG_BYTES, Udp,
};
use super::{Addressing, Framing, GRH_BYTES, Gid, Malformed, Vlan};

/// What an Ethernet header says of the rest of its frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkLayer {
    pub framing: Framing,
    pub(super) tag: Option<u16>,
}

impl LinkLayer {
    #[inline]
    pub fn read(head: &[u8]) -> Result<Self, Malformed> {
        const IPV4: u16 = Framing::Ipv4 as u16;
        const IPV6: u16 = Framing::Ipv6 as u16;
        const GRH: u16 = Framing::Grh as u16;
        let (tag, ethertype) = match word(head, ETHERNET_BYTES - 2)? {
            ETHERTYPE_VLAN => (Some(word(head, ETHERNET_BYTES)?), word(head, ETHERNET_BYTES + 2)?),
            ethertype => (None, ethertype),
        };
        match ethertype {
            IPV4 => Ok(Self { framing: Framing::Ipv4, tag }),
            IPV6 => Ok(Self { framing: Framing::Ipv6, tag }),
            GRH => Ok(Self { framing: Framing::Grh, tag }),
            _ => Err(Malformed::NotRoce),
        }
    }

    #[inline]
    pub(super) fn bytes(self) -> usize {
        ETHERNET_BYTES + self.tag.map_or(0, |_| TAG_BYTES)
    }
}

#[inline]
fn word(bytes: &[u8], at: usize) -> Result<u16, Malformed> {
    bytes
        .get(at..)
        .and_then(<[u8]>::first_chunk)
        .map(|&word| u16::from_be_bytes(word))
        .ok_or(Malformed::Truncated)
}

/// The outer headers of a received frame.
#[derive(Clone, Copy, Debug)]
pub struct Network<'a> {
    /// How the packet was carried.
    pub framing: Framing,
    tag: Option<u16>,
    /// RoCEv1 has none.
    destination_port: u16,
    /// From the IP header or GRH on. With the BTH, no packet is shorter.
    front: &'a [u8; GRH_BYTES],
}

/// A [`Network`] that outlives its frame.
pub(crate) struct OwnedNetwork(Network<'static>, [u8; GRH_BYTES]);

impl OwnedNetwork {
    pub fn new(network: Network<'_>) -> Self {
        let Network { framing, tag, destination_port, front } = network;
        Self(Network { framing, tag, destination_port, front: &[0; GRH_BYTES] }, *front)
    }

    pub fn get(&self) -> Network<'_> {
        Network { front: &self.1, ..self.0 }
    }
}

impl<'a> Network<'a> {
    /// Checks the headers that follow the link layer's. Returns them, and the size that they state from
    /// there through the ICRC: Ethernet may have padded the frame beyond that.
    #[inline(always)]
    pub(super) fn read(
        LinkLayer { framing, tag }: LinkLayer,
        bytes: &'a [u8],
    ) -> Result<(Self, usize), Malformed> {
        let front = bytes.first_chunk().ok_or(Malformed::Truncated)?;
        let network = Self { framing, tag, front, destination_port: 0 };
        let (is_roce, ip_bytes, length) = if framing == Framing::Ipv4 {
            let ip = network.ipv4();
            let is_whole = ip.version == IPV4_NO_OPTIONS && ip.fragment.get() & FRAGMENT_BITS == 0;
            (is_whole && ip.protocol == PROTOCOL_UDP, size_of::<Ipv4>(), usize::from(ip.length.get()))
        } else {
            let ip = network.ipv6();
            let next_header = if framing == Framing::Grh { NEXT_HEADER_BTH } else { PROTOCOL_UDP };
            let is_roce = ip.version_class_flow.get() >> 28 == 6 && ip.next_header == next_header;
            (is_roce, size_of::<Ipv6>(), size_of::<Ipv6>() + usize::from(ip.payload_length.get()))
        };
        if !is_roce {
            return Err(Malformed::NotRoce);
        }
        let destination_port = word(bytes, ip_bytes + offset_of!(Udp, destination_port))?;
        Ok((Self { destination_port, ..network }, length))
    }

    #[inline]
    fn ipv4(&self) -> &'a Ipv4 {
        Ipv4::ref_from_prefix(self.front).expect("it is shorter than a GRH, and unaligned").0
    }

    #[inline]
    fn ipv6(&self) -> &'a Ipv6 {
        zerocopy::transmute_ref!(self.front)
    }

    /// Its tag, if it had one on the wire.
    #[inline]
    pub fn vlan(&self) -> Option<Vlan> {
        self.tag.map(|tag| Vlan { id: tag & 0xfff, priority: (tag >> 13) as u8 })
    }

    /// The sender's IP address or GID.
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

    /// What they say of the flow but for its MAC, and the IPv4 identification. `None` for RoCEv1.
    pub(crate) fn flow(&self, frame: &[u8]) -> Option<(Addressing, u16)> {
        let udp_at = LinkLayer { framing: self.framing, tag: self.tag }.bytes() + self.framing.header_bytes()
            - size_of::<Udp>();
        let (hop_limit, flow_label, identification) = match self.framing {
            Framing::Ipv4 => (self.ipv4().hop_limit, 0, self.ipv4().identification.get()),
            _ => (self.ipv6().hop_limit, self.ipv6().version_class_flow.get() & 0xf_ffff, 0),
        };
        let flow = Addressing {
            framing: self.framing,
            source_mac: [0; 6],
            vlan: self.vlan(),
            source: self.source(),
            destination: self.destination(),
            traffic_class: self.traffic_class(),
            flow_label,
            hop_limit,
            source_port: word(frame, udp_at).ok()?,
            destination_port: self.destination_port()?,
        };
        Some((flow, identification))
    }

    /// What precedes a datagram in its receive buffer. An IPv4 header takes the last 20 bytes.
    pub fn grh(&self) -> [u8; GRH_BYTES] {
        let bytes = if self.framing == Framing::Ipv4 { size_of::<Ipv4>() } else { GRH_BYTES };
        let mut grh = [0; GRH_BYTES];
        grh[GRH_BYTES - bytes..].copy_from_slice(&self.front[..bytes]);
        grh
    }
}
