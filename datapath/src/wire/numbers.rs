//! The protocol's numbers as types, so that masking and wrapping are written once.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MASK_24: u32 = (1 << 24) - 1;

/// A 24-bit packet sequence number. Not `Ord`: points on a circle have no total order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits, as adapters do.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// It is below 2^24.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN of a packet, given its place in a count that never wraps.
    pub(crate) const fn of(sequence: u64) -> Self {
        Self::new(sequence as u32)
    }

    /// How far this lies ahead of that packet. The half of the circle behind it is negative.
    pub(crate) const fn ahead_of(self, sequence: u64) -> i32 {
        (self.0.wrapping_sub(sequence as u32) << 8) as i32 >> 8
    }
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Qpn(u32);

impl Qpn {
    /// The general services queue pair, where the connection manager listens.
    pub const MANAGEMENT: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits, as adapters do.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// It is below 2^24.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// The top byte, which tells the processes on an interface apart.
#[inline]
pub fn block_of(number: Qpn) -> u8 {
    (number.0 >> u16::BITS) as u8
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A global identifier: an IPv6 address, or an IPv4 one mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// From bytes in network order.
    pub const fn new(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// The bytes in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The IP address that this stands for.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// The most payload that one packet carries. The discriminants are InfiniBand's encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512 = 2,
    Bytes1024 = 3,
    Bytes2048 = 4,
    Bytes4096 = 5,
}

impl Mtu {
    const ALL: [Self; 5] =
        [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];

    /// What Linux allows around a payload, so that both give a link the same MTU: a GRH, UDP, the BTH, the headers of
    /// XRC and of an atomic, and the ICRC.
    const OVERHEAD_BYTES: u32 = 40 + 8 + 12 + 4 + 28 + 4;

    /// From InfiniBand's encoding, 1 to 5.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| mtu as u32 == code)
    }

    /// From a size, which must be a power of two from 256 to 4096.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// The largest whose packets fit a link with this IP MTU.
    pub fn largest_for_link(link_mtu_bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.link_mtu_bytes() <= link_mtu_bytes)
    }

    /// A power of two, from 256 to 4096.
    pub const fn bytes(self) -> u32 {
        1 << self.shift()
    }

    /// The IP MTU that a link needs to carry these packets.
    pub const fn link_mtu_bytes(self) -> u32 {
        self.bytes() + Self::OVERHEAD_BYTES
    }

    /// The packets of a message; an empty one still takes one.
    pub(crate) const fn packets(self, message_bytes: u32) -> u32 {
        (message_bytes.saturating_sub(1) >> self.shift()) + 1
    }

    const fn shift(self) -> u32 {
        7 + self as u32
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
