//! A hint to fetch a cache line early. It has no effect but on timing, whatever the address.
#![allow(unsafe_code)]

/// Starts fetching a line that is about to be read.
#[inline]
pub(super) fn to_read(_line: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has this one.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}
