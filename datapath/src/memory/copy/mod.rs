//! The only instructions that touch user memory.
//!
//! The application and its peers use that memory at any moment, so no Rust reference to it is ever
//! made, and `memmove` will not do, since it moves bytes in any size and order. These routines align
//! to the user's side of a copy, and keep two promises that programs have from adapters:
//!
//! - An aligned word of up to eight bytes is never torn.
//! - Stores become visible in the [`Order`] asked for, and after those of every earlier call.
//!
//! The memory can also go from beneath them. So they lie in a section of their own and leave the stack
//! alone, which lets a signal handler [`recover`] by making one return early.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod terms;
#[cfg(test)]
mod tests;

pub(super) use arch::store;
pub(super) use terms::{Fault, Order};

use crate::wire::icrc::{Icrc, Level};

/// What the source of a folding copy is aligned to.
const LANE_BYTES: usize = 16;

/// Below this, summing the ragged ends of a copy apart costs more than a second pass over all of it.
const UNEVEN_FOLDING_BYTES: usize = 2048;

/// # Safety
/// `source` is granted for the length of `target`.
#[inline]
pub(super) unsafe fn load(source: *const u8, target: &mut [u8]) -> Result<(), Fault> {
    // SAFETY: as the caller promises.
    unsafe { arch::from_user(target.as_mut_ptr(), source, target.len()) }.done()
}

/// The same into a link's room, which this core will not read again.
///
/// # Safety
/// As for [`load`].
#[inline]
pub(super) unsafe fn load_to_send(source: *const u8, target: &mut [u8]) -> Result<(), Fault> {
    // SAFETY: as the caller promises.
    unsafe { arch::from_user_to_link(target.as_mut_ptr(), source, target.len()) }.done()
}

/// Loads, and has `icrc` take in what was loaded, in one pass if the processor can.
///
/// # Safety
/// As for [`load`].
#[inline(always)]
pub(super) unsafe fn load_summing(
    source: *const u8,
    target: &mut [u8],
    icrc: &mut Icrc,
) -> Result<(), Fault> {
    let level = Level::known();
    // SAFETY: as the caller promises.
    *icrc = unsafe {
        if can_fold(source, target.len(), level) {
            fold(source, target, *icrc, level)?
        } else {
            load_summing_unevenly(source, target, *icrc)?
        }
    };
    Ok(())
}

/// Loads and sums in one pass.
///
/// # Safety
/// As for [`load`], and [`can_fold`] holds.
#[inline(always)]
unsafe fn fold(source: *const u8, target: &mut [u8], icrc: Icrc, level: Level) -> Result<Icrc, Fault> {
    // SAFETY: as the caller promises.
    Ok(Icrc(unsafe { arch::load_folding(source, target, icrc.0, level) }.found()? as u32))
}

#[inline]
fn can_fold(source: *const u8, bytes: usize, level: Level) -> bool {
    level >= arch::FOLDING_LEVEL
        && (source.addr() % LANE_BYTES) | (bytes % arch::FOLDING_BYTES) == 0
        && bytes != 0
}

/// Folds the aligned middle of a long copy. All else is summed where it has landed.
#[inline(never)]
unsafe fn load_summing_unevenly(
    mut source: *const u8,
    target: &mut [u8],
    mut icrc: Icrc,
) -> Result<Icrc, Fault> {
    if target.len() < UNEVEN_FOLDING_BYTES {
        // SAFETY: as the caller promises.
        unsafe { load(source, target)? };
        icrc.update((&*target).into());
        return Ok(icrc);
    }
    let (level, front_bytes) = (Level::known(), source.addr().wrapping_neg() % LANE_BYTES);
    let (front, rest) = target.split_at_mut(front_bytes);
    let (middle, back) = rest.split_at_mut(rest.len() - rest.len() % arch::FOLDING_BYTES);
    for part in [front, middle, back] {
        // SAFETY: the three parts together are the granted range.
        unsafe {
            if can_fold(source, part.len(), level) {
                icrc = fold(source, part, icrc, level)?;
            } else if !part.is_empty() {
                load(source, part)?;
                icrc.update((&*part).into());
            }
            source = source.add(part.len());
        }
    }
    Ok(icrc)
}

/// # Safety
/// `word` is aligned, and granted for writing.
pub(super) unsafe fn fetch_add(word: *mut u64, addend: u64) -> Result<u64, Fault> {
    // SAFETY: as the caller promises.
    unsafe { arch::add_to_word(word, addend) }.found()
}

/// # Safety
/// As for [`fetch_add`].
pub(super) unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> Result<u64, Fault> {
    // SAFETY: as the caller promises.
    unsafe { arch::swap_word(word, expected, new) }.found()
}

/// For a handler of SIGSEGV and SIGBUS. If the fault is in an access to registered memory, has that
/// access fail once the handler returns, and says so.
pub fn recover(context: &mut libc::ucontext_t) -> bool {
    unsafe extern "C" {
        // The linker defines these for the section that the routines name.
        static __start_xroce_copy: u8;
        static __stop_xroce_copy: u8;
    }
    let routines = (&raw const __start_xroce_copy).addr()..(&raw const __stop_xroce_copy).addr();
    let counter = arch::program_counter(context);
    let is_ours = routines.contains(&(*counter as usize));
    if is_ours {
        *counter = (arch::give_up as *const ()).addr() as _;
    }
    is_ours
}
