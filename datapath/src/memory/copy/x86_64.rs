//! x86-64 keeps stores in order by itself. Sixteen aligned bytes are the most that Intel and AMD
//! promise to move as one, and a wider access may be split anywhere and in any order. So none touches
//! user memory.

use std::arch::naked_asm;
use std::arch::x86_64::_mm256_zeroupper;

use super::terms::{Fault, Order, Outcome};
use crate::wire::icrc::Level;
use crate::wire::icrc::arch::{CONSTANTS, Constants};

/// What [`load_folding`] needs of the processor, and the unit of its length.
pub(super) const FOLDING_LEVEL: Level = Level::NARROW;
pub(super) const FOLDING_BYTES: usize = 16;

/// Moves `$bytes` from rsi to rdi through `$register`, and advances both.
macro_rules! piece {
    ($bytes:literal, $register:literal) => {
        concat!(
            concat!("mov ", $register, ", [rsi]; mov [rdi], ", $register, "\n"),
            concat!("add rsi, ", $bytes, "; add rdi, ", $bytes),
        )
    };
}

/// Moves a piece if the user's side is not yet aligned to twice its size. With too little left, it goes to the tail.
macro_rules! head {
    ($user:literal, $bytes:literal, $register:literal) => {
        concat!(
            concat!("test ", $user, ", ", $bytes, "; jz 9f; cmp rdx, ", $bytes, "; jb 6f\n"),
            piece!($bytes, $register),
            concat!("\nsub rdx, ", $bytes, "; 9:"),
        )
    };
}

/// Moves a piece if the count has that bit.
macro_rules! tail {
    ($bytes:literal, $register:literal) => {
        concat!("test dl, ", $bytes, "; jz 9f\n", piece!($bytes, $register), "\n9:")
    };
}

/// Moves 128 bytes at a time, for as long as that leaves rdx no less than zero.
macro_rules! lines {
    ($load:literal, $store:literal, $label:literal) => {
        concat!(
            concat!(".p2align 4; ", $label, ":\n"),
            ".irp lane, 0, 1, 2, 3, 4, 5, 6, 7\n",
            concat!($load, " xmm\\lane, [rsi + 16 * \\lane]\n"),
            ".endr\n.irp lane, 0, 1, 2, 3, 4, 5, 6, 7\n",
            concat!($store, " [rdi + 16 * \\lane], xmm\\lane\n"),
            concat!(".endr\nadd rsi, 128; add rdi, 128; sub rdx, 128; jae ", $label, "b"),
        )
    };
}

/// On a link only a span is longer than a packet, and another core is about to read it. Stores that pass the caches by
/// spare both cores taking each line from the other, which is slow where they share no cache.
macro_rules! streaming {
    () => {
        concat!(
            "cmp rdx, 8192 - 128; jb 9f; test dil, 15; jnz 9f\n",
            lines!("movdqa", "movntdq", "8"),
            "\nsfence; jmp 4f"
        )
    };
}

/// Defines a copy in ascending, naturally aligned pieces. `$user` is the low byte of the user's pointer.
macro_rules! copy {
    ($name:ident, user: $user:literal, load: $load:literal, store: $store:literal $(, if_long: $long:expr)?) => {
        #[unsafe(naked)]
        #[unsafe(link_section = "xroce_copy")]
        pub(super) unsafe extern "C" fn $name(target: *mut u8, source: *const u8, bytes: usize) -> Outcome {
            naked_asm!(
                // One aligned word, as flags and counters are.
                "cmp rdx, 8; jne 2f",
                concat!("test ", $user, ", 7; jnz 2f"),
                "mov rax, [rsi]; mov [rdi], rax; xor eax, eax; ret",
                // Ever larger pieces, until the user's side is aligned or too little is left.
                concat!("2: test ", $user, ", 15; jz 3f"),
                head!($user, 1, "al"),
                head!($user, 2, "ax"),
                head!($user, 4, "eax"),
                head!($user, 8, "rax"),
                // 128 bytes at a time.
                "3: sub rdx, 128; jb 4f",
                $($long,)?
                lines!($load, $store, "9"),
                // Then 16. The low bits of the count have not changed.
                "4: test dl, 0x70; jz 6f",
                concat!("5: ", $load, " xmm0, [rsi]; ", $store, " [rdi], xmm0"),
                "add rsi, 16; add rdi, 16; sub rdx, 16; test dl, 0x70; jnz 5b",
                // Ever smaller pieces.
                "6: test dl, 15; jz 7f",
                tail!(8, "rax"),
                tail!(4, "eax"),
                tail!(2, "ax"),
                tail!(1, "al"),
                "7: xor eax, eax; ret",
            )
        }
    };
}

copy!(from_user, user: "sil", load: "movdqa", store: "movdqu");
copy!(from_user_to_link, user: "sil", load: "movdqa", store: "movdqu", if_long: streaming!());
copy!(to_user, user: "dil", load: "movdqu", store: "movdqa");

#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
unsafe extern "C" fn from_user_folding(
    target: *mut u8,
    source: *const u8,
    bytes: usize,
    register: u32,
    level: Level,
    constants: &Constants,
) -> Outcome {
    naked_asm!(
        include_str!("../../wire/icrc/x86_64.s"),
        "vmovdqa xmm1, [rsi]; vmovdqu [rdi], xmm1; vmovd xmm0, ecx; vpxor xmm0, xmm0, xmm1",
        "add rsi, rdx; add rdi, rdx; mov eax, 16; sub rax, rdx",
        // It ends with zero in rax, which says that there was no fault.
        "finish USER, edx",
    )
}

#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
pub(super) unsafe extern "C" fn add_to_word(word: *mut u64, addend: u64) -> Outcome {
    naked_asm!("lock xadd [rdi], rsi; mov rdx, rsi; xor eax, eax; ret")
}

#[unsafe(naked)]
#[unsafe(link_section = "xroce_copy")]
pub(super) unsafe extern "C" fn swap_word(word: *mut u64, expected: u64, new: u64) -> Outcome {
    naked_asm!("mov rax, rsi; lock cmpxchg [rdi], rdx; mov rdx, rax; xor eax, eax; ret")
}

/// Where a routine that has faulted goes on.
#[unsafe(naked)]
pub(super) extern "C" fn give_up() -> Outcome {
    naked_asm!("mov eax, 1; ret")
}

pub(super) fn program_counter(context: &mut libc::ucontext_t) -> &mut i64 {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

/// # Safety
/// As for [`fold`](super::fold).
#[inline]
pub(super) unsafe fn load_folding(
    source: *const u8,
    target: &mut [u8],
    register: u32,
    level: Level,
) -> Outcome {
    // SAFETY: as the caller promises. The level includes AVX.
    unsafe {
        let outcome =
            from_user_folding(target.as_mut_ptr(), source, target.len(), register, level, &CONSTANTS);
        if outcome.faulted != 0 {
            // The routine was abandoned with wide vectors in use, which would slow the SSE code that follows.
            _mm256_zeroupper();
        }
        outcome
    }
}

/// # Safety
/// `target` is granted for writing, for the length of `source`.
#[inline]
pub(in crate::memory) unsafe fn store(source: &[u8], target: *mut u8, _: Order) -> Result<(), Fault> {
    // SAFETY: as the caller promises.
    unsafe { to_user(target, source.as_ptr(), source.len()) }.done()
}
