//! The layouts of what goes around the transport headers: Ethernet, a VLAN tag, and IP with UDP or a GRH.

use zerocopy::byteorder::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The UDP destination port of RoCEv2.
pub const ROCE_UDP_PORT: u16 = 4791;
/// Its source ports come from the dynamic range (A17.3.2.1).
pub const FIRST_SOURCE_PORT: u16 = 0xc000;

/// The size of the invariant CRC that ends every packet.
pub const ICRC_BYTES: usize = 4;

/// The room for a global route header in front of every received datagram.
pub const GRH_BYTES: usize = 40;

/// Why a frame is no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// Another protocol, an IP fragment, or IP with options.
    NotRoce,
    /// Shorter than its headers say, or not a whole number of words.
    Truncated,
    /// A transport header version other than 0.
    UnknownVersion,
    /// A partition other than the default one.
    WrongPartition,
}

pub(super) const ETHERNET_BYTES: usize = 14;
pub(super) const TAG_BYTES: usize = 4;
pub(super) const ETHERTYPE_VLAN: u16 = 0x8100;
pub(super) const PROTOCOL_UDP: u8 = 17;
pub(super) const NEXT_HEADER_BTH: u8 = 0x1b;
pub(super) const IPV4_NO_OPTIONS: u8 = 0x45;
pub(super) const DONT_FRAGMENT: u16 = 0x4000;
pub(super) const FRAGMENT_BITS: u16 = 0x3fff;
pub(super) const CONGESTION_EXPERIENCED: u8 = 0b11;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Ipv4 {
    pub version: u8,
    pub traffic_class: u8,
    pub length: U16,
    pub identification: U16,
    pub fragment: U16,
    pub hop_limit: u8,
    pub protocol: u8,
    pub checksum: U16,
    pub source: [u8; 4],
    pub destination: [u8; 4],
}

/// Also the layout of a GRH.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Ipv6 {
    pub version_class_flow: U32,
    pub payload_length: U16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: [u8; 16],
    pub destination: [u8; 16],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Udp {
    pub source_port: U16,
    pub destination_port: U16,
    pub length: U16,
    pub checksum: U16,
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
    /// Twelve bits. Zero means that the tag carries only a priority.
    pub id: u16,
    /// The priority, 0 to 7.
    pub priority: u8,
}
