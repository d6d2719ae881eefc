//! RoCE as bytes: headers, opcodes and the invariant CRC. Nothing here keeps state.
//!
//! A frame is an [`Envelope`] (Ethernet, then IP and UDP or a GRH), a [`Header`] (the BTH and the
//! extensions that its opcode calls for), a payload padded to four bytes, and the ICRC.

mod envelope;
mod header;
pub(crate) mod icrc;
mod network;
mod numbers;
mod opcode;
mod outer;
mod packet;
#[cfg(test)]
mod tests;

pub use envelope::{Addressing, Envelope};
pub use header::{Aeth, Header, Nak, Remote, Syndrome};
pub use icrc::Icrc;
pub use network::Network;
pub use numbers::{Gid, Mtu, Psn, Qpn};
pub use opcode::{Kind, Opcode, Position, Service, Trailer};
pub use outer::{Framing, Vlan};
pub use packet::Packet;

/// The UDP destination port of RoCEv2.
pub const ROCE_UDP_PORT: u16 = 4791;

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
