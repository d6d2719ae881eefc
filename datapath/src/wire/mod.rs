//! RoCE as bytes: headers, opcodes and the invariant CRC. Nothing here keeps state.
//!
//! A frame is an [`Envelope`] (Ethernet, then IP and UDP or a GRH), a [`Header`] (the BTH and the
//! extensions that its opcode calls for), a payload padded to four bytes, and the ICRC.

mod datagram;
mod envelope;
pub mod forge;
mod header;
pub(crate) mod icrc;
mod network;
mod numbers;
mod opcode;
mod outer;
mod packet;
mod room;
#[cfg(test)]
mod tests;

pub(crate) use datagram::{Preamble, identification_effect, source_port_effect};
pub(crate) use envelope::MAX_OUTER_BYTES;
pub use envelope::{Addressing, Envelope, Template, flow_digest};
pub use header::{Aeth, Feth, Header, Nak, Remote, Syndrome};
pub(crate) use header::{Bth, Reth};
pub use icrc::Icrc;
pub use network::Network;
pub(crate) use network::{LinkLayer, OwnedNetwork};
pub use numbers::{Gid, Mtu, Psn, Qpn, block_of};
pub(crate) use opcode::code;
pub use opcode::{Kind, Opcode, Position, Service, Trailer};
pub use outer::{FIRST_SOURCE_PORT, Framing, GRH_BYTES, ICRC_BYTES, Malformed, ROCE_UDP_PORT, Vlan};
pub use packet::{OpenedFrame, Packet};
pub use room::Room;
pub(crate) use room::copy_summing;
