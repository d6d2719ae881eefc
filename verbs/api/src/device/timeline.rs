//! The thread that takes the port down and fails queue pairs when their times come. Only a device with such a
//! fault has one.

use std::sync::Arc;

use xroce_datapath::engine::Engine;
use xroce_datapath::queue::Cause;
use xroce_datapath::time::Nanos;

use super::injection::Injection;
use super::port::PortState;
use super::timer::Timer;
use crate::faults::{Clause, Fault, Faults};
use crate::{Qpn, Result, State, diagnostics};

pub(super) struct Timeline {
    clauses: Vec<Clause>,
    injection: Arc<Injection>,
    engine: Arc<Engine>,
    port: Arc<PortState>,
}

impl Timeline {
    /// `None` if no fault needs one.
    pub fn start(
        faults: &Faults,
        injection: &Arc<Injection>,
        engine: &Arc<Engine>,
        port: &Arc<PortState>,
    ) -> Result<Option<Timer>> {
        let is_timed = |clause: &Clause| matches!(clause.fault, Fault::Flap | Fault::QueuePairError);
        let clauses: Vec<_> = faults.clauses.iter().copied().filter(is_timed).collect();
        if clauses.is_empty() {
            return Ok(None);
        }
        let timeline = Self {
            clauses,
            injection: Arc::clone(injection),
            engine: Arc::clone(engine),
            port: Arc::clone(port),
        };
        // A port that is down from the start is never seen up.
        timeline.move_port(Nanos(0));
        let (start, mut edge) = (injection.start, timeline.next_edge(Nanos(0)));
        // It goes from edge to edge, and so leaves none out when it runs late.
        let step = move |now| {
            if now >= start + edge {
                timeline.move_port(edge);
                if timeline.due(Fault::QueuePairError, edge).is_some() {
                    timeline.fail_queue_pairs(edge);
                }
                edge = timeline.next_edge(edge);
            }
            start + edge
        };
        Timer::start("xroce-faults", step).map(Some)
    }

    /// The next time after `at` at which a fault begins or ends.
    fn next_edge(&self, at: Nanos) -> Nanos {
        self.clauses.iter().map(|it| it.schedule.next_edge(at)).fold(Nanos::FOREVER, Nanos::min)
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
