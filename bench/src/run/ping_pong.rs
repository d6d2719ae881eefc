//! write-lat and send-lat: one end leads, and the other answers each message with one of the same number.
//!
//! A SEND announces itself by a completion. A WRITE is noticed by its last byte, which holds the low
//! bits of its number counted from one, as in perftest. A round trip runs from one post to the next.

use std::time::{Duration, Instant};

use super::checker::{Checker, MessageId, damaged};
use super::traffic::Traffic;
use crate::endpoint::{Endpoint, Event, Request};
use crate::error::{Error, Result, ensure};
use crate::exchange::{Channel, Note, Peer};
use crate::measure::{Findings, RoundTrips};
use crate::round::Round;
use crate::workload::{Length, Role, Verb};

const MOST_LOSSES_IN_A_ROW: u64 = 20;
/// How far perftest's clock for a timed run may be ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

pub struct PingPong {
    round: Round,
    writes: bool,
    leads: bool,
    total: u64,
    /// The number of the message that is due, if it is this end's turn.
    due: Option<u64>,
    /// One more than the number of the last message posted, and of the last to arrive.
    sent: u64,
    heard: u64,
    signal_interval: u32,
    unsignalled: u32,
    in_flight: u64,
    /// Receives are replaced after the answer has left.
    spent_slots: Vec<u64>,
    posted_at: Option<Instant>,
    round_trips: RoundTrips,
    lost_messages: u64,
    deadline: Option<Instant>,
    is_over: bool,
    /// For this end's messages, and for the peer's.
    checkers: Option<(Checker, Checker)>,
}

impl PingPong {
    pub fn new(round: Round) -> Self {
        let Round { workload, tuning, role, peer, message_bytes, .. } = round;
        let writes = workload.test.verb == Verb::Write;
        let leader = if writes && peer == Peer::Perftest { Role::Server } else { Role::Client };
        let checker = |role| Checker::new(&round, role, 1, message_bytes - usize::from(writes));
        let deadline = round.deadline(Instant::now()).filter(|_| role == leader || peer == Peer::Perftest);
        // Requests may go unsignalled only if the last one is known when it is posted.
        let knows_last = workload.is_reliable() && matches!(workload.length, Length::Iterations(_));
        let signal_interval =
            tuning.signal_interval.filter(|_| knows_last).unwrap_or(1).min(tuning.send_depth);
        Self {
            round,
            writes,
            leads: role == leader,
            total: workload.length.most_messages(),
            due: (role == leader).then_some(0),
            sent: 0,
            heard: 0,
            signal_interval: signal_interval as u32,
            unsignalled: 0,
            in_flight: 0,
            spent_slots: Vec::with_capacity(Endpoint::POLL_BATCH),
            posted_at: None,
            round_trips: RoundTrips::new(2),
            lost_messages: 0,
            deadline,
            is_over: false,
            checkers: checker(role).zip(checker(role.other())),
        }
    }

    fn watch_last_byte(&mut self, endpoint: &Endpoint, channel: &mut Channel) -> Result<()> {
        let offset = self.round.layout.served(0, 0);
        let mut marker = [0];
        endpoint.read(offset + self.round.message_bytes - 1, &mut marker);
        let Some(skipped) = marker[0].wrapping_sub(self.heard as u8).checked_sub(1) else { return Ok(()) };
        if skipped > 0 && self.round.workload.is_reliable() {
            let how = format!("its last byte is {:#04x}, not {:#04x}", marker[0], (self.heard + 1) as u8);
            return Err(damaged(MessageId { qp: 0, sequence: self.heard }, &how));
        }
        self.hear(self.heard + u64::from(skipped), offset, endpoint, channel)
    }

    fn hear(
        &mut self,
        sequence: u64,
        offset: usize,
        endpoint: &Endpoint,
        channel: &mut Channel,
    ) -> Result<()> {
        self.heard = sequence + 1;
        let is_awaited = !self.leads || self.heard == self.sent && self.due.is_none();
        if !is_awaited || self.is_over {
            return Ok(());
        }
        if let Some((_, checker)) = &mut self.checkers {
            checker.check(endpoint, offset, MessageId { qp: 0, sequence })?;
        }
        if self.leads {
            self.move_on(channel);
        } else {
            self.due = Some(sequence);
        }
        Ok(())
    }

    /// The leader's turn has come.
    fn move_on(&mut self, channel: &mut Channel) {
        if self.sent < self.total {
            self.due = Some(self.sent);
            return;
        }
        self.is_over = true;
        if self.round.peer == Peer::Xroce {
            channel.send_note(&Note::Finished { messages: self.sent });
        }
    }

