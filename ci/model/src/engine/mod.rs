//! The real hand-over, around one worker that has one queue pair and only counts what it is given.

#[rustfmt::skip]
mod background;
#[rustfmt::skip]
mod call;
#[rustfmt::skip]
mod doorbell;
#[rustfmt::skip]
mod drive;
#[rustfmt::skip]
mod mailbox;
#[rustfmt::skip]
mod pinned;
#[rustfmt::skip]
mod presence;
#[rustfmt::skip]
mod shared;
#[rustfmt::skip]
mod timing;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

pub use self::doorbell::Doorbell;
use self::mailbox::{Mail, Mailboxes};
use self::shared::Shared;
pub use self::worker::{Parts, Worker};
use crate::sync::Mutex;

pub const CORK_NAP: crate::time::Nanos = timing::CORK_NAP;

mod handle {
    pub use super::{Engine, Mode};
}

mod held {
    use crate::pages::{LockError, PageLock};

    pub struct HeldPacket;

    pub struct Spares;

    impl Spares {
        pub fn new(_: usize) -> Self {
            Self
        }

        pub fn lock_pages(&self, _: &mut PageLock) -> Result<(), LockError> {
            Ok(())
        }
    }
}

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

impl Engine {
    pub fn new(mode: Mode, parts: Parts) -> Self {
        let (mailboxes, (sender, receiver)) =
            (Arc::new(Mailboxes::new(1).unwrap()), crossbeam_channel::unbounded());
        let workers = [Mutex::new(Worker::new(parts, receiver, &mailboxes)).into()].into();
        let shared = Shared {
            workers,
            commands: [sender].into(),
            mailboxes,
            stopping: AtomicBool::new(false),
            is_abandoned: AtomicBool::new(false),
        };
        Self { mode, shared: Arc::new(shared) }
    }

    pub fn start(&self) -> JoinHandle<()> {
        let shared = Arc::clone(&self.shared);
        match self.mode {
            Mode::Pinned => pinned::spawn(String::new(), shared, 0, 0).unwrap(),
            _ => std::thread::spawn(move || background::run(&shared, 0)),
        }
    }

    /// What dropping the real one does.
    pub fn stop(&self, thread: JoinHandle<()>) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.shared.mailboxes[0].waker.wake();
        thread.join().unwrap();
    }

    /// Sends the worker mail, as another worker would.
    pub fn mail(&self) {
        self.shared.mailboxes.send(0, Mail::Arrival(None));
    }

    fn workers(&self) -> usize {
        1
    }

    fn is_inherited(&self) -> bool {
        false
    }
}
