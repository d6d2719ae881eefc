//! A mutex that a panic does not poison, and a way to wait for one value. Under the drop-in a panic is
//! caught at the C boundary, and the program must still be able to tear its objects down.

use std::sync::{Arc, Condvar, PoisonError, TryLockError};

pub use std::sync::MutexGuard;

/// The standard mutex, without poisoning.
#[derive(Debug, Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    /// It can be a static.
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Waits for the lock, and takes it even if its last holder panicked.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// The ends of a channel for one value. Waiting on any other takes thread-local state, and libc aborts if
/// it has no memory for that.
pub fn one_shot<T>() -> (Sender<T>, Receiver<T>) {
    let slot = Arc::new(Slot { state: Mutex::new((None, false)), closed: Condvar::new() });
    (Sender(Arc::clone(&slot)), Receiver(slot))
}

struct Slot<T> {
    /// The value, and whether the sender has gone.
    state: Mutex<(Option<T>, bool)>,
    closed: Condvar,
}

/// The end of a [`one_shot`] that has the value. Dropping it wakes the other with none.
pub struct Sender<T>(Arc<Slot<T>>);

/// The end of a [`one_shot`] that waits.
pub struct Receiver<T>(Arc<Slot<T>>);

impl<T> Sender<T> {
    /// Wakes the receiver, and never waits for it.
    pub fn send(self, value: T) {
        self.0.state.lock().0 = Some(value);
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.state.lock().1 = true;
        self.0.closed.notify_one();
    }
}

impl<T> Receiver<T> {
    /// Waits for the value. `None` if the sender was dropped without one.
    pub fn recv(self) -> Option<T> {
        let state = self.0.closed.wait_while(self.0.state.lock(), |(_, is_closed)| !*is_closed);
        state.unwrap_or_else(PoisonError::into_inner).0.take()
    }
}
