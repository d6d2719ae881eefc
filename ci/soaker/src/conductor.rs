//! The network, the nodes on it, and what is done to them.
//!
//! The first host's owner lasts, and sees members come and go. On the second, the lasting node has no
//! privileges, so the interface passes between two others that are killed in turn.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tempfile::TempDir;
use xroce_lab::{Bridge, Host, INTERFACE, LIMIT, Process, Signal, Wire};

use crate::Result;
use crate::footprint::Footprint;
use crate::node::Orders;
use crate::tally::{Report, Tally};

/// The mean time between disturbances, which a short run shortens.
const PACE: Duration = Duration::from_secs(2);
const LOSS_PERCENT: [f64; 5] = [0.0, 0.1, 1.0, 1.0, 5.0];
/// Before this, memory is still being touched for the first time, and samples are too few.
const SHORTEST_JUDGED: Duration = Duration::from_secs(120);

struct Role {
    name: &'static str,
    host: usize,
    workers: u32,
    lasts: bool,
    may_own: bool,
}

/// In the order of starting, which decides the first owners.
static ROLES: [Role; 6] = [
    Role { name: "host 1's owner", host: 0, workers: 2, lasts: true, may_own: true },
    Role { name: "host 1's lasting member", host: 0, workers: 1, lasts: true, may_own: true },
    Role { name: "host 1's passing member", host: 0, workers: 1, lasts: false, may_own: true },
    Role { name: "host 2's first passing node", host: 1, workers: 1, lasts: false, may_own: true },
    Role { name: "host 2's second passing node", host: 1, workers: 2, lasts: false, may_own: true },
    Role { name: "host 2's lasting member", host: 1, workers: 2, lasts: true, may_own: false },
];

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
    process: Process,
    footprint: Footprint,
}

impl Node {
    fn report(&self) -> Option<Report> {
        self.process.stdout().lines().rev().find_map(|line| serde_json::from_str(line).ok())
    }
}

#[derive(Default)]
struct Score {
    /// Of the nodes that were killed.
    tally: Tally,
    killed_owners: u32,
    killed_members: u32,
    flaps: u32,
    lost_frames: u64,
}

/// Its fields are dropped in order, so the nodes go before their network.
struct Conductor<'a> {
    nodes: Vec<Node>,
    hosts: [Host; 2],
    bridge: Bridge,
    sockets: TempDir,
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
    let sockets = tempfile::tempdir()?;
    let mut conductor = Conductor { nodes, hosts, bridge, sockets, stop, seed, rest_ms, random, score };
    ROLES.iter().try_for_each(|role| conductor.start(role))?;
    let start = Instant::now();
    let outcome = conductor.disturb_for(duration).and_then(|()| conductor.finish(start.elapsed()));
    if outcome.is_err() {
        for node in &conductor.nodes {
            println!("{}: {}", node.role.name, node.report().unwrap_or_default().condition);
        }
    }
    outcome
}

