//! A path's round trip, and from it, how long silence may last before it means something.

use crate::time::{Instant, Nanos};

/// On a path that has lost nothing lately, silence is more often a peer that was descheduled.
const CLEAN_PATIENCE: Nanos = Nanos::millis(20);
const LOSSY_PATIENCE: Nanos = Nanos::micros(250);
const MAX_PATIENCE: Nanos = Nanos::millis(2000);
/// How long a loss or a silent queue pair is remembered.
const MEMORY: Nanos = Nanos::millis(500);

/// The estimate that a path's queue pairs share.
#[derive(Default)]
pub(super) struct Rtt {
    smoothed: Nanos,
    deviation: Nanos,
    lossy_until: Instant,
    doubtful_until: Instant,
}

impl Rtt {
    /// The estimator of RFC 6298.
    #[inline]
    pub fn measure(&mut self, sample: Nanos) {
        let (sample, smoothed, deviation) = (sample.min(MAX_PATIENCE).0, self.smoothed.0, self.deviation.0);
        (self.smoothed.0, self.deviation.0) = match smoothed {
            0 => (sample, sample / 2),
            _ => ((7 * smoothed + sample) / 8, (3 * deviation + smoothed.abs_diff(sample)) / 4),
        };
    }

    #[inline]
    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// After this long a packet has been answered or lost, unless its peer is not running.
    #[inline]
    pub fn bound(&self) -> Nanos {
        Nanos(2 * self.smoothed.0 + 4 * self.deviation.0).max(LOSSY_PATIENCE)
    }

    /// The wait before a resend, after this many that went unanswered.
    #[inline]
    pub fn patience(&self, now: Instant, silences: u8) -> Nanos {
        let first = if now < self.lossy_until { self.bound() } else { self.bound().max(CLEAN_PATIENCE) };
        first.times(1 << silences.min(16)).min(MAX_PATIENCE)
    }

    pub fn note_loss(&mut self, now: Instant) {
        self.lossy_until = now + MEMORY;
    }

    /// A queue pair has fallen silent. If its other end has died, so may those of many more.
    pub fn note_silence(&mut self, now: Instant) {
        self.doubtful_until = now + MEMORY;
    }

    #[inline]
    pub fn is_doubtful(&self, now: Instant) -> bool {
        now < self.doubtful_until
    }
}
