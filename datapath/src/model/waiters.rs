//! Blocking. When every thread is blocked loom reports a deadlock, which is how a lost wake-up shows.

use std::sync::Mutex;

use loom::thread::{Thread, current, park};

/// The threads that wait for one thing.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<Thread>>);

impl Waiters {
    /// Blocks until `look` finds something. It must not be stale after its last operation.
    pub fn wait<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(found) = look() {
                return found;
            }
            self.0.lock().unwrap().push(current());
            park();
        }
    }

    pub fn wake(&self) {
        let threads = std::mem::take(&mut *self.0.lock().unwrap());
        threads.iter().for_each(Thread::unpark);
    }
}
