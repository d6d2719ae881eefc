//! The network, the nodes on it, and what is done to them.
//!
//! Each backend has two hosts. The first one's owner lasts, and sees members come and go. On the second a
//! member lasts, and sees the interface pass between two others that are killed in turn.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use tempfile::TempDir;
use xroce::Backend;
use xroce_lab::{Bridge, Host, INTERFACE, LIMIT, Namespace, Process, Signal, Wire};

use crate::error::Result;
use crate::footprint::Footprint;
use crate::network::{BACKENDS, Outages};
use crate::orders::{Orders, Report};
use crate::tally::{Count, Tally};

/// The mean time between disturbances, which a short run shortens.
const PACE: Duration = Duration::from_secs(2);
const LOSS_PERCENT: [f64; 5] = [0.0, 0.1, 1.0, 1.0, 5.0];
/// Before this, memory is still being touched for the first time, and samples are too few.
const SHORTEST_JUDGED: Duration = Duration::from_secs(120);
/// How much longer a run may go on for everything to have happened once.
const OVERTIME: Duration = Duration::from_secs(30);

struct Role {
    name: &'static str,
    /// Which of its backend's two hosts.
    host: usize,
    workers: u32,
    lasts: bool,
    is_privileged: bool,
}

/// The nodes of one backend in the order of starting, which decides the first owners.
static ROLES: [Role; 6] = [
    Role { name: "owner", host: 0, workers: 2, lasts: true, is_privileged: true },
    Role { name: "lasting member", host: 0, workers: 1, lasts: true, is_privileged: true },
    Role { name: "passing member", host: 0, workers: 1, lasts: false, is_privileged: true },
    Role { name: "first passing node", host: 1, workers: 1, lasts: false, is_privileged: true },
    Role { name: "second passing node", host: 1, workers: 2, lasts: false, is_privileged: true },
    Role { name: "lasting member", host: 1, workers: 2, lasts: true, is_privileged: false },
];
/// Of each backend.
const FIRST_HOSTS: [usize; 2] = [0, 2];

#[derive(Clone, Copy, Debug)]
enum Disturbance {
    KillOwner,
    KillMember,
    FlapInterface,
    FlapCarrier,
    ChangeLoss,
}

struct Node {
    role: &'static Role,
    host: usize,
    number: u32,
    directory: PathBuf,
    process: Process,
    footprint: Footprint,
}

impl Node {
    fn report(&self) -> Option<Report> {
        Report::read(&self.directory, self.number)
    }

    /// A signal reaches one thread, and the others run on until that one has been scheduled.
    fn is_stopped(&self) -> bool {
        let tasks =
            procfs::process::Process::new(self.process.id() as i32).and_then(|process| process.tasks());
        tasks.is_ok_and(|tasks| tasks.flatten().all(|task| task.stat().is_ok_and(|stat| stat.state == 'T')))
    }

    fn is_passing(&self, host: usize, as_owner: bool) -> bool {
        !self.role.lasts && self.host == host && self.report().is_some_and(|it| it.owns_interface == as_owner)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}'s {} ({})", self.host + 1, self.role.name, BACKENDS[self.host].name())
    }
}

#[derive(Default)]
struct Score {
    /// Of the nodes that were killed.
    tally: Tally,
    started_nodes: u32,
    killed_owners: u32,
    killed_members: u32,
    flaps: u32,
    lost_frames: u64,
}

/// Its fields are dropped in order, so the nodes go before their network.
struct Conductor<'a> {
    nodes: Vec<Node>,
    hosts: [Host; BACKENDS.len()],
    bridge: Bridge,
    outages: Outages,
    directory: TempDir,
    stop: &'a AtomicBool,
    seed: u64,
    rest_ms: u16,
    random: Rng,
    score: Score,
}

pub fn run(duration: Duration, seed: u64, rest_ms: u16, stop: &AtomicBool) -> Result {
    if !rustix::process::geteuid().is_root() {
        return Err("network namespaces and AF_XDP need root; run ci/soak".into());
    }
    println!("seed {seed}");
    let (bridge, hosts) = Bridge::with_hosts(Wire { queues: 2, ..Wire::default() });
    bridge.set_loss(1.0);
    let (nodes, score, random) = (Vec::new(), Score::default(), Rng::with_seed(seed));
    // In memory, so that no node waits for a disk to take its report.
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let outages = Outages::new(directory.path());
    let mut conductor =
        Conductor { nodes, hosts, bridge, outages, directory, stop, seed, rest_ms, random, score };
    for first_host in FIRST_HOSTS {
        ROLES.iter().try_for_each(|role| conductor.start(role, first_host + role.host))?;
    }
    let start = Instant::now();
    let outcome = conductor.disturb_for(duration).and_then(|()| conductor.finish(start.elapsed()));
    if outcome.is_err() {
        for node in &conductor.nodes {
            println!("{node}: {}", node.report().unwrap_or_default().condition);
        }
    }
    outcome
}

