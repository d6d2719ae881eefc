//! The invariant CRC (IBA 7.8.1, RoCEv2 annex A17.3.3): CRC-32 of the packet from its IP header
//! or GRH through its padding, with every field that the network may change taken as all ones.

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

/// The ICRC of `packet`, which runs from the IP header or GRH up to the ICRC's place.
#[inline]
pub(super) fn compute(framing: Framing, packet: Frame<'_>) -> u32 {
    let mask = match framing {
        Framing::Ipv4 => &IPV4,
        Framing::Ipv6 => &IPV6,
        Framing::Grh => &GRH,
    };
    let (front, rest) = packet.head.split_at(packet.head.len().min(MASK_BYTES));
    let mut masked = *mask;
    masked.iter_mut().zip(front).for_each(|(masked, byte)| *masked |= byte);

    let mut hasher = Hasher::new_with_initial(AFTER_LOCAL_ROUTE_HEADER);
    for part in [&masked[..front.len()], rest, packet.tail] {
        if !part.is_empty() {
            hasher.update(part);
        }
    }
    hasher.finalize()
}
