//! Rates and latencies, from the clock readings to the figures of one table row.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// A peak is the best stretch that is at least this long...
const PEAK_WINDOW: Duration = Duration::from_millis(50);
/// ...and holds this many completions, so that their uneven arrival cannot inflate it much.
const PEAK_COMPLETIONS: u64 = 128;

pub fn gbps(messages_per_second: f64, message_bytes: usize) -> f64 {
    messages_per_second * message_bytes as f64 * 8.0 / 1e9
}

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
    pub fn is_empty(&self) -> bool {
        self.rate.is_none() && self.latency.is_none()
    }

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
    pub fn with_peak_of(self, whole: Self) -> Self {
        Self { peak_per_second: whole.peak_per_second.max(self.per_second), ..self }
    }

    /// That of two threads which began together. One may have ended first, so neither their rates nor their peaks add up.
    pub fn beside(self, other: Self) -> Self {
        let seconds =
            [self, other].map(|it| it.messages as f64 / it.per_second).into_iter().fold(1e-9, f64::max);
        let messages = self.messages.saturating_add(other.messages);
        let per_second = messages as f64 / seconds;
        Self {
            messages,
            per_second,
            peak_per_second: per_second.max(self.peak_per_second).max(other.peak_per_second),
        }
    }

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
    #[serde(default, skip_serializing_if = "Distribution::is_empty")]
    pub distribution: Distribution,
}

impl Latency {
    pub fn without_distribution(self) -> Self {
        Self { distribution: Distribution::default(), ..self }
    }
}

/// Five percentiles for each nine, from 0 to 99.9999.
const DISTRIBUTION_POINTS: usize = 31;

/// Latency by percentile, as far into the tail as there were round trips for.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Point>", into = "Vec<Point>")]
pub struct Distribution {
    count: u8,
    us: [f32; DISTRIBUTION_POINTS],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Point {
    pub percentile: f64,
    pub us: f32,
}

impl Distribution {
    /// The share of round trips that are slower than a point.
    fn beyond(point: usize) -> f64 {
        10_f64.powf(point as f64 / -5.0)
    }

    fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn points(&self) -> impl Iterator<Item = Point> {
        let percentile = |point| (1e9 * (1.0 - Self::beyond(point))).round() / 1e7;
        (0..self.count.into()).map(move |point| Point { percentile: percentile(point), us: self.us[point] })
    }
}

impl FromIterator<f32> for Distribution {
    fn from_iter<T: IntoIterator<Item = f32>>(times: T) -> Self {
        let mut us = [0.0; DISTRIBUTION_POINTS];
        let count = us.iter_mut().zip(times).map(|(place, time)| *place = time).count() as u8;
        Self { count, us }
    }
}

impl From<Vec<Point>> for Distribution {
    fn from(points: Vec<Point>) -> Self {
        points.into_iter().map(|point| point.us).collect()
    }
}

impl From<Distribution> for Vec<Point> {
    fn from(distribution: Distribution) -> Self {
        distribution.points().collect()
    }
}

/// Round-trip times. The first is left out: it waits for the peer to start and for cold caches.
#[derive(Clone)]
pub struct RoundTrips {
    nanoseconds: Histogram<u64>,
    /// The figures are for one of this many equal parts of a round trip.
    legs: u32,
    warm: bool,
}

impl RoundTrips {
    pub fn new(legs: u32) -> Self {
        const HOUR_NANOSECONDS: u64 = 3_600_000_000_000;
        let nanoseconds = Histogram::new_with_max(HOUR_NANOSECONDS, 3).expect("the bounds are valid");
        Self { nanoseconds, legs, warm: false }
    }

    pub fn record(&mut self, time: Duration) {
        if std::mem::replace(&mut self.warm, true) {
            self.nanoseconds.saturating_record(time.as_nanos() as u64);
        }
    }

    /// Those that were timed after an earlier copy was made.
    pub fn since(&self, earlier: Option<&Self>) -> Self {
        let mut part = self.clone();
        earlier.inspect(|it| {
            part.nanoseconds.subtract(&it.nanoseconds).expect("a copy has no more of any time")
        });
        part
    }

    /// The figures, if any trip was timed.
    pub fn finish(&self, iterations: u64) -> Option<Latency> {
        let all = &self.nanoseconds;
        let us = |nanoseconds: f64| nanoseconds / 1000.0 / f64::from(self.legs);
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
            distribution: (0..DISTRIBUTION_POINTS)
                .map(Distribution::beyond)
                .take_while(|beyond| beyond * all.len() as f64 > 0.99)
                .map(|beyond| quantile(1.0 - beyond) as f32)
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_had_the_link_in_turn_show_no_more_than_it_carries() {
        let rate = |per_second| Rate { messages: 1000, per_second, peak_per_second: 1000.0 };
        assert_eq!(rate(1000.0).beside(rate(500.0)), Rate { messages: 2000, ..rate(1000.0) });
        assert_eq!(Rate::default().beside(rate(500.0)), rate(500.0));
    }

    #[test]
    fn a_ping_pong_reports_half_of_each_round_trip_after_the_first() {
        let mut trips = RoundTrips::new(2);
        trips.record(Duration::from_secs(1));
        (1..=1000).for_each(|us| trips.record(Duration::from_micros(us)));
        let Latency { min_us, p50_us, p99_us, max_us, .. } = trips.finish(1001).unwrap();
        for (found, expected) in [(min_us, 0.5), (p50_us, 250.0), (p99_us, 495.0), (max_us, 500.0)] {
            assert!((found / expected - 1.0).abs() < 0.002, "{found} is not {expected}");
        }
    }

    #[test]
    fn the_distribution_goes_as_far_as_its_round_trips_and_a_part_has_only_its_own() {
        let mut trips = RoundTrips::new(1);
        (0..=50).for_each(|_| trips.record(Duration::from_secs(1)));
        let earlier = trips.clone();
        (1..=1000).for_each(|us| trips.record(Duration::from_micros(us)));
        let part = trips.since(Some(&earlier)).finish(1000).unwrap();
        let points: Vec<_> =
            part.distribution.points().step_by(5).map(|it| (it.percentile, it.us.round())).collect();
        assert_eq!(points, [(0.0, 1.0), (90.0, 900.0), (99.0, 990.0), (99.9, 999.0)]);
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
