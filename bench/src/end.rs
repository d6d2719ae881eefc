//! One end of a test, from the first word with its peer until its queue pairs are connected.

use std::net::IpAddr;

use xroce::Device;

use crate::conductor::Conductor;
use crate::endpoint::{self, Endpoint};
use crate::error::{Error, Result, ensure};
use crate::exchange::{self, Act, Hello, KeyRecord, Note, Peer};
use crate::host::Host;
use crate::managed::{self, Manager};
use crate::meeting::Meeting;
use crate::output::{Recorder, Setup};
use crate::plan::{Place, Plan};
use crate::secret::{self, Purpose};
use crate::session::{Idling, Session};
use crate::sizing::Sizing;
use crate::stage::{Ending, Stage};
use crate::tuning::Tuning;
use crate::workload::{Role, Workload};

/// The default of `--max-memory`.
pub const MAX_MEMORY_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct End<'a> {
    pub plan: &'a Plan,
    pub role: Role,
    pub device: &'a Device,
    pub host: &'a Host,
    /// Its place among the threads of `--threads`.
    pub thread: usize,
    /// The other end needs this thread too, so it must never sleep.
    pub shares_thread: bool,
    pub conductor: &'a dyn Conductor,
    pub recorder: &'a Recorder,
}

/// What the first words settle.
struct Agreement {
    workload: Workload,
    peer_host: Option<Host>,
    /// Whether the client has proved that it knows this server's secret.
    knows_secret: bool,
}

/// An end that has its queue pairs, and has yet to connect them.
struct Prepared {
    agreement: Agreement,
    tuning: Tuning,
    mtu_bytes: usize,
    /// Under `-R` between xroce ends.
    manager: Option<Manager>,
    endpoint: Endpoint,
}

