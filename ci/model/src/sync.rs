//! A mutex whose unlocking is an operation of its own. With loom's, `try_lock` is never made to fail.

use std::Waiters;
use std::ops::{Deref, DerefMut};
use std::sync::Unseen;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Mutex<T> {
    is_held: AtomicBool,
    waiters: Waiters,
    value: Unseen<Option<T>>,
}

pub struct MutexGuard<'a, T>(&'a Mutex<T>, Option<T>);

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { is_held: AtomicBool::new(false), waiters: Waiters::default(), value: Some(value).into() }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.waiters.wait(|| self.try_lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        (!self.is_held.swap(true, Acquire)).then(|| MutexGuard(self, self.value.lock().unwrap().take()))
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        *self.0.value.lock().unwrap() = self.1.take();
        self.0.is_held.store(false, Release);
        self.0.waiters.wake();
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.1.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.1.as_mut().unwrap()
    }
}

pub fn one_shot<T>() -> (Sender<T>, crossbeam_channel::Receiver<T>) {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    (Sender(sender), receiver)
}

pub struct Sender<T>(crossbeam_channel::Sender<T>);

impl<T> Sender<T> {
    pub fn send(self, value: T) {
        self.0.send(value).unwrap();
    }
}
