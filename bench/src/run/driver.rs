//! The loop of a round.

use super::traffic::Traffic;
use super::{ping_pong, stream};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::exchange::{Note, Peer};
use crate::measure::Findings;
use crate::output::Progress;
use crate::round::Round;
use crate::session::Session;
use crate::task::pause;
use crate::workload::Metric;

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
        worked |= only_waits && !sleeps && session.device.progress();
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