impl Conductor<'_> {
    /// Goes through all the disturbances at least once, each time in a new order.
    fn disturb_for(&mut self, duration: Duration) -> Result {
        use Disturbance::*;
        let mut deck = [KillOwner, KillMember, FlapInterface, FlapCarrier, ChangeLoss];
        let (start, pace) = (Instant::now(), PACE.min(duration / deck.len() as u32));
        let mut minutes = 0;
        loop {
            self.random.shuffle(&mut deck);
            for disturbance in deck {
                let until = Instant::now() + pace.mul_f32(0.5 + self.random.f32());
                self.wait("the next disturbance", |_| (Instant::now() >= until).then_some(()))?;
                self.nodes.iter_mut().try_for_each(|node| node.footprint.sample(node.process.id()))?;
                self.disturb(disturbance, pace / 2)?;
            }
            if start.elapsed() >= duration {
                return Ok(());
            }
            if start.elapsed().as_secs() / 60 > minutes {
                minutes += 1;
                let (tally, queue_pairs) = self.totals();
                println!("{minutes} min: {} operations, {queue_pairs} queue pairs", tally.operations());
            }
        }
    }

    fn disturb(&mut self, disturbance: Disturbance, longest_flap: Duration) -> Result {
        let (host, gap) = (self.random.usize(..2), longest_flap.mul_f32(self.random.f32()));
        let mut flap = |namespace: &xroce_lab::Namespace, interface: &str| {
            namespace.ip(&format!("link set {interface} down"));
            std::thread::sleep(gap);
            namespace.ip(&format!("link set {interface} up"));
            self.hosts[host].wait_for_carrier(INTERFACE);
            self.score.flaps += 1;
        };
        match disturbance {
            Disturbance::FlapInterface => flap(&self.hosts[host], INTERFACE),
            Disturbance::FlapCarrier => flap(&self.bridge, &format!("port{}", host + 1)),
            Disturbance::KillOwner => {
                self.replace(1, true)?;
                self.score.killed_owners += 1;
            }
            Disturbance::KillMember => {
                self.replace(host, false)?;
                self.score.killed_members += 1;
            }
            Disturbance::ChangeLoss => {
                self.score.lost_frames += self.bridge.lost_frames();
                self.bridge.set_loss(LOSS_PERCENT[self.random.usize(..LOSS_PERCENT.len())]);
            }
        }
        Ok(())
    }

    /// Kills a host's owner or passing member, and starts another node in its role.
    fn replace(&mut self, host: usize, owner: bool) -> Result {
        let suits = |node: &Node| {
            !node.role.lasts
                && node.role.host == host
                && node.report().is_some_and(|it| it.owns_interface == owner)
        };
        let index = self.wait("a node to kill", |nodes| nodes.iter().position(suits))?;
        let mut victim = self.nodes.remove(index);
        victim.process.kill();
        // It may have found a fault at the last moment.
        if let complaint @ [_, ..] = victim.process.stderr().as_bytes() {
            return Err(format!("{}: {}", victim.role.name, String::from_utf8_lossy(complaint)).into());
        }
        self.score.tally += victim.report().unwrap_or_default().tally;
        std::fs::remove_file(self.socket(victim.role))?;
        self.start(victim.role)
    }

    fn start(&mut self, role: &'static Role) -> Result {
        let host = &self.hosts[role.host];
        let orders = Orders {
            table_seed: self.seed,
            seed: self.random.u64(..),
            rest_ms: self.rest_ms,
            workers: role.workers,
            may_own: role.may_own,
            addresses: [host.ipv4.into(), host.ipv6.into()],
            socket: self.socket(role),
            elders: self.nodes.iter().map(|node| self.socket(node.role)).collect(),
        };
        // By this name it is still the same program after a rebuild.
        let mut command = host.command(format!("/proc/{}/exe", std::process::id()));
        command.args(["--node", &serde_json::to_string(&orders)?]).process_group(0);
        // Each region is then unmapped when it is freed, so that a late access crashes.
        command.env("MALLOC_MMAP_THRESHOLD_", "131072");
        self.nodes.push(Node {
            role,
            process: Process::spawn(&mut command),
            footprint: Footprint::default(),
        });
        self.wait("a node to open its device", |nodes| nodes.last()?.report().map(drop))
    }

    fn socket(&self, role: &Role) -> PathBuf {
        self.sockets.path().join(role.name)
    }

    /// Polls until `check` gives a value, and fails as soon as a node has ended by itself.
    fn wait<T>(&mut self, what: &str, check: impl Fn(&[Node]) -> Option<T>) -> Result<T> {
        let outcome = xroce_lab::poll(LIMIT, || {
            if let Some(index) = self.nodes.iter_mut().position(|node| !node.process.is_running()) {
                let Node { role, process, .. } = self.nodes.remove(index);
                let output = process.wait(LIMIT);
                return Some(Err(format!(
                    "{} ended with {}\n{}",
                    role.name,
                    output.status,
                    output.stderr.trim()
                )));
            }
            let interrupted = self.stop.load(Ordering::Relaxed).then(|| Err("interrupted".to_owned()));
            interrupted.or_else(|| check(&self.nodes).map(Ok))
        });
        Ok(outcome.ok_or_else(|| format!("waited {LIMIT:?} in vain for {what}"))??)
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
        for node in self.nodes.iter().filter(|node| node.role.lasts) {
            println!("{}: {}", node.role.name, node.footprint);
            if elapsed >= SHORTEST_JUDGED {
                node.footprint.judge().map_err(|error| format!("{}: {error}", node.role.name))?;
            }
        }
        if [tally.sends, tally.writes, tally.reads, tally.atomics, tally.flushed, lost_frames].contains(&0) {
            return Err("too little happened to prove anything; run for longer".into());
        }
        println!(
            "passed{}",
            if elapsed < SHORTEST_JUDGED { ", but too short to judge memory and descriptors" } else { "" }
        );
        Ok(())
    }
}
