//! A connected end, which goes through its script: barriers, rounds, and what is said after each.

use xroce::Counters;

use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::exchange::{Act, DONE, KeyRecord, Note, Peer, Report, Tally};
use crate::host::ProcessorTime;
use crate::loss::{Loss, Share};
use crate::measure::Findings;
use crate::output::{Recorder, Row};
use crate::plan::Plan;
use crate::round::Round;
use crate::run::{self, Watch};
use crate::session::Session;
use crate::tuning::Tuning;
use crate::workload::{Length, Role, Workload};

pub struct Stage<'a, 'd> {
    pub session: &'a mut Session<'d>,
    pub endpoint: &'a mut Endpoint,
    pub plan: &'a Plan,
    pub workload: Workload,
    pub tuning: Tuning,
    pub thread: usize,
    pub recorder: &'a Recorder,
}

/// An ending that the peer knows of.
pub enum Ending {
    Complete,
    Stopped(Error),
}

impl Stage<'_, '_> {
    pub async fn perform(mut self, script: &[Act]) -> Result<Ending> {
        let with_perftest = self.session.peer == Peer::Perftest;
        // Half of a bidirectional result comes in perftest's report, when there is one.
        let awaits_report = with_perftest && self.workload.bidirectional && script.contains(&Act::Reports);
        let (mut number, mut last, mut counted) = (0, Row::default(), [Share::default(); 2]);
        let mut since = self.session.device.counters();
        self.await_start(number).await?;
        for &act in script {
            match act {
                Act::Barrier(qp) => {
                    KeyRecord::decode(
                        self.session.swap(Some(self.endpoint), self.endpoint.key_record(qp).encode()).await?,
                    )?;
                }
                Act::Round(message_bytes) => {
                    since = self.session.device.counters();
                    let (mut row, peers) = self.round(number, message_bytes, &since).await?;
                    let mut is_stopped = false;
                    if !with_perftest {
                        let (so_far, stops) =
                            self.tally().await.inspect_err(|_| _ = self.publish(number, row))?;
                        row.loss = row.loss.counted([0, 1].map(|way| so_far[way].since(counted[way])));
                        (counted, is_stopped) = (so_far, stops);
                    }
                    if !awaits_report {
                        self.publish(number, row.with_peers(peers))?;
                    }
                    if is_stopped {
                        return Ok(self.stopped());
                    }
                    (number, last) = (number + 1, row);
                    self.await_start(number).await?;
                }
                Act::Reports => {
                    let theirs = self.swap_reports(last).await?;
                    if awaits_report {
                        self.publish(number, last.with_peers(theirs.findings))?;
                    } else if with_perftest && !self.workload.requests(self.session.role) {
                        self.publish(number, Row { loss: self.loss_since(&since), ..theirs })?;
                    }
                }
                Act::Done => self.session.channel.send(DONE),
            }
        }
        if with_perftest {
            // An acknowledgement that it needs may have been lost.
            self.session.linger().await;
        }
        Ok(Ending::Complete)
    }

    async fn await_start(&mut self, round: u8) -> Result<()> {
        let (conductor, thread, leads) =
            (self.session.conductor, self.thread, self.session.role == Role::Client);
        self.session
            .wait(Some(self.endpoint), |_| Ok((!leads || conductor.may_start(thread, round)?).then_some(())))
            .await
    }

    /// Being stopped is the one way for an endless run to end well.
    fn stopped(&self) -> Ending {
        match self.session.is_stopping() {
            _ if self.workload.length == Length::Endless => Ending::Complete,
            true => Ending::Stopped(Error::interrupted()),
            false => Ending::Stopped(Error::secondhand(
                "the peer was interrupted or reached its --max-time, so the test is not complete",
            )),
        }
    }

    /// This end's row, and the peer's findings. If it fails, what it had measured by then is published.
    async fn round(&mut self, number: u8, message_bytes: usize, since: &Counters) -> Result<(Row, Findings)> {
        self.session.expect_traffic(&self.tuning);
        let mut round = Round {
            number,
            message_bytes,
            workload: self.workload,
            tuning: self.tuning.for_size(message_bytes),
            layout: self.endpoint.layout(),
            role: self.session.role,
            peer: self.session.peer,
        };
        if self.plan.device.frame_pool_bytes != 0 && self.workload.requests(round.role) {
            round.tuning.send_depth = self.endpoint.lend_frames(&round)?;
        }
        if round.tuning.warms_up {
            run::warm_up(round, self.session, self.endpoint).await?;
        }
        let processors = || self.plan.style.shows_processors.then(ProcessorTime::now).flatten();
        let before = processors();
        let mut watch = Watch::new(&round, self.session.device, self.recorder, self.thread);
        let outcome = run::round(round, self.session, self.endpoint, &mut watch).await;
        let row = |findings| Row {
            message_bytes,
            findings,
            loss: self.loss_since(since),
            processor_percent: before.zip(processors()).map(|(before, now)| now.percent_since(before)),
            directions: None,
        };
        match outcome {
            Ok((own, peers)) => Ok((row(own), peers)),
            Err(error) => self.publish(number, row(watch.so_far())).and(Err(error)),
        }
    }

    /// The device's counters are those of all threads, so one of them speaks for it.
    fn loss_since(&self, since: &Counters) -> Loss {
        if self.thread == 0 { Loss::between(since, &self.session.device.counters()) } else { Loss::default() }
    }

    /// What each end has sent and the other not got, over all rounds, and whether either wants to stop. Each counts what
    /// it sent before the other counts what came, so that nothing on its way is taken for lost.
    async fn tally(&mut self) -> Result<([Share; 2], bool)> {
        let sent_packets = self.endpoint.queue_pairs().map(|it| it.counters().sent_packets).sum();
        self.drain_rings();
        self.session.channel.send_note(&Note::Sent { packets: sent_packets });
        let Note::Sent { packets: peers_sent } = self.session.next_note(Some(self.endpoint)).await? else {
            return Err(Error::new(Note::UNEXPECTED));
        };
        self.drain_rings();
        let received_packets = self.endpoint.queue_pairs().map(|it| it.counters().received_packets).sum();
        let ours = Tally { received_packets, stops: self.session.is_stopping() };
        self.session.channel.send_note(&Note::Tally(ours));
        let Note::Tally(theirs) = self.session.next_note(Some(self.endpoint)).await? else {
            return Err(Error::new(Note::UNEXPECTED));
        };
        let share = |packets: u64, tally: Tally| Share {
            lost_packets: packets.saturating_sub(tally.received_packets),
            packets,
        };
        Ok(([share(sent_packets, theirs), share(peers_sent, ours)], ours.stops || theirs.stops))
    }

    fn drain_rings(&self) {
        // A ring holds some tens of batches.
        (0..256).take_while(|_| self.session.device.progress()).for_each(drop);
    }

    async fn swap_reports(&mut self, own: Row) -> Result<Row> {
        let rate = own.findings.rate.unwrap_or_default();
        let mut report = Report::new(own.message_bytes, rate, self.plan.style.unit_bytes());
        for item in &mut report.0 {
            *item = self.session.swap(Some(self.endpoint), *item).await?;
        }
        let (message_bytes, rate) = report.read();
        Ok(Row { message_bytes, findings: Findings { rate: Some(rate), ..Findings::default() }, ..own })
    }

    /// The target of one-sided requests has nothing to show until its peer has spoken.
    fn publish(&self, number: u8, row: Row) -> Result<()> {
        if row.findings.is_empty() { Ok(()) } else { self.recorder.row(number, row) }
    }
}
