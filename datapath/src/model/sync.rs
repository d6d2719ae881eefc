//! A mutex whose unlocking is an operation of its own. With loom's, `try_lock` is never made to fail.

use std::ops::{Deref, DerefMut};

use super::atomic::AtomicBool;
use super::atomic::Ordering::{Acquire, Release};
use super::crossbeam::{Channel, unbounded};
use super::waiters::Waiters;

pub struct Mutex<T> {
    is_held: AtomicBool,
    waiters: Waiters,
    /// Loom does not see this lock, and nobody waits for it.
    value: crate::sync::Mutex<T>,
}

/// The value is let go first, since releasing the lock lets other threads run.
pub struct MutexGuard<'a, T>(crate::sync::MutexGuard<'a, T>, Held<'a, T>);

struct Held<'a, T>(&'a Mutex<T>);

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self {
            is_held: AtomicBool::new(false),
            waiters: Waiters::default(),
            value: crate::sync::Mutex::new(value),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.waiters.wait(|| self.try_lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        (!self.is_held.swap(true, Acquire)).then(|| MutexGuard(self.value.lock(), Held(self)))
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.0.is_held.store(false, Release);
        self.0.waiters.wake();
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub fn one_shot<T>() -> (Sender<T>, Channel<T>) {
    let (sender, receiver) = unbounded();
    (Sender(sender), receiver)
}

pub struct Sender<T>(Channel<T>);

impl<T> Sender<T> {
    pub fn send(self, value: T) {
        self.0.send(value).unwrap();
    }
}
