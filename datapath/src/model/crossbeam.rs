//! Crossbeam's queue and channel, which loom cannot see into. They order no more than the real ones:
//! a push is `SeqCst`, so is a look at the length, and a pop has a fence only before it gives up.

use std::collections::VecDeque;
use std::sync::Arc;

use super::atomic::Ordering::{Acquire, SeqCst};
use super::atomic::{AtomicU32, fence};
use super::waiters::Waiters;
use crate::sync::Mutex;

/// Consumers must take turns, as they do in the product.
pub struct ArrayQueue<T> {
    capacity: usize,
    pushed: AtomicU32,
    /// Loom does not see these locks, so they order nothing.
    popped: Mutex<u32>,
    values: Mutex<VecDeque<T>>,
}

impl<T> ArrayQueue<T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pushed: AtomicU32::new(0), popped: Mutex::new(0), values: Mutex::default() }
    }

    pub fn push(&self, value: T) -> Result<(), T> {
        if self.values.lock().len() >= self.capacity {
            return Err(value);
        }
        self.pushed.fetch_add(1, SeqCst);
        self.values.lock().push_back(value);
        Ok(())
    }

    pub fn pop(&self) -> Option<T> {
        if self.left_of(self.pushed.load(Acquire)) == 0 {
            fence(SeqCst);
            if self.left_of(self.pushed.load(Acquire)) == 0 {
                return None;
            }
        }
        *self.popped.lock() += 1;
        self.values.lock().pop_front()
    }

    pub fn len(&self) -> usize {
        self.left_of(self.pushed.load(SeqCst))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn left_of(&self, pushed: u32) -> usize {
        pushed.saturating_sub(*self.popped.lock()) as usize
    }
}

pub struct Channel<T>(Arc<(ArrayQueue<T>, Waiters)>);
pub type Sender<T> = Channel<T>;
pub type Receiver<T> = Channel<T>;

pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new((ArrayQueue::new(usize::MAX), Waiters::default()));
    (Channel(Arc::clone(&shared)), Channel(shared))
}

impl<T> Channel<T> {
    pub fn send(&self, value: T) -> Result<(), String> {
        self.0.0.push(value).map_err(|_| "the channel is full")?;
        self.0.1.wake();
        Ok(())
    }

    pub fn recv(&self) -> Option<T> {
        self.0.1.wait(|| (!self.is_empty()).then(|| self.0.0.pop()))
    }

    pub fn try_recv(&self) -> Result<T, ()> {
        self.0.0.pop().ok_or(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }
}
