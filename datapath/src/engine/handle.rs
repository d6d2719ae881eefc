//! Starting and stopping the workers of a device.

use std::io;
use std::sync::{Arc, OnceLock};

use super::mailbox::Mailboxes;
use super::numbering::Numbers;
use super::shared::Shared;
use super::worker::Worker;
use super::{background, pinned};
use crate::fork;
use crate::journal::Journal;
use crate::link::Link;
use crate::pages::PageLock;
use crate::primitives::atomic::Ordering;
use crate::primitives::{JoinHandle, Mutex, channel, thread};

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
    pub(super) mode: Mode,
    pub(super) shared: Arc<Shared>,
    pub(super) numbers: Mutex<Numbers>,
    /// Those of XRC's shared receive queues have the block too, so no other process on the interface has the same.
    pub(super) srq_numbers: Mutex<Option<Numbers>>,
    pub(super) threads: Vec<JoinHandle<()>>,
    pub(super) locks: Mutex<Vec<PageLock>>,
    pub(super) journal: OnceLock<Journal>,
    block: u8,
    generation: u64,
}

impl Engine {
    /// Starts a worker on each link. Queue pair numbers get
    /// `block` as their top byte, which must not be 255, nor 0 unless the device is a server.
    pub fn start(mode: Mode, links: Vec<impl Link + 'static>, block: u8) -> io::Result<Self> {
        let (mailboxes, mut workers, mut commands) =
            (Arc::new(Mailboxes::new(links.len())?), Vec::new(), Vec::new());
        for (id, link) in links.into_iter().enumerate() {
            let (sender, receiver) = channel::unbounded();
            workers.push(Mutex::new(Worker::new(id, Box::new(link), receiver, &mailboxes)).into());
            commands.push(sender);
        }
        let (workers, commands) = (workers.into(), commands.into());
        let shared = Arc::new(Shared {
            workers,
            commands,
            mailboxes,
            stopping: false.into(),
            is_abandoned: false.into(),
        });
        let mut engine = Self {
            mode,
            shared,
            numbers: Mutex::new(Numbers::new(block)),
            srq_numbers: Mutex::default(),
            threads: Vec::new(),
            locks: Mutex::default(),
            journal: OnceLock::new(),
            block,
            generation: fork::generation(),
        };
        engine.start_threads()?;
        Ok(engine)
    }

    pub(super) fn start_threads(&mut self) -> io::Result<()> {
        for id in 0..self.workers() {
            let (shared, name) = (Arc::clone(&self.shared), format!("xroce-worker{id}"));
            self.threads.push(match &self.mode {
                Mode::Inline => thread::spawn(name, move || background::run(&shared, id))?,
                Mode::Pinned(cores) => pinned::spawn(name, shared, id, cores[id])?,
                Mode::Manual => break,
            });
        }
        Ok(())
    }

    /// How many workers there are.
    pub fn workers(&self) -> usize {
        self.shared.workers.len()
    }

    /// It is fixed when the engine starts.
    pub fn mode(&self) -> &Mode {
        &self.mode
    }

    /// The top byte of this device's queue pair numbers.
    pub fn block(&self) -> u8 {
        self.block
    }

    /// Whether this is a forked child's copy, which has no workers. It may only be dropped.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        fork::has_forked_since(self.generation)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.locks.lock().clear();
        if self.is_inherited() {
            return std::mem::forget((std::mem::take(&mut self.threads), Arc::clone(&self.shared)));
        }
        self.shared.stopping.store(true, Ordering::SeqCst);
        for (mailbox, thread) in self.shared.mailboxes.iter().zip(self.threads.drain(..)) {
            mailbox.waker.wake();
            // A worker that panicked has said so itself.
            let _ = thread.join();
        }
    }
}
