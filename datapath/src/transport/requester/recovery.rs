//! The requester's timers and retry counts.
//!
//! The ACK timeout is the user's, is usually tens of milliseconds, and uses up retries (IBA
//! 9.7.6.1.3). It stands still while a resend waits for the path's window. Ahead of it runs an early
//! timer from the path's round trip, which uses up none.
//!
//! Silence alone is no sign of congestion, since the other end may be dead. So it leaves the window's
//! size alone until a resend is answered. And where a dead end is likely, unanswered packets *lapse*
//! after a round trip: they have left the network, and their room goes to other queue pairs.
//!
//! Both timers stand still while a process on this host has yet to read what was sent. It is stopped or waits for
//! a core, and its adapter would have answered.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use crate::port::shm::Cursors;
use crate::time::{Instant, Nanos};
use crate::transport::Settings;
use crate::transport::rtt::Rtt;

const RNR_RETRY_FOREVER: u8 = 7;
const MAX_PATIENCE: Nanos = Nanos::millis(2000);
/// A timer that fires this late found nobody running the worker.
const OVERSLEPT: Nanos = Nanos::micros(100);
/// The time between looks at a process that is not reading doubles, from the first of these to the second.
const READER_LOOKS: Range<Nanos> = Nanos::millis(1)..Nanos::millis(128);
/// What is left of the timeout for a first resend to reach such a process, however late this end woke.
const READER_GRACE: Nanos = Nanos::millis(20);

/// Which timer ran out.
pub(super) enum Expiry {
    None,
    Early,
    Timeout,
    /// The timeout, with no retry left.
    Exhausted,
}

pub(super) struct Recovery {
    /// It runs only while packets are in flight, so after going back the resend starts it.
    early_at: Instant,
    timeout_at: Instant,
    /// What was left of a timeout that stands still.
    unspent: Option<Nanos>,
    /// The end of the wait that an RNR NAK asked for.
    resume_at: Instant,
    lapse_at: Instant,
    lapsed: bool,
    /// A packet whose round trip is being measured, and when it left.
    sample: Option<(u64, Instant)>,
    /// When the early timer was started.
    armed_at: Instant,
    /// Whether the early timer has been put off because this end was not running.
    put_off: bool,
    /// Whether the peer has shown that the oldest packet is lost.
    is_reported: bool,
    /// Expiries of either timer since the last progress.
    silences: u8,
    /// How far a process on this host must read before a timer may expire, and the looks at it so far.
    reader: Option<(u32, u8)>,
    timeouts: u8,
    rnr_naks: u8,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            early_at: Instant::NEVER,
            timeout_at: Instant::NEVER,
            unspent: None,
            resume_at: Instant::NEVER,
            lapse_at: Instant::NEVER,
            lapsed: false,
            sample: None,
            armed_at: Instant(0),
            put_off: false,
            is_reported: false,
            silences: 0,
            reader: None,
            timeouts: 0,
            rnr_naks: 0,
        }
    }
}

impl Recovery {
    #[inline]
    pub fn deadline(&self) -> Instant {
        self.early_at.min(self.timeout_at).min(self.resume_at).min(self.lapse_at)
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.resume_at != Instant::NEVER
    }

    #[inline]
    pub fn silences(&self) -> u8 {
        self.silences
    }

    #[inline]
    pub fn has_lapsed(&self) -> bool {
        self.lapsed
    }

    /// A packet left. `measurable` names it if it is new and will be answered at once.
    #[inline]
    pub fn note_sent(&mut self, now: Instant, settings: &Settings, rtt: &Rtt, measurable: Option<u64>) {
        if self.early_at == Instant::NEVER {
            self.arm(now, settings, rtt);
        }
        if self.sample.is_none() {
            self.sample = measurable.map(|sequence| (sequence, now));
        }
    }

    /// The packets before those in flight have arrived. Returns whether that ends a silence which a loss caused.
    #[inline]
    pub fn note_progress(
        &mut self,
        now: Instant,
        settings: &Settings,
        rtt: &mut Rtt,
        in_flight: Range<u64>,
    ) -> bool {
        if let Some((_, sent_at)) = self.sample.take_if(|(sequence, _)| *sequence < in_flight.start) {
            rtt.measure(now - sent_at);
        }
        let resent = self.silences != 0 && self.early_at != Instant::NEVER;
        let lost = resent && rtt.note_resend_answered(now - self.armed_at);
        *self = Self { sample: self.sample, ..Self::default() };
        if !in_flight.is_empty() {
            self.arm(now, settings, rtt);
        }
        lost
    }

    /// A READ response came that is not the awaited one. That may be queued behind more of them, and
    /// asking again would only lengthen the queue.
    pub fn note_other_response(&mut self, now: Instant, settings: &Settings, rtt: &Rtt) {
        if self.early_at != Instant::NEVER {
            self.early_at = now + self.patience(now, settings, rtt);
        }
    }

    /// An answer reached further beyond a gap than any before, so the peer is at work.
    pub fn note_later_answer(&mut self, now: Instant, settings: &Settings, rtt: &Rtt) {
        if self.timeout_at != Instant::NEVER {
            self.timeout_at = now + timeout(settings, rtt);
        }
    }