    fn post(&mut self, sequence: u64, endpoint: &mut Endpoint) -> Result<()> {
        let Round { layout, message_bytes, peer, .. } = self.round;
        let local_offset = layout.own(0, 0);
        if let Some((checker, _)) = &mut self.checkers {
            checker.fill(endpoint, local_offset, MessageId { qp: 0, sequence });
        }
        self.sent = sequence + 1;
        if self.writes {
            endpoint.write(local_offset + message_bytes - 1, &[self.sent as u8]);
        }
        self.in_flight += 1;
        self.unsignalled += 1;
        let signals = self.unsignalled == self.signal_interval || self.sent == self.total;
        let request = Request {
            bytes: message_bytes,
            local_offset,
            completes: if signals { std::mem::take(&mut self.unsignalled) } else { 0 },
            immediate: self.round.label(sequence).filter(|_| !self.writes),
            ..Request::default()
        };
        // An xroce leader shares its figures, which spares the other end the clock.
        let now = (self.leads || peer == Peer::Perftest).then(Instant::now);
        endpoint.post(0, [request].into_iter())?;
        if let Some((now, before)) = now.zip(std::mem::replace(&mut self.posted_at, now)) {
            self.round_trips.record(now - before);
        }
        self.is_over |= !self.leads && peer == Peer::Perftest && self.sent == self.total;
        Ok(())
    }

    fn give_up_on_answer(&mut self, channel: &mut Channel) -> Result<()> {
        self.lost_messages += 1;
        ensure!(
            self.sent - self.heard < MOST_LOSSES_IN_A_ROW && self.lost_messages < self.total,
            "{} messages in a row were lost; check that the path carries RoCE at this MTU, or use -c RC, which resends",
            self.sent - self.heard
        );
        self.posted_at = None;
        self.move_on(channel);
        Ok(())
    }
}

impl Traffic for PingPong {
    fn handle_event(&mut self, event: Event, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()> {
        match event {
            Event::Sent { count, .. } => self.in_flight = self.in_flight.saturating_sub(count.into()),
            Event::Received(arrival) => {
                self.spent_slots.push(arrival.slot);
                let Some(sequence) = self.round.sequence(arrival.immediate, self.heard) else {
                    return Ok(());
                };
                if let Some((_, checker)) = &self.checkers {
                    checker.check_length(arrival.bytes, MessageId { qp: 0, sequence })?;
                }
                let layout = &self.round.layout;
                self.hear(
                    sequence,
                    layout.served(0, arrival.slot) + layout.headroom_bytes,
                    endpoint,
                    channel,
                )?;
            }
        }
        Ok(())
    }

    fn handle_note(&mut self, note: Note) -> Result<()> {
        match note {
            Note::Finished { .. } if !self.leads => (self.is_over, self.due) = (true, None),
            _ => return Err(Error::new(Note::UNEXPECTED)),
        }
        Ok(())
    }

    fn handle_tick(&mut self, now: Instant, _: &mut Endpoint, channel: &mut Channel) -> Result<()> {
        if self.round.peer == Peer::Perftest {
            // It stops by its own count or clock, and may not stay to acknowledge or answer.
            let has_left = channel.closed_for().is_some();
            let skew = if has_left || channel.has_input() { CLOCK_SKEW } else { Duration::ZERO };
            if has_left && self.is_over || self.deadline.is_some_and(|deadline| now + skew >= deadline) {
                (self.is_over, self.due, self.in_flight) = (true, None, 0);
            }
            return Ok(());
        }
        // Enough messages for one timed round trip go out, however short the time.
        if self.sent >= 3 && self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            self.total = self.total.min(self.sent + u64::from(self.due.is_some()));
        }
        let awaits_answer = self.leads && self.due.is_none() && !self.is_over;
        let is_late = self.posted_at.is_some_and(|posted_at| now > posted_at + 2 * self.round.grace());
        if awaits_answer && is_late && !self.round.workload.is_reliable() {
            self.give_up_on_answer(channel)?;
        }
        Ok(())
    }

    fn advance(&mut self, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<bool> {
        if self.writes && !self.is_over {
            self.watch_last_byte(endpoint, channel)?;
        }
        let due = self.due.take_if(|_| self.in_flight < self.round.tuning.send_depth);
        if let Some(sequence) = due {
            self.post(sequence, endpoint)?;
        }
        self.spent_slots.drain(..).try_for_each(|slot| endpoint.post_receive(0, slot))?;
        Ok(due.is_some())
    }

    fn stop(&mut self, now: Instant) {
        self.deadline = self.leads.then_some(now);
    }

    fn round_trips(&self) -> Option<&RoundTrips> {
        Some(&self.round_trips)
    }

    fn messages(&self) -> Option<u64> {
        Some(self.sent)
    }

    fn findings(&self) -> Option<Findings> {
        // A round that was stopped may end with requests that will never be signalled.
        (self.is_over && self.in_flight <= self.unsignalled.into()).then(|| Findings {
            rate: None,
            latency: self.round_trips.finish(self.sent),
            lost_messages: self.lost_messages,
            verified_messages: self.checkers.as_ref().map_or(0, |(_, checker)| checker.verified_messages),
        })
    }
}
