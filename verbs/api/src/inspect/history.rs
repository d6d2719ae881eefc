//! What a device's counters do not keep: its failures, and its queue pairs once they are destroyed.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use xroce_datapath::engine::Engine;
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Qpn;

use super::QueuePairSnapshot;

const KEPT_FAILURES: usize = 3;
const KEPT_QUEUE_PAIRS: usize = 1024;

/// Stays empty until somebody is there to read it.
#[derive(Default)]
pub(crate) struct History {
    is_kept: AtomicBool,
    failures: Mutex<Failures>,
    destroyed: Mutex<Vec<QueuePairSnapshot>>,
}

/// Work requests, peers' requests and connections that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    /// How many there were.
    pub count: u64,
    /// A line for each of the first few.
    pub first: Vec<String>,
}

impl History {
    pub(super) fn keep(&self) {
        self.is_kept.store(true, Ordering::Relaxed);
    }

    /// A worker may call it.
    pub fn note_failure(&self, failure: &dyn Display) {
        if self.is_kept.load(Ordering::Relaxed) {
            let mut failures = self.failures.lock();
            failures.count += 1;
            if failures.first.len() < KEPT_FAILURES {
                failures.first.push(failure.to_string());
            }
        }
    }

    /// For a queue pair that is about to be destroyed.
    pub fn note_last_state(&self, engine: &Engine, number: Qpn) {
        if self.is_kept.load(Ordering::Relaxed) && self.destroyed.lock().len() < KEPT_QUEUE_PAIRS {
            let snapshot = QueuePairSnapshot::take(engine, number);
            self.destroyed.lock().push(snapshot);
        }
    }

    pub(super) fn failures(&self) -> Failures {
        self.failures.lock().clone()
    }

    pub(super) fn destroyed(&self) -> Vec<QueuePairSnapshot> {
        self.destroyed.lock().clone()
    }
}