impl Conductor<'_> {
    /// Brings every disturbance on each backend at least once, each time in a new order.
    fn disturb_for(&mut self, duration: Duration) -> Result {
        use Disturbance::*;
        let kinds = [KillOwner, KillMember, FlapInterface, FlapCarrier, ChangeLoss];
        let mut deck = FIRST_HOSTS.map(|first_host| kinds.map(|kind| (kind, first_host))).concat();
        let (start, pace) = (Instant::now(), PACE.min(duration / deck.len() as u32));
        let mut minutes = 0;
        for turn in 0.. {
            if turn % deck.len() == 0 {
                self.random.shuffle(&mut deck);
            }
            let until = Instant::now() + pace.mul_f32(0.5 + self.random.f32());
            self.wait("the next disturbance", |_| (Instant::now() >= until).then_some(()))?;
            self.nodes.iter_mut().try_for_each(|node| node.footprint.sample(node.process.id()))?;
            let ((tally, queue_pairs), elapsed) = (self.totals(), start.elapsed());
            let overtime = if tally.gap().is_some() { OVERTIME } else { Duration::ZERO };
            if turn >= deck.len() && elapsed >= duration + overtime {
                break;
            }
            if elapsed.as_secs() / 60 > minutes {
                minutes += 1;
                let megabytes = tally.total(Count::Bytes) / 1_000_000;
                println!("{minutes} min: {megabytes} MB checked, {queue_pairs} queue pairs");
            }
            let (disturbance, first_host) = deck[turn % deck.len()];
            self.disturb(disturbance, first_host, pace / 2)?;
        }
        Ok(())
    }

    fn disturb(&mut self, disturbance: Disturbance, first_host: usize, longest_flap: Duration) -> Result {
        let (host, gap) = (first_host + self.random.usize(..2), longest_flap.mul_f32(self.random.f32()));
        let mut flap = |namespace: &Namespace, interface: &str| {
            self.outages.begin(host)?;
            namespace.ip(&format!("link set {interface} down"));
            thread::sleep(gap);
            namespace.ip(&format!("link set {interface} up"));
            self.hosts[host].wait_for_carrier(INTERFACE);
            self.score.flaps += 1;
            self.outages.end(host)
        };
        match disturbance {
            Disturbance::FlapInterface => flap(&self.hosts[host], INTERFACE),
            Disturbance::FlapCarrier => flap(&self.bridge, &format!("port{}", host + 1)),
            Disturbance::KillOwner => self.replace_owner(first_host + 1),
            Disturbance::KillMember => {
                self.score.killed_members += 1;
                let role = self.kill(|node| node.is_passing(host, false))?;
                self.start(role, host)
            }
            Disturbance::ChangeLoss => {
                self.score.lost_frames += self.bridge.lost_frames();
                self.bridge.set_loss(LOSS_PERCENT[self.random.usize(..LOSS_PERCENT.len())]);
                Ok(())
            }
        }
    }

    fn replace_owner(&mut self, host: usize) -> Result {
        self.score.killed_owners += 1;
        self.outages.begin(host)?;
        if BACKENDS[host] == Backend::Xdp {
            let role = self.kill(|node| node.is_passing(host, true))?;
            self.start(role, host)?;
            self.wait_for_takeover(host)?;
        } else {
            // UDP sockets need no privileges, so only a stop keeps the lasting member from owning them for good.
            self.signal_lasting(host, Signal::STOP);
            self.wait("a member to stop", |nodes| {
                nodes
                    .iter()
                    .filter(|node| node.role.lasts && node.host == host)
                    .all(Node::is_stopped)
                    .then_some(())
            })?;
            let role = self.kill(|node| node.is_passing(host, true))?;
            self.wait_for_takeover(host)?;
            self.signal_lasting(host, Signal::CONT);
            self.start(role, host)?;
        }
        self.outages.end(host)
    }

    fn wait_for_takeover(&mut self, host: usize) -> Result {
        self.wait("a takeover", |nodes| nodes.iter().any(|node| node.is_passing(host, true)).then_some(()))
    }

    fn signal_lasting(&mut self, host: usize, signal: Signal) {
        let lasting = self.nodes.iter_mut().filter(|node| node.role.lasts && node.host == host);
        lasting.for_each(|node| node.process.signal(signal));
    }

    /// Kills a node that `suits`, and returns the role that it leaves.
    fn kill(&mut self, suits: impl Fn(&Node) -> bool) -> Result<&'static Role> {
        let index = self.wait("a node to kill", |nodes| nodes.iter().position(&suits))?;
        let mut victim = self.nodes.remove(index);
        victim.process.kill();
        // It may have found a fault at the last moment.
        let complaint = victim.process.stderr();
        if !complaint.is_empty() {
            return Err(format!("{victim}: {complaint}").into());
        }
        self.score.tally += victim.report().unwrap_or_default().tally;
        Ok(victim.role)
    }

    fn start(&mut self, role: &'static Role, host: usize) -> Result {
        let (number, directory) = (self.score.started_nodes, self.directory.path().to_owned());
        self.score.started_nodes += 1;
        let orders = Orders {
            number,
            directory: directory.clone(),
            peers: self.nodes.iter().map(|node| node.number).collect(),
            host,
            addresses: [self.hosts[host].ipv4.into(), self.hosts[host].ipv6.into()],
            workers: role.workers,
            is_privileged: role.is_privileged,
            table_seed: self.seed,
            seed: self.random.u64(..),
            rest_ms: self.rest_ms,
        };
        // By this name it is still the same program after a rebuild.
        let mut command = self.hosts[host].command(format!("/proc/{}/exe", std::process::id()));
        command.args(["--node", &serde_json::to_string(&orders)?]).process_group(0);
        // Each region is then unmapped when it is freed, so that a late access crashes.
        command.env("MALLOC_MMAP_THRESHOLD_", "98304");
        let (process, footprint) = (Process::spawn(&mut command), Footprint::default());
        self.nodes.push(Node { role, host, number, directory, process, footprint });
        self.wait("a node to open its device", |nodes| nodes.last()?.report().map(drop))
    }

    /// Polls until `check` gives a value, and fails as soon as a node has ended by itself.
    fn wait<T>(&mut self, what: &str, check: impl Fn(&[Node]) -> Option<T>) -> Result<T> {
        let outcome = xroce_lab::poll(LIMIT, || {
            if let Some(index) = self.nodes.iter_mut().position(|node| !node.process.is_running()) {
                let node = self.nodes.remove(index);
                let (name, output) = (node.to_string(), node.process.wait(LIMIT));
                return Some(Err(format!("{name} ended with {}\n{}", output.status, output.stderr.trim())));
            }
            let interrupted = self.stop.load(Ordering::Relaxed).then(|| Err("interrupted".to_owned()));
            interrupted.or_else(|| check(&self.nodes).map(Ok))
        });
        Ok(outcome.unwrap_or_else(|| Err(format!("waited {LIMIT:?} in vain for {what}")))?)
    }

    /// All that has been done, and how many queue pairs there are now.
    fn totals(&self) -> (Tally, usize) {
        let (mut tally, mut queue_pairs) = (self.score.tally, 0);
        for report in self.nodes.iter().filter_map(Node::report) {
            tally += report.tally;
            queue_pairs += report.queue_pairs;
        }
        (tally, queue_pairs)
    }

    /// Has every connection end in good order, which shows that none was stuck.
    fn finish(&mut self, elapsed: Duration) -> Result {
        let (_, queue_pairs) = self.totals();
        self.nodes.iter_mut().for_each(|node| node.process.signal(Signal::TERM));
        let has_finished = |node: &Node| node.report().is_some_and(|it| it.stopping && it.queue_pairs == 0);
        self.wait("the last connections to end", |nodes| nodes.iter().all(has_finished).then_some(()))?;

        let (tally, _) = self.totals();
        let Score { killed_owners, killed_members, flaps, lost_frames, .. } = self.score;
        let lost_frames = lost_frames + self.bridge.lost_frames();
        println!("{} s, with {queue_pairs} queue pairs at the end\n{tally}", elapsed.as_secs());
        println!(
            "{killed_owners} owners and {killed_members} members killed; {flaps} flaps; {lost_frames} frames lost"
        );
        let mut lasting = self.nodes.iter().filter(|node| node.role.lasts);
        lasting.clone().for_each(|node| println!("{node}: {}", node.footprint));
        if let Some(gap) = tally.gap().or((lost_frames == 0).then(|| "no frame was lost".to_owned())) {
            return Err(format!("too little happened to prove anything: {gap}").into());
        }
        if elapsed < SHORTEST_JUDGED {
            println!("passed, but too short to judge growth");
        } else {
            lasting
                .try_for_each(|node| node.footprint.judge().map_err(|error| format!("{node}: {error}")))?;
            println!("passed");
        }
        Ok(())
    }
}
