//! The invariant CRC (IBA 7.8.1, RoCEv2 annex A17.3.3): CRC-32 of the packet from its IP header
//! or GRH through its padding, with every field that the network may change taken as all ones.

#[cfg(target_arch = "x86_64")]
mod folding;

use crc32fast::Hasher;

#[cfg(target_arch = "x86_64")]
pub use self::folding::Lanes;
use super::Framing;
use crate::port::Frame;

/// The CRC of the eight 0xff bytes that stand in for InfiniBand's local route header.
const AFTER_LOCAL_ROUTE_HEADER: u32 = !0xdebb_20e3;

/// The CRC of any message that ends in its own CRC.
const RESIDUE: u32 = 0x2144_df1c;

/// The most of a packet that is read through its mask. Every variant field lies in the first half.
const FRONT_BYTES: usize = 128;
const LEAD_BYTES: usize = 16;

/// What to OR into the front of a packet. A lead of zeros and four 0xff bytes comes before it, which
/// takes a zeroed register to where the local route header would.
#[repr(align(64))]
struct Mask {
    bytes: [u8; LEAD_BYTES + FRONT_BYTES],
}

impl Mask {
    const fn new(framing: Framing, variant_bytes: &[usize]) -> Self {
        let mut bytes = [0; LEAD_BYTES + FRONT_BYTES];
        let (lead, mask) = bytes.split_at_mut(LEAD_BYTES);
        *lead.last_chunk_mut().unwrap() = [0xff; 4];
        let mut index = 0;
        while index < variant_bytes.len() {
            mask[variant_bytes[index]] = 0xff;
            index += 1;
        }
        if !matches!(framing, Framing::Ipv4) {
            // The traffic class starts in the middle of the first byte.
            mask[0] = 0x0f;
        }
        // The BTH's congestion bits.
        mask[framing.header_bytes() + 4] = 0xff;
        Self { bytes }
    }

    #[inline]
    fn of(framing: Framing) -> &'static Self {
        /// Type of service, time to live, header checksum, UDP checksum.
        static IPV4: Mask = Mask::new(Framing::Ipv4, &[1, 8, 10, 11, 26, 27]);
        /// Traffic class and flow label, hop limit, UDP checksum.
        static IPV6: Mask = Mask::new(Framing::Ipv6, &[1, 2, 3, 7, 46, 47]);
        static GRH: Mask = Mask::new(Framing::Grh, &[1, 2, 3, 7]);
        match framing {
            Framing::Ipv4 => &IPV4,
            Framing::Ipv6 => &IPV6,
            Framing::Grh => &GRH,
        }
    }
}

/// An ICRC in the making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icrc(u32);

impl Icrc {
    /// Over `packet`, which starts with the IP header or GRH and has the whole BTH in its head.
    #[inline(always)]
    pub(crate) fn of(framing: Framing, packet: Frame<'_>) -> Self {
        let front_bytes =
            if packet.head.len() <= FRONT_BYTES { packet.head.len() & !3 } else { FRONT_BYTES / 2 };
        let (front, head) = packet.head.split_at(front_bytes);
        let mut icrc = Self::of_front(Mask::of(framing), front);
        icrc.update(Frame { head, tail: packet.tail });
        icrc
    }

    /// Over `outer`, which is just the IP and UDP headers or the GRH.
    #[allow(dead_code)]
    pub(crate) fn of_envelope(framing: Framing, outer: &[u8]) -> Self {
        Self::of_front(Mask::of(framing), &outer[..framing.header_bytes()])
    }

    /// Goes on from the envelope over `bytes`, a whole number of words with the BTH at the start of its head.
    #[allow(dead_code)]
    pub(crate) fn add_transport(self, bytes: Frame<'_>) -> Self {
        let (bth, head) = bytes.head.split_first_chunk::<12>().expect("the head holds the BTH");
        let mut bth = *bth;
        bth[4] = 0xff;
        let mut icrc = self.followed_by(&bth);
        icrc.update(Frame { head, tail: bytes.tail });
        icrc
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn of_front(mask: &Mask, front: &[u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if folding::is_possible() {
            // SAFETY: the processor has just been asked.
            return Self(!unsafe { folding::masked(mask, front) });
        }
        Self::of_front_portably(mask, front)
    }

    #[cfg_attr(target_arch = "x86_64", inline(never))]
    fn of_front_portably(mask: &Mask, front: &[u8]) -> Self {
        let mut masked = mask.bytes;
        let masked = &mut masked[LEAD_BYTES..][..front.len()];
        masked.iter_mut().zip(front).for_each(|(masked, byte)| *masked |= byte);
        Self(AFTER_LOCAL_ROUTE_HEADER).followed_by(masked)
    }

    #[inline(never)]
    fn followed_by(self, bytes: &[u8]) -> Self {
        let mut hasher = Hasher::new_with_initial(self.0);
        hasher.update(bytes);
        Self(hasher.finalize())
    }

    /// Whether what it has taken in ends with the right ICRC.
    #[inline]
    pub(crate) fn checks_out(self) -> bool {
        self.0 == RESIDUE
    }

    /// Takes in more of the packet.
    #[inline(always)]
    pub fn update(&mut self, bytes: Frame<'_>) {
        if !bytes.head.is_empty() {
            *self = self.followed_by(bytes.head);
        }
        if !bytes.tail.is_empty() {
            *self = self.followed_by(bytes.tail);
        }
    }

    /// As it goes on the wire.
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        self.0.to_le_bytes()
    }

    /// Whether a payload of this size is best taken in while it is copied.
    #[inline]
    pub(crate) fn fuses(payload_bytes: usize) -> bool {
        #[cfg(target_arch = "x86_64")]
        if payload_bytes >= 4 * Lanes::BLOCK_BYTES {
            return folding::is_worth_fusing();
        }
        let _ = payload_bytes;
        false
    }

    #[cfg(test)]
    pub(crate) fn seeded(register: u32) -> Self {
        Self(register)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_envelope_and_then_the_transport_make_the_whole() {
        let mut random = fastrand::Rng::with_seed(2);
        let packet: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(300).collect();
        for framing in [Framing::Ipv4, Framing::Ipv6, Framing::Grh] {
            let (outer, transport) = packet.split_at(framing.header_bytes());
            let parts = Icrc::of_envelope(framing, outer).add_transport(transport.into());
            assert_eq!(parts, Icrc::of(framing, packet[..].into()));
        }
    }

    #[test]
    fn the_vector_and_the_portable_way_agree_on_every_front() {
        let mut random = fastrand::Rng::with_seed(1);
        for framing in [Framing::Ipv4, Framing::Ipv6, Framing::Grh] {
            for bytes in (framing.header_bytes() + 12..=FRONT_BYTES).step_by(4) {
                let front: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(bytes).collect();
                let mask = Mask::of(framing);
                assert_eq!(
                    Icrc::of_front(mask, &front),
                    Icrc::of_front_portably(mask, &front),
                    "{bytes} bytes"
                );
            }
        }
    }
}
