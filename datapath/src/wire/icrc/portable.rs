//! The CRC on any processor.

use crc32fast::Hasher;

use super::mask::Mask;

/// The register after `bytes`.
#[inline(never)]
pub(super) fn bytes(bytes: &[u8], register: u32) -> u32 {
    let mut hasher = Hasher::new_with_initial(!register);
    hasher.update(bytes);
    !hasher.finalize()
}

/// The register after `words`, read through the mask.
pub(super) fn sum(mask: &Mask, words: &[u8], register: u32) -> u32 {
    let (front, rest) = words.split_at(words.len().min(Mask::BYTES));
    let mut masked = [[0; 4]; Mask::BYTES / 4];
    masked.iter_mut().zip(mask.words(front)).for_each(|(masked, word)| *masked = word.to_le_bytes());
    bytes(rest, bytes(&masked.as_flattened()[..front.len()], register))
}
