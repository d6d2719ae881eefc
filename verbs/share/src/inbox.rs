//! What other threads ask of the one that serves the sockets. Only it opens any, since only it is sure to be in
//! the device's network namespace.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Condvar, PoisonError};

use xroce_datapath::sync::Mutex;
use xroce_datapath::thread::Waker;

use crate::blocks::{AtomicBlocks, Blocks};
use crate::error::{Error, Result};
use crate::timeouts::OWNER_TIMEOUT;

#[derive(Debug)]
pub(crate) struct Inbox {
    /// Rung for each request.
    pub waker: Waker,
    /// The blocks that there is a way to.
    reached: AtomicBlocks,
    calls: Mutex<Calls>,
    answered: Condvar,
    /// Whether a worker has set a connection manager's message aside.
    has_deferred: AtomicBool,
}

#[derive(Debug)]
struct Calls {
    wanted: Blocks,
    /// The errno with which each block's last call failed.
    failures: [Option<i32>; 256],
}

impl Inbox {
    pub fn new() -> io::Result<Arc<Self>> {
        let calls = Mutex::new(Calls { wanted: Blocks::default(), failures: [None; 256] });
        let (reached, answered, has_deferred) = Default::default();
        Ok(Arc::new(Self { waker: Waker::new()?, reached, calls, answered, has_deferred }))
    }

    /// Returns once the workers have a lane to `block`, if they can have one. That waits for no other process.
    #[inline]
    pub fn reach(&self, block: u8) -> Result<()> {
        if Blocks::is_stored(&self.reached, block) { Ok(()) } else { self.call(block) }
    }

    #[cold]
    fn call(&self, block: u8) -> Result<()> {
        self.request(block);
        let waited =
            self.answered.wait_timeout_while(self.calls.lock(), OWNER_TIMEOUT, |it| it.wanted.has(block));
        let (calls, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if calls.wanted.has(block) {
            let message = "the device's thread `xroce-share` does not answer; do not close descriptors that the program did not open";
            return Err(Error::TimedOut(message.to_owned()));
        }
        calls.failures[usize::from(block)]
            .map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(errno).into()))
    }

    /// The same without waiting.
    pub fn request(&self, block: u8) {
        self.calls.lock().wanted.insert(block);
        self.waker.wake();
    }

    /// The blocks that are asked for, each until it is [answered](Self::answer).
    pub fn requests(&self) -> Blocks {
        self.calls.lock().wanted
    }

    pub fn answer(&self, block: u8, errno: Option<i32>) {
        let mut calls = self.calls.lock();
        calls.wanted.remove(block);
        calls.failures[usize::from(block)] = errno;
        self.answered.notify_all();
    }

    pub fn set_reached(&self, blocks: Blocks) {
        blocks.store(&self.reached);
    }

    /// For a worker, which never waits.
    pub fn note_deferred(&self) {
        if !self.has_deferred.swap(true, SeqCst) {
            self.waker.wake();
        }
    }

    /// Whether there was a note since the last call.
    pub fn take_deferred(&self) -> bool {
        self.has_deferred.load(Relaxed) && self.has_deferred.swap(false, SeqCst)
    }
}