impl End<'_> {
    /// What it measures goes to the recorder, also if it then fails. The verbs objects belong to this function, so
    /// that they outlast the explanation of any failure.
    pub async fn run(self, meeting: Meeting) -> Result<()> {
        let Self { plan, thread, recorder, .. } = self;
        let Meeting { channel, source, manager: met_by } = meeting;
        let session = &mut Session::new(self.device, channel, self.role, self.conductor, self.idling());
        let mut prepared = match self.prepare(session, source, met_by.is_some()).await {
            Ok(prepared) => prepared,
            Err(error) => return session.fail(error).await,
        };
        let script = match self.connect(session, &mut prepared, met_by.as_ref()).await {
            Ok(script) => script,
            Err(error) => return session.fail(error).await,
        };
        let (endpoint, workload, tuning) =
            (&mut prepared.endpoint, prepared.agreement.workload, prepared.tuning);
        let stage = Stage { session, endpoint, plan, workload, tuning, thread, recorder };
        match stage.perform(&script).await {
            Ok(Ending::Complete) => Ok(()),
            Ok(Ending::Stopped(reason)) => Err(reason),
            Err(error) => session.fail(error).await,
        }
    }

    fn idling(self) -> Idling {
        if self.shares_thread {
            Idling::TakesTurns
        } else if self.plan.tuning.events || !self.plan.device.cores.is_empty() {
            Idling::Sleeps
        } else {
            Idling::Spins
        }
    }

    async fn prepare(
        self,
        session: &mut Session<'_>,
        source: Option<IpAddr>,
        is_over_rdma: bool,
    ) -> Result<Prepared> {
        let agreement = self.agree(session, is_over_rdma).await?;
        let workload = agreement.workload;
        let tuning = self.plan.tuning.for_test(workload.test);
        let manager = self.manager(session, &workload).await?;

        let page_bytes = rustix::param::page_size();
        let theirs = session.swap(None, (page_bytes as u32).to_be_bytes()).await?;
        let page_bytes = page_bytes.max(exchange::decode_page_size(theirs)?);
        let (mtu_bytes, peer) = (endpoint::offered_mtu_bytes(self.device, &tuning)?, session.peer);
        let sizing =
            |workload: &_, mtu_bytes| Sizing::new(workload, &tuning, self.role, peer, mtu_bytes, page_bytes);
        self.admit(&workload, |workload| Ok(sizing(workload, mtu_bytes)?.memory_bytes))?;
        session.swap(None, (crate::layout::CACHE_LINE_BYTES as u32).to_be_bytes()).await?;
        let theirs = session.swap(None, exchange::encode_mtu(mtu_bytes)).await?;
        let mtu_bytes = mtu_bytes.min(exchange::decode_mtu(theirs)?);

        let endpoint = Endpoint::new(self.device, workload, tuning, sizing(&workload, mtu_bytes)?, source)?;
        Ok(Prepared { agreement, tuning, mtu_bytes, manager, endpoint })
    }

    /// Returns what is left to do.
    async fn connect(
        self,
        session: &mut Session<'_>,
        prepared: &mut Prepared,
        met_by: Option<&(Manager, IpAddr)>,
    ) -> Result<Vec<Act>> {
        let Prepared { ref agreement, tuning, mtu_bytes, ref manager, ref mut endpoint } = *prepared;
        let workload = agreement.workload;
        // perftest connects between two barriers, and only then trades its key records.
        if let Some((manager, peer)) = met_by.filter(|_| workload.managed) {
            session.swap(None, endpoint.key_record(0).encode()).await?;
            manager.connect(session, endpoint, *peer, None, mtu_bytes).await?;
            session.swap(None, endpoint.key_record(0).encode()).await?;
        }
        let mut theirs = Vec::new();
        for qp in 0..workload.queue_pairs {
            let record = KeyRecord::decode(session.swap(None, endpoint.key_record(qp).encode()).await?)?;
            self.conductor.may_send_to(record.ip(), agreement.knows_secret)?;
            theirs.push(record);
        }
        if let Some(manager) = manager {
            manager.connect(session, endpoint, theirs[0].ip(), Some(&theirs), mtu_bytes).await?;
        }
        endpoint.connect(&theirs, mtu_bytes)?;

        self.recorder.begin(Setup {
            workload,
            tuning,
            mtu_bytes,
            outstanding_reads: endpoint.outstanding_reads(&theirs[0]),
            peer: session.peer,
            host: self.host.clone(),
            peer_host: agreement.peer_host.clone(),
            addresses: [endpoint.key_record(0), theirs[0]].map(|record| record.ip()),
        })?;
        Ok(exchange::script(&workload, &workload.message_sizes(mtu_bytes)?))
    }

    /// perftest trusts the user to give both ends the same options. Two xroce ends go by the client's.
    async fn agree(self, session: &mut Session<'_>, is_over_rdma: bool) -> Result<Agreement> {
        let ours = self.plan.workload;
        session.peer = Peer::from_version(
            session.swap(None, exchange::version(ours.map_or(1, |it| it.threads))).await?,
        )?;
        if session.peer == Peer::Perftest {
            let workload = ours.ok_or_else(|| {
                Error::new("perftest does not say which test it runs; serve it with that test, as in `xroce-bench write-bw`")
            })?;
            workload.check_with_perftest()?;
            ensure!(
                !workload.managed || is_over_rdma,
                "the peer is perftest without -R; give -R to both ends or to neither"
            );
            return Ok(Agreement { workload, peer_host: None, knows_secret: false });
        }
        let challenge = secret::challenge()?;
        session.channel.send_note(&Note::Hello(Box::new(Hello {
            workload: ours,
            host: self.host.clone(),
            challenge,
        })));
        let Note::Hello(theirs) = session.next_note(None).await? else {
            return Err(Error::new(Note::UNEXPECTED));
        };
        let secret = self.plan.secret.as_ref();
        let knows_secret = if self.role == Role::Client {
            session
                .channel
                .send_note(&Note::Proof(secret.map(|it| it.prove(Purpose::Test, &theirs.challenge))));
            false
        } else {
            let Note::Proof(proof) = session.next_note(None).await? else {
                return Err(Error::new(Note::UNEXPECTED));
            };
            secret.zip(proof).is_some_and(|(secret, proof)| secret.accepts(Purpose::Test, &challenge, &proof))
        };
        let workload = follow_client(self.role, ours, theirs.workload)?;
        Ok(Agreement { workload, peer_host: Some(theirs.host), knows_secret })
    }

    /// A server's client may be anyone, and chooses the workload. `needs` gives the memory that a thread takes for one.
    fn admit(self, workload: &Workload, needs: impl Fn(&Workload) -> Result<u64>) -> Result<()> {
        if self.role == Role::Server {
            let own = self.plan.workload.as_ref().and_then(|own| Some(needs(own).ok()? * own.threads as u64));
            let limit = self.plan.max_memory_bytes.unwrap_or(own.unwrap_or(0).max(MAX_MEMORY_BYTES));
            let needed = needs(workload)? * workload.threads as u64;
            let (needed_mib, limit_mib) = (needed.div_ceil(1 << 20), limit >> 20);
            ensure!(
                needed <= limit,
                "the workload needs {needed_mib} MiB on the server, which allows {limit_mib} MiB; lower -s or -q, or start the server with --max-memory {needed_mib}M"
            );
        }
        self.conductor.admit(workload, needs(workload)?)
    }

    /// Under `-R` between xroce ends. The server has the exchange's port number, unless another of its clients has.
    async fn manager(self, session: &mut Session<'_>, workload: &Workload) -> Result<Option<Manager>> {
        let (&Place::Network { port, .. }, true, Peer::Xroce) =
            (&self.plan.place, workload.managed, session.peer)
        else {
            return Ok(None);
        };
        if self.role == Role::Client {
            let Note::Listening { port } = session.next_note(None).await? else {
                return Err(Error::new(Note::UNEXPECTED));
            };
            return Ok(Some(Manager::Client { port }));
        }
        let listener = managed::listen(self.device, port).or_else(|_| managed::listen(self.device, 0))?;
        session.channel.send_note(&Note::Listening { port: listener.local_address().port() });
        Ok(Some(Manager::Server(listener.into())))
    }
}

/// The client's workload, with what either end may turn on. A server that has none runs any test.
fn follow_client(role: Role, ours: Option<Workload>, theirs: Option<Workload>) -> Result<Workload> {
    let (client, server) = if role == Role::Client { (ours, theirs) } else { (theirs, ours) };
    let client = client.ok_or_else(|| Error::new(Note::UNEXPECTED))?;
    let server = server.unwrap_or(Workload::usual(client.test));
    let [own, other] =
        if role == Role::Client { [client.test, server.test] } else { [server.test, client.test] };
    ensure!(own == other, "this end runs {own} and its peer {other}; run the same test on both");
    let agreed = Workload {
        verify: client.verify || server.verify,
        managed: client.managed || server.managed,
        ..client
    };
    agreed.check()?;
    let plain = |workload| Workload { verify: false, managed: false, ..workload };
    if role == Role::Server && plain(server) != Workload::usual(own) && plain(server) != plain(agreed) {
        crate::error::remark(
            "the client asks for another workload than this server was given, and the client decides",
        );
    }
    Ok(agreed)
}
