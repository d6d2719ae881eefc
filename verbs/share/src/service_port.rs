//! The connection manager's ports, and which claims to one exclude each other. The directory and a server's ledger
//! both go by these rules.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xroce_datapath::wire::Gid;

/// Under a server only root has the ports below this, as in Linux's connection manager.
pub(crate) const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// A port of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct ServicePort {
    /// Whether it is in the UDP port space, and not the TCP one.
    pub datagram: bool,
    /// In host byte order.
    pub number: u16,
    /// The addresses that it is on.
    pub cover: Cover,
}

impl ServicePort {
    /// What is claimed of it: a chosen port is had on every address.
    pub(crate) fn held_as(self, mode: BindMode) -> Self {
        if mode == BindMode::Chosen { Self { cover: Cover::ANY, ..self } } else { self }
    }

    /// For a datagram port, the same one for connections. Whoever has that may be about to open this, as perftest does.
    pub(crate) fn forerunner(self) -> Option<Self> {
        self.datagram.then_some(Self { datagram: false, ..self })
    }
}

/// Some local addresses: a bit for the family, and a digest of the address or a wildcard. Two
/// addresses with one digest merely cannot have the same port in different processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Cover(pub(crate) u16);

impl Cover {
    pub(crate) const BITS: u32 = 15;
    const IPV6: u16 = 1 << (Self::BITS - 1);
    /// Every address of both families.
    pub const ANY: Self = Self(0);
    /// What a bind to 0.0.0.0 takes.
    pub const ANY_IPV4: Self = Self(1);
    /// What a bind to :: takes, if it is for IPv6 only.
    pub const ANY_IPV6: Self = Self(Self::IPV6 | 1);

    /// One address.
    pub fn address(ip: IpAddr) -> Self {
        let digest = u128::from_be_bytes(Gid::from(ip).octets()) % u128::from(Self::IPV6 - 2);
        Self(if ip.is_ipv6() { Self::IPV6 } else { 0 } | (digest as u16 + 2))
    }

    /// Whether they have an address in common.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.within().contains(&other) || other.within().contains(&self)
    }

    /// Itself, and the wildcards that include it.
    pub(crate) fn within(self) -> [Self; 3] {
        [self, Self(self.0 & Self::IPV6 | 1), Self::ANY]
    }
}

/// How a port is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub enum BindMode {
    /// Together with any others who share it.
    Shared,
    /// Alone.
    Exclusive,
    /// Alone, and requests for it come here.
    Listening,
    /// Not at all. It was bound or listened on here, and requests come here while nobody else listens.
    Former,
    /// Alone and on every address, having been chosen for port 0.
    Chosen,
}

impl BindMode {
    /// Those that keep others from the port.
    pub(crate) const HOLDING: [Self; 4] = [Self::Shared, Self::Exclusive, Self::Listening, Self::Chosen];

    /// Whether a port that one device holds so cannot be had by another as `wanted`.
    pub(crate) fn excludes(self, wanted: Self) -> bool {
        self != Self::Former && (self, wanted) != (Self::Shared, Self::Shared)
    }
}
