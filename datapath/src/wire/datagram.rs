//! RoCEv2 as a UDP socket has it: a *datagram* runs from the BTH through the ICRC, and the kernel writes the rest.

use std::mem::offset_of;

use super::icrc::Field;
use super::outer::{Ipv4, Udp};
use super::{Framing, ICRC_BYTES, Template};

/// How far the IPv4 identification and the UDP source port lie before the BTH.
const IDENTIFICATION: usize = Framing::Ipv4.header_bytes() - offset_of!(Ipv4, identification);
const SOURCE_PORT: usize = size_of::<Udp>() - offset_of!(Udp, source_port);
const CHECKSUM: usize = Framing::Ipv4.header_bytes() - offset_of!(Ipv4, checksum);

/// What to XOR into the ICRC of a datagram of `bytes`, if these bits of its source port change.
pub(crate) fn source_port_effect(bytes: usize, bits: u16) -> u32 {
    Field::before_end(SOURCE_PORT + bytes - ICRC_BYTES).effect(bits)
}

/// The same for its IPv4 identification.
#[inline]
pub(crate) fn identification_effect(bytes: usize, bits: u16) -> u32 {
    Field::before_end(IDENTIFICATION + bytes - ICRC_BYTES).effect(bits)
}

impl Template {
    /// The IPv4 identification under which a datagram of this template's size is intact, or for IPv6 zero.
    /// It is quickest if that is the `likely` one.
    #[inline]
    pub(crate) fn identify(&self, framing: Framing, datagram: &[u8], likely: u16) -> Option<u16> {
        let field = Field::before_end(IDENTIFICATION + datagram.len());
        match self.icrc.add_transport(datagram.into()).error() {
            0 => Some(0),
            _ if framing != Framing::Ipv4 => None,
            error if error == field.effect(likely) => Some(likely),
            error => field.cause(error),
        }
    }

    /// Gives a frame that this template [began](Self::begin) an IPv4 identification.
    #[inline]
    pub(crate) fn set_identification(&self, frame: &mut [u8], identification: u16) {
        let checksum = &mut frame[self.transport_at - CHECKSUM..][..2];
        let (sum, carry) = (!u16::from_be_bytes([checksum[0], checksum[1]])).overflowing_add(identification);
        checksum.copy_from_slice(&(!(sum + u16::from(carry))).to_be_bytes());
        frame[self.transport_at - IDENTIFICATION..][..2].copy_from_slice(&identification.to_be_bytes());
    }
}
