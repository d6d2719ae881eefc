//! The constants of folding by carry-less multiplication. Their bits are reflected, as the CRC's are.

pub(super) const POLYNOMIAL: u64 = 0x1_db71_0641;

/// x to the power of `bits`, modulo the polynomial.
pub(super) const fn power(bits: usize) -> u64 {
    let (mut remainder, mut bit) = (1 << 31, 0);
    while bit < bits {
        remainder = (remainder >> 1) ^ ((remainder & 1) * (POLYNOMIAL >> 1));
        bit += 1;
    }
    remainder << 1
}

/// What the halves of a lane are multiplied by to move it `bytes` further on.
pub(crate) const fn distance(bytes: usize) -> [u64; 2] {
    [power(8 * bytes + 32), power(8 * bytes - 32)]
}

/// The number whose carry-less product with the polynomial ends in a one behind 63 zeros.
#[cfg(target_arch = "x86_64")]
pub(super) const fn reciprocal() -> u64 {
    let (mut reciprocal, mut product, mut bit) = (0, 1u64, 0);
    while bit < 64 {
        if product >> bit & 1 != 0 {
            (reciprocal, product) = (reciprocal | 1 << bit, product ^ POLYNOMIAL << bit);
        }
        bit += 1;
    }
    reciprocal
}
