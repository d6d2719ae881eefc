//! Descriptors that are set aside, so that a process that has used up its own can still link to a few more.

use std::os::fd::{AsFd, OwnedFd};

use xroce_datapath::descriptors::Kept;
use xroce_datapath::fork;

/// A link keeps two, and needs three more while it is being made.
const COUNT: usize = 16;
/// The standard streams' numbers are not ours to take, even while they are free.
const LOWEST: i32 = 3;

#[derive(Default)]
pub(crate) struct Spares(Vec<Kept<OwnedFd>>);

impl Spares {
    /// Frees them all.
    pub fn release(&mut self) {
        self.0.clear();
    }

    /// Sets as many aside as it can, as copies of `any`.
    pub fn refill(&mut self, any: impl AsFd) {
        let _forks = fork::postpone();
        let copies = std::iter::from_fn(|| rustix::io::fcntl_dupfd_cloexec(&any, LOWEST).ok());
        self.0.extend(copies.take(COUNT - self.0.len()).map(Kept::new));
    }
}
