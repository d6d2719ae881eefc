//! What a device's counters do not keep: its failures, and its queue pairs once they are destroyed.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use xroce_datapath::counters::QueuePairCounters;
use xroce_datapath::engine::Engine;
use xroce_datapath::sync::Mutex;
use xroce_datapath::transport::{QueuePair, State};
use xroce_datapath::wire::{Gid, Qpn, Service};

const KEPT_FAILURES: usize = 3;
const KEPT_QUEUE_PAIRS: usize = 1024;

/// Stays empty until somebody is there to read it.
#[derive(Default)]
pub(crate) struct History {
    is_kept: AtomicBool,
    failures: Mutex<Failures>,
    destroyed: Mutex<Vec<QueuePairRecord>>,
}

/// Work requests, peers' requests and connections that failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    /// How many there were.
    pub count: u64,
    /// A line for each of the first few.
    pub first: Vec<String>,
}

/// A queue pair at one moment, in plain numbers, so that a worker can take it without allocating.
#[derive(Clone, Copy)]
pub(crate) struct QueuePairRecord {
    pub number: Qpn,
    pub service: Service,
    pub state: State,
    pub worker: usize,
    pub peer: Option<(Gid, Qpn)>,
    pub counters: QueuePairCounters,
}

impl QueuePairRecord {
    pub fn of(worker: usize, it: &QueuePair) -> Self {
        let settings = it.settings();
        let peer = settings.path.as_ref().map(|path| (path.envelope.addressing().destination, settings.peer));
        Self {
            number: it.number(),
            service: it.service(),
            state: it.state(),
            worker,
            peer,
            counters: it.counters(),
        }
    }
}

impl History {
    pub fn keep(&self) {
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
            let worker = engine.home_of(number);
            let record = engine.with_queue_pair(number, move |it| QueuePairRecord::of(worker, it));
            self.destroyed.lock().push(record);
        }
    }

    pub fn failures(&self) -> Failures {
        self.failures.lock().clone()
    }

    pub fn destroyed(&self) -> Vec<QueuePairRecord> {
        self.destroyed.lock().clone()
    }
}
