//! What goes around the transport headers: Ethernet, a VLAN tag, and IP with UDP or a GRH.

use std::net::{IpAddr, Ipv4Addr};

use zerocopy::byteorder::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{GRH_BYTES, Gid, Header, ICRC_BYTES, Icrc, Malformed};
use crate::port::FrameMut;

const ETHERNET_BYTES: usize = 14;
const TAG_BYTES: usize = 4;
const ETHERTYPE_VLAN: u16 = 0x8100;
const PROTOCOL_UDP: u8 = 17;
const NEXT_HEADER_BTH: u8 = 0x1b;
const IPV4_NO_OPTIONS: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const FRAGMENT_BITS: u16 = 0x3fff;
const CONGESTION_EXPERIENCED: u8 = 0b11;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv4 {
    version: u8,
    traffic_class: u8,
    length: U16,
    identification: U16,
    fragment: U16,
    hop_limit: u8,
    protocol: u8,
    checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
}

/// Also the layout of a GRH.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv6 {
    version_class_flow: U32,
    payload_length: U16,
    next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Udp {
    source_port: U16,
    destination_port: U16,
    length: U16,
    checksum: U16,
}

/// How a packet is carried. The discriminants are the ethertypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Framing {
    /// RoCEv2 over IPv4.
    Ipv4 = 0x0800,
    /// RoCEv2 over IPv6.
    Ipv6 = 0x86dd,
    /// RoCEv1: a GRH straight after Ethernet.
    Grh = 0x8915,
}

impl Framing {
    /// The size of the headers between Ethernet and the BTH.
    #[inline]
    pub const fn header_bytes(self) -> usize {
        match self {
            Self::Ipv4 => size_of::<Ipv4>() + size_of::<Udp>(),
            Self::Ipv6 => size_of::<Ipv6>() + size_of::<Udp>(),
            Self::Grh => size_of::<Ipv6>(),
        }
    }
}

/// An 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vlan {
    /// The VLAN's number.
    pub id: u16,
    /// The priority, 0 to 7.
    pub priority: u8,
}

/// Everything about a flow that its envelope states, but for the next hop's MAC, which may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Addressing {
    pub framing: Framing,
    pub source_mac: [u8; 6],
    pub vlan: Option<Vlan>,
    pub source: Gid,
    pub destination: Gid,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub source_port: u16,
    pub destination_port: u16,
}

/// A template of a flow's outer headers, from which each frame differs only in its lengths.
#[derive(Clone, Debug)]
pub struct Envelope {
    addressing: Addressing,
    /// From the source MAC to the ethertype.
    link: [u8; 12],
    link_bytes: usize,
    network: [u8; Framing::Ipv6.header_bytes()],
    /// The IPv4 header's ones' complement sum, with no length in it.
    partial_sum: u32,
}

impl Envelope {
    /// Lays out the template.
    pub fn new(addressing: Addressing) -> Self {
        let Addressing { framing, source, destination, traffic_class, hop_limit, .. } = addressing;
        let ethertype = (framing as u16).to_be_bytes();
        let (link, link_bytes) = match addressing.vlan {
            Some(Vlan { id, priority }) => {
                let tag = (u16::from(priority) << 13 | id).to_be_bytes();
                (
                    joined(&[&addressing.source_mac, &ETHERTYPE_VLAN.to_be_bytes(), &tag, &ethertype]),
                    ETHERNET_BYTES + TAG_BYTES,
                )
            }
            None => (joined(&[&addressing.source_mac, &ethertype]), ETHERNET_BYTES),
        };

        // The UDP checksum stays zero, over IPv6 too: the ICRC covers the same bytes (A17.3.2.4).
        let ports = [U16::new(addressing.source_port), U16::new(addressing.destination_port)];
        let ipv4 = |gid: Gid| std::array::from_fn(|index| gid.octets()[12 + index]);
        let network: [u8; _] = match framing {
            Framing::Ipv4 => joined(&[
                Ipv4 {
                    version: IPV4_NO_OPTIONS,
                    traffic_class,
                    length: U16::ZERO,
                    identification: U16::ZERO,
                    fragment: DONT_FRAGMENT.into(),
                    hop_limit,
                    protocol: PROTOCOL_UDP,
                    checksum: U16::ZERO,
                    source: ipv4(source),
                    destination: ipv4(destination),
                }
                .as_bytes(),
                ports.as_bytes(),
            ]),
            Framing::Ipv6 | Framing::Grh => joined(&[
                Ipv6 {
                    version_class_flow: (6 << 28
                        | u32::from(traffic_class) << 20
                        | addressing.flow_label & 0xf_ffff)
                        .into(),
                    payload_length: U16::ZERO,
                    next_header: if framing == Framing::Grh { NEXT_HEADER_BTH } else { PROTOCOL_UDP },
                    hop_limit,
                    source: source.octets(),
                    destination: destination.octets(),
                }
                .as_bytes(),
                ports.as_bytes(),
            ]),
        };
        let words = network[..size_of::<Ipv4>()].chunks(2);
        let partial_sum = words.map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
        Self { addressing, link, link_bytes, network, partial_sum }
    }

