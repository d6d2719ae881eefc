//! The invariant CRC (IBA 7.8.1, RoCEv2 annex A17.3.3): CRC-32 of the packet from its IP header
//! or GRH through its padding, with every field that the network may change taken as all ones.

#[cfg(target_arch = "x86_64")]
mod fused;

use crc32fast::Hasher;

use super::Framing;
use crate::port::Frame;

/// The CRC of the eight 0xff bytes that stand in for InfiniBand's local route header.
const AFTER_LOCAL_ROUTE_HEADER: u32 = !0xdebb_20e3;

/// Every variant field lies within this many bytes.
const MASK_BYTES: usize = 64;

const fn mask(framing: Framing, variant_bytes: &[usize]) -> [u8; MASK_BYTES] {
    let mut mask = [0; MASK_BYTES];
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
    mask
}

/// Type of service, time to live, header checksum, UDP checksum.
static IPV4: [u8; MASK_BYTES] = mask(Framing::Ipv4, &[1, 8, 10, 11, 26, 27]);
/// Traffic class and flow label, hop limit, UDP checksum.
static IPV6: [u8; MASK_BYTES] = mask(Framing::Ipv6, &[1, 2, 3, 7, 46, 47]);
static GRH: [u8; MASK_BYTES] = mask(Framing::Grh, &[1, 2, 3, 7]);

/// An ICRC in the making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icrc(u32);

impl Icrc {
    /// Over `packet`, which starts with the IP header or GRH and holds the whole BTH.
    #[inline(always)]
    pub(super) fn of(framing: Framing, packet: Frame<'_>) -> Self {
        let mask = match framing {
            Framing::Ipv4 => &IPV4,
            Framing::Ipv6 => &IPV6,
            Framing::Grh => &GRH,
        };
        let (front, rest) = packet.head.split_at(packet.head.len().min(MASK_BYTES));
        let mut masked = *mask;
        match front.first_chunk::<MASK_BYTES>() {
            // The same loop, but of a known length it becomes four vector operations.
            Some(whole) => masked.iter_mut().zip(whole).for_each(|(masked, byte)| *masked |= byte),
            None => masked.iter_mut().zip(front).for_each(|(masked, byte)| *masked |= byte),
        }
        let mut icrc = Self(AFTER_LOCAL_ROUTE_HEADER);
        icrc.update(masked[..front.len()].into());
        icrc.update(Frame { head: rest, tail: packet.tail });
        icrc
    }

    /// Takes in more of the packet.
    #[inline(always)]
    pub fn update(&mut self, bytes: Frame<'_>) {
        for part in [bytes.head, bytes.tail] {
            if !part.is_empty() {
                let mut hasher = Hasher::new_with_initial(self.0);
                hasher.update(part);
                self.0 = hasher.finalize();
            }
        }
    }

    /// As it goes on the wire.
    #[inline]
    pub(super) fn to_bytes(self) -> [u8; 4] {
        self.0.to_le_bytes()
    }

    /// Whether a payload of this size is best taken in [while it is copied](Self::copy_front).
    #[inline]
    pub(super) fn fuses(payload_bytes: usize) -> bool {
        #[cfg(target_arch = "x86_64")]
        if fused::is_worthwhile() {
            return payload_bytes >= 4 * fused::BLOCK_BYTES;
        }
        let _ = payload_bytes;
        false
    }

    /// Copies the front of `source` to `target` and takes it in, in one pass. Returns how many bytes
    /// that was; the rest, which may be all of them, is the caller's to do.
    ///
    /// # Safety
    /// `source` is mapped for the length of `target`.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn copy_front(&mut self, source: *const u8, target: &mut [u8]) -> usize {
        #[cfg(target_arch = "x86_64")]
        if let bytes @ 1.. = target.len() - target.len() % fused::BLOCK_BYTES
            && fused::is_possible()
        {
            // SAFETY: the processor has just been asked, and the caller vouches for the source.
            let folded = unsafe { fused::copy(source, &mut target[..bytes], !self.0) };
            self.0 = !0;
            self.update(folded[..].into());
            return bytes;
        }
        let _ = (source, target);
        0
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_gives_the_same_bytes_and_crc_as_two() {
        let mut random = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4200).collect();
        for _ in 0..2000 {
            let (source, before) =
                (&source[random.usize(..64)..][..random.usize(..=4096)], Icrc(random.u32(..)));
            let (mut target, mut fused, mut plain) = (vec![0; source.len()], before, before);
            // SAFETY: the source is as long as the target.
            let bytes = unsafe { fused.copy_front(source.as_ptr(), &mut target) };
            plain.update(source[..bytes].into());
            assert_eq!((fused, &target[..bytes]), (plain, &source[..bytes]));
            assert!(bytes != 0 || !Icrc::fuses(source.len()));
        }
    }
}
