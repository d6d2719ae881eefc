//! Crossbeam's queue and channel, which loom cannot see into. They order no more than the real ones:
//! a push is `SeqCst`, so is a look at the length, and a pop has a fence only before it gives up.

use std::Waiters;
use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Arc, Unseen};

/// Consumers must take turns, as they do in the product.
pub struct ArrayQueue<T> {
    capacity: usize,
    pushed: AtomicU32,
    popped: Unseen<u32>,
    values: Unseen<VecDeque<T>>,
}

impl<T> ArrayQueue<T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pushed: AtomicU32::new(0), popped: 0.into(), values: Unseen::default() }
    }

    pub fn push(&self, value: T) -> Result<(), T> {
        if self.values.lock().unwrap().len() >= self.capacity {
            return Err(value);
        }
        self.pushed.fetch_add(1, SeqCst);
        self.values.lock().unwrap().push_back(value);
        Ok(())
    }

    pub fn pop(&self) -> Option<T> {
        if self.left_of(self.pushed.load(Acquire)) == 0 {
            fence(SeqCst);
            if self.left_of(self.pushed.load(Acquire)) == 0 {
                return None;
            }
        }
        *self.popped.lock().unwrap() += 1;
        self.values.lock().unwrap().pop_front()
    }

    pub fn len(&self) -> usize {
        self.left_of(self.pushed.load(SeqCst))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn left_of(&self, pushed: u32) -> usize {
        pushed.saturating_sub(*self.popped.lock().unwrap()) as usize
    }
}

pub struct Channel<T>(Arc<(ArrayQueue<T>, Waiters)>);
pub type Sender<T> = Channel<T>;
pub type Receiver<T> = Channel<T>;

pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new((ArrayQueue::new(capacity), Waiters::default()));
    (Channel(Arc::clone(&shared)), Channel(shared))
}

pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    bounded(usize::MAX)
}

impl<T> Channel<T> {
    pub fn send(&self, value: T) -> Result<(), String> {
        self.0.0.push(value).map_err(|_| "the channel is full")?;
        self.0.1.wake();
        Ok(())
    }

    pub fn recv(&self) -> Result<T, ()> {
        Ok(self.0.1.wait(|| (!self.is_empty()).then(|| self.0.0.pop().unwrap())))
    }

    pub fn try_recv(&self) -> Result<T, ()> {
        self.0.0.pop().ok_or(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }
}

#[derive(Default)]
pub struct CachePadded<T>(T);

impl<T> From<T> for CachePadded<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
