//! Devices on a simulated network, and a clock that jumps to whatever happens next.

#[path = "bytes.rs"]
mod bytes;

use std::ops::Range;
use std::time::Duration;

use xroce_datapath::engine::Mode;
use xroce_datapath::link::EthernetPort;
use xroce_datapath::port::sim::{Network, Sent, Verdict};
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::wire::{Header, Packet};

pub use self::bytes::*;
use crate::device::{Adapter, Link};
use crate::*;

/// The time that a step with work in it takes.
const STEP: Nanos = Nanos::micros(1);
const MAX_STEPS: u32 = 2_000_000;
const COMPLETIONS: u32 = 4096;

/// Host `index` of the network, with address `198.18.0.(index + 1)`.
#[derive(Clone)]
pub struct Host {
    pub device: Device,
    pub domain: ProtectionDomain,
}

impl Host {
    /// A region that allows everything.
    pub fn register(&self, bytes: Vec<u8>) -> MemoryRegion {
        self.domain.register(bytes, Access::FULL | Access::BIND_WINDOW).unwrap()
    }

    /// A queue pair in the reset state, with a completion queue of its own.
    pub fn end(&self, service: Service, change: impl FnOnce(&mut QueuePairOptions)) -> End {
        let completions = self.device.create_completion_queue(COMPLETIONS).unwrap();
        let mut options = QueuePairOptions::new(service, &completions);
        change(&mut options);
        End { host: self.clone(), queue_pair: self.domain.create_queue_pair(&options).unwrap() }
    }

    /// The receiving end of an XRC connection, in the reset state.
    pub fn target(&self, domain: &XrcDomain) -> (End, XrcTarget) {
        let target = domain.create_target(0).unwrap();
        (End { host: self.clone(), queue_pair: target.queue_pair().clone() }, target)
    }

    /// Takes every asynchronous event that is waiting.
    pub fn events(&self) -> Vec<Event> {
        std::iter::from_fn(|| self.device.next_event(Some(Duration::ZERO))).map(|it| it.event).collect()
    }

    pub fn gid(&self) -> Gid {
        self.device.gid(0).unwrap().gid
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        self.device.counters().drops.get(reason)
    }
}

/// One end of a connection.
pub struct End {
    pub host: Host,
    pub queue_pair: QueuePair,
}

impl End {
    /// Goes to RTS towards a peer, which need not exist.
    pub fn connect_to(&self, gid: Gid, peer: Qpn, terms: &Terms) {
        self.connect_by(Address::new(gid), peer, terms);
    }

    pub fn connect_by(&self, address: Address, peer: Qpn, terms: &Terms) {
        let Terms { psn, options, .. } = *terms;
        let reliable = self.queue_pair.options().service.is_reliable();
        self.queue_pair.initialize().unwrap();
        let ready_to_receive = Attributes {
            access: Some(options.access),
            address: Some(address),
            mtu: options.mtu,
            peer: Some(peer),
            receive_psn: Some(psn),
            max_peer_reads: reliable.then_some(options.max_reads),
            min_rnr_timer: reliable.then_some(options.min_rnr_timer),
            ..Attributes::to(State::ReadyToReceive)
        };
        let ready_to_send = Attributes {
            send_psn: Some(psn),
            timeout: reliable.then_some(options.timeout),
            retry_count: reliable.then_some(options.retry_count),
            rnr_retry: reliable.then_some(options.rnr_retry),
            max_reads: reliable.then_some(options.max_reads),
            ..Attributes::to(State::ReadyToSend)
        };
        self.queue_pair.modify(&ready_to_receive).unwrap();
        self.queue_pair.modify(&ready_to_send).unwrap();
    }

    /// Connects both ends to each other.
    pub fn join(&self, other: &Self, terms: &Terms) {
        for (near, far) in [(self, other), (other, self)] {
            near.connect_to(far.host.gid(), far.queue_pair.number(), terms);
        }
    }

    /// Posts a request, signalled.
    #[track_caller]
    pub fn post(&self, request: SendRequest<'_>) {
        self.queue_pair.post_send(request.signaled()).unwrap();
    }

    /// Posts a receive into the whole of a new region.
    pub fn expect(&self, bytes: usize) -> MemoryRegion {
        let region = self.host.register(vec![0; bytes]);
        self.queue_pair.post_receive(0, &[region.slice(..)]).unwrap();
        region
    }

    /// Why a request last failed here.
    pub fn fault(&self) -> String {
        self.queue_pair.last_fault().map_or("no fault".to_owned(), |fault| fault.to_string())
    }

    /// Takes every completion that is waiting.
    pub fn completions(&self) -> Vec<Completion> {
        std::iter::from_fn(|| self.queue_pair.options().send_completions.poll().unwrap()).collect()
    }

    /// Takes every completion that is waiting, and returns how each ended.
    pub fn statuses(&self) -> Vec<Status> {
        self.completions().iter().map(|completion| completion.status).collect()
    }
}

/// What both ends of a connection are made with.
#[derive(Clone, Copy)]
pub struct Terms {
    pub service: Service,
    pub capacities: Capacities,
    pub options: ConnectOptions,
    /// The first PSN in both directions.
    pub psn: Psn,
}

