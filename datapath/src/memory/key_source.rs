//! Where keys come from: a counter through a secret permutation.
//!
//! A peer cannot guess one key from others, and no key returns before the counter wraps, after
//! 2^31 regions or 2^23 windows. The top bit tells the two kinds apart, because the low byte of a
//! window's key is its user's to choose and must never spell a region's.

use std::hash::{BuildHasher, RandomState};

use rustc_hash::FxHashSet;

pub(super) const WINDOW_BIT: u32 = 1 << 31;
pub(super) const WINDOW_TAG_BITS: u32 = 0xff;

/// Hands out the keys of one device.
#[derive(Debug, Default)]
pub struct KeySource {
    secret: RandomState,
    regions_issued: u32,
    windows_issued: u32,
    live: FxHashSet<u32>,
}

impl KeySource {
    /// A key for a region. It is never zero, which programs use for "none".
    pub fn region_key(&mut self) -> u32 {
        loop {
            self.regions_issued = self.regions_issued.wrapping_add(1);
            let key = self.permute(self.regions_issued, 31);
            if key != 0 && self.live.insert(key) {
                return key;
            }
        }
    }

    /// A key for a window, with a low byte of zero.
    pub fn window_key(&mut self) -> u32 {
        loop {
            self.windows_issued = self.windows_issued.wrapping_add(1);
            let key = WINDOW_BIT | self.permute(self.windows_issued, 23) << 8;
            if self.live.insert(key) {
                return key;
            }
        }
    }

    /// Notes that a key is out of use.
    pub fn retire(&mut self, key: u32) {
        self.live.remove(&key);
    }

    /// An unbalanced Feistel network on the low `bits` of `value`, with SipHash for its rounds.
    fn permute(&self, value: u32, bits: u32) -> u32 {
        let (mut left_bits, mut right_bits) = (bits / 2, bits - bits / 2);
        let low = |value: u32, bits: u32| value & ((1 << bits) - 1);
        let (mut left, mut right) = (low(value >> right_bits, left_bits), low(value, right_bits));
        for round in 0..6u8 {
            (left, right) = (right, left ^ low(self.secret.hash_one((round, bits, right)) as u32, left_bits));
            (left_bits, right_bits) = (right_bits, left_bits);
        }
        left << right_bits | right
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retired_key_is_not_issued_again() {
        let (mut source, mut seen) = (KeySource::default(), FxHashSet::default());
        for _ in 0..100_000 {
            for key in [source.region_key(), source.window_key()] {
                assert!(seen.insert(key), "{key:#x} came twice");
                source.retire(key);
            }
        }
    }

    #[test]
    fn keys_follow_no_stride_and_differ_between_devices() {
        let keys = |mut source: KeySource| (0..100).map(|_| source.region_key()).collect::<Vec<_>>();
        let (ours, theirs) = (keys(KeySource::default()), keys(KeySource::default()));
        let strides: FxHashSet<_> = ours.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
        assert!(strides.len() > 90);
        assert_ne!(ours, theirs);
    }
}
