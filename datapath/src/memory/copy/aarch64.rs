//! aarch64 reorders plain stores, so those that must ascend are releases, a word at a time.

use std::arch::{asm, naked_asm};

use super::terms::{Fault, Order, Outcome};
use crate::wire::icrc::Level;
use crate::wire::icrc::polynomial::distance;

/// What [`load_folding`] needs of the processor, and the unit of its length.
pub(super) const FOLDING_LEVEL: Level = Level::WIDE;
pub(super) const FOLDING_BYTES: usize = 64;

/// Moves `$bytes` from x1 to x0 through `$register`, and advances both. `$size` ends the mnemonics.
macro_rules! piece {
    ($store:literal, $size:literal, $register:literal, $bytes:literal) => {
        concat!(
            concat!("ldr", $size, " ", $register, ", [x1], ", $bytes, "\n"),
            concat!($store, $size, " ", $register, ", [x0]\n"),
            concat!("add x0, x0, ", $bytes, "; sub x2, x2, ", $bytes),
        )
    };
}

/// The same if that bit of the user's pointer is set. With too little left, it goes to the tail.
macro_rules! head {
    ($user:literal, $bit:literal, $store:literal, $size:literal, $bytes:literal) => {
        concat!(
            concat!("tbz ", $user, ", ", $bit, ", 9f; cmp x2, ", $bytes, "; b.lo 4f\n"),
            piece!($store, $size, "w3", $bytes),
            "\n9:",
        )
    };
}

/// The same if that bit of the count is set.
macro_rules! tail {
    ($bit:literal, $store:literal, $size:literal, $bytes:literal) => {
        concat!("tbz x2, ", $bit, ", 9f\n", piece!($store, $size, "w3", $bytes), "\n9:")
    };
}

/// Defines a copy in ascending, naturally aligned pieces. `$user` is the user's pointer, and `$bulk` may
/// move any number of words first.
macro_rules! copy {
    ($name:ident, user: $user:literal, store: $store:literal, bulk: $bulk:expr) => {
        #[unsafe(naked)]
        #[unsafe(link_section = "xroce_copy")]
        pub(super) unsafe extern "C" fn $name(target: *mut u8, source: *const u8, bytes: usize) -> Outcome {
            naked_asm!(
                // Ever larger pieces, until the user's side is aligned or too little is left.
                concat!("tst ", $user, ", 7; b.eq 2f"),
                head!($user, 0, $store, "b", 1),
                head!($user, 1, $store, "h", 2),
                head!($user, 2, $store, "", 4),
                "2:",
                $bulk,
                "3: cmp x2, 8; b.lo 4f",
                piece!($store, "", "x3", 8),
                "b 3b",
                // Ever smaller pieces.
                "4:",
                tail!(2, $store, "", 4),
                tail!(1, $store, "h", 2),
                tail!(0, $store, "b", 1),
                "mov x0, 0; ret",
            )
        }
    };
}

/// A vector register is moved as two words, each whole if it is aligned.
macro_rules! by_cache_lines {
    () => {
        "cmp x2, 64; b.lo 3f
         9: ldp q0, q1, [x1]; ldp q2, q3, [x1, 32]; stp q0, q1, [x0]; stp q2, q3, [x0, 32]
         add x1, x1, 64; add x0, x0, 64; sub x2, x2, 64; cmp x2, 64; b.hs 9b"
    };
}

copy!(from_user, user: "x1", store: "str", bulk: by_cache_lines!());
pub(super) use from_user as from_user_to_link;
copy!(to_user, user: "x0", store: "str", bulk: by_cache_lines!());
copy!(to_user_ascending, user: "x0", store: "stlr", bulk: "");

/// Folds each block of four 16-byte lanes into the next by PMULL, and sums the last by CRC32.
#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
unsafe extern "C" fn from_user_folding(
    target: *mut u8,
    source: *const u8,
    bytes: usize,
    register: u32,
    by_block: &[u64; 2],
) -> Outcome {
    naked_asm!(
        ".arch_extension aes; .arch_extension crc",
        "ldp q0, q1, [x1]; ldp q2, q3, [x1, 32]; stp q0, q1, [x0]; stp q2, q3, [x0, 32]",
        "fmov s4, w3; eor v0.16b, v0.16b, v4.16b; ldr q4, [x4]; b 3f",
        "2: ldp q20, q21, [x1, 64]!; ldp q22, q23, [x1, 32]; stp q20, q21, [x0, 64]!; stp q22, q23, [x0, 32]",
        ".irp lane, 0, 1, 2, 3",
        "pmull v5.1q, v\\lane\\().1d, v4.1d; eor v5.16b, v5.16b, v2\\lane\\().16b",
        "pmull2 v\\lane\\().1q, v\\lane\\().2d, v4.2d; eor v\\lane\\().16b, v\\lane\\().16b, v5.16b",
        ".endr",
        "3: subs x2, x2, 64; b.ne 2b",
        "mov x1, 0",
        ".irp lane, 0, 1, 2, 3",
        "mov x2, v\\lane\\().d[0]; crc32x w1, w1, x2; mov x2, v\\lane\\().d[1]; crc32x w1, w1, x2",
        ".endr",
        "mov x0, 0; ret",
    )
}

#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
pub(super) unsafe extern "C" fn add_to_word(word: *mut u64, addend: u64) -> Outcome {
    naked_asm!(
        "2: ldaxr x3, [x0]; add x4, x3, x1; stlxr w5, x4, [x0]; cbnz w5, 2b",
        "mov x1, x3; mov x0, 0; ret"
    )
}

#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
pub(super) unsafe extern "C" fn swap_word(word: *mut u64, expected: u64, new: u64) -> Outcome {
    naked_asm!(
        "2: ldaxr x3, [x0]; cmp x3, x1; b.ne 3f; stlxr w5, x2, [x0]; cbnz w5, 2b",
        "3: mov x1, x3; mov x0, 0; ret",
    )
}

/// Where a routine that has faulted goes on.
#[unsafe(naked)]
pub(super) extern "C" fn give_up() -> Outcome {
    naked_asm!("mov x0, 1; ret")
}

pub(super) fn program_counter(context: &mut libc::ucontext_t) -> &mut u64 {
    &mut context.uc_mcontext.pc
}

/// # Safety
/// As for [`fold`](super::fold).
#[inline]
pub(super) unsafe fn load_folding(source: *const u8, target: &mut [u8], register: u32, _: Level) -> Outcome {
    // SAFETY: as the caller promises.
    unsafe {
        from_user_folding(
            target.as_mut_ptr(),
            source,
            target.len(),
            register,
            &const { distance(FOLDING_BYTES) },
        )
    }
}

/// # Safety
/// `target` is granted for writing, for the length of `source`.
#[inline]
pub(in crate::memory) unsafe fn store(source: &[u8], target: *mut u8, order: Order) -> Result<(), Fault> {
    let mut unordered = 0;
    // SAFETY: the two parts together are the granted range, and they meet between two of its words.
    unsafe {
        if order == Order::EndLast {
            unordered =
                (source.len().saturating_sub(Order::END_BYTES) & !7).saturating_sub(target.addr() % 8);
            // These must not pass an earlier message either.
            asm!("dmb ishst", options(nostack, preserves_flags));
            to_user(target, source.as_ptr(), unordered).done()?;
        }
        let rest = &source[unordered..];
        to_user_ascending(target.add(unordered), rest.as_ptr(), rest.len()).done()
    }
}
