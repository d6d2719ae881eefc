//! A received frame, parsed once into a view whose lengths are all checked.

use super::{Header, ICRC_BYTES, Icrc, Malformed, Network};
use crate::port::Frame;

/// A RoCE packet whose ICRC has yet to be [checked](Self::is_intact).
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The outer headers.
    pub network: Network<'a>,
    /// The transport headers.
    pub header: Header,
    /// The payload, without its padding.
    pub payload: Frame<'a>,
    /// From the IP header or GRH through the ICRC.
    protected: Frame<'a>,
}

impl<'a> Packet<'a> {
    /// Parses an Ethernet frame. No input makes it panic.
    pub fn parse(frame: Frame<'a>) -> Result<Self, Malformed> {
        Self::parse_with(frame, |packet| *packet)
    }

    /// The same, but lends the packet where it was built: moving it costs more than parsing it.
    #[inline(always)]
    pub fn parse_with<T>(frame: Frame<'a>, take: impl FnOnce(&Self) -> T) -> Result<T, Malformed> {
        let (network, extent) = Network::read(frame.head)?;
        if extent.end > frame.len() || extent.len() % 4 != 0 {
            return Err(Malformed::Truncated);
        }
        let protected = frame.slice(extent);
        let transport_at = network.framing.header_bytes();
        let (bth, extensions) = protected
            .head
            .get(transport_at..)
            .and_then(<[u8]>::split_first_chunk)
            .ok_or(Malformed::Truncated)?;
        let (header, pad_bytes) = Header::from_bth(bth)?;
        let payload_at = transport_at + header.opcode.header_bytes();
        if payload_at > protected.head.len() || payload_at + pad_bytes + ICRC_BYTES > protected.len() {
            return Err(Malformed::Truncated);
        }
        let payload = protected.slice(payload_at..protected.len() - pad_bytes - ICRC_BYTES);
        let mut packet = Self { network, header, payload, protected };
        if packet.header.opcode.extensions != 0 {
            packet.header.read_extensions(extensions).ok_or(Malformed::Truncated)?;
        }
        Ok(take(&packet))
    }

    /// Whether the ICRC matches.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        Icrc::of(self.network.framing, self.protected).checks_out()
    }
}
