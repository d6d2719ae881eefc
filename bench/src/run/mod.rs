//! The timed part: one round of traffic at one message size.
//!
//! The loop here polls, posts and pauses. Unless `--verify` is on, nothing in it allocates, and only
//! latency tests read the clock for each message.

mod checker;
mod ping_pong;
mod requester;
mod stream;
mod target;

use std::time::{Duration, Instant};

use crate::endpoint::{Endpoint, Event};
use crate::error::Result;
use crate::exchange::{Channel, Note, Peer};
use crate::layout::Layout;
use crate::measure::Findings;
use crate::output::Progress;
use crate::plan::Tuning;
use crate::session::Session;
use crate::task::pause;
use crate::workload::{Metric, Role, Workload};

/// The terms of one round, as one end sees them.
#[derive(Clone, Copy)]
pub struct Round {
    pub number: u8,
    pub message_bytes: usize,
    pub workload: Workload,
    pub tuning: Tuning,
    pub layout: Layout,
    pub role: Role,
    pub peer: Peer,
}

impl Round {
    const LABEL_SEQUENCE_MASK: u32 = (1 << 24) - 1;

    /// Where messages may be lost, they name their round and number in their immediate data.
    pub fn label(&self, sequence: u64) -> Option<u32> {
        (!self.workload.is_reliable() && self.peer == Peer::Xroce)
            .then_some(u32::from(self.number) << 24 | sequence as u32 & Self::LABEL_SEQUENCE_MASK)
    }

    /// The number of an arriving message when `next` was expected, or `None` for a straggler that had
    /// been given up.
    fn sequence(&self, label: Option<u32>, next: u64) -> Option<u64> {
        let Some(label) = label.filter(|_| self.peer == Peer::Xroce) else { return Some(next) };
        let skipped = label.wrapping_sub(next as u32) & Self::LABEL_SEQUENCE_MASK;
        (label >> 24 == u32::from(self.number) && skipped <= Self::LABEL_SEQUENCE_MASK / 2)
            .then_some(next + u64::from(skipped))
    }

    /// How long an unreliable message is awaited before it counts as lost.
    fn grace(&self) -> Duration {
        Duration::from_millis(100) + Duration::from_nanos(100 * self.message_bytes as u64)
    }

    fn deadline(&self, start: Instant) -> Option<Instant> {
        self.workload.length.duration().map(|duration| start + duration)
    }
}

/// What an end does in a round.
trait Traffic {
    fn handle_event(&mut self, event: Event, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()>;
    fn handle_note(&mut self, note: Note) -> Result<()>;
    /// Called every 1 to 20 milliseconds, and on every step under `--verify`.
    fn handle_tick(&mut self, now: Instant, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()>;
    /// Posts what it can, and says whether that was anything.
    fn advance(&mut self, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<bool>;
    /// Messages so far, where this end can tell.
    fn messages(&self) -> Option<u64>;
    /// The result, once there is nothing left to do.
    fn findings(&self) -> Option<Findings>;
}

/// Runs a round, and returns this end's findings and its peer's. perftest shares none.
pub async fn round(
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    progress: Progress,
) -> Result<(Findings, Findings)> {
    session.set_timing(round.workload.test.metric == Metric::Latency);
    let (own, mut peers) = if round.workload.test.is_ping_pong() {
        drive(ping_pong::PingPong::new(round), round, session, endpoint, progress).await?
    } else {
        drive(stream::Stream::new(round), round, session, endpoint, progress).await?
    };
    session.set_timing(false);
    if round.peer == Peer::Xroce {
        // No completion is polled from here on, since the next one may belong to the next round.
        session.channel.send_note(&Note::Findings(own));
        while peers.is_none() {
            if let Note::Findings(findings) = session.next_note().await? {
                peers = Some(findings);
            }
        }
    }
    Ok((own, peers.unwrap_or_default()))
}

async fn drive(
    mut traffic: impl Traffic,
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    mut progress: Progress,
) -> Result<(Findings, Option<Findings>)> {
    let only_waits = !round.workload.requests(round.role) && !endpoint.receives();
    let sleeps = session.sleeps() && (only_waits || round.tuning.events);
    let mut events = Vec::with_capacity(Endpoint::POLL_BATCH);
    let mut peers = None;
    let mut slept = false;
    loop {
        if !only_waits {
            endpoint.poll(&mut events)?;
        }
        let mut worked = !events.is_empty();
        for event in events.drain(..) {
            traffic.handle_event(event, endpoint, &mut session.channel)?;
        }
        worked |= traffic.advance(endpoint, &mut session.channel)?;
        // Packets may be moving though nothing completes, and then this is no time to yield the core.
        worked = worked || !sleeps && session.device.progress();
        if let Some(now) = session.tick(worked || slept, slept || round.workload.verify)? {
            while round.peer == Peer::Xroce && peers.is_none() {
                match session.channel.take_note()? {
                    Some(Note::Findings(findings)) => peers = Some(findings),
                    Some(note) => traffic.handle_note(note)?,
                    None => break,
                }
                worked = true;
            }
            traffic.handle_tick(now, endpoint, &mut session.channel)?;
            progress.update(now, traffic.messages());
        }
        if let Some(own) = traffic.findings() {
            return Ok((own, peers));
        }
        slept = sleeps && !worked;
        match slept {
            true if only_waits => session.nap(),
            true => endpoint.await_completion(&session.channel),
            false => {}
        }
        pause().await;
    }
}
