//! CRC-32 by 128-bit carry-less multiplication, for the two jobs that a general library does slowly:
//! headers with fields masked out, and a payload that is being copied anyway.
//!
//! A *lane* is sixteen bytes of the message. Folding moves a lane further along, where it is added to
//! a later one, until the last is reduced to the CRC register (Gopal et al., Intel, 2009).
#![allow(unsafe_code)]

use std::arch::x86_64::{
    __m128i, _mm_clmulepi64_si128, _mm_cvtsi32_si128, _mm_extract_epi32, _mm_loadu_si128, _mm_or_si128,
    _mm_set_epi64x, _mm_shuffle_epi8, _mm_srli_si128, _mm_xor_si128,
};

use super::{FRONT_BYTES, Icrc, Mask};

const LANE_BYTES: usize = size_of::<__m128i>();

/// The CRC's polynomial, with its bits reflected.
const POLYNOMIAL: u64 = 0x1_db71_0641;

#[inline]
pub(super) fn is_possible() -> bool {
    is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("sse4.1")
}

/// In a fused copy the multiplier is the bottleneck, so the loads and stores are free. With the wider
/// VPCLMULQDQ, a plain copy and then crc32fast is faster still.
#[inline]
pub(super) fn is_worth_fusing() -> bool {
    is_possible() && !is_x86_feature_detected!("vpclmulqdq")
}

/// x to the power of `bits`, modulo the polynomial, in the reflected form that folding takes.
const fn power(bits: usize) -> i64 {
    let (mut remainder, mut bit) = (1u64 << 31, 0);
    while bit < bits {
        remainder = (remainder >> 1) ^ ((remainder & 1) * (POLYNOMIAL >> 1));
        bit += 1;
    }
    (remainder as i64) << 1
}

/// The number whose carry-less product with the polynomial ends in a one behind 63 zeros.
const fn reciprocal() -> i64 {
    let (mut reciprocal, mut product, mut bit) = (0, 1u64, 0);
    while bit < 64 {
        if product >> bit & 1 != 0 {
            (reciprocal, product) = (reciprocal | 1 << bit, product ^ POLYNOMIAL << bit);
        }
        bit += 1;
    }
    reciprocal
}

#[inline]
fn lane(bytes: &[u8]) -> __m128i {
    // SAFETY: the slice is a lane long, and every x86-64 processor has the instruction.
    unsafe { _mm_loadu_si128(bytes[..LANE_BYTES].as_ptr().cast()) }
}

/// What a lane is multiplied by to move it `BYTES` further on.
#[inline]
#[target_feature(enable = "sse2")]
fn distance<const BYTES: usize>() -> __m128i {
    _mm_set_epi64x(const { power(8 * BYTES - 32) }, const { power(8 * BYTES + 32) })
}

/// `earlier`, moved `BYTES` further on in the message, plus `later`.
#[inline]
#[target_feature(enable = "pclmulqdq,sse4.1")]
fn fold<const BYTES: usize>(earlier: __m128i, later: __m128i) -> __m128i {
    let by = distance::<BYTES>();
    _mm_xor_si128(
        _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, by, 0x00)),
        _mm_clmulepi64_si128(earlier, by, 0x11),
    )
}

/// The register after a message's last lane: half a fold, then Barrett's reduction.
#[inline]
#[target_feature(enable = "pclmulqdq,sse4.1")]
fn reduce(last: __m128i) -> u32 {
    let by = _mm_set_epi64x(const { reciprocal() }, const { power(96) });
    let short = _mm_xor_si128(_mm_clmulepi64_si128(last, by, 0x00), _mm_srli_si128(last, 8));
    let quotient = _mm_clmulepi64_si128(short, by, 0x10);
    let multiple = _mm_clmulepi64_si128(quotient, _mm_set_epi64x(0, POLYNOMIAL as i64), 0x00);
    _mm_extract_epi32(_mm_xor_si128(short, multiple), 2) as u32
}

/// The register after `front`, which is the start of a packet and a whole number of words.
///
/// Zeros in front of a message leave its CRC alone, so it is the first lane that is short.
#[target_feature(enable = "pclmulqdq,sse4.1")]
pub(super) fn masked(Mask { bytes: mask }: &Mask, front: &[u8]) -> u32 {
    /// From offset n, the shuffle that moves a lane's first n bytes to its end.
    static TO_THE_END: [u8; 2 * LANE_BYTES] = {
        let (mut shuffle, mut at) = ([0x80; 2 * LANE_BYTES], 0);
        while at < LANE_BYTES {
            shuffle[LANE_BYTES + at] = at as u8;
            at += 1;
        }
        shuffle
    };
    assert!((LANE_BYTES..=FRONT_BYTES).contains(&front.len()));
    let odd = front.len() % LANE_BYTES;
    let first = _mm_or_si128(_mm_shuffle_epi8(lane(front), lane(&TO_THE_END[odd..])), lane(&mask[odd..]));
    let rest = front[odd..].chunks_exact(LANE_BYTES).zip(mask[LANE_BYTES + odd..].chunks_exact(LANE_BYTES));
    reduce(
        rest.fold(first, |sum, (bytes, mask)| fold::<LANE_BYTES>(sum, _mm_or_si128(lane(bytes), lane(mask)))),
    )
}

/// A CRC that is spread over four lanes, so that a copy can fold each block of the message into them
/// as it passes. One exists only if the processor can do that.
#[repr(C)]
pub struct Lanes {
    sums: [__m128i; 4],
    /// The [`distance`] of one block.
    by: __m128i,
}

impl Lanes {
    /// The size of a block.
    pub const BLOCK_BYTES: usize = 4 * LANE_BYTES;

    #[target_feature(enable = "pclmulqdq,sse4.1")]
    fn register(&self) -> u32 {
        let [first, second, third, fourth] = self.sums;
        reduce(fold::<{ 2 * LANE_BYTES }>(
            fold::<LANE_BYTES>(first, second),
            fold::<LANE_BYTES>(third, fourth),
        ))
    }
}

impl Icrc {
    /// As lanes that the next block is to be added to, if the processor can fold them.
    #[inline]
    pub fn spread(self) -> Option<Lanes> {
        // SAFETY: every x86-64 processor has these instructions.
        let [first, zero, by] = unsafe {
            [_mm_cvtsi32_si128(!self.0 as i32), _mm_cvtsi32_si128(0), distance::<{ Lanes::BLOCK_BYTES }>()]
        };
        is_possible().then_some(Lanes { sums: [first, zero, zero, zero], by })
    }
}

impl From<Lanes> for Icrc {
    #[inline]
    fn from(lanes: Lanes) -> Self {
        // SAFETY: the processor was asked when the lanes were made.
        Self(!unsafe { lanes.register() })
    }
}
