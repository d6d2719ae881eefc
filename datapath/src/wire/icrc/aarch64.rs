//! Headers by the CRC32 instructions. What is longer goes to crc32fast, which has them and PMULL.
#![allow(unsafe_code)]

use std::arch::aarch64::__crc32w;

use super::level::Level;
use super::mask::Mask;
use super::portable;

/// The register after `words`.
///
/// # Safety
/// The processor has `level`, which is not the portable one.
#[target_feature(enable = "crc")]
pub(super) unsafe fn sum<const MASKED: usize, const IS_FRESH: bool>(
    mask: &Mask,
    words: &[u8],
    register: u32,
    _: Level,
) -> u32 {
    let register = mask.words(words).fold(register, |register, word| __crc32w(register, word));
    portable::bytes(words.get(Mask::BYTES..).unwrap_or_default(), register)
}
