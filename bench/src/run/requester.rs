//! Keeps every queue pair's send queue full.
//!
//! Under `--verify` a queue pair also stays below the credit that the target has granted, and tells the
//! target what has completed, so that no slot at either end is reused before it has been checked.

use std::collections::VecDeque;
use std::time::Instant;

use super::checker::{Checker, MessageId};
use crate::endpoint::{Endpoint, Request};
use crate::error::{Error, Result};
use crate::exchange::{Channel, Note, Peer};
use crate::measure::{Findings, Meter, RoundTrips};
use crate::round::Round;
use crate::workload::{Atomic, Metric, Verb};

#[derive(Clone, Copy, Default)]
struct QpState {
    total: u64,
    credit: u64,
    posted: u64,
    /// Requests up to and including the last signalled one.
    signalled: u64,
    completed: u64,
    /// Completions that the target has been told of.
    announced: u64,
    is_ready: bool,
    is_finished: bool,
}

pub struct Requester {
    round: Round,
    signal_interval: u64,
    qps: Vec<QpState>,
    /// Queue pairs that may have room, so that idle ones cost nothing.
    ready: VecDeque<usize>,
    unfinished_qps: usize,
    completed: u64,
    deadline: Option<Instant>,
    /// Under `--rate_limit`, each queue pair's messages in a second, and when that began.
    pace: Option<(f64, Instant)>,
    meter: Meter,
    /// In a latency test, with the time of the latest post.
    round_trips: Option<(RoundTrips, Instant)>,
    checker: Option<Checker>,
    findings: Option<Findings>,
}

impl Requester {
    pub fn new(round: Round) -> Self {
        let Round { workload, tuning, layout, message_bytes, .. } = round;
        let signal_interval = if workload.verify { 1 } else { tuning.signal_interval(message_bytes) };
        let pace = tuning.messages_per_second(message_bytes).map(|rate| rate / workload.queue_pairs as f64);
        let credit = if workload.verify || pace.is_some() { 0 } else { u64::MAX };
        let qp =
            QpState { total: workload.length.most_messages(), credit, is_ready: true, ..QpState::default() };
        let (qps, ready) = (vec![qp; workload.queue_pairs], (0..workload.queue_pairs).collect());
        let round_trips =
            (workload.test.metric == Metric::Latency).then(|| (RoundTrips::new(1), Instant::now()));
        let checker = Checker::new(&round, round.role, layout.slots, message_bytes);
        let now = Instant::now();
        Self {
            round,
            signal_interval,
            qps,
            ready,
            unfinished_qps: workload.queue_pairs,
            completed: 0,
            deadline: round.deadline(now),
            pace: pace.map(|rate| (rate, now)),
            meter: Meter::start(now, signal_interval),
            round_trips,
            checker,
            findings: None,
        }
    }

    /// Fills the send queue of the next queue pair with room, and says whether there was one.
    pub fn advance(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        let Some(index) = self.ready.pop_front() else { return Ok(false) };
        self.qps[index].is_ready = false;
        loop {
            let QpState { total, credit, posted, completed, .. } = self.qps[index];
            let count = self.round.tuning.batch.min(total.min(credit) - posted);
            if count == 0 || posted + count - completed > self.round.tuning.send_depth {
                return Ok(true);
            }
            self.post(endpoint, index, posted + count)?;
        }
    }

    /// Posts the queue pair's messages below `end` with one doorbell.
    fn post(&mut self, endpoint: &mut Endpoint, index: usize, end: u64) -> Result<()> {
        let Self { round, signal_interval, qps, checker, round_trips, .. } = self;
        let (qp, layout, verb) = (&mut qps[index], &round.layout, round.workload.test.verb);
        let sequences = std::mem::replace(&mut qp.posted, end)..end;
        if let Some(checker) = checker
            && matches!(verb, Verb::Write | Verb::Send)
        {
            for sequence in sequences.clone() {
                checker.fill(endpoint, layout.own(index, sequence), MessageId { qp: index, sequence });
            }
        }
        if let Some((_, posted_at)) = round_trips {
            *posted_at = Instant::now();
        }
        let (round, checker, layout, bytes) = (&*round, checker.as_ref(), *layout, round.message_bytes);
        let (signalled, interval, total) = (&mut qp.signalled, *signal_interval, qp.total);
        let (ring, is_atomic) = (layout.own(index, 0), verb == Verb::Atomic);
        let requests = sequences.map(move |sequence| {
            let unsignalled = sequence + 1 - *signalled;
            let signals = unsignalled == interval || sequence + 1 == total;
            if signals {
                *signalled = sequence + 1;
            }
            Request {
                bytes,
                local_offset: ring + layout.in_ring(sequence),
                remote_offset: if is_atomic { 0 } else { layout.in_ring(sequence) },
                completes: if signals { unsignalled as u32 } else { 0 },
                immediate: round.label(sequence),
                operands: if is_atomic { operands(round, checker, index, sequence) } else { [0; 2] },
            }
        });
        endpoint.post(index, requests)
    }

