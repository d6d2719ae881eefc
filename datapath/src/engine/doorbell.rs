//! How a post tells a worker to look at its queue pair.

use crate::primitives::atomic::{AtomicBool, Ordering};

/// A queue pair's flag that work was posted. Only the post that raises it tells the worker.
#[derive(Debug, Default)]
pub struct Doorbell {
    rung: AtomicBool,
}

impl Doorbell {
    /// A hint: it orders nothing.
    #[inline]
    pub(super) fn seems_raised(&self) -> bool {
        self.rung.load(Ordering::Relaxed)
    }

    /// Returns whether this post is the one that must tell the worker.
    #[inline]
    pub(super) fn raise(&self) -> bool {
        !self.rung.swap(true, Ordering::AcqRel)
    }

    /// A swap, so that the worker sees everything that was posted by those who found it raised.
    #[inline]
    pub(super) fn lower(&self) {
        self.rung.swap(false, Ordering::AcqRel);
    }
}