    /// The same flow in another traffic class.
    pub fn with_traffic_class(&self, traffic_class: u8) -> Self {
        Self::new(Addressing { traffic_class, ..self.addressing })
    }

    /// What the template was made from.
    #[inline]
    pub fn addressing(&self) -> &Addressing {
        &self.addressing
    }

    /// Where the payload of a packet with this header starts.
    #[inline]
    pub fn payload_offset(&self, header: &Header) -> usize {
        self.link_bytes + self.addressing.framing.header_bytes() + header.opcode.header_bytes()
    }

    /// The size of the frame that carries this header and payload.
    #[inline]
    pub fn frame_bytes(&self, header: &Header, payload_bytes: usize) -> usize {
        self.payload_offset(header) + payload_bytes.next_multiple_of(4) + ICRC_BYTES
    }

    /// Completes a frame of [`frame_bytes`](Self::frame_bytes) whose payload is already in place.
    pub fn seal(&self, frame: &mut FrameMut<'_>, next_hop: [u8; 6], header: &Header, payload_bytes: usize) {
        self.write_headers(frame, next_hop, header, payload_bytes);
        self.close(frame, payload_bytes, None);
    }

    /// Starts a frame of [`frame_bytes`](Self::frame_bytes) with its headers. If it returns an ICRC,
    /// that is to take in the payload as it is copied.
    #[inline(always)]
    pub fn open(
        &self,
        frame: &mut FrameMut<'_>,
        next_hop: [u8; 6],
        header: &Header,
        payload_bytes: usize,
    ) -> Option<Icrc> {
        self.write_headers(frame, next_hop, header, payload_bytes);
        let headers = || frame.as_frame().slice(self.link_bytes..self.payload_offset(header));
        Icrc::fuses(payload_bytes).then(|| Icrc::of(self.addressing.framing, headers()))
    }

    /// Ends a frame with its padding and ICRC, given what [`open`](Self::open) returned.
    #[inline(always)]
    pub fn close(&self, frame: &mut FrameMut<'_>, payload_bytes: usize, so_far: Option<Icrc>) {
        let icrc_at = frame.len() - ICRC_BYTES;
        let pad_at = icrc_at - pad_bytes(payload_bytes);
        if pad_at != icrc_at {
            frame.write(pad_at, &[0; 3]);
        }
        let icrc = match so_far {
            Some(mut icrc) => {
                icrc.update(frame.as_frame().slice(pad_at..icrc_at));
                icrc
            }
            None => Icrc::of(self.addressing.framing, frame.as_frame().slice(self.link_bytes..icrc_at)),
        };
        frame.write(icrc_at, &icrc.to_bytes());
    }

    #[inline(always)]
    fn write_headers(
        &self,
        frame: &mut FrameMut<'_>,
        next_hop: [u8; 6],
        header: &Header,
        payload_bytes: usize,
    ) {
        let length = (frame.len() - self.link_bytes) as u16;
        frame.head[..6].copy_from_slice(&next_hop);
        frame.head[6..ETHERNET_BYTES + TAG_BYTES].copy_from_slice(&self.link);
        let (network, transport) =
            frame.head[self.link_bytes..].split_at_mut(self.addressing.framing.header_bytes());
        self.write_network(network, length);
        header.write(transport, pad_bytes(payload_bytes));
    }

    #[inline(always)]
    fn write_network(&self, network: &mut [u8], length: u16) {
        const IPV4: usize = Framing::Ipv4.header_bytes();
        let set = |network: &mut [u8], at: usize, value: u16| {
            network[at..at + 2].copy_from_slice(&value.to_be_bytes())
        };
        let udp_length_at = |ip_bytes: usize| ip_bytes + std::mem::offset_of!(Udp, length);
        if self.addressing.framing == Framing::Ipv4 {
            network[..IPV4].copy_from_slice(&self.network[..IPV4]);
            let sum = self.partial_sum + u32::from(length);
            let sum = (sum & 0xffff) + (sum >> 16);
            set(network, std::mem::offset_of!(Ipv4, length), length);
            set(network, std::mem::offset_of!(Ipv4, checksum), !((sum + (sum >> 16)) as u16));
            set(network, udp_length_at(size_of::<Ipv4>()), length - size_of::<Ipv4>() as u16);
        } else {
            let (length, bytes) = (length - size_of::<Ipv6>() as u16, network.len());
            network.copy_from_slice(&self.network[..bytes]);
            set(network, std::mem::offset_of!(Ipv6, payload_length), length);
            if self.addressing.framing == Framing::Ipv6 {
                set(network, udp_length_at(size_of::<Ipv6>()), length);
            }
        }
    }
}