impl Default for Terms {
    /// RC at MTU 1024, three packets before the PSN wraps.
    fn default() -> Self {
        Self {
            service: Service::ReliableConnected,
            capacities: Capacities { send_pieces: 4, receive_pieces: 4, ..Capacities::default() },
            options: ConnectOptions { mtu: Some(Mtu::Bytes1024), ..ConnectOptions::default() },
            psn: Psn::new(0xff_fffd),
        }
    }
}

impl Terms {
    /// The defaults, with a change to the options.
    pub fn with(change: impl FnOnce(&mut ConnectOptions)) -> Self {
        let mut terms = Self::default();
        change(&mut terms.options);
        terms
    }
}

pub struct Sim {
    pub network: Network,
    pub hosts: Vec<Host>,
    seed: u64,
}

impl Sim {
    pub fn new(seed: u64, hosts: u8, workers: usize) -> Self {
        let network = Network::new(seed);
        let host = |index: u8| {
            let link = Link::memory(index + 1);
            let ports = network.attach(link.state().mac, workers);
            let ports = ports.into_iter().map(|port| vec![Box::new(port) as Box<dyn EthernetPort>]).collect();
            let adapter = Adapter::start(link, ports, Mode::Manual, &Config::default()).unwrap();
            let device = Device::start(adapter).unwrap();
            Host { domain: device.create_domain().unwrap(), device }
        };
        Self { hosts: (0..hosts).map(host).collect(), network, seed }
    }

    /// Two hosts and one connection, on a network that records.
    pub fn connected(terms: &Terms) -> (Self, End, End) {
        let sim = Self::new(1, 2, 1);
        sim.network.record();
        let [near, far] = sim.connect([0, 1], terms);
        (sim, near, far)
    }

    /// A new connection between two hosts.
    pub fn connect(&self, hosts: [usize; 2], terms: &Terms) -> [End; 2] {
        let ends =
            hosts.map(|host| self.hosts[host].end(terms.service, |it| it.capacities = terms.capacities));
        ends[0].join(&ends[1], terms);
        ends
    }

    pub fn now(&self) -> Instant {
        self.network.now()
    }

    /// Runs a step of every worker, and moves the clock to when the next is needed, or to `limit` if
    /// that is sooner. Returns `false` if none ever is.
    pub fn step(&self, limit: Instant) -> bool {
        let (now, mut next) = (self.now(), Instant::NEVER);
        for host in &self.hosts {
            let (activity, deadline) = host.device.engine().step_at(now);
            next = next.min(if activity.pending || activity.frames != 0 { now } else { deadline });
        }
        next = next.min(self.network.next_arrival()).max(now + STEP).min(limit);
        if next != Instant::NEVER {
            self.network.advance_to(next);
        }
        next != Instant::NEVER
    }

    /// Runs until `done`, which is asked between steps and may post. Panics if nothing is left to happen.
    #[track_caller]
    pub fn run_until(&self, mut done: impl FnMut() -> bool) {
        let mut idle_steps = 0;
        for _ in 0..MAX_STEPS {
            if done() {
                return;
            }
            idle_steps = if self.step(Instant::NEVER) { 0 } else { idle_steps + 1 };
            assert!(
                idle_steps < 16,
                "seed {}: stuck at {:?} with nothing left to happen",
                self.seed,
                self.now()
            );
        }
        panic!("seed {}: not done after {MAX_STEPS} steps", self.seed);
    }

    /// Runs until no frame is on its way and no timer is set.
    #[track_caller]
    pub fn settle(&self) {
        let settled = (0..MAX_STEPS).any(|_| !self.step(Instant::NEVER));
        assert!(settled, "seed {}: still busy after {MAX_STEPS} steps", self.seed);
    }

    #[track_caller]
    pub fn run_for(&self, span: Nanos) {
        let end = self.now() + span;
        let reached = (0..MAX_STEPS).any(|_| self.step(end) && self.now() >= end);
        assert!(reached, "seed {}: {span:?} took more than {MAX_STEPS} steps", self.seed);
    }

    /// Of the packets that match, counted from zero, loses those in `which`.
    pub fn lose(&self, which: Range<usize>, matches: impl Fn(&Header) -> bool + Send + 'static) {
        let mut counts = 0..;
        self.network.set_filter(move |frame| {
            let lost = matches(&header(frame)) && counts.next().is_some_and(|count| which.contains(&count));
            if lost { Verdict::Drop } else { Verdict::Pass }
        });
    }

    /// Empties the log, and returns the headers that one host sent, with their times.
    pub fn sent_by(&self, host: usize) -> Vec<(Instant, Header)> {
        let log = self.network.take_log();
        log.iter().filter(|frame| frame.from == host).map(|frame| (frame.at, header(frame))).collect()
    }
}

/// The usual seeds, or as many as `TEST_SEEDS` asks for.
pub fn seeds(usual: u64) -> Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

pub fn header(frame: &Sent) -> Header {
    Packet::parse(frame.bytes[..].into()).expect("hosts send whole packets").header
}

pub fn word(region: &MemoryRegion, offset: usize) -> u64 {
    let mut bytes = [0; 8];
    region.read_at(offset, &mut bytes);
    u64::from_ne_bytes(bytes)
}

/// Checks that a message is one line with all of `parts` in it.
#[track_caller]
pub fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(!message.contains('\n') && parts.iter().all(|part| message.contains(part)), "{message}");
}
