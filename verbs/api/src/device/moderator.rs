//! The timer that ends a moderated completion queue's wait for more entries. A device starts its thread with the
//! first such queue, so that the workers' loop has no part in it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use xroce_datapath::queue::CompletionQueue;
use xroce_datapath::sync::Mutex;
use xroce_datapath::time::{Instant, Nanos};

use super::timer::Timer;
use crate::Result;

/// How long one queue's notice may be held back, and when the present wait ends.
#[derive(Default)]
pub(crate) struct Period {
    nanos: AtomicU64,
    /// Zero unless it is running.
    ends_at: AtomicU64,
    timer: OnceLock<Thread>,
}

impl Period {
    pub fn set(&self, period: Nanos) {
        self.nanos.store(period.0, Ordering::Relaxed);
    }

    /// It neither allocates nor takes a lock, since a worker calls it.
    pub fn start(&self) {
        let end = Instant::now() + Nanos(self.nanos.load(Ordering::Relaxed));
        self.ends_at.store(end.0, Ordering::SeqCst);
        self.timer.get().inspect(|timer| timer.unpark());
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

type Moderated = Vec<(Arc<CompletionQueue>, Arc<Period>)>;

#[derive(Default)]
pub(crate) struct Moderator {
    queues: Arc<Mutex<Moderated>>,
    timer: Mutex<Option<Timer>>,
}

impl Moderator {
    /// Times a queue's waits from now on, unless it does already.
    pub fn keep(&self, queue: &Arc<CompletionQueue>, period: &Arc<Period>) -> Result<()> {
        let mut timer = self.timer.lock();
        let timer = match &mut *timer {
            Some(timer) => timer,
            none => {
                let queues = Arc::clone(&self.queues);
                none.insert(Timer::start("xroce-moderator", move |now| {
                    let queues = queues.lock();
                    queues
                        .iter()
                        .map(|(queue, period)| period.look(now, queue))
                        .fold(Instant::NEVER, Instant::min)
                })?)
            }
        };
        if period.timer.set(timer.thread().clone()).is_ok() {
            self.queues.lock().push((Arc::clone(queue), Arc::clone(period)));
        }
        Ok(())
    }

    /// No notice of the queue is released once this has returned.
    pub fn forget(&self, queue: &Arc<CompletionQueue>) {
        self.queues.lock().retain(|(kept, _)| !Arc::ptr_eq(kept, queue));
    }
}
