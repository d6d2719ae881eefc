//! The thread that takes the port down and fails queue pairs when their times come. Only a device with such a
//! fault has one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use xroce_datapath::engine::Engine;
use xroce_datapath::queue::Cause;
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::{fork, thread};

use super::injection::Injection;
use super::port::PortState;
use crate::error::Explain;
use crate::faults::{Clause, Fault, Faults};
use crate::{Qpn, Result, State, diagnostics};

pub(crate) struct Timeline {
    thread: Option<JoinHandle<()>>,
    is_stopping: Arc<AtomicBool>,
    generation: u64,
}

struct Keeper {
    clauses: Vec<Clause>,
    injection: Arc<Injection>,
    engine: Arc<Engine>,
    port: Arc<PortState>,
    is_stopping: Arc<AtomicBool>,
}

impl Timeline {
    /// `None` if no fault needs one.
    pub fn start(
        faults: &Faults,
        injection: &Arc<Injection>,
        engine: &Arc<Engine>,
        port: &Arc<PortState>,
    ) -> Result<Option<Self>> {
        let is_timed = |clause: &Clause| matches!(clause.fault, Fault::Flap | Fault::QueuePairError);
        let clauses: Vec<_> = faults.clauses.iter().copied().filter(is_timed).collect();
        if clauses.is_empty() {
            return Ok(None);
        }
        let is_stopping = Arc::<AtomicBool>::default();
        let keeper = Keeper {
            clauses,
            injection: Arc::clone(injection),
            engine: Arc::clone(engine),
            port: Arc::clone(port),
            is_stopping: Arc::clone(&is_stopping),
        };
        // A port that is down from the start is never seen up.
        keeper.move_port(Nanos(0));
        let thread =
            thread::spawn("xroce-faults".to_owned(), move || keeper.run()).map_err(Explain::explain)?;
        Ok(Some(Self { thread: Some(thread), is_stopping, generation: fork::generation() }))
    }
}

impl Keeper {
    /// It goes from edge to edge, and so leaves none out when it runs late.
    fn run(&self) {
        let mut at = Nanos(0);
        loop {
            at = self.clauses.iter().map(|it| it.schedule.next_edge(at)).fold(Nanos::FOREVER, Nanos::min);
            if !self.sleep_until(self.injection.start + at) {
                return;
            }
            self.move_port(at);
            if self.due(Fault::QueuePairError, at).is_some() {
                self.fail_queue_pairs(at);
            }
        }
    }

    /// Returns whether the time came before the device's end.
    fn sleep_until(&self, time: Instant) -> bool {
        while !self.is_stopping.load(Ordering::Acquire) {
            match time - Instant::now() {
                Nanos(0) => return true,
                _ if time == Instant::NEVER => std::thread::park(),
                left => std::thread::park_timeout(left.into()),
            }
        }
        false
    }

    fn due(&self, fault: Fault, at: Nanos) -> Option<&Clause> {
        self.clauses.iter().find(|clause| clause.fault == fault && clause.schedule.covers(at))
    }

    fn move_port(&self, at: Nanos) {
        let flap = self.due(Fault::Flap, at);
        if let Some(clause) = flap.filter(|_| !self.port.is_held_down()) {
            self.engine.count(|counters| counters.injected_flaps += 1);
            diagnostics::say(format_args!("the port goes down; that was injected, by \"{clause}\""));
        }
        self.port.hold_down(flap.is_some());
    }

    /// Each of the program's queue pairs that takes packets is an occasion, in the order of their numbers.
    fn fail_queue_pairs(&self, at: Nanos) {
        let working = self.engine.with_each_queue_pair(|_, queue_pair| {
            let is_idle = matches!(queue_pair.state(), State::Reset | State::Init | State::Error);
            Some(queue_pair.number()).filter(|&number| !is_idle && number != Qpn::MANAGEMENT)
        });
        let mut numbers: Vec<_> = working.into_iter().flatten().map(Qpn::get).collect();
        numbers.sort_unstable();
        numbers.retain(|_| self.injection.strikes_at(Fault::QueuePairError, at).is_some());
        self.engine.with_each_queue_pair(move |_, queue_pair| {
            if numbers.binary_search(&queue_pair.number().get()).is_ok() {
                queue_pair.abort(Cause::Injected);
            }
        });
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.generation == fork::generation() => {
                self.is_stopping.store(true, Ordering::Release);
                thread.thread().unpark();
                // If it panicked, it has said so itself.
                let _ = thread.join();
            }
            parents => std::mem::forget(parents),
        }
    }
}
