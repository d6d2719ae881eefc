//! The timer that ends a moderated completion queue's wait for more entries. A device starts its thread with the
//! first such queue, so that the workers' loop has no part in it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{JoinHandle, Thread};

use xroce_datapath::queue::CompletionQueue;
use xroce_datapath::sync::Mutex;
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::{fork, thread};

use crate::Result;
use crate::error::Explain;

/// One queue's timer.
#[derive(Default)]
pub(crate) struct Period {
    nanos: AtomicU64,
    /// Zero unless it is running.
    ends_at: AtomicU64,
    keeper: OnceLock<Thread>,
}

impl Period {
    pub fn set(&self, period: Nanos) {
        self.nanos.store(period.0, Ordering::Relaxed);
    }

    /// It neither allocates nor takes a lock, since a worker calls it.
    pub fn start(&self) {
        let end = Instant::now() + Nanos(self.nanos.load(Ordering::Relaxed));
        self.ends_at.store(end.0, Ordering::SeqCst);
        self.keeper.get().inspect(|keeper| keeper.unpark());
    }

    /// Releases the queue's notice if it is time, and returns when to look again.
    fn look(&self, now: Instant, queue: &CompletionQueue) -> Instant {
        let expire = |end| (1..=now.0).contains(&end).then_some(0);
        match self.ends_at.fetch_update(Ordering::SeqCst, Ordering::SeqCst, expire) {
            Ok(_) => queue.release(),
            Err(0) => {}
            Err(end) => return Instant(end),
        }
        Instant::NEVER
    }
}

#[derive(Default)]
struct Timers {
    queues: Mutex<Vec<(Arc<CompletionQueue>, Arc<Period>)>>,
    is_stopping: AtomicBool,
}

impl Timers {
    fn run(&self) {
        while !self.is_stopping.load(Ordering::Acquire) {
            let now = Instant::now();
            let next = self.queues.lock().iter().map(|(queue, period)| period.look(now, queue)).min();
            match next.unwrap_or(Instant::NEVER) {
                Instant::NEVER => std::thread::park(),
                next => std::thread::park_timeout((next - now).into()),
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Moderator {
    timers: Arc<Timers>,
    /// With the generation of the process that has it.
    thread: Mutex<Option<(JoinHandle<()>, u64)>>,
}

impl Moderator {
    /// Keeps a queue's timer from now on, unless it does already.
    pub fn keep(&self, queue: &Arc<CompletionQueue>, period: &Arc<Period>) -> Result<()> {
        let mut running = self.thread.lock();
        let (keeper, _) = match &mut *running {
            Some(running) => running,
            none => {
                let timers = Arc::clone(&self.timers);
                let started = thread::spawn("xroce-moderator".to_owned(), move || timers.run());
                none.insert((started.map_err(Explain::explain)?, fork::generation()))
            }
        };
        if period.keeper.set(keeper.thread().clone()).is_ok() {
            self.timers.queues.lock().push((Arc::clone(queue), Arc::clone(period)));
        }
        Ok(())
    }

    /// No notice of the queue is released once this has returned.
    pub fn forget(&self, queue: &Arc<CompletionQueue>) {
        self.timers.queues.lock().retain(|(kept, _)| !Arc::ptr_eq(kept, queue));
    }
}

impl Drop for Moderator {
    fn drop(&mut self) {
        match self.thread.try_lock().and_then(|mut running| running.take()) {
            Some((keeper, generation)) if generation == fork::generation() => {
                self.timers.is_stopping.store(true, Ordering::Release);
                keeper.thread().unpark();
                // If it panicked, it has said so itself.
                let _ = keeper.join();
            }
            parents => std::mem::forget(parents),
        }
    }
}
