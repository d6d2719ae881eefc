//! A device's faults at work. Those of packets go to the workers, and the others are decided here.

use std::sync::{Arc, Weak};

use xroce_datapath::engine::Engine;
use xroce_datapath::link::PacketFaults;
use xroce_datapath::sync::Mutex;
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::trigger::Trigger;

use crate::faults::{Clause, Fault, Faults};
use crate::limits::claim_memory;
use crate::{Error, ErrorKind, Result, diagnostics};

pub(crate) struct Injection {
    engine: Weak<Engine>,
    pub(super) start: Instant,
    triggers: Mutex<Vec<(Clause, Trigger)>>,
}

impl std::fmt::Debug for Injection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Injection").field("start", &self.start).finish_non_exhaustive()
    }
}

impl Injection {
    /// Starts the faults' clock. It must come before the device's first queue pair.
    pub fn start(faults: &Faults, engine: &Arc<Engine>) -> Result<Arc<Self>> {
        if !faults.is_seed_given {
            diagnostics::say(format_args!("injecting {faults}"));
        }
        let (start, mut seeds) = (Instant::now(), fastrand::Rng::with_seed(faults.seed));
        let mut trigger = |clause: &Clause| Trigger::new(clause.pick, clause.schedule, seeds.u64(..));
        let triggers = Mutex::new(faults.clauses.iter().map(|it| (*it, trigger(it))).collect());

        let on_link = || faults.clauses.iter().filter_map(|clause| Some((clause.fault.on_link()?, clause)));
        if let Some(bytes) = on_link().map(|(fault, _)| fault.memory_bytes()).max() {
            let _memory = claim_memory("the queue of delayed packets", bytes * engine.workers())?;
            engine.inject(|| {
                PacketFaults::new(on_link().map(|(fault, it)| (fault, trigger(it))).collect(), start)
            });
        }
        if faults.clauses.iter().any(|clause| clause.fault == Fault::SilentDeath) {
            engine.make_deaths_silent();
        }
        Ok(Arc::new(Self { engine: Arc::downgrade(engine), start, triggers }))
    }

    /// Takes an occasion for a fault. If that strikes, it is counted, and this is the clause that asked for it.
    pub fn strikes(&self, fault: Fault) -> Option<Clause> {
        self.strikes_at(fault, Instant::now() - self.start)
    }

    pub(super) fn strikes_at(&self, fault: Fault, at: Nanos) -> Option<Clause> {
        let mut struck = None;
        for (clause, trigger) in self.triggers.lock().iter_mut().filter(|(it, _)| it.fault == fault) {
            struck = struck.or(trigger.fires(at).then_some(*clause));
        }
        let clause = struck?;
        self.engine.upgrade()?.count(|counters| counters.injected_failures += 1);
        Some(clause)
    }

    /// Fails a call that is struck, in the way that an adapter most often does.
    pub fn check_call(&self, call: Fault) -> Result<()> {
        let kind = if call == Fault::Transition { ErrorKind::TimedOut } else { ErrorKind::Exhausted };
        let failure = |clause| Error::new(kind, format!("the call's failure was injected, by \"{clause}\""));
        self.strikes(call).map(failure).map_or(Ok(()), Err)
    }
}