    pub fn handle_completion(
        &mut self,
        index: usize,
        count: u32,
        endpoint: &Endpoint,
        channel: &mut Channel,
    ) -> Result<()> {
        if let Some((round_trips, posted_at)) = &mut self.round_trips {
            round_trips.record(posted_at.elapsed());
        }
        let qp = &mut self.qps[index];
        let message = MessageId { qp: index, sequence: qp.completed };
        qp.completed += u64::from(count);
        self.completed += u64::from(count);
        if let Some(checker) = &mut self.checker {
            let offset = self.round.layout.own(index, message.sequence);
            match self.round.workload.test.verb {
                Verb::Read => checker.check(endpoint, offset, message)?,
                Verb::Atomic => {
                    checker.check_atomic(endpoint, offset, message, "the returned value")?;
                    checker.verified_messages += 1;
                }
                Verb::Write | Verb::Send => {}
            }
            if 2 * (qp.completed - qp.announced) >= self.round.layout.slots {
                qp.announced = qp.completed;
                channel.send_note(&Note::Completed { qp: index, count: qp.completed });
            }
        }
        if qp.completed == qp.total {
            self.finish_qp(index, channel);
        } else {
            self.wake(index);
        }
        Ok(())
    }

    pub fn handle_credit(&mut self, index: usize, limit: u64) -> Result<()> {
        let slots = self.round.layout.slots;
        let qp = self.qps.get_mut(index).filter(|qp| (qp.credit..=qp.announced + slots).contains(&limit));
        qp.ok_or_else(|| Error::new(Note::UNEXPECTED))?.credit = limit;
        self.wake(index);
        Ok(())
    }

    pub fn handle_tick(&mut self, now: Instant, channel: &mut Channel) {
        self.meter.sample(now, self.completed);
        let is_up = self.deadline.take_if(|deadline| now >= *deadline).is_some();
        if let Some((rate, start)) = self.pace {
            self.grant(if is_up { u64::MAX } else { (rate * (now - start).as_secs_f64()) as u64 });
            self.pace.take_if(|_| is_up);
        }
        if !is_up {
            return;
        }
        for index in 0..self.qps.len() {
            let qp = &mut self.qps[index];
            // An unsignalled tail needs one more request to complete it.
            qp.total = qp.posted + u64::from(qp.signalled < qp.posted);
            // perftest stops receiving by its own clock, so what is in flight may never complete.
            if qp.completed == qp.total || self.round.peer == Peer::Perftest {
                qp.total = qp.posted;
                self.finish_qp(index, channel);
            } else {
                self.wake(index);
            }
        }
    }

    fn grant(&mut self, credit: u64) {
        if credit != self.qps[0].credit {
            for index in 0..self.qps.len() {
                self.qps[index].credit = credit;
                self.wake(index);
            }
        }
    }

    pub fn stop(&mut self, now: Instant) {
        self.deadline = Some(now);
    }

    pub fn round_trips(&self) -> Option<&RoundTrips> {
        self.round_trips.as_ref().map(|(round_trips, _)| round_trips)
    }

    fn wake(&mut self, index: usize) {
        if !std::mem::replace(&mut self.qps[index].is_ready, true) {
            self.ready.push_back(index);
        }
    }

    fn finish_qp(&mut self, index: usize, channel: &mut Channel) {
        // A queue pair may have finished before the round is stopped, and one that was abandoned may yet complete.
        if std::mem::replace(&mut self.qps[index].is_finished, true) {
            return;
        }
        self.unfinished_qps -= 1;
        if self.unfinished_qps > 0 {
            return;
        }
        let rate = self.meter.finish(Instant::now(), self.completed);
        self.findings = Some(Findings {
            rate: self.round_trips.is_none().then_some(rate),
            latency: self.round_trips().and_then(|round_trips| round_trips.finish(self.completed)),
            lost_messages: 0,
            verified_messages: self.checker.as_ref().map_or(0, |checker| checker.verified_messages),
        });
        if self.round.workload.verify {
            for (index, qp) in self.qps.iter_mut().enumerate().filter(|(_, qp)| qp.announced < qp.completed) {
                qp.announced = qp.completed;
                channel.send_note(&Note::Completed { qp: index, count: qp.completed });
            }
        }
        if self.round.peer == Peer::Xroce {
            channel.send_note(&Note::Finished { messages: self.completed });
        }
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn findings(&self) -> Option<Findings> {
        self.findings
    }
}

/// Operands that take the queue pair's word from the value before this operation to the value after it.
fn operands(round: &Round, checker: Option<&Checker>, qp: usize, sequence: u64) -> [u64; 2] {
    let value =
        |operations| checker.map_or(operations, |checker| checker.patterns.atomic_value(qp, operations));
    let (before, after) = (value(sequence), value(sequence + 1));
    match round.workload.atomic {
        Atomic::FetchAndAdd => [after.wrapping_sub(before), 0],
        Atomic::CmpAndSwap => [before, after],
    }
}
