//! One end of a test, from the first word with its peer to the last.

use std::net::{IpAddr, Ipv6Addr};

use xroce::Device;

use crate::endpoint::{self, Endpoint};
use crate::error::{Error, Result, ensure};
use crate::exchange::{self, Act, Channel, KeyRecord, Note, Peer, Report};
use crate::layout::Layout;
use crate::managed::{Manager, NOT_WITH_PERFTEST};
use crate::measure::Findings;
use crate::output::{Printer, Row, Setup};
use crate::plan::{Place, Plan};
use crate::round::Round;
use crate::run;
use crate::session::Session;
use crate::workload::{Role, Workload};

const CACHE_LINE_BYTES: u32 = 64;
/// The default of `--max-memory`.
const MAX_MEMORY_BYTES: u64 = 1 << 30;

pub struct End<'a> {
    pub plan: &'a Plan,
    pub role: Role,
    pub device: &'a Device,
    pub channel: Channel,
    /// The address from which the side channel reaches the peer.
    pub source: Option<IpAddr>,
    /// The other end needs this thread too, so it must never sleep.
    pub shares_thread: bool,
    pub printer: Printer,
}

/// What a finished end measured.
pub struct Outcome {
    pub setup: Setup,
    pub rows: Vec<Row>,
}

impl End<'_> {
    pub async fn run(self) -> Result<Outcome> {
        let Self { plan, role, device, channel, source, shares_thread, printer } = self;
        let sleeps = !shares_thread && (plan.tuning.events || !plan.device.cores.is_empty());
        let mut session = Session::new(device, channel, role, sleeps);
        let outcome = converse(&mut session, plan, source, printer).await;
        if let Err(error) = &outcome
            && session.peer == Peer::Xroce
        {
            session.channel.say_farewell(error);
        }
        outcome
    }
}

async fn converse(
    session: &mut Session<'_>,
    plan: &Plan,
    source: Option<IpAddr>,
    printer: Printer,
) -> Result<Outcome> {
    let workload = agree_on_workload(session, plan.workload).await?;
    if session.role == Role::Server {
        check_memory(session, plan, &workload)?;
    }
    // The swaps that follow tell the client that the server listens.
    let manager = match (&plan.place, session.role) {
        (&Place::Network { port, .. }, Role::Client) if workload.managed => Some(Manager::Client { port }),
        (&Place::Network { port, .. }, Role::Server) if workload.managed => {
            Some(Manager::listen(session.device, port)?)
        }
        _ => None,
    };
    let page_bytes = rustix::param::page_size();
    let page_bytes =
        page_bytes.max(exchange::decode_page_size(session.swap((page_bytes as u32).to_be_bytes()).await?)?);
    session.swap(CACHE_LINE_BYTES.to_be_bytes()).await?;
    let mtu_bytes = endpoint::offered_mtu_bytes(session.device, &plan.tuning)?;
    let mtu_bytes =
        mtu_bytes.min(exchange::decode_mtu(session.swap(exchange::encode_mtu(mtu_bytes)).await?)?);

    let sizes = workload.message_sizes(mtu_bytes)?;
    let layout = Layout::new(&workload, session.role, sizes[sizes.len() - 1], page_bytes);
    let mut endpoint = Endpoint::new(session, workload, plan.tuning, layout, source)?;
    let mut theirs = Vec::new();
    for lane in 0..workload.queue_pairs {
        theirs.push(KeyRecord::decode(session.swap(endpoint.key_record(lane).encode()).await?)?);
    }
    endpoint.connect(session, manager, &theirs, mtu_bytes).await?;

    let setup = Setup {
        workload,
        tuning: plan.tuning,
        mtu_bytes,
        outstanding_reads: endpoint.outstanding_reads(&theirs[0]),
        peer: session.peer,
        addresses: [endpoint.key_record(0), theirs[0]]
            .map(|record| Ipv6Addr::from(record.gid).to_canonical()),
    };
    printer.begin(&setup)?;
    let mut stage = Stage { session, endpoint, plan, workload, printer, rows: Vec::new() };
    stage.perform(&exchange::script(&workload, &sizes)).await?;
    Ok(Outcome { setup, rows: stage.rows })
}

