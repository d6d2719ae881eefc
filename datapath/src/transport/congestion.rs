//! Congestion control: DCQCN (Zhu et al., SIGCOMM 2015) on RoCEv2's notifications (annex A17.9).
//!
//! A receiver answers marked packets with a CNP, at most once an interval. A sender cuts its rate at
//! a CNP, at most once in a longer interval, by a share that follows how often it does, and climbs back while none
//! comes. The algorithm's timers are not real ones: the periods that have passed are caught up on when a packet
//! or a CNP comes by, so a queue pair that is idle or uncongested costs nothing.

use std::time::Duration;

use crate::time::{Instant, Nanos};

/// Preamble, headers and checksums: what a packet costs the link beside its payload.
const OVERHEAD_BYTES: usize = 82;
/// Time that a paced sender may catch up on, since it is not asked to send at every instant.
const BURST: Nanos = Nanos::micros(20);
/// The span over which a sender that nothing limits measures its own rate.
const METER: Nanos = Nanos::micros(200);
/// After this many periods without a packet, the last congestion says nothing about the present.
const FORGET_PERIODS: u64 = 256;

/// The parameters of DCQCN. Rates count whole frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dcqcn {
    /// The least time between two CNPs for one queue pair; 4 µs by default. With fewer, a ConnectX recovers
    /// its rate in between.
    pub notify_interval: Duration,
    /// The least time between two cuts of a queue pair's rate; 50 µs by default.
    pub cut_interval: Duration,
    /// The DSCP of CNPs; 48 by default.
    pub notify_dscp: u8,
    /// Their priority on a VLAN; 6 by default.
    pub notify_priority: u8,
    /// The time without a CNP after which the estimate of congestion decays; 55 µs by default.
    pub decay_period: Duration,
    /// Each CNP or decay moves that estimate by one part in this many; 256 by default.
    pub gain_divisor: u32,
    /// The time without a CNP after which the rate rises; 300 µs by default.
    pub increase_period: Duration,
    /// Rises that only close half the gap to the rate before the cut; 1 by default.
    pub recovery_steps: u32,
    /// What the next five rises each add to that target, in Mb/s; 20 by default.
    pub additive_mbps: u32,
    /// What each later rise adds, in Mb/s; 200 by default.
    pub hyper_mbps: u32,
    /// The rate that no cut goes below, in Mb/s; 50 by default.
    pub min_mbps: u32,
}

impl Default for Dcqcn {
    fn default() -> Self {
        Self {
            notify_interval: Duration::from_micros(4),
            cut_interval: Duration::from_micros(50),
            notify_priority: 6,
            notify_dscp: 48,
            decay_period: Duration::from_micros(55),
            gain_divisor: 256,
            increase_period: Duration::from_micros(300),
            recovery_steps: 1,
            additive_mbps: 20,
            hyper_mbps: 200,
            min_mbps: 50,
        }
    }
}

const ADDITIVE_STEPS: u32 = 5;

fn nanos(span: Duration) -> u64 {
    (span.as_nanos() as u64).max(1)
}

/// Rates here are in bits per nanosecond, which is Gb/s.
fn gbps(mbps: u32) -> f32 {
    mbps as f32 / 1000.0
}

/// A sender's state from its first CNP until it has recovered.
#[derive(Clone, Copy, Debug)]
struct Reaction {
    rate: f32,
    target: f32,
    /// The estimate of congestion, from 0 to 1.
    alpha: f32,
    /// Above this rate the limit is lifted.
    ceiling: f32,
    rises: u32,
    cut_at: Instant,
    risen_at: Instant,
}

impl Reaction {
    fn cut(&mut self, now: Instant, dcqcn: &Dcqcn) {
        let keep = 1.0 - 1.0 / dcqcn.gain_divisor.max(1) as f32;
        self.alpha *= keep.powi(((now - self.cut_at).0 / nanos(dcqcn.decay_period)).min(1 << 20) as i32);
        // The rate of a cut that had no time to work is no rate to return to.
        if self.rises != 0 {
            self.target = self.rate;
        }
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(gbps(dcqcn.min_mbps.max(1)));
        // A long run of cuts shows the old target to be far too high.
        self.target = self.target.clamp(self.rate, 2.0 * self.rate);
        self.alpha = keep * self.alpha + (1.0 - keep);
        (self.rises, self.cut_at, self.risen_at) = (0, now, now);
    }

    /// Catches up on the rises that are due. Returns whether the limit still holds.
    fn rise(&mut self, now: Instant, dcqcn: &Dcqcn) -> bool {
        let period = Nanos(nanos(dcqcn.increase_period));
        if now - self.risen_at > period.times(FORGET_PERIODS) {
            return false;
        }
        while now - self.risen_at >= period {
            self.target += match self.rises.checked_sub(dcqcn.recovery_steps) {
                None => 0.0,
                Some(..ADDITIVE_STEPS) => gbps(dcqcn.additive_mbps),
                Some(_) => gbps(dcqcn.hyper_mbps),
            };
            self.rate = (self.rate + self.target) / 2.0;
            (self.rises, self.risen_at) = (self.rises.saturating_add(1), self.risen_at + period);
        }
        self.rate < self.ceiling
    }
}

