//! Random numbers for what need not be secret.

use rustix::rand::{GetRandomFlags, getrandom};

/// A new generator. fastrand's own asks for the thread's handle, which the standard library allocates past
/// the [reserve](crate::reserve), and it would repeat the parent's numbers in a forked child.
pub fn random() -> fastrand::Rng {
    let mut seed = [0; 8];
    getrandom(&mut seed, GetRandomFlags::empty()).expect("so few bytes always come");
    fastrand::Rng::with_seed(u64::from_ne_bytes(seed))
}