#[inline]
fn pad_bytes(payload_bytes: usize) -> usize {
    payload_bytes.wrapping_neg() % 4
}

/// The parts one after another, and then zeros.
fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

/// The outer headers of a received frame.
#[derive(Clone, Copy, Debug)]
pub struct Network<'a> {
    /// How the packet was carried.
    pub framing: Framing,
    /// Its tag, unless the NIC stripped it.
    pub vlan: Option<Vlan>,
    /// The sender.
    pub source: Gid,
    /// The address that it was sent to.
    pub destination: Gid,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// From the IP header or GRH up to the BTH.
    headers: &'a [u8],
}

impl<'a> Network<'a> {
    /// Returns the headers, and the part of the frame from the IP header through the ICRC, as the
    /// headers state it: Ethernet may have padded the frame beyond that.
    #[inline(always)]
    pub(super) fn read(head: &'a [u8]) -> Result<(Self, std::ops::Range<usize>), Malformed> {
        let word = |at: usize| {
            let bytes = head.get(at..).and_then(<[u8]>::first_chunk).ok_or(Malformed::Truncated)?;
            Ok(u16::from_be_bytes(*bytes))
        };
        let (vlan, start) = if word(ETHERNET_BYTES - 2)? == ETHERTYPE_VLAN {
            let tag = word(ETHERNET_BYTES)?;
            (Some(Vlan { id: tag & 0xfff, priority: (tag >> 13) as u8 }), ETHERNET_BYTES + TAG_BYTES)
        } else {
            (None, ETHERNET_BYTES)
        };
        let ethertype = word(start - 2)?;
        let framing = [Framing::Ipv4, Framing::Ipv6, Framing::Grh]
            .into_iter()
            .find(|&framing| framing as u16 == ethertype)
            .ok_or(Malformed::NotRoce)?;
        let headers = head.get(start..start + framing.header_bytes()).ok_or(Malformed::Truncated)?;

        let (source, destination, traffic_class, length) = if framing == Framing::Ipv4 {
            let (ip, _) = Ipv4::ref_from_prefix(headers).map_err(|_| Malformed::Truncated)?;
            if ip.version != IPV4_NO_OPTIONS
                || ip.protocol != PROTOCOL_UDP
                || ip.fragment.get() & FRAGMENT_BITS != 0
            {
                return Err(Malformed::NotRoce);
            }
            let gid = |octets: [u8; 4]| Gid::from(IpAddr::V4(Ipv4Addr::from(octets)));
            (gid(ip.source), gid(ip.destination), ip.traffic_class, usize::from(ip.length.get()))
        } else {
            let (ip, _) = Ipv6::ref_from_prefix(headers).map_err(|_| Malformed::Truncated)?;
            let next_header = if framing == Framing::Grh { NEXT_HEADER_BTH } else { PROTOCOL_UDP };
            if ip.version_class_flow.get() >> 28 != 6 || ip.next_header != next_header {
                return Err(Malformed::NotRoce);
            }
            let traffic_class = (ip.version_class_flow.get() >> 20) as u8;
            let length = size_of::<Ipv6>() + usize::from(ip.payload_length.get());
            (Gid::new(ip.source), Gid::new(ip.destination), traffic_class, length)
        };
        Ok((Self { framing, vlan, source, destination, traffic_class, headers }, start..start + length))
    }

    /// Whether a switch on the way marked the packet as having met congestion.
    #[inline]
    pub fn met_congestion(&self) -> bool {
        self.framing != Framing::Grh && self.traffic_class & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED
    }

    /// The UDP destination port; RoCEv1 has none.
    pub fn destination_port(&self) -> Option<u16> {
        let (_, udp) = Udp::ref_from_suffix(self.headers).ok().filter(|_| self.framing != Framing::Grh)?;
        Some(udp.destination_port.get())
    }

    /// What precedes a datagram in its receive buffer. An IPv4 header takes the last 20 bytes.
    pub fn grh(&self) -> [u8; GRH_BYTES] {
        let bytes = if self.framing == Framing::Ipv4 { size_of::<Ipv4>() } else { GRH_BYTES };
        let mut grh = [0; GRH_BYTES];
        grh[GRH_BYTES - bytes..].copy_from_slice(&self.headers[..bytes]);
        grh
    }
}
