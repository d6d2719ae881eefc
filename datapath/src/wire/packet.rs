//! A received frame, parsed once into a view whose lengths are all checked.

use super::{Header, ICRC_BYTES, Icrc, Network};
use crate::port::Frame;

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
    #[inline(always)]
    pub fn parse(frame: Frame<'a>) -> Result<Self, Malformed> {
        let (network, extent) = Network::read(frame.head)?;
        if extent.end > frame.len() || extent.len() % 4 != 0 {
            return Err(Malformed::Truncated);
        }
        let protected = frame.slice(extent);
        let transport_at = network.framing.header_bytes();
        let (header, frontmatter) =
            protected.head.get(transport_at..).and_then(Header::read).ok_or(Malformed::Truncated)?;
        if !frontmatter.known_version {
            return Err(Malformed::UnknownVersion);
        }
        if !frontmatter.default_partition {
            return Err(Malformed::WrongPartition);
        }
        let payload_at = transport_at + header.opcode.header_bytes();
        let payload_bytes = protected
            .len()
            .checked_sub(payload_at + frontmatter.pad_bytes + ICRC_BYTES)
            .ok_or(Malformed::Truncated)?;
        Ok(Self {
            network,
            header,
            payload: protected.slice(payload_at..payload_at + payload_bytes),
            protected,
        })
    }

    /// Whether the ICRC matches.
    #[inline]
    pub fn is_intact(&self) -> bool {
        let icrc_at = self.protected.len() - ICRC_BYTES;
        Icrc::of(self.network.framing, self.protected.slice(0..icrc_at)).to_bytes()
            == self.protected.array(icrc_at)
    }
}
