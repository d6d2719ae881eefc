//! The invariant CRC (IBA 7.8.1, RoCEv2 annex A17.3.3): CRC-32 of the packet from its IP header
//! or GRH through its padding, with every field that the network may change taken as all ones.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
pub(crate) mod arch;
mod field;
mod level;
mod mask;
pub(crate) mod polynomial;
mod portable;
#[cfg(test)]
mod tests;

pub(crate) use self::field::Field;
pub(crate) use self::level::Level;
use self::mask::Mask;
use super::Framing;
use crate::port::Frame;

/// An ICRC in the making: the CRC register, which is inverted only for the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icrc(pub(crate) u32);

impl Icrc {
    /// After the eight 0xff bytes that stand in for InfiniBand's local route header.
    const START: Self = Self(0xdebb_20e3);
    /// After any message that ends in its own CRC.
    const RESIDUE: Self = Self(0xdebb_20e3);

    /// Over `packet`, a whole number of words that starts with the IP header or GRH and has the BTH in its head.
    #[inline(always)]
    pub(crate) fn of(framing: Framing, packet: Frame<'_>) -> Self {
        match framing {
            Framing::Ipv4 => Self::START.add_frame::<2, false>(&mask::IPV4, packet),
            Framing::Ipv6 => Self::START.add_frame::<4, false>(&mask::IPV6, packet),
            Framing::Grh => Self::START.add_frame::<4, false>(&mask::GRH, packet),
        }
    }

    /// Over `outer`, which is just the IP and UDP headers or the GRH.
    #[inline]
    pub(crate) fn of_envelope(framing: Framing, outer: &[u8]) -> Self {
        let outer = &outer[..framing.header_bytes()];
        match framing {
            Framing::Ipv4 => Self::START.add_words::<1, false>(&mask::IPV4, outer),
            Framing::Ipv6 => Self::START.add_words::<2, false>(&mask::IPV6, outer),
            Framing::Grh => Self::START.add_words::<2, false>(&mask::GRH, outer),
        }
    }

    /// Goes on from the envelope over `bytes`, a whole number of words with the BTH at the start of its head.
    /// It is fastest if no word of them was written in parts.
    #[inline(always)]
    pub(crate) fn add_transport(self, bytes: Frame<'_>) -> Self {
        self.add_frame::<1, true>(&mask::BTH, bytes)
    }

    /// Takes in more of the packet.
    #[inline(always)]
    pub fn update(&mut self, bytes: Frame<'_>) {
        if !bytes.is_empty() {
            *self = self.add_bytes(bytes.head, bytes.tail);
        }
    }

    /// Whether what it has taken in ends with the right ICRC.
    #[inline]
    pub(crate) fn checks_out(self) -> bool {
        self == Self::RESIDUE
    }

    /// The bits by which it does not.
    #[inline]
    pub(crate) fn error(self) -> u32 {
        self.0 ^ Self::RESIDUE.0
    }

    /// As it goes on the wire.
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        (!self.0).to_le_bytes()
    }

    /// Whether a payload of this size is best taken in while it is copied.
    #[inline]
    pub(crate) fn fuses(payload_bytes: usize) -> bool {
        payload_bytes >= 256
    }

    #[inline(always)]
    fn add_frame<const MASKED: usize, const IS_FRESH: bool>(self, mask: &Mask, frame: Frame<'_>) -> Self {
        if frame.tail.is_empty() {
            self.add_words::<MASKED, IS_FRESH>(mask, frame.head)
        } else {
            self.add_segments(mask, frame.head, frame.tail)
        }
    }

    #[inline(never)]
    fn add_segments(self, mask: &Mask, head: &[u8], tail: &[u8]) -> Self {
        let (words, odd) = head.split_at(head.len() & !3);
        self.add_words::<4, false>(mask, words).add_bytes(odd, tail)
    }

    #[inline(never)]
    fn add_bytes(mut self, head: &[u8], tail: &[u8]) -> Self {
        for bytes in [head, tail] {
            let (odd, words) = bytes.split_at(bytes.len() % 4);
            if !odd.is_empty() {
                self.0 = portable::bytes(odd, self.0);
            }
            if !words.is_empty() {
                self = self.add_words::<0, false>(&mask::NONE, words);
            }
        }
        self
    }

    /// The mask must reach no further into `words` than one word and `MASKED` times 16 bytes.
    /// `IS_FRESH` says that they have just been written.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn add_words<const MASKED: usize, const IS_FRESH: bool>(self, mask: &Mask, words: &[u8]) -> Self {
        debug_assert_eq!(words.len() % 4, 0);
        let level = Level::known();
        if level < Level::NARROW {
            return self.add_portably(mask, words);
        }
        // SAFETY: the processor has that level.
        Self(unsafe { arch::sum::<MASKED, IS_FRESH>(mask, words, self.0, level) })
    }

    #[cold]
    fn add_portably(self, mask: &Mask, words: &[u8]) -> Self {
        Level::ask();
        Self(portable::sum(mask, words, self.0))
    }
}
