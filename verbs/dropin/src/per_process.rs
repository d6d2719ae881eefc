//! Statics that a fork does not pass on.

use std::sync::atomic::{AtomicPtr, Ordering};

use crate::debuggers::lsan;

/// A value of which a forked child gets a new one, since the parent's may be locked by a thread that the
/// child does not have. The parent's is left as it is, never dropped.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            if let Some(value) = self.peek() {
                return value;
            }
            let fresh = lsan::lasting(|| Box::into_raw(Box::new((std::process::id(), T::default()))));
            // The loser of a race leaks one empty value.
            let _ = self.0.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    /// The value, if this process has made it. It allocates nothing.
    pub fn peek(&self) -> Option<&T> {
        // SAFETY: the pointer is null or from a box that is never freed.
        let (owner, value) = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        (*owner == std::process::id()).then_some(value)
    }
}
