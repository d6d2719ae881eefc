//! The requester's timers and retry counts.
//!
//! The ACK timeout is the user's, is usually tens of milliseconds, and uses up retries (IBA
//! 9.7.6.1.3). Ahead of it runs an early timer from the measured round trip, which uses up none.

use crate::time::{Instant, Nanos};
use crate::transport::Settings;

/// On a path that has lost nothing lately, silence is more often a peer that was descheduled.
const CLEAN_PATIENCE: Nanos = Nanos::millis(20);
const LOSSY_PATIENCE: Nanos = Nanos::micros(250);
const MAX_PATIENCE: Nanos = Nanos::millis(2000);
/// How long a path counts as lossy after a loss.
const LOSS_MEMORY: Nanos = Nanos::millis(500);
const RNR_RETRY_FOREVER: u8 = 7;

/// Which timer ran out.
pub(super) enum Expiry {
    None,
    Early,
    Timeout,
    /// The timeout, with no retry left.
    Exhausted,
}

pub(super) struct Recovery {
    early_at: Instant,
    timeout_at: Instant,
    /// The end of the wait that an RNR NAK asked for.
    resume_at: Instant,
    /// A packet whose round trip is being measured, and when it left.
    sample: Option<(u64, Instant)>,
    smoothed: Nanos,
    deviation: Nanos,
    lossy_until: Instant,
    retried_at: Instant,
    /// Expiries of either timer since the last progress.
    silences: u8,
    timeouts: u8,
    rnr_naks: u8,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            early_at: Instant::NEVER,
            timeout_at: Instant::NEVER,
            resume_at: Instant::NEVER,
            sample: None,
            smoothed: Nanos(0),
            deviation: Nanos(0),
            lossy_until: Instant(0),
            retried_at: Instant(0),
            silences: 0,
            timeouts: 0,
            rnr_naks: 0,
        }
    }
}

impl Recovery {
    #[inline]
    pub fn deadline(&self) -> Instant {
        self.early_at.min(self.timeout_at).min(self.resume_at)
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.resume_at != Instant::NEVER
    }

    #[inline]
    pub fn is_silent(&self) -> bool {
        self.silences != 0
    }

    /// A packet left. `measurable` names it if it is new and will be answered at once.
    #[inline]
    pub fn note_sent(&mut self, now: Instant, settings: &Settings, measurable: Option<u64>) {
        if self.early_at == Instant::NEVER {
            self.restart(now, settings);
        }
        if self.sample.is_none() {
            self.sample = measurable.map(|sequence| (sequence, now));
        }
    }

    #[inline]
    pub fn note_progress(&mut self, now: Instant, settings: &Settings, acknowledged: u64, sent: u64) {
        if let Some((_, sent_at)) = self.sample.take_if(|(sequence, _)| *sequence < acknowledged) {
            self.measure(now - sent_at);
        }
        // An answer that follows a retry this closely was caused by it, so something was lost.
        if self.silences != 0 && now - self.retried_at < self.round_trip_bound().max(LOSSY_PATIENCE) {
            self.lossy_until = now + LOSS_MEMORY;
        }
        (self.silences, self.timeouts, self.rnr_naks, self.resume_at) = (0, 0, 0, Instant::NEVER);
        if acknowledged == sent {
            (self.early_at, self.timeout_at) = (Instant::NEVER, Instant::NEVER);
        } else {
            self.restart(now, settings);
        }
    }

    /// A READ response was of no use. The one that is awaited may be queued behind more of them, and
    /// asking again would only lengthen that queue.
    pub fn note_useless_response(&mut self, now: Instant) {
        if self.early_at != Instant::NEVER {
            self.early_at = now + self.patience(now);
        }
    }

    pub fn note_loss(&mut self, now: Instant) {
        (self.sample, self.lossy_until) = (None, now + LOSS_MEMORY);
        // Timers that an RNR NAK stopped start together, with the next packet.
        if self.early_at != Instant::NEVER {
            self.early_at = now + self.patience(now);
        }
    }

    /// Stops everything until `resume_at`. Returns `false` if the RNR retries are used up.
    pub fn pause(&mut self, resume_at: Instant, settings: &Settings) -> bool {
        if settings.rnr_retry != RNR_RETRY_FOREVER {
            if self.rnr_naks >= settings.rnr_retry {
                return false;
            }
            self.rnr_naks += 1;
        }
        (self.early_at, self.timeout_at, self.resume_at) = (Instant::NEVER, Instant::NEVER, resume_at);
        (self.sample, self.silences, self.timeouts) = (None, 0, 0);
        true
    }

    pub fn expire(&mut self, now: Instant, settings: &Settings) -> Expiry {
        if now >= self.resume_at {
            self.resume_at = Instant::NEVER;
        }
        let expiry = match () {
            () if now >= self.timeout_at && self.timeouts >= settings.retry_count => {
                return Expiry::Exhausted;
            }
            () if now >= self.timeout_at => {
                (self.timeouts, self.timeout_at) = (self.timeouts + 1, now + settings.ack_timeout());
                Expiry::Timeout
            }
            () if now >= self.early_at => Expiry::Early,
            () => return Expiry::None,
        };
        (self.sample, self.retried_at, self.silences) = (None, now, self.silences.saturating_add(1));
        self.early_at = now + self.patience(now);
        expiry
    }

    #[inline]
    fn restart(&mut self, now: Instant, settings: &Settings) {
        (self.early_at, self.timeout_at) = (now + self.patience(now), now + settings.ack_timeout());
    }

    #[inline]
    fn patience(&self, now: Instant) -> Nanos {
        let floor = if now < self.lossy_until { LOSSY_PATIENCE } else { CLEAN_PATIENCE };
        self.round_trip_bound().max(floor).times(1 << self.silences.min(16)).min(MAX_PATIENCE)
    }

    #[inline]
    fn round_trip_bound(&self) -> Nanos {
        Nanos(2 * self.smoothed.0 + 4 * self.deviation.0)
    }

    /// The estimator of RFC 6298.
    #[inline]
    fn measure(&mut self, Nanos(sample): Nanos) {
        let (smoothed, deviation) = (self.smoothed.0, self.deviation.0);
        (self.smoothed.0, self.deviation.0) = match smoothed {
            0 => (sample, sample / 2),
            _ => ((7 * smoothed + sample) / 8, (3 * deviation + smoothed.abs_diff(sample)) / 4),
        };
    }
}
