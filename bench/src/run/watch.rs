//! Figures for a part of a round: an interval, the time within the margins, or all that came before a failure.
//!
//! Each is the difference of two readings that are taken between steps, so the loop itself pays nothing.

use std::time::{Duration, Instant};

use xroce::{Counters, Device};

use super::traffic::Traffic;
use crate::error::Result;
use crate::loss::Loss;
use crate::measure::{Findings, Meter, RoundTrips};
use crate::output::{Progress, Recorder, Row};
use crate::round::Round;
use crate::workload::Metric;

struct Reading {
    time: Instant,
    messages: u64,
    round_trips: Option<RoundTrips>,
}

/// The interval of `--interval` that is under way.
struct Part {
    number: u32,
    began: Reading,
    counters: Counters,
}

pub struct Watch<'a> {
    round: Round,
    device: &'a Device,
    recorder: &'a Recorder,
    thread: usize,
    progress: Progress,
    start: Reading,
    part: Part,
    after_first_margin: Option<Reading>,
    within_margins: Option<Findings>,
    so_far: Findings,
}

impl<'a> Watch<'a> {
    pub fn new(round: &Round, device: &'a Device, recorder: &'a Recorder, thread: usize) -> Self {
        let (counters, time) = (device.counters(), Instant::now());
        let reading = || Reading { time, messages: 0, round_trips: None };
        Self {
            round: *round,
            device,
            recorder,
            thread,
            progress: Progress::new(&round.workload, thread == 0 && recorder.shows_progress()),
            start: reading(),
            part: Part { number: 0, began: reading(), counters },
            after_first_margin: None,
            within_margins: None,
            so_far: Findings::default(),
        }
    }

    pub(super) fn handle_tick(&mut self, now: Instant, traffic: &impl Traffic) -> Result<()> {
        self.progress.update(now, traffic.messages());
        let has_passed = |time: Duration| now - self.start.time >= time;
        if let (Some(margin), Some(length)) =
            (self.round.workload.margin, self.round.workload.length.duration())
        {
            match (&self.after_first_margin, &self.within_margins) {
                (None, _) if has_passed(margin) => self.after_first_margin = Some(Reading::of(now, traffic)),
                (Some(first), None) if has_passed(length - margin) => {
                    self.within_margins = Some(self.since(first, now, traffic));
                }
                _ => {}
            }
        }
        let Part { number, began, counters } = &self.part;
        let Some(interval) = self.recorder.interval().filter(|&interval| has_passed(interval * (number + 1)))
        else {
            return Ok(());
        };
        let (findings, later) = (self.since(began, now, traffic), self.device.counters());
        let loss = if self.thread == 0 { Loss::between(counters, &later) } else { Loss::default() };
        // A thread that was away for several intervals reports them as one.
        let number = (now - self.start.time).div_duration_f64(interval) as u32;
        self.part = Part { number, began: Reading::of(now, traffic), counters: later };
        let row = Row { message_bytes: self.round.message_bytes, findings, loss, ..Row::default() };
        if findings.is_empty() { Ok(()) } else { self.recorder.part((self.round.number, number), row) }
    }

    /// Narrows a whole round's findings to its margins.
    pub(super) fn finish(&mut self, whole: Findings) -> Findings {
        let within = self.within_margins.unwrap_or_default();
        self.so_far = Findings {
            rate: whole.rate.map(|whole| within.rate.map_or(whole, |rate| rate.with_peak_of(whole))),
            latency: whole.latency.map(|whole| within.latency.unwrap_or(whole)),
            ..whole
        };
        self.so_far
    }

    pub(super) fn cut_short(&mut self, traffic: &impl Traffic) {
        if traffic.messages() > Some(0) {
            self.so_far = self.since(&self.start, Instant::now(), traffic);
        }
    }

    /// What a round that failed had measured.
    pub fn so_far(&self) -> Findings {
        self.so_far
    }

    /// It is empty at an end that sees no completions.
    fn since(&self, earlier: &Reading, now: Instant, traffic: &impl Traffic) -> Findings {
        let Some(messages) = traffic.messages().map(|all| all - earlier.messages) else {
            return Findings::default();
        };
        match self.round.workload.test.metric {
            Metric::Bandwidth => Findings {
                rate: Some(Meter::start(earlier.time, 1).finish(now, messages)),
                ..Findings::default()
            },
            Metric::Latency => {
                let part = traffic.round_trips().map(|all| all.since(earlier.round_trips.as_ref()));
                Findings { latency: part.and_then(|part| part.finish(messages)), ..Findings::default() }
            }
        }
    }
}

impl Reading {
    fn of(time: Instant, traffic: &impl Traffic) -> Self {
        Self { time, messages: traffic.messages().unwrap_or(0), round_trips: traffic.round_trips().cloned() }
    }
}
