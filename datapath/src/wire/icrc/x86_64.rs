//! The CRC by AVX and PCLMULQDQ, or two or four times as wide by VPCLMULQDQ. `x86_64.s` has the method.
#![allow(unsafe_code)]

use std::arch::naked_asm;

use super::level::Level;
use super::mask::Mask;
use super::polynomial::{POLYNOMIAL, distance, power, reciprocal};

const LANE_BYTES: usize = 16;

/// Laid out as `x86_64.s` expects.
#[repr(C, align(64))]
pub(crate) struct Constants {
    /// From offset n, the shuffle that moves a lane's first n bytes to its end.
    to_the_end: [[u8; LANE_BYTES]; 2],
    barrett: [u64; 2],
    polynomial: [u64; 2],
    /// For each lane of a vector.
    distances: [[[u64; 2]; 4]; 5],
}

pub(crate) static CONSTANTS: Constants = Constants {
    to_the_end: [[0x80; LANE_BYTES], [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]],
    barrett: [power(96), reciprocal()],
    polynomial: [POLYNOMIAL, 0],
    distances: [
        [distance(16); 4],
        [distance(32); 4],
        [distance(64); 4],
        [distance(128); 4],
        [distance(256); 4],
    ],
};

/// Zeros in front of a message leave its CRC alone, so it is the first lane that is short. That and
/// `MASKED` more are read through the mask.
#[unsafe(naked)]
unsafe extern "C" fn lanes<const MASKED: usize, const IS_FRESH: bool>(
    mask: &Mask,
    words: *const u8,
    bytes: usize,
    register: u32,
    level: Level,
    constants: &Constants,
) -> u32 {
    naked_asm!(
        include_str!("x86_64.s"),
        "vmovd xmm0, ecx; load {from}, x, 1, rsi; vpor xmm1, xmm1, [rdi]; vpxor xmm0, xmm0, xmm1",
        // The place of the first lane's last byte.
        "lea eax, [rdx - 1]; and eax, 15",
        "vpshufb xmm0, xmm0, [r9 + TO_THE_END + rax + 1]",
        ".irp lane, 0, 1, 2, 3; .if \\lane < {masked}",
        "load {from}, x, 1, rsi+rax+1+16*\\lane; vpor xmm1, xmm1, [rdi + rax + 1 + 16 * \\lane]",
        "fold x, 0, [r9+BY_LANE], xmm1",
        ".endif; .endr",
        "add rsi, rdx; sub rax, rdx; add rax, 1 + 16 * {masked}",
        "finish {from}, eax",
        masked = const MASKED,
        from = const IS_FRESH as u8,
    )
}

/// Less than a lane, loaded by words.
#[inline(always)]
unsafe fn one_lane(mask: &Mask, mut register: u32, words: &[u8]) -> u32 {
    #[unsafe(naked)]
    unsafe extern "C" fn reduce(lane: u128, constants: &Constants) -> u32 {
        naked_asm!(
            include_str!("x86_64.s"),
            "vmovq xmm0, rdi; vpinsrq xmm0, xmm0, rsi, 1; mov r9, rdx; reduce eax; ret"
        )
    }
    let lane = mask
        .words(words)
        .fold(0, |lane, word| lane >> 32 | u128::from(word ^ std::mem::take(&mut register)) << 96);
    // SAFETY: as the caller promises.
    unsafe { reduce(lane, &CONSTANTS) }
}

/// The register after `words`, of which the mask reaches no further than a word and `MASKED` lanes.
///
/// # Safety
/// The processor has `level`, which is not the portable one.
#[inline(always)]
pub(super) unsafe fn sum<const MASKED: usize, const IS_FRESH: bool>(
    mask: &Mask,
    words: &[u8],
    register: u32,
    level: Level,
) -> u32 {
    // SAFETY: a whole lane can be loaded from the start, and `MASKED` from the end of the first.
    unsafe {
        match words.len() {
            bytes if bytes > MASKED.max(1) * LANE_BYTES => {
                lanes::<MASKED, IS_FRESH>(mask, words.as_ptr(), bytes, register, level, &CONSTANTS)
            }
            // A BTH alone, as in front of most long payloads.
            12 if IS_FRESH => one_lane(mask, register, words),
            // An acknowledgement.
            16 if IS_FRESH => lanes::<0, true>(mask, words.as_ptr(), 16, register, level, &CONSTANTS),
            _ => few_lanes(mask, words, register, level),
        }
    }
}

/// Up to four lanes, all of them masked.
#[inline(never)]
unsafe fn few_lanes(mask: &Mask, words: &[u8], register: u32, level: Level) -> u32 {
    let lanes = match words.len() {
        0 => return register,
        // SAFETY: as the caller promises.
        1..16 => return unsafe { one_lane(mask, register, words) },
        bytes => [lanes::<0, false>, lanes::<1, false>, lanes::<2, false>, lanes::<3, false>]
            [(bytes - 1) / LANE_BYTES],
    };
    // SAFETY: there are as many lanes as the routine masks.
    unsafe { lanes(mask, words.as_ptr(), words.len(), register, level, &CONSTANTS) }
}
