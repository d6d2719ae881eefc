//! Rates and latencies, from the clock readings to the figures of one table row.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// A peak is the best stretch that is at least this long...
const PEAK_WINDOW: Duration = Duration::from_millis(50);
/// ...and holds this many completions, so that their uneven arrival cannot inflate it much.
const PEAK_COMPLETIONS: u64 = 128;

/// What one end saw of one round.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub rate: Option<Rate>,
    pub latency: Option<Latency>,
    /// Messages that this end waited for in vain.
    pub lost_messages: u64,
    /// Messages that this end checked.
    pub verified_messages: u64,
}

impl Findings {
    /// The view of both ends. Rates add up, since only an end that posts requests has one.
    pub fn merge(self, peer: Self) -> Self {
        Self {
            rate: [self.rate, peer.rate].into_iter().flatten().reduce(Rate::add),
            latency: self.latency.or(peer.latency),
            lost_messages: self.lost_messages.saturating_add(peer.lost_messages),
            verified_messages: self.verified_messages.saturating_add(peer.verified_messages),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// Messages in one direction.
    pub messages: u64,
    pub per_second: f64,
    pub peak_per_second: f64,
}

impl Rate {
    fn add(self, other: Self) -> Self {
        Self {
            messages: self.messages,
            per_second: self.per_second + other.per_second,
            peak_per_second: self.peak_per_second + other.peak_per_second,
        }
    }
}

/// Turns occasional readings of a message count into a [`Rate`].
pub struct Meter {
    start: Instant,
    window: (Instant, u64),
    window_messages: u64,
    peak_per_second: f64,
}

impl Meter {
    pub fn start(now: Instant, messages_per_completion: u64) -> Self {
        let window_messages = PEAK_COMPLETIONS * messages_per_completion;
        Self { start: now, window: (now, 0), window_messages, peak_per_second: 0.0 }
    }

    pub fn sample(&mut self, now: Instant, messages: u64) {
        let (time, count) = (now - self.window.0, messages - self.window.1);
        if time >= PEAK_WINDOW && count >= self.window_messages {
            self.peak_per_second = self.peak_per_second.max(count as f64 / time.as_secs_f64());
            self.window = (now, messages);
        }
    }

    pub fn finish(&self, now: Instant, messages: u64) -> Rate {
        let per_second = messages as f64 / (now - self.start).as_secs_f64().max(1e-9);
        Rate { messages, per_second, peak_per_second: self.peak_per_second.max(per_second) }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latency {
    pub iterations: u64,
    pub min_us: f64,
    pub max_us: f64,
    pub p50_us: f64,
    pub mean_us: f64,
    pub stdev_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
}

/// Round-trip times. The first is left out: it waits for the peer to start and for cold caches.
pub struct RoundTrips {
    nanoseconds: Histogram<u64>,
    warm: bool,
}

impl RoundTrips {
    pub fn new() -> Self {
        const HOUR_NANOSECONDS: u64 = 3_600_000_000_000;
        let nanoseconds = Histogram::new_with_max(HOUR_NANOSECONDS, 3).expect("the bounds are valid");
        Self { nanoseconds, warm: false }
    }

    pub fn record(&mut self, time: Duration) {
        if std::mem::replace(&mut self.warm, true) {
            self.nanoseconds.saturating_record(time.as_nanos() as u64);
        }
    }

    /// The figures for one of a round trip's `legs` equal parts, if any trip was timed.
    pub fn finish(&self, iterations: u64, legs: u32) -> Option<Latency> {
        let all = &self.nanoseconds;
        let us = |nanoseconds: f64| nanoseconds / 1000.0 / f64::from(legs);
        let quantile = |quantile| us(all.value_at_quantile(quantile) as f64);
        (!all.is_empty()).then(|| Latency {
            iterations,
            min_us: us(all.min() as f64),
            max_us: us(all.max() as f64),
            p50_us: quantile(0.5),
            mean_us: us(all.mean()),
            stdev_us: us(all.stdev()),
            p99_us: quantile(0.99),
            p999_us: quantile(0.999),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_pong_reports_half_of_each_round_trip_after_the_first() {
        let mut trips = RoundTrips::new();
        trips.record(Duration::from_secs(1));
        (1..=1000).for_each(|us| trips.record(Duration::from_micros(us)));
        let Latency { min_us, p50_us, p99_us, max_us, .. } = trips.finish(1001, 2).unwrap();
        for (found, expected) in [(min_us, 0.5), (p50_us, 250.0), (p99_us, 495.0), (max_us, 500.0)] {
            assert!((found / expected - 1.0).abs() < 0.002, "{found} is not {expected}");
        }
    }

    #[test]
    fn the_peak_is_the_best_whole_window() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut meter = Meter::start(start, 1);
        for (milliseconds, messages) in [(1, 900), (500, 1000), (1000, 4000)] {
            meter.sample(at(milliseconds), messages);
        }
        assert_eq!(
            meter.finish(at(2000), 5000),
            Rate { messages: 5000, per_second: 2500.0, peak_per_second: 6000.0 }
        );
    }
}
