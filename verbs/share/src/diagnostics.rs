//! Lines on standard error, for failures that no caller can be told of.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use xroce_datapath::time::{Instant, Nanos};

/// After a burst of this many lines, one a second gets through.
const BURST_LINES: u64 = 20;
const INTERVAL: Nanos = Nanos::millis(1000);

static ENABLED: AtomicBool = AtomicBool::new(false);
static LIMITER: Limiter = Limiter::new(BURST_LINES);

/// Turns the lines on or off for the whole process.
pub fn enable(enabled: bool) {
    ENABLED.store(enabled, Ordering::Relaxed);
}

/// Writes `xroce: LINE`, unless the lines are off or coming too fast.
pub fn say(line: impl Display) {
    LIMITER.say(|| line);
}

/// A token bucket, kept as the time at which it will be full again.
pub(crate) struct Limiter {
    burst_lines: u64,
    full_at: AtomicU64,
    skipped: AtomicU64,
}

impl Limiter {
    pub const fn new(burst_lines: u64) -> Self {
        Self { burst_lines, full_at: AtomicU64::new(0), skipped: AtomicU64::new(0) }
    }

    /// As [`say`], out of this bucket.
    pub fn say<L: Display>(&self, line: impl FnOnce() -> L) {
        if ENABLED.load(Ordering::Relaxed)
            && let Some(skipped) = self.admit(Instant::now())
        {
            let skipped = if skipped == 0 {
                String::new()
            } else {
                format!(" ({skipped} earlier lines were left out)")
            };
            // One write, so that lines of several threads do not mix. A closed stream is no reason to fail.
            // It bypasses libc, whose `write` would act on a `pthread_cancel` in the middle of a post or a poll.
            let _ = rustix::io::write(std::io::stderr(), format!("xroce: {}{skipped}\n", line()).as_bytes());
        }
    }

    /// If a line may go, how many were refused since the last that went.
    fn admit(&self, now: Instant) -> Option<u64> {
        let spend = |full_at| {
            let full_at = Instant(full_at).max(now) + INTERVAL;
            (full_at - now <= INTERVAL.times(self.burst_lines)).then_some(full_at.0)
        };
        if self.full_at.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok() {
            return Some(self.skipped.swap(0, Ordering::Relaxed));
        }
        self.skipped.fetch_add(1, Ordering::Relaxed);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gives_a_burst_and_then_a_line_a_second() {
        let limiter = Limiter::new(BURST_LINES);
        assert_eq!((0..100).filter_map(|_| limiter.admit(Instant(5))).count(), 20);
        assert_eq!(limiter.admit(Instant(5) + INTERVAL), Some(80));
        assert_eq!(limiter.admit(Instant(5) + INTERVAL), None);
    }
}
