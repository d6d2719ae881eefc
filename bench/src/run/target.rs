//! The end at which a stream of requests arrives.
//!
//! It replaces receives and counts what they bring. Under `--verify` it also owns the slots that
//! requests reach: it checks what was written, refills what was read, and only then grants credit.

use std::time::{Duration, Instant};

use super::checker::{Checker, MessageId};
use crate::endpoint::{Arrival, Endpoint};
use crate::error::{Error, Result, ensure};
use crate::exchange::{Channel, Note, Peer};
use crate::measure::{Findings, Meter};
use crate::round::Round;
use crate::workload::{Length, Verb};

/// perftest does not say when it has sent its last message, so silence has to.
const PERFTEST_SILENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct QpState {
    /// Every earlier message has been dealt with, or given up.
    next: u64,
    /// What the requester says has completed.
    announced: u64,
    credit: u64,
}

pub struct Target {
    round: Round,
    /// Whether each message raises a completion here.
    counts: bool,
    qps: Vec<QpState>,
    /// Queue pairs that are owed credit.
    unsettled: Vec<usize>,
    received: u64,
    /// The requester's total, once it has finished.
    sent: Option<u64>,
    /// Whether anything has come since the last tick.
    has_heard: bool,
    last_heard: Instant,
    meter: Meter,
    checker: Option<Checker>,
    findings: Option<Findings>,
}

impl Target {
    pub fn new(round: Round) -> Self {
        let Round { workload, layout, message_bytes, role, peer, .. } = round;
        let counts = workload.test.verb == Verb::Send || round.label(0).is_some();
        let now = Instant::now();
        Self {
            round,
            counts,
            qps: vec![QpState::default(); workload.queue_pairs],
            unsettled: if workload.verify { (0..workload.queue_pairs).collect() } else { Vec::new() },
            received: 0,
            sent: None,
            has_heard: false,
            last_heard: now,
            meter: Meter::start(now, 1),
            checker: Checker::new(&round, role.other(), layout.slots, message_bytes),
            // perftest's one-sided requests are served while this end waits at the next barrier.
            findings: (peer == Peer::Perftest && !counts).then(Findings::default),
        }
    }

    pub fn handle_arrival(&mut self, arrival: Arrival, endpoint: &mut Endpoint) -> Result<()> {
        let Round { layout, workload, .. } = &self.round;
        let qp = &mut self.qps[arrival.qp];
        if let Some(sequence) = self.round.sequence(arrival.immediate, qp.next) {
            qp.next = sequence + 1;
            self.received += 1;
            self.has_heard = true;
            if let Some(checker) = &mut self.checker {
                let message = MessageId { qp: arrival.qp, sequence };
                let slot = if workload.test.verb == Verb::Send { arrival.slot } else { sequence };
                checker.check_length(arrival.bytes, message)?;
                checker.check(endpoint, layout.served(arrival.qp, slot) + layout.headroom_bytes, message)?;
            }
        }
        if self.round.peer == Peer::Perftest && Some(self.received) == self.planned() {
            self.finish(Instant::now(), endpoint)?;
        }
        endpoint.post_receive(arrival.qp, arrival.slot)
    }

    pub fn handle_completed(&mut self, index: usize, count: u64) -> Result<()> {
        // Each note must be news, so that the credit bounds how many can wait.
        let qp = self.qps.get_mut(index).filter(|qp| qp.announced < count && count <= qp.credit);
        qp.ok_or_else(|| Error::new(Note::UNEXPECTED))?.announced = count;
        self.unsettled.push(index);
        self.has_heard = true;
        Ok(())
    }

    pub fn handle_finished(&mut self, messages: u64) {
        self.sent = Some(messages);
        self.has_heard = true;
    }

    /// `peer_is_through` tells, as well as can be known, that a perftest peer has stopped sending.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        peer_is_through: bool,
        endpoint: &Endpoint,
        channel: &mut Channel,
    ) -> Result<()> {
        if self.findings.is_some() {
            return Ok(());
        }
        if std::mem::take(&mut self.has_heard) {
            self.last_heard = now;
        }
        self.meter.sample(now, self.received);
        let silence = now - self.last_heard;
        let gives_up = !self.round.workload.is_reliable() && silence > self.round.grace();
        for index in std::mem::take(&mut self.unsettled) {
            let qp = self.qps[index];
            if self.counts && qp.next < qp.announced && !gives_up {
                self.unsettled.push(index);
            } else {
                self.settle(index, endpoint, channel)?;
            }
        }
        let is_over = match self.sent {
            Some(sent) => !self.counts || self.received >= sent || gives_up,
            None => self.round.peer == Peer::Perftest && peer_is_through && silence > PERFTEST_SILENCE,
        };
        if is_over { self.finish(self.last_heard, endpoint) } else { Ok(()) }
    }

    /// Deals with a queue pair's completed messages, and grants their slots again.
    fn settle(&mut self, index: usize, endpoint: &Endpoint, channel: &mut Channel) -> Result<()> {
        let Round { layout, workload, .. } = &self.round;
        let (qp, Some(checker)) = (&mut self.qps[index], &mut self.checker) else { return Ok(()) };
        let limit = (qp.announced + layout.slots).min(workload.length.most_messages());
        let place = |sequence| (layout.served(index, sequence), MessageId { qp: index, sequence });
        match workload.test.verb {
            Verb::Write if !self.counts => {
                (qp.next..qp.announced)
                    .map(place)
                    .try_for_each(|(at, message)| checker.check(endpoint, at, message))?;
            }
            Verb::Read => {
                (qp.credit..limit).map(place).for_each(|(at, message)| checker.fill(endpoint, at, message))
            }
            _ => {}
        }
        qp.next = qp.next.max(qp.announced);
        if std::mem::replace(&mut qp.credit, limit) < limit {
            channel.send_note(&Note::Credit { qp: index, limit });
        }
        Ok(())
    }

    fn planned(&self) -> Option<u64> {
        let Length::Iterations(each) = self.round.workload.length else { return None };
        Some(each * self.qps.len() as u64)
    }

    fn finish(&mut self, last_arrival: Instant, endpoint: &Endpoint) -> Result<()> {
        let Round { workload, layout, peer, .. } = &self.round;
        if let Some(checker) = &self.checker
            && workload.test.verb == Verb::Atomic
        {
            for (index, qp) in self.qps.iter().enumerate() {
                let message = MessageId { qp: index, sequence: qp.announced };
                checker.check_atomic(endpoint, layout.served(index, 0), message, "the final value")?;
            }
        }
        let sent = if self.counts { self.sent.or(self.planned()).unwrap_or(0) } else { 0 };
        ensure!(
            self.received > 0 || sent == 0,
            "all {sent} messages were lost; check that the path carries RoCE at this MTU, or use -c RC, which resends"
        );
        // Only perftest's senders keep their rate to themselves.
        let measures = *peer == Peer::Perftest && (!workload.bidirectional || self.planned().is_none());
        self.findings = Some(Findings {
            rate: measures.then(|| self.meter.finish(last_arrival, self.received)),
            latency: None,
            lost_messages: sent.saturating_sub(self.received),
            verified_messages: self.checker.as_ref().map_or(0, |checker| checker.verified_messages),
        });
        Ok(())
    }

    pub fn received(&self) -> Option<u64> {
        self.counts.then_some(self.received)
    }

    pub fn findings(&self) -> Option<Findings> {
        self.findings
    }
}
