//! Random numbers.

use rustix::rand::{GetRandomFlags, getrandom};

/// A new generator, for what need not be secret. fastrand's own asks for the thread's handle, which the standard library allocates past
/// the [reserve](crate::reserve), and it would repeat the parent's numbers in a forked child.
pub fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(secret())
}

/// A number that nobody can guess.
pub fn secret() -> u64 {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("so few bytes always come");
    u64::from_ne_bytes(bytes)
}
