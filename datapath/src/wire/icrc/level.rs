//! Which instructions the processor has for the CRC.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A set of instructions that this processor has. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Level(u32);

/// Zero until the processor is asked. That counts as portable, so one comparison chooses the way.
static KNOWN: AtomicU32 = AtomicU32::new(0);

impl Level {
    const PORTABLE: Self = Self(1);
    /// AVX and PCLMULQDQ, or aarch64's CRC32.
    pub const NARROW: Self = Self(2);
    /// aarch64's PMULL. On x86-64 it is AVX2 and VPCLMULQDQ, and the next is AVX-512.
    #[cfg(target_arch = "aarch64")]
    pub const WIDE: Self = Self(3);

    /// The best, once the portable way has been taken and has [asked](Self::ask).
    #[inline]
    pub fn known() -> Self {
        Self(KNOWN.load(Relaxed))
    }

    pub(super) fn ask() {
        if KNOWN.load(Relaxed) == 0 {
            let _ = KNOWN.compare_exchange(0, Self::best().0, Relaxed, Relaxed);
        }
    }

    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        let has = [
            is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq"),
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq"),
            is_x86_feature_detected!("avx512f"),
        ];
        #[cfg(target_arch = "aarch64")]
        let has =
            [std::arch::is_aarch64_feature_detected!("crc"), std::arch::is_aarch64_feature_detected!("aes")];
        Self(Self::PORTABLE.0 + has.into_iter().take_while(|&has| has).count() as u32)
    }

    /// Runs `test` with the whole process at each level in turn. Other tests get the same sums meanwhile.
    #[cfg(test)]
    pub fn at_each(mut test: impl FnMut()) {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        for level in Self::PORTABLE.0..=Self::best().0 {
            println!("at level {level}");
            KNOWN.store(level, Relaxed);
            test();
        }
    }
}
