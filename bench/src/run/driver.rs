//! The loop of a round.

use super::traffic::Traffic;
use super::watch::Watch;
use super::{ping_pong, stream};
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::exchange::{Note, Peer};
use crate::measure::Findings;
use crate::output::Recorder;
use crate::round::Round;
use crate::session::Session;
use crate::task::pause;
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
        observe(ping_pong::PingPong::new(round), round, session, endpoint, watch).await?
    } else {
        observe(stream::Stream::new(round), round, session, endpoint, watch).await?
    };
    session.set_timing(false);
    if round.peer == Peer::Xroce {
        // No completion is polled from here on, since the next one may belong to the next round.
        session.channel.send_note(&Note::Findings(own.into()));
        while peers.is_none() {
            if let Note::Findings(findings) = session.next_note().await? {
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
    observe(stream::Stream::new(round), round, session, endpoint, &mut watch).await.map(drop)
}

async fn observe(
    mut traffic: impl Traffic,
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    watch: &mut Watch<'_>,
) -> Result<(Findings, Option<Findings>)> {
    let (own, peers) = drive(&mut traffic, round, session, endpoint, watch)
        .await
        .inspect_err(|_| watch.cut_short(&traffic))?;
    Ok((watch.finish(own), peers))
}

async fn drive(
    traffic: &mut impl Traffic,
    round: Round,
    session: &mut Session<'_>,
    endpoint: &mut Endpoint,
    watch: &mut Watch<'_>,
) -> Result<(Findings, Option<Findings>)> {
    let only_waits = !round.workload.requests(round.role) && !endpoint.receives();
    let sleeps = session.sleeps() && (only_waits || round.tuning.events);
    let mut events = Vec::with_capacity(Endpoint::POLL_BATCH);
    let mut peers = None;
    let (mut slept, mut has_stopped) = (false, false);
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
                    Some(Note::Findings(findings)) => peers = Some(*findings),
                    Some(Note::Stop) => traffic.stop(now),
                    Some(note) => traffic.handle_note(note)?,
                    None => break,
                }
                worked = true;
            }
            if session.is_stopping()
                && round.peer == Peer::Xroce
                && !std::mem::replace(&mut has_stopped, true)
            {
                session.channel.send_note(&Note::Stop);
                traffic.stop(now);
            }
            watch.handle_tick(now, traffic)?;
            traffic.handle_tick(now, endpoint, &mut session.channel)?;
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
