//! Where ends leave what they measure, so that it outlasts a failure. The threads of `--threads` share one, which adds
//! their figures up.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::printer::Printer;
use super::record::{Interval, Record, Row, Setup};
use crate::error::Result;

/// An endless run keeps only its latest intervals. All are printed.
const MAX_INTERVALS: usize = 10_000;

pub struct Recorder {
    printer: Printer,
    threads: usize,
    interval: Option<Duration>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    record: Option<(Record, Instant)>,
    /// Rounds and intervals that some threads have yet to report, with how many have.
    rounds: BTreeMap<u8, (Row, usize)>,
    parts: BTreeMap<(u8, u32), (Row, usize)>,
}

impl Recorder {
    pub fn new(printer: Printer, threads: usize, interval: Option<Duration>) -> Self {
        Self { printer, threads, interval, state: Mutex::default() }
    }

    pub fn silent(interval: Option<Duration>) -> Self {
        Self::new(Printer::SILENT, 1, interval)
    }

    pub fn interval(&self) -> Option<Duration> {
        self.interval
    }

    pub fn shows_progress(&self) -> bool {
        self.interval.is_none() && self.printer.is_heard()
    }

    pub fn begin(&self, setup: Setup) -> Result<()> {
        let mut state = self.state();
        if state.record.is_none() {
            self.printer.begin(&setup)?;
            state.record = Some((Record::new(setup), Instant::now()));
        }
        Ok(())
    }

    pub fn row(&self, round: u8, row: Row) -> Result<()> {
        let state = &mut *self.state();
        self.gather(&mut state.rounds, round, row).map_or(Ok(()), |row| self.keep(state, row))
    }

    /// One interval of a round.
    pub fn part(&self, place: (u8, u32), row: Row) -> Result<()> {
        let state = &mut *self.state();
        let (Some(row), Some((record, start))) =
            (self.gather(&mut state.parts, place, row), &mut state.record)
        else {
            return Ok(());
        };
        // Some thread skipped the earlier ones.
        state.parts.retain(|later, _| *later > place);
        if record.intervals.len() == MAX_INTERVALS {
            record.intervals.pop_front();
        }
        let interval = Interval { seconds: start.elapsed().as_secs_f64(), row };
        record.intervals.push_back(interval);
        self.printer.interval(&record.setup, &interval)
    }

    /// All that was measured, or none if the ends never got as far as a round.
    pub fn finish(&self) -> Result<Option<Record>> {
        let state = &mut *self.state();
        for (row, _) in std::mem::take(&mut state.rounds).into_values() {
            self.keep(state, row)?;
        }
        Ok(state.record.take().map(|(record, _)| record))
    }

    fn gather<K: Ord + Copy>(
        &self,
        waiting: &mut BTreeMap<K, (Row, usize)>,
        key: K,
        row: Row,
    ) -> Option<Row> {
        let (sum, count) = waiting.remove(&key).map_or((row, 1), |(sum, count)| (sum.beside(row), count + 1));
        if count < self.threads {
            waiting.insert(key, (sum, count));
        }
        (count == self.threads).then_some(sum)
    }

    fn keep(&self, state: &mut State, row: Row) -> Result<()> {
        let Some((record, _)) = &mut state.record else { return Ok(()) };
        record.rows.push(row);
        self.printer.row(&record.setup, &row)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