/// perftest trusts the user to give both ends the same options. Two xroce ends go by the client's.
async fn agree_on_workload(session: &mut Session<'_>, ours: Workload) -> Result<Workload> {
    session.peer = Peer::from_version(session.swap(exchange::VERSION).await?)?;
    if session.peer == Peer::Perftest {
        ensure!(
            !ours.verify,
            "--verify needs xroce-bench on both ends, and the peer is perftest; run xroce-bench there, or leave out --verify"
        );
        ensure!(!ours.managed, "the peer is perftest: {NOT_WITH_PERFTEST}");
        return Ok(ours);
    }
    session.channel.send_note(&Note::Hello(ours));
    let Note::Hello(theirs) = session.next_note().await? else { return Err(Error::new(Note::UNEXPECTED)) };
    ensure!(
        ours.test == theirs.test,
        "this end runs {} and its peer {}; run the same test on both",
        ours.test,
        theirs.test
    );
    let client = if session.role == Role::Client { ours } else { theirs };
    let agreed =
        Workload { verify: ours.verify || theirs.verify, managed: ours.managed || theirs.managed, ..client };
    agreed.check()?;
    let plain = |workload| Workload { verify: false, managed: false, ..workload };
    if plain(ours) != Workload::usual(ours.test) && plain(ours) != plain(agreed) {
        crate::error::remark(
            "the client asks for another workload than this server was given, and the client decides",
        );
    }
    Ok(agreed)
}

/// A server's first client may be anyone, and chooses the workload.
fn check_memory(session: &Session, plan: &Plan, workload: &Workload) -> Result<()> {
    let needs = |workload| Endpoint::memory_bytes(session, workload, &plan.tuning);
    let usual = || needs(&plan.workload).unwrap_or(0).max(MAX_MEMORY_BYTES);
    let (needed, limit) = (needs(workload)?, plan.max_memory_bytes.unwrap_or_else(usual));
    let (needed_mib, limit_mib) = (needed.div_ceil(1 << 20), limit >> 20);
    ensure!(
        needed <= limit,
        "the workload needs {needed_mib} MiB on the server, which allows {limit_mib} MiB; lower -s or -q, or start the server with --max-memory {needed_mib}M"
    );
    Ok(())
}

/// A connected end.
struct Stage<'a, 'd> {
    session: &'a mut Session<'d>,
    endpoint: Endpoint,
    plan: &'a Plan,
    workload: Workload,
    printer: Printer,
    rows: Vec<Row>,
}

impl Stage<'_, '_> {
    async fn perform(&mut self, script: &[Act]) -> Result<()> {
        let with_perftest = self.session.peer == Peer::Perftest;
        // Half of a bidirectional result comes in perftest's report, when there is one.
        let awaits_report = with_perftest && self.workload.bidirectional && script.contains(&Act::Reports);
        let (mut number, mut last) = (0, Row::default());
        for &act in script {
            match act {
                Act::Barrier(lane) => {
                    KeyRecord::decode(self.session.swap(self.endpoint.key_record(lane).encode()).await?)?;
                }
                Act::Round(message_bytes) => {
                    let (own, peers) = self.round(number, message_bytes).await?;
                    (number, last) = (number + 1, Row { message_bytes, findings: own });
                    if !awaits_report {
                        self.publish(Row { message_bytes, findings: own.merge(peers) })?;
                    }
                }
                Act::Reports => {
                    let theirs = self.swap_reports(last).await?;
                    if awaits_report {
                        self.publish(Row { findings: last.findings.merge(theirs.findings), ..last })?;
                    } else if with_perftest && self.session.role == Role::Server {
                        self.publish(theirs)?;
                    }
                }
                Act::Done => self.session.channel.send(b"done\0"),
            }
        }
        self.printer.end(&self.workload, &self.rows)?;
        if with_perftest {
            self.session.linger().await;
        }
        Ok(())
    }

    async fn round(&mut self, number: u8, message_bytes: usize) -> Result<(Findings, Findings)> {
        self.session.expect_traffic(&self.plan.tuning);
        let mut round = Round {
            number,
            message_bytes,
            workload: self.workload,
            tuning: self.plan.tuning,
            layout: self.endpoint.layout(),
            role: self.session.role,
            peer: self.session.peer,
        };
        if self.plan.device.frame_pool_bytes != 0 && self.workload.requests(round.role) {
            round.tuning.send_depth = self.endpoint.lend_frames(&round)?;
        }
        let progress = self.printer.progress(&self.workload);
        run::round(round, self.session, &mut self.endpoint, progress).await
    }

    async fn swap_reports(&mut self, own: Row) -> Result<Row> {
        let rate = own.findings.rate.unwrap_or_default();
        let mut report = Report::new(own.message_bytes, rate, self.plan.style.unit_bytes());
        for item in &mut report.0 {
            *item = self.session.swap(*item).await?;
        }
        let (message_bytes, rate) = report.read();
        Ok(Row { message_bytes, findings: Findings { rate: Some(rate), ..Findings::default() } })
    }

    /// The target of perftest's one-sided requests has nothing to show for a round.
    fn publish(&mut self, row: Row) -> Result<()> {
        if row.findings.rate.is_some() || row.findings.latency.is_some() {
            self.printer.row(&row)?;
            self.rows.push(row);
        }
        Ok(())
    }
}
