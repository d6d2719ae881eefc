//! What an end asks of whoever runs it: the command, a server with many clients, or a fabric's survey.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::error::Result;
use crate::workload::Workload;

pub trait Conductor: Sync {
    /// Whether the end may run this workload, which takes that much memory here.
    fn admit(&self, _: &Workload, _memory_bytes: u64) -> Result<()> {
        Ok(())
    }

    /// Whether a server may send to the address that its client gave for a queue pair.
    fn may_send_to(&self, _: IpAddr, _knows_secret: bool) -> Result<()> {
        Ok(())
    }

    /// Whether a client may begin a round. It asks until it may.
    fn may_start(&self, _thread: usize, _round: u8) -> Result<bool> {
        Ok(true)
    }

    /// Whether the run should end early, with what it has. It is asked every millisecond.
    fn wants_stop(&self) -> bool {
        false
    }
}

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on Ctrl-C and `kill` only set a flag. A hangup is left as it was, so that `nohup` works.
pub fn catch_interrupts() -> Result<()> {
    [SIGINT, SIGTERM].into_iter().try_for_each(catch)
}

pub fn catch(signal: i32) -> Result<()> {
    Ok(signal_hook::flag::register(signal, INTERRUPTED.clone()).map(drop)?)
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// The threads of one command, which begin each round together and end together.
pub struct Crew {
    /// For each thread, how many rounds it has been ready for.
    ready: Vec<AtomicU32>,
    has_failed: AtomicBool,
}

impl Crew {
    pub fn new(threads: usize) -> Self {
        Self { ready: (0..threads).map(|_| AtomicU32::new(0)).collect(), has_failed: AtomicBool::new(false) }
    }

    pub fn note_failure(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }
}

impl Conductor for Crew {
    fn may_start(&self, thread: usize, round: u8) -> Result<bool> {
        self.ready[thread].store(u32::from(round) + 1, Ordering::Relaxed);
        Ok(self.wants_stop() || self.ready.iter().all(|it| it.load(Ordering::Relaxed) > round.into()))
    }

    fn wants_stop(&self) -> bool {
        is_interrupted() || self.has_failed.load(Ordering::Relaxed)
    }
}
