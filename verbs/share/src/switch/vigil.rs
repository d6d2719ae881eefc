//! Whether it is worth making way for the process at the other end of a ring.

use xroce_datapath::port::shm::Cursors;
use xroce_datapath::time::{Instant, Nanos};

/// A reader that has not moved for this long is stopped, and not just waiting for a core.
pub(super) const PATIENCE: Nanos = Nanos::millis(100);

/// Where the reader was when it was last found behind, and since when.
#[derive(Default)]
pub(super) struct Vigil(Option<(u32, Instant)>);

impl Vigil {
    /// Whether it has something to read, and is likely to.
    pub fn is_awaited(&mut self, cursors: Cursors, now: Instant) -> bool {
        let known = self.0.filter(|&(read, _)| read == cursors.read);
        self.0 = cursors.has_unread().then(|| known.unwrap_or((cursors.read, now)));
        self.0.is_some_and(|(_, since)| now - since < PATIENCE)
    }
}
