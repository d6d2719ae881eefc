//! What one 16-bit field does to a CRC, which is linear. A UDP socket chooses the IPv4 identification and the
//! source port after the ICRC is made, and shows a receiver only the port.

use super::polynomial::POLYNOMIAL;
use crate::port::MAX_FRAME_BYTES;

/// The register's bits are reflected, so this is the polynomial 1.
const ONE: u32 = 1 << 31;
const REDUCTION: u32 = (POLYNOMIAL >> 1) as u32;

/// For each number of words, the power of x that carries a field so far, and its inverse.
static POWERS: [[u32; 2]; MAX_FRAME_BYTES / 4 + 1] = {
    let (mut powers, mut power, mut inverse, mut bits) = ([[0; 2]; _], ONE, ONE, 0);
    while bits / 32 < powers.len() {
        if bits % 32 == 16 {
            powers[bits / 32] = [power, inverse];
        }
        (power, inverse, bits) = (times_x(power), over_x(inverse), bits + 1);
    }
    powers
};

const fn times_x(register: u32) -> u32 {
    register >> 1 ^ REDUCTION & (register & 1).wrapping_neg()
}

const fn over_x(register: u32) -> u32 {
    if register & ONE == 0 { register << 1 } else { (register ^ REDUCTION) << 1 | 1 }
}

/// It takes a step for each degree of `left`.
#[inline]
const fn product(mut left: u32, mut right: u32) -> u32 {
    let mut sum = 0;
    while left != 0 {
        (sum, left, right) = (sum ^ right & (left >> 31).wrapping_neg(), left << 1, times_x(right));
    }
    sum
}

/// A big-endian field that starts a whole number of words before the end of what is summed.
#[derive(Clone, Copy)]
pub(crate) struct Field([u32; 2]);

impl Field {
    /// `bytes` counts from its start to that end, within one frame.
    #[inline]
    pub const fn before_end(bytes: usize) -> Self {
        Self(POWERS[bytes / 4])
    }

    /// How the CRC changes if these bits of it do.
    #[inline]
    pub const fn effect(self, bits: u16) -> u32 {
        product((bits.swap_bytes() as u32) << 16, self.0[0])
    }

    /// The bits that have this effect. One effect in 65,536 has any.
    pub fn cause(self, effect: u32) -> Option<u16> {
        let bits = product(effect, self.0[1]);
        (bits as u16 == 0).then_some(((bits >> 16) as u16).swap_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn effects_are_those_on_a_real_crc_and_lead_back_to_their_cause() {
        let mut random = fastrand::Rng::with_seed(1);
        for bytes in (4..=MAX_FRAME_BYTES).step_by(4) {
            let (mut message, bits) = (vec![0x5a; 8 + bytes], random.u16(..));
            let before = crc32fast::hash(&message);
            message[8..10].copy_from_slice(&(0x5a5a ^ bits).to_be_bytes());
            let (effect, field) = (before ^ crc32fast::hash(&message), Field::before_end(bytes));
            assert_eq!((field.effect(bits), field.cause(effect)), (effect, Some(bits)), "{bytes}");
        }
    }
}
