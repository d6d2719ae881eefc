//! The fields that the network may change, which the ICRC takes as all ones.

/// What to OR into the front of a packet, or of a part of one.
#[repr(C, align(64))]
pub(super) struct Mask([u8; Self::BYTES]);

/// Type of service, time to live, header checksum, UDP checksum, and the BTH's congestion bits.
pub(super) static IPV4: Mask = Mask::new(0, &[1, 8, 10, 11, 26, 27, 28 + 4]);
/// Traffic class and flow label, hop limit, UDP checksum, congestion bits.
pub(super) static IPV6: Mask = Mask::new(0x0f, &[1, 2, 3, 7, 46, 47, 48 + 4]);
pub(super) static GRH: Mask = Mask::new(0x0f, &[1, 2, 3, 7, 40 + 4]);
pub(super) static BTH: Mask = Mask::new(0, &[4]);
pub(super) static NONE: Mask = Mask::new(0, &[]);

impl Mask {
    /// Five lanes, the most that are read through one.
    pub const BYTES: usize = 80;

    const fn new(first_byte: u8, mut whole_bytes: &[usize]) -> Self {
        let mut bytes = [0; Self::BYTES];
        bytes[0] = first_byte;
        while let [at, rest @ ..] = whole_bytes {
            (bytes[*at], whole_bytes) = (0xff, rest);
        }
        Self(bytes)
    }

    /// The words of `bytes` that the mask covers, read through it.
    #[inline]
    pub fn words(&self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        let pairs = bytes.as_chunks().0.iter().zip(self.0.as_chunks().0);
        pairs.map(|(word, mask)| u32::from_le_bytes(*word) | u32::from_le_bytes(*mask))
    }
}
