//! The loop of a round.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use super::traffic::Traffic;
use super::watch::Watch;
use super::{ping_pong, stream};
use crate::endpoint::{Endpoint, Event};
use crate::error::Result;
use crate::exchange::{Note, Peer};
use crate::measure::Findings;
use crate::output::Recorder;
use crate::round::Round;
use crate::session::{Idling, NAP, Session};
use crate::tuning::Tuning;
use crate::workload::{Length, Metric, Workload};

/// Runs a round, and returns this end's findings and its peer's. perftest shares none.
pub async fn round(
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    watch: &mut Watch<'_>,
) -> Result<(Findings, Findings)> {
    session.set_timing(round.workload.test.metric == Metric::Latency);
    let (own, mut peers) = if round.workload.test.is_ping_pong() {
        drive(ping_pong::PingPong::new(round), round, session, endpoint, watch).await?
    } else {
        drive(stream::Stream::new(round), round, session, endpoint, watch).await?
    };
    session.set_timing(false);
    if round.peer == Peer::Xroce {
        // No completion is polled from here on, since the next one may belong to the next round.
        session.channel.send_note(&Note::Findings(own.into()));
        while peers.is_none() {
            if let Note::Findings(findings) = session.next_note(Some(endpoint)).await? {
                peers = Some(*findings);
            }
        }
    }
    Ok((own, peers.unwrap_or_default()))
}

/// Fills each send queue once, and waits for that to complete. The requests are one-sided, so the peer is not told.
pub async fn warm_up(round: Round, session: &mut Session<'_>, endpoint: &mut Endpoint) -> Result<()> {
    let workload =
        Workload { length: Length::Iterations(round.tuning.send_depth), margin: None, ..round.workload };
    let tuning = Tuning { rate_limit: None, ..round.tuning };
    let (round, unheard) =
        (Round { workload, tuning, peer: Peer::Perftest, ..round }, Recorder::silent(None));
    let mut watch = Watch::new(&round, session.device, &unheard, 0);
    drive(stream::Stream::new(round), round, session, endpoint, &mut watch).await.map(drop)
}

/// Takes turns until the traffic is over. Returns this end's findings, and the peer's if they have come.
///
/// It is no `async fn`, since each of those would add its state machine to every turn of two ends on one thread.
fn drive(
    traffic: impl Traffic,
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    watch: &mut Watch<'_>,
) -> impl Future<Output = Result<(Findings, Option<Findings>)>> {
    let only_waits = !round.workload.requests(round.role) && !endpoint.receives();
    let mut driver = Driver {
        traffic,
        peer: round.peer,
        verifies: round.workload.verify,
        only_waits,
        sleeps: session.idling == Idling::Sleeps && (only_waits || round.tuning.events),
        events: Vec::with_capacity(Endpoint::POLL_BATCH),
        is_sleepy: false,
        has_stopped: false,
        peers_findings: None,
    };
    poll_fn(move |_| {
        loop {
            driver.turn(session, endpoint, watch).inspect_err(|_| watch.cut_short(&driver.traffic))?;
            if let Some(own) = driver.traffic.findings() {
                return Poll::Ready(Ok((watch.finish(own), driver.peers_findings)));
            }
            match session.idling {
                Idling::TakesTurns => return Poll::Pending,
                _ if !driver.is_sleepy => {}
                _ if only_waits => session.nap(),
                _ => endpoint.await_completion(&session.channel, &NAP),
            }
        }
    })
}

struct Driver<T> {
    traffic: T,
    peer: Peer,
    verifies: bool,
    /// The target of one-sided requests has no completions to poll.
    only_waits: bool,
    /// Whether it sleeps after a turn with nothing to do, and whether the last turn was such a one.
    sleeps: bool,
    is_sleepy: bool,
    events: Vec<Event>,
    has_stopped: bool,
    peers_findings: Option<Findings>,
}

impl<T: Traffic> Driver<T> {
    #[inline]
    fn turn(&mut self, session: &mut Session, endpoint: &mut Endpoint, watch: &mut Watch) -> Result<()> {
        if !self.only_waits {
            endpoint.poll(&mut self.events)?;
        }
        let mut worked = !self.events.is_empty();
        for event in self.events.drain(..) {
            self.traffic.handle_event(event, endpoint, &mut session.channel)?;
        }
        worked |= self.traffic.advance(endpoint, &mut session.channel)?;
        worked |= self.only_waits && !self.sleeps && session.device.progress();
        let slept = self.is_sleepy;
        if let Some(now) = session.tick(Some(endpoint), worked || slept, slept || self.verifies)? {
            worked |= self.peer == Peer::Xroce && self.trade_notes(now, session)?;
            watch.handle_tick(now, &self.traffic)?;
            self.traffic.handle_tick(now, endpoint, &mut session.channel)?;
        }
        self.is_sleepy = self.sleeps && !worked;
        Ok(())
    }

    /// Returns whether any came.
    fn trade_notes(&mut self, now: Instant, session: &mut Session) -> Result<bool> {
        let mut has_heard = false;
        while self.peers_findings.is_none()
            && let Some(note) = session.channel.take_note()?
        {
            match note {
                Note::Findings(findings) => self.peers_findings = Some(*findings),
                Note::Stop => self.traffic.stop(now),
                note => self.traffic.handle_note(note)?,
            }
            has_heard = true;
        }
        if session.is_stopping() && !std::mem::replace(&mut self.has_stopped, true) {
            session.channel.send_note(&Note::Stop);
            self.traffic.stop(now);
        }
        Ok(has_heard)
    }
}