    /// A probe was answered, so the peer is running, and what is still in flight comes now or is lost.
    pub fn expect_rest(&mut self, now: Instant, rtt: &Rtt) {
        if self.early_at != Instant::NEVER {
            self.early_at = self.early_at.min(now + rtt.bound());
        }
    }

    pub fn note_reported_loss(&mut self) {
        self.is_reported = true;
    }

    /// The requester has gone back, and has nothing in flight.
    pub fn note_rewind(&mut self) {
        (self.early_at, self.lapse_at) = (Instant::NEVER, Instant::NEVER);
        (self.sample, self.lapsed) = (None, false);
    }

    /// Nothing is in flight, and the next packet must wait for the window.
    pub fn note_waiting(&mut self, now: Instant) {
        if self.timeout_at != Instant::NEVER {
            (self.unspent, self.timeout_at) = (Some(self.timeout_at - now), Instant::NEVER);
        }
    }

    /// Stops everything until `resume_at`. Returns `false` if the RNR retries are used up.
    pub fn pause(&mut self, resume_at: Instant, settings: &Settings) -> bool {
        let counted = settings.rnr_retry != RNR_RETRY_FOREVER;
        if counted && self.rnr_naks >= settings.rnr_retry {
            return false;
        }
        *self = Self { resume_at, rnr_naks: self.rnr_naks + u8::from(counted), ..Self::default() };
        true
    }

    /// Puts off a timer that is due, if the next process on the way had something unread when it first was.
    pub fn wait_for_reader(&mut self, now: Instant, cursors: impl FnOnce() -> Option<Cursors>) {
        let Some(cursors) = (now >= self.early_at.min(self.timeout_at)).then(cursors).flatten() else {
            return;
        };
        if self.silences == 0 {
            self.timeout_at = self.timeout_at.max(now + READER_GRACE);
        }
        let (mark, looks) = self.reader.take().unwrap_or((cursors.sent, 0));
        if cursors.is_behind(mark) {
            let wait = READER_LOOKS.start.times(1 << looks);
            self.reader = Some((mark, looks + u8::from(wait < READER_LOOKS.end)));
            (self.early_at, self.timeout_at) =
                (self.early_at.max(now + wait), self.timeout_at.max(now) + wait);
        }
    }

    pub fn expire(&mut self, now: Instant, settings: &Settings, rtt: &mut Rtt) -> Expiry {
        if now >= self.resume_at {
            self.resume_at = Instant::NEVER;
        }
        if now >= self.lapse_at {
            (self.lapse_at, self.lapsed) = (Instant::NEVER, true);
        }
        // This end was not running. The answer may be waiting in its ring, or the peer for the same core.
        if now - self.early_at > OVERSLEPT && !std::mem::replace(&mut self.put_off, true) {
            self.early_at = now + rtt.bound();
        }
        let expiry = match () {
            () if now >= self.timeout_at && self.timeouts >= settings.retry_count => {
                return Expiry::Exhausted;
            }
            () if now >= self.timeout_at => {
                (self.timeouts, self.timeout_at) = (self.timeouts + 1, now + timeout(settings, rtt));
                Expiry::Timeout
            }
            () if now >= self.early_at => Expiry::Early,
            () => return Expiry::None,
        };
        if self.silences == 0 {
            rtt.note_silence(now);
        }
        (self.silences, self.put_off) = (self.silences.saturating_add(1), false);
        expiry
    }

    #[inline]
    fn arm(&mut self, now: Instant, settings: &Settings, rtt: &Rtt) {
        (self.armed_at, self.early_at) = (now, now + self.patience(now, settings, rtt));
        if self.timeout_at == Instant::NEVER {
            self.timeout_at = now + self.unspent.take().unwrap_or_else(|| timeout(settings, rtt));
        }
        if self.silences != 0 || rtt.is_doubtful(now) {
            self.lapse_at = now + rtt.bound();
        }
    }

    #[inline]
    fn patience(&self, now: Instant, settings: &Settings, rtt: &Rtt) -> Nanos {
        let first = rtt.patience(now, self.is_reported);
        if self.silences == 0 { first } else { back_off(now, settings, first, self.silences) }
    }
}

/// The wait doubles with each silence, but leaves room for a few attempts in each ACK timeout. Up to
/// half is added by chance, or senders that overran a queue together would return to it together.
#[cold]
fn back_off(now: Instant, settings: &Settings, first: Nanos, silences: u8) -> Nanos {
    let most = Nanos(settings.ack_timeout().0 / 4).min(MAX_PATIENCE).max(first);
    let Nanos(wait) = first.times(1 << silences.min(16)).min(most);
    let hosts =
        settings.path.as_ref().map(|path| path.envelope.addressing()).map(|it| (it.source, it.destination));
    let seed = FxBuildHasher.hash_one((hosts, now.0));
    Nanos(wait + fastrand::Rng::with_seed(seed).u64(..wait / 2))
}

/// Behind a slow link with a deep queue, the window itself can make the round trip longer than the
/// user's timeout.
#[inline]
fn timeout(settings: &Settings, rtt: &Rtt) -> Nanos {
    settings.ack_timeout().max(rtt.smoothed())
}
