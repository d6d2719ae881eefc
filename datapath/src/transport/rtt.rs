//! A path's round trip, and from it, how long silence may last before it means something.

use crate::time::{Instant, Nanos};

/// On a path that has lost nothing lately, silence is more often a peer that was descheduled.
const CLEAN_PATIENCE: Nanos = Nanos::millis(20);
const LOSSY_PATIENCE: Nanos = Nanos::micros(250);
/// A peer that has just reported a loss is running.
const REPORTED_PATIENCE: Nanos = Nanos::micros(50);
/// A longer sample tells of a process that was stopped, and not of the path.
const MAX_SAMPLE: Nanos = Nanos::millis(1000);
/// The patience doubles after this many losses with no sample between them. They may be none, but the
/// answers to a round trip that has outgrown the estimate, which resends keep from being measured.
const LOSSES_PER_DOUBLING: u8 = 8;
const MAX_DOUBLINGS: u8 = 4;
/// How long a loss or a silent queue pair is remembered.
const MEMORY: Nanos = Nanos::millis(500);

/// The estimate that a path's queue pairs share.
#[derive(Default)]
pub(super) struct Rtt {
    smoothed: Nanos,
    deviation: Nanos,
    losses_since_sample: u8,
    lossy_until: Instant,
    doubtful_until: Instant,
}

impl Rtt {
    /// The estimator of RFC 6298.
    #[inline]
    pub fn measure(&mut self, sample: Nanos) {
        let (sample, smoothed, deviation) = (sample.min(MAX_SAMPLE).0, self.smoothed.0, self.deviation.0);
        (self.smoothed.0, self.deviation.0) = match smoothed {
            0 => (sample, sample / 2),
            _ => ((7 * smoothed + sample) / 8, (3 * deviation + smoothed.abs_diff(sample)) / 4),
        };
        self.losses_since_sample = 0;
    }

    #[inline]
    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// After this long a packet has been answered or lost, unless its peer is not running.
    #[inline]
    pub fn bound(&self) -> Nanos {
        self.longest().max(LOSSY_PATIENCE)
    }

    #[inline]
    fn longest(&self) -> Nanos {
        Nanos(2 * self.smoothed.0 + 4 * self.deviation.0)
    }

    /// Whether the round trip is too short to hold much of a queue.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.bound() == LOSSY_PATIENCE
    }

    /// The wait before a first resend, or before a second if the first was for a loss that `is_reported`.
    #[inline]
    pub fn patience(&self, now: Instant, is_reported: bool) -> Nanos {
        let wait = self.longest().max(match () {
            () if now >= self.lossy_until => CLEAN_PATIENCE,
            () if is_reported && self.smoothed != Nanos(0) => REPORTED_PATIENCE,
            () => LOSSY_PATIENCE,
        });
        Nanos(wait.0 << (self.losses_since_sample / LOSSES_PER_DOUBLING))
    }

    /// An answer came `delay` after a resend. If that is close, the resend may have caused it, and
    /// something was lost: returns whether so. Otherwise the round trip is at least that long.
    #[cold]
    pub fn note_resend_answered(&mut self, delay: Nanos) -> bool {
        let lost = delay < self.bound();
        if lost {
            self.losses_since_sample =
                (self.losses_since_sample + 1).min(MAX_DOUBLINGS * LOSSES_PER_DOUBLING);
        } else {
            self.measure(delay);
        }
        lost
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
