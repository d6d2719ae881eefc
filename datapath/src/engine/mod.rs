//! Workers, and the ways to reach them.
//!
//! A [`Worker`] owns its ports, its queue pairs and a table of keys, and does everything in
//! [`Worker::step`]. The [`Mode`] says who calls that. Other threads reach a worker only through its
//! mailbox: doorbells and frames over lock-free queues, and rare commands over a channel.

mod background;
mod call;
mod control;
mod drive;
mod ending;
mod locking;
mod mailbox;
mod migration;
mod moderation;
mod numbering;
mod outlet;
mod paths;
mod presence;
mod scheduler;
mod switch;
mod tap;
mod timers;
mod worker;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

pub use self::mailbox::Doorbell;
use self::mailbox::Switchboard;
use self::numbering::Numbers;
pub use self::numbering::block_of;
pub use self::switch::{Exchange, GROUP_DELAY, Lookup, Policy, Route, Table, Target};
pub use self::tap::{CapturedFrame, Tap};
pub use self::worker::{Activity, Worker};
use crate::journal::Journal;
use crate::pages::PageLock;
use crate::port::Port;
use crate::sync::Mutex;
use crate::{fork, thread};

/// Who runs the workers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Threads that post and poll do, and a background thread for each worker when none does.
    Inline,
    /// One thread for each worker spins on these cores.
    Pinned(Vec<usize>),
    /// Only [`Engine::step_at`] does, on the caller's clock.
    Manual,
}

/// The workers of one device.
pub struct Engine {
    mode: Mode,
    shared: Arc<Shared>,
    numbers: Mutex<Numbers>,
    threads: Vec<JoinHandle<()>>,
    locks: Mutex<Vec<PageLock>>,
    journal: OnceLock<Journal>,
    generation: u64,
}

struct Shared {
    workers: Box<[crossbeam_utils::CachePadded<Mutex<Worker>>]>,
    board: Arc<Switchboard>,
    stopping: AtomicBool,
}

impl Engine {
    /// Starts a worker for each list of ports; it sends on the first. Queue pair numbers get
    /// `block` as their top byte, which must not be 255, nor 0 unless the device is a server.
    pub fn start(mode: Mode, ports: Vec<Vec<Box<dyn Port>>>, block: u8) -> io::Result<Self> {
        let board = Arc::new(Switchboard::new(ports.len(), block)?);
        let workers = ports
            .into_iter()
            .enumerate()
            .map(|(id, ports)| Mutex::new(Worker::new(id, ports, &board)).into());
        let shared = Arc::new(Shared { workers: workers.collect(), board, stopping: AtomicBool::new(false) });
        let mut engine = Self {
            mode,
            shared,
            numbers: Mutex::new(Numbers::new(block)),
            threads: Vec::new(),
            locks: Mutex::default(),
            journal: OnceLock::new(),
            generation: fork::generation(),
        };
        for id in 0..engine.workers() {
            let (shared, name) = (Arc::clone(&engine.shared), format!("xroce-worker{id}"));
            engine.threads.push(match &engine.mode {
                Mode::Inline => thread::spawn(name, move || background::run(&shared, id))?,
                Mode::Pinned(cores) => drive::spawn_pinned(name, shared, id, cores[id])?,
                Mode::Manual => break,
            });
        }
        Ok(engine)
    }

    /// How many workers there are.
    pub fn workers(&self) -> usize {
        self.shared.workers.len()
    }

    /// Who runs them.
    pub fn mode(&self) -> &Mode {
        &self.mode
    }

    /// The top byte of this device's queue pair numbers.
    pub fn block(&self) -> u8 {
        self.shared.board.block
    }

    /// Whether this is a forked child's copy, which has no workers. It may only be dropped.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    /// While the link is down, frames for it are counted and dropped, so that timers keep running.
    pub fn set_link_up(&self, up: bool) {
        self.shared.board.link_up.store(up, Ordering::Relaxed);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.locks.lock().clear();
        if self.is_inherited() {
            return std::mem::forget((std::mem::take(&mut self.threads), Arc::clone(&self.shared)));
        }
        self.shared.stopping.store(true, Ordering::SeqCst);
        for (mailbox, thread) in self.shared.board.mailboxes.iter().zip(self.threads.drain(..)) {
            mailbox.waker.wake();
            // A worker that panicked has said so itself.
            let _ = thread.join();
        }
    }
}