/// When a queue pair may send its next packet, by DCQCN and by the user's limit.
#[derive(Debug, Default)]
pub(super) struct Pacer {
    reaction: Option<Reaction>,
    limit: Option<f32>,
    next_at: Instant,
    /// The pause after the latest packet.
    gap: Nanos,
    waiting: bool,
    /// The bytes sent since an instant, and the rate over the span before.
    meter: (Instant, u64, f32),
}

impl Pacer {
    /// The lower of a queue pair's limit and its path's counts. Zero is none.
    pub fn set_limits(&mut self, kbps: [u32; 2]) {
        let before = self.limit;
        self.limit_next(kbps);
        if self.limit != before {
            (self.next_at, self.gap) = Default::default();
        }
    }

    /// The same from the next packet on, which still waits out the pause after the last.
    #[inline]
    pub fn limit_next(&mut self, kbps: [u32; 2]) {
        self.limit = kbps.into_iter().filter(|&kbps| kbps != 0).min().map(|kbps| kbps as f32 / 1e6);
    }

    /// Whether a packet may leave now. If not, the [deadline](Self::deadline) says when.
    #[inline]
    pub fn admits(&mut self, now: Instant) -> bool {
        self.waiting = now < self.next_at;
        !self.waiting
    }

    /// Whether any number of packets may leave now.
    #[inline]
    pub fn is_unlimited(&mut self, now: Instant) -> bool {
        self.has_no_rate() && self.admits(now)
    }

    #[inline]
    pub fn has_no_rate(&self) -> bool {
        self.reaction.is_none() && self.limit.is_none() && self.gap == Nanos(0)
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        if self.waiting { self.next_at } else { Instant::NEVER }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.waiting &= now < self.next_at;
    }

    /// The pause between packets lately; zero while nothing limits the rate.
    #[inline]
    pub fn gap(&self) -> Nanos {
        self.gap
    }

    #[inline]
    pub fn charge(&mut self, now: Instant, packets: u32, payload_bytes: usize, dcqcn: &Option<Dcqcn>) {
        let bits = 8 * u64::from(packets) * (payload_bytes + OVERHEAD_BYTES) as u64;
        let (since, sent, _) = self.meter;
        if now - since > METER {
            self.meter = (now, 0, sent as f32 / (now - since).0 as f32);
        }
        self.meter.1 += bits;
        if self.reaction.is_some() || self.limit.is_some() {
            self.pause_after(now, bits, dcqcn);
        }
    }

    #[inline(never)]
    fn pause_after(&mut self, now: Instant, bits: u64, dcqcn: &Option<Dcqcn>) {
        self.reaction.take_if(|reaction| !dcqcn.as_ref().is_some_and(|dcqcn| reaction.rise(now, dcqcn)));
        let rate = self.reaction.map(|reaction| reaction.rate).into_iter().chain(self.limit).reduce(f32::min);
        self.gap = Nanos(rate.map_or(0, |rate| (bits as f32 / rate).ceil() as u64));
        // A slow sender is woken late by a share of its gap, which it may make up too.
        let slack = BURST.max(self.gap);
        self.next_at = self.next_at.max(Instant(now.0.saturating_sub(slack.0))) + self.gap;
    }

    /// Obeys a CNP. A software sender has no line rate, so the first cut is from the rate it measured.
    pub fn slow_down(&mut self, now: Instant, dcqcn: &Dcqcn) {
        if self.reaction.is_some_and(|reaction| now - reaction.cut_at < Nanos(nanos(dcqcn.cut_interval))) {
            return;
        }
        self.reaction.take_if(|reaction| !reaction.rise(now, dcqcn));
        let (since, sent, before) = self.meter;
        let rate = before.max(sent as f32 / (now - since).max(BURST).0 as f32).max(gbps(dcqcn.min_mbps));
        let fresh = Reaction {
            rate,
            target: rate,
            alpha: 1.0,
            ceiling: 2.0 * rate,
            rises: 0,
            cut_at: now,
            risen_at: now,
        };
        self.reaction.get_or_insert(fresh).cut(now, dcqcn);
    }
}

/// Whether a queue pair owes its peer a CNP.
#[derive(Debug, Default)]
pub(super) struct Notifier {
    quiet_until: Instant,
    pub owed: bool,
}

impl Notifier {
    pub fn note_congestion(&mut self, now: Instant, dcqcn: &Dcqcn) {
        if now >= self.quiet_until {
            (self.owed, self.quiet_until) = (true, now + Nanos(nanos(dcqcn.notify_interval)));
        }
    }
}
