//! How a worker gets a lane without waiting for one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use xroce_datapath::thread::Waker;

use crate::directory::Blocks;

/// Where workers ask for lanes, and wake the thread that makes them.
#[derive(Debug)]
pub struct Exchange {
    /// Rung for each request.
    pub waker: Waker,
    requests: [AtomicU64; 4],
}

impl Exchange {
    /// An exchange with no requests.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { waker: Waker::new()?, requests: Default::default() }))
    }

    /// Asks for a way to `block`.
    pub fn request(&self, block: u8) {
        for (requests, bit) in self.requests.iter().zip(Blocks::only(block).0) {
            requests.fetch_or(bit, Ordering::SeqCst);
        }
        self.waker.wake();
    }

    /// The blocks that were asked for since the last call. Each must be given a lane or a [`Route`](super::Route).
    pub fn take_requests(&self) -> Blocks {
        Blocks(self.requests.each_ref().map(|requests| requests.swap(0, Ordering::SeqCst)))
    }
}
