//! A thread that sleeps from one deadline to the next, for what is too rare to have a place in the workers' loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, Thread};

use xroce_datapath::time::Instant;
use xroce_datapath::{fork, thread};

use crate::Result;
use crate::error::Explain;

/// Dropping it ends the thread, and waits for that.
pub(super) struct Timer {
    thread: Thread,
    joiner: Option<JoinHandle<()>>,
    is_stopping: Arc<AtomicBool>,
    /// Of the process that has the thread. A forked child has none to wait for.
    generation: u64,
}

impl Timer {
    /// Calls `step` with the time: at once, at each deadline that it returns, and when the thread is unparked.
    pub fn start(name: &str, mut step: impl FnMut(Instant) -> Instant + Send + 'static) -> Result<Self> {
        let is_stopping = Arc::<AtomicBool>::default();
        let stop = Arc::clone(&is_stopping);
        let run = move || {
            while !stop.load(Ordering::Acquire) {
                match step(Instant::now()) {
                    Instant::NEVER => std::thread::park(),
                    next => std::thread::park_timeout((next - Instant::now()).into()),
                }
            }
        };
        let joiner = thread::spawn(name.to_owned(), run).map_err(Explain::explain)?;
        Ok(Self {
            thread: joiner.thread().clone(),
            joiner: Some(joiner),
            is_stopping,
            generation: fork::generation(),
        })
    }

    pub fn thread(&self) -> &Thread {
        &self.thread
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let joiner = self.joiner.take();
        if self.generation != fork::generation() {
            return std::mem::forget(joiner);
        }
        self.is_stopping.store(true, Ordering::Release);
        self.thread.unpark();
        // A thread that panicked has said so itself.
        let _ = joiner.map(JoinHandle::join);
    }
}
