//! Copying a payload and taking its CRC in one pass, with 128-bit carry-less multiplication.
//!
//! The multiplier is the bottleneck, so the loads and stores are free. Where the processor has the
//! wider VPCLMULQDQ, crc32fast uses that after a plain copy, and this is left out.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::{
    __m128i, _mm_clmulepi64_si128, _mm_cvtsi32_si128, _mm_set_epi64x, _mm_storeu_si128, _mm_xor_si128,
};

const LANE_BYTES: usize = size_of::<__m128i>();
pub(super) const BLOCK_BYTES: usize = 4 * LANE_BYTES;

pub(super) fn is_possible() -> bool {
    is_x86_feature_detected!("pclmulqdq")
}

#[inline]
pub(super) fn is_worthwhile() -> bool {
    is_possible() && !is_x86_feature_detected!("vpclmulqdq")
}

/// x to the power of `bits`, modulo the CRC's polynomial, in the reflected form that folding takes.
const fn power(bits: usize) -> i64 {
    let (mut remainder, mut bit) = (1u32 << 31, 0);
    while bit < bits {
        remainder = (remainder >> 1) ^ ((remainder & 1) * 0xedb8_8320);
        bit += 1;
    }
    (remainder as i64) << 1
}

/// `earlier`, moved `BYTES` further on in the message, plus `later`.
#[inline]
#[target_feature(enable = "pclmulqdq")]
fn fold<const BYTES: usize>(earlier: __m128i, later: __m128i) -> __m128i {
    let by = _mm_set_epi64x(const { power(8 * BYTES - 32) }, const { power(8 * BYTES + 32) });
    _mm_xor_si128(
        _mm_xor_si128(later, _mm_clmulepi64_si128(earlier, by, 0x00)),
        _mm_clmulepi64_si128(earlier, by, 0x11),
    )
}

/// Fills `target`, which is whole blocks and not empty, from `source`. Returns sixteen bytes that
/// leave a zeroed CRC register as those bytes leave `register`.
///
/// # Safety
/// The processor has PCLMULQDQ, and `source` is mapped for the length of `target`.
#[target_feature(enable = "pclmulqdq")]
pub(super) unsafe fn copy(source: *const u8, target: &mut [u8], register: u32) -> [u8; LANE_BYTES] {
    let (bytes, target) = (target.len(), target.as_mut_ptr());
    let carry = |at: usize| {
        let lane: __m128i;
        // SAFETY: `at` is a lane within both ranges. The load is in assembly because the source is
        // user memory, which others may be writing; the CRC is of what was loaded, whatever it is.
        unsafe {
            asm!("movdqu {}, [{}]", out(xmm_reg) lane, in(reg) source.add(at), options(readonly, nostack, preserves_flags));
            _mm_storeu_si128(target.add(at).cast(), lane);
        }
        lane
    };
    let mut lanes = [0, 1, 2, 3].map(|lane| carry(lane * LANE_BYTES));
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(register as i32));
    for block in 1..bytes / BLOCK_BYTES {
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = fold::<BLOCK_BYTES>(*lane, carry(block * BLOCK_BYTES + index * LANE_BYTES));
        }
    }
    let front = fold::<LANE_BYTES>(lanes[0], lanes[1]);
    let all = fold::<{ 2 * LANE_BYTES }>(front, fold::<LANE_BYTES>(lanes[2], lanes[3]));
    // SAFETY: both types are sixteen plain bytes.
    unsafe { std::mem::transmute(all) }
}
