//! RoCEv2 as a UDP socket has it: a *datagram* runs from the BTH through the ICRC, and the kernel writes the rest.

use std::mem::offset_of;

use super::icrc::Field;
use super::outer::{Ipv4, Udp};
use super::{Framing, ICRC_BYTES, Icrc, Room, Template};

/// How far the IPv4 identification and the UDP source port lie before the BTH.
const IDENTIFICATION: usize = Framing::Ipv4.header_bytes() - offset_of!(Ipv4, identification);
const SOURCE_PORT: usize = size_of::<Udp>() - offset_of!(Udp, source_port);
const CHECKSUM: usize = Framing::Ipv4.header_bytes() - offset_of!(Ipv4, checksum);

/// What each value of the identification's high and low byte does to the register, as that is at the BTH.
static IDENTIFICATIONS: [[u32; 256]; 2] = {
    let (mut effects, field, mut byte) = ([[0; _]; _], Field::before_end(IDENTIFICATION), 0);
    while byte < 256 {
        effects[0][byte] = field.effect((byte as u16) << 8);
        effects[1][byte] = field.effect(byte as u16);
        byte += 1;
    }
    effects
};

/// What to XOR into the ICRC of a datagram of `bytes`, if these bits of its source port change.
pub(crate) fn source_port_effect(bytes: usize, bits: u16) -> u32 {
    Field::before_end(SOURCE_PORT + bytes - ICRC_BYTES).effect(bits)
}

/// The same for its IPv4 identification.
#[inline]
pub(crate) fn identification_effect(bytes: usize, bits: u16) -> u32 {
    Field::before_end(IDENTIFICATION + bytes - ICRC_BYTES).effect(bits)
}

/// The ICRC over outer headers that the kernel will write, or has read.
#[derive(Clone, Copy)]
pub(crate) struct Preamble {
    icrc: Icrc,
    framing: Framing,
}

impl Preamble {
    /// For headers like a template's, but for these bits of the source port.
    #[inline]
    pub fn new(template: &Template, framing: Framing, port_bits: u16) -> Self {
        Self { icrc: Icrc(template.icrc.0 ^ Field::before_end(SOURCE_PORT).effect(port_bits)), framing }
    }

    #[inline]
    fn numbered(self, identification: u16) -> Icrc {
        let [high, low] = identification.to_be_bytes().map(usize::from);
        let effect = IDENTIFICATIONS[0][high] ^ IDENTIFICATIONS[1][low];
        Icrc(self.icrc.0 ^ if self.framing == Framing::Ipv4 { effect } else { 0 })
    }

    /// Room for a datagram from `start` to the end of `buffer`. What lies before, which must be something, is not
    /// touched.
    #[inline]
    pub fn begin(self, buffer: &mut [u8], start: usize, identification: u16) -> Room<'_> {
        Room { frame: buffer.into(), transport_at: start, icrc: self.numbered(identification) }
    }

    /// The IPv4 identification under which a datagram of the template's size is intact, or for IPv6 zero.
    /// It is quickest if that is the `likely` one.
    #[inline]
    pub fn identify(self, datagram: &[u8], likely: u16) -> Option<u16> {
        match (self.numbered(likely).add_transport(datagram.into()).error(), self.framing) {
            (0, Framing::Ipv4) => Some(likely),
            (0, _) => Some(0),
            (error, Framing::Ipv4) => {
                Field::before_end(IDENTIFICATION + datagram.len()).cause(error).map(|bits| likely ^ bits)
            }
            _ => None,
        }
    }
}

impl Template {
    /// Gives a frame that this template [began](Self::begin) an IPv4 identification.
    #[inline]
    pub(crate) fn set_identification(&self, frame: &mut [u8], identification: u16) {
        let checksum = &mut frame[self.transport_at - CHECKSUM..][..2];
        let (sum, carry) = (!u16::from_be_bytes([checksum[0], checksum[1]])).overflowing_add(identification);
        checksum.copy_from_slice(&(!(sum + u16::from(carry))).to_be_bytes());
        frame[self.transport_at - IDENTIFICATION..][..2].copy_from_slice(&identification.to_be_bytes());
    }
}
