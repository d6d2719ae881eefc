//! The real hand-over, around one worker that has one queue pair and only counts what it is given.

#[rustfmt::skip]
mod background;
#[rustfmt::skip]
mod call;
#[rustfmt::skip]
mod drive;
#[rustfmt::skip]
mod mailbox;
#[rustfmt::skip]
mod presence;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

pub use self::mailbox::Doorbell;
use self::mailbox::{Mail, Switchboard};
pub use self::worker::{Activity, Parts, Worker};
use crate::sync::Mutex;

mod numbering {
    pub const SLOTS: usize = 2;
    pub type Slot = u8;

    pub fn slot_of(_: crate::wire::Qpn) -> Slot {
        0
    }
}

mod scheduler {
    pub struct Scheduled;
}

#[derive(PartialEq, Eq)]
pub enum Mode {
    Inline,
    Pinned,
    Manual,
}

pub struct Engine {
    mode: Mode,
    shared: Arc<Shared>,
}

struct Shared {
    workers: [Mutex<Worker>; 1],
    board: Arc<Switchboard>,
    stopping: AtomicBool,
}

impl Engine {
    pub fn new(mode: Mode, parts: Parts) -> Self {
        let board = Arc::new(Switchboard::new(1, 1).unwrap());
        let workers = [Mutex::new(Worker::new(parts, &board))];
        Self { mode, shared: Arc::new(Shared { workers, board, stopping: AtomicBool::new(false) }) }
    }

    pub fn start(&self) -> JoinHandle<()> {
        let shared = Arc::clone(&self.shared);
        match self.mode {
            Mode::Pinned => drive::spawn_pinned(String::new(), shared, 0, 0).unwrap(),
            _ => std::thread::spawn(move || background::run(&shared, 0)),
        }
    }

    /// What dropping the real one does.
    pub fn stop(&self, thread: JoinHandle<()>) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.shared.board.mailboxes[0].waker.wake();
        thread.join().unwrap();
    }

    /// Sends the worker mail, as another worker would.
    pub fn mail(&self) {
        self.shared.board.send(0, Mail::Arrival(None));
    }

    fn workers(&self) -> usize {
        1
    }

    fn is_inherited(&self) -> bool {
        false
    }
}
