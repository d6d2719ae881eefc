//! Telling a process that is slow to read its lane from one that has stopped.

use xroce_datapath::port::shm::Cursors;
use xroce_datapath::time::{Instant, Nanos};

/// A reader that has not moved for this long is stopped, and not just waiting for a core.
const PATIENCE: Nanos = Nanos::millis(100);

/// Where the reader was when it was last found behind, and since when.
#[derive(Default)]
pub(super) struct StallTimer(Option<(u32, Instant)>);

impl StallTimer {
    /// Whether the reader has something to read, and has not stopped.
    pub fn is_catching_up(&mut self, cursors: Cursors, now: Instant) -> bool {
        let known = self.0.filter(|&(read, _)| read == cursors.read);
        self.0 = cursors.has_unread().then(|| known.unwrap_or((cursors.read, now)));
        self.0.is_some_and(|(_, since)| now - since < PATIENCE)
    }
}
