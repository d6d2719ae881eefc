//! A seeded, faulty Ethernet on virtual time, for tests.
//!
//! Hosts hang on one switch, which forwards by destination MAC and floods what it does not know.
//! Nothing here reads a clock or draws on any other randomness, so a seed and a sequence of calls
//! always give the same frames. Unlike a real port, this one locks and allocates.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::{Frame, FrameMut, MAX_FRAME_BYTES, MIN_HEAD_BYTES, Port, PortDrops};
use crate::sync::Mutex;
use crate::time::{Instant, Nanos};

/// What the network does to frames. Chances run from 0 to 1, and apply to each frame.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The time from sender to receiver.
    pub delay: Nanos,
    /// The chance that it is lost.
    pub loss: f64,
    /// The chance that a second copy follows, up to `lateness` behind.
    pub duplication: f64,
    /// The chance that it is held back by up to `lateness`.
    pub reordering: f64,
    /// The most that a copy or a held frame is late.
    pub lateness: Nanos,
    /// The chance that one of its bits flips.
    pub corruption: f64,
    /// The chance that the sender finds its transmit ring full.
    pub backpressure: f64,
    /// The frames that may wait on one receive queue; more are dropped and counted.
    pub ring_frames: usize,
    /// How fast the links are. Without this they take any number of frames at once.
    pub links: Option<Links>,
}

/// The rates of the links, and the switch's queue in front of each host.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    /// The rate from a host to the switch.
    pub host_gbps: u64,
    /// The rate from the switch to a host.
    pub gbps: u64,
    /// A frame that finds more than this in the queue is dropped.
    pub queue_bytes: u64,
    /// Between these depths, the chance that an ECN-capable IPv4 frame is marked rises from 0 to
    /// `marking`. Beyond them it is 1.
    pub marking_bytes: (u64, u64),
    /// The chance of a mark at the greater of those depths.
    pub marking: f64,
}

impl Links {
    /// A host's transmit ring is full when it holds this much.
    const RING_TIME: Nanos = Nanos::micros(4);

    /// The time that a frame takes, with its preamble, checksum and gap.
    fn time(&self, direction: usize, frame_bytes: usize) -> Nanos {
        Nanos((8 * (frame_bytes as u64 + 24)).div_ceil([self.host_gbps, self.gbps][direction]))
    }
}

impl Default for Conditions {
    /// A short, perfect link.
    fn default() -> Self {
        Self {
            delay: Nanos::micros(5),
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            lateness: Nanos::micros(100),
            corruption: 0.0,
            backpressure: 0.0,
            ring_frames: 1024,
            links: None,
        }
    }
}

/// A frame as its sender built it.
#[derive(Clone, Debug)]
pub struct Sent {
    /// When it left.
    pub at: Instant,
    /// The host that it left.
    pub from: usize,
    /// The whole frame.
    pub bytes: Vec<u8>,
}

/// What a [filter](Network::set_filter) decides, before the [`Conditions`] have their turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It goes on, with whatever changes the filter made.
    Pass,
    /// It is lost.
    Drop,
    /// It goes on, this much later.
    Delay(Nanos),
}

/// The byte of an untagged IPv4 frame that holds the ECN bits.
const ECN_AT: usize = 15;

type Filter = Box<dyn FnMut(&mut Sent) -> Verdict + Send>;

struct Host {
    mac: [u8; 6],
    queues: Vec<Queue>,
    /// The queue where its frames arrive.
    steering: usize,
    /// When its link is next free, towards the switch and from it.
    free_at: [Instant; 2],
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Vec<u8>>,
    overflows: u64,
}

struct Switch {
    now: Instant,
    random: fastrand::Rng,
    conditions: Conditions,
    hosts: Vec<Host>,
    /// Frames and their hosts, by time of arrival and then in order of scheduling.
    in_flight: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
    scheduled: u64,
    filter: Option<Filter>,
    log: Option<Vec<Sent>>,
}

impl Switch {
    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }

    fn lateness(&mut self) -> Nanos {
        Nanos(self.random.u64(0..=self.conditions.lateness.0))
    }

    fn forward(&mut self, from: usize, bytes: Vec<u8>) {
        let mut frame = Sent { at: self.now, from, bytes };
        if let Some(log) = &mut self.log {
            log.push(frame.clone());
        }
        let leaves = match self.filter.as_mut().map_or(Verdict::Pass, |filter| filter(&mut frame)) {
            Verdict::Pass => self.now,
            Verdict::Delay(delay) => self.now + delay,
            Verdict::Drop => return,
        };
        let leaves = self.occupy(from, 0, leaves, frame.bytes.len());
        match self.hosts.iter().position(|host| frame.bytes.starts_with(&host.mac)) {
            Some(to) => self.carry(to, leaves, frame.bytes),
            None => (0..self.hosts.len())
                .filter(|&to| to != from)
                .for_each(|to| self.carry(to, leaves, frame.bytes.clone())),
        }
    }

    /// Puts a frame on one direction of a host's link, and returns when it has passed.
    fn occupy(&mut self, host: usize, direction: usize, ready: Instant, frame_bytes: usize) -> Instant {
        let Some(links) = self.conditions.links else { return ready };
        let free_at = &mut self.hosts[host].free_at[direction];
        *free_at = ready.max(*free_at) + links.time(direction, frame_bytes);
        *free_at
    }

    /// Takes a frame over the link from the switch to one host.
    fn carry(&mut self, to: usize, leaves: Instant, mut bytes: Vec<u8>) {
        let conditions = self.conditions;
        if let Some(links) = conditions.links {
            let queued_bytes = (self.hosts[to].free_at[1] - self.now).0 * links.gbps / 8;
            if queued_bytes > links.queue_bytes {
                return;
            }
            let (low, high) = links.marking_bytes;
            let share = queued_bytes.saturating_sub(low) as f64 / (high - low) as f64;
            if self.happens(if share > 1.0 { 1.0 } else { share * links.marking }) && bytes[ECN_AT] & 3 != 0 {
                bytes[ECN_AT] |= 3;
            }
        }
        // The queue is taken in the order of sending, but no frame passes it before it has arrived.
        let mut arrives = self.occupy(to, 1, self.now, bytes.len()).max(leaves) + conditions.delay;
        if self.happens(conditions.loss) {
            return;
        }
        if self.happens(conditions.duplication) {
            let late = arrives + self.lateness();
            self.schedule(to, late, bytes.clone());
        }
        if self.happens(conditions.reordering) {
            arrives = arrives + self.lateness();
        }
        if self.happens(conditions.corruption) {
            let bit = self.random.usize(..bytes.len() * 8);
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        self.schedule(to, arrives, bytes);
    }

    fn schedule(&mut self, to: usize, arrives: Instant, bytes: Vec<u8>) {
        self.scheduled += 1;
        self.in_flight.insert((arrives, self.scheduled), (to, bytes));
    }

    fn deliver(&mut self, to: usize, bytes: Vec<u8>) {
        let host = &mut self.hosts[to];
        let queue = &mut host.queues[host.steering];
        if queue.frames.len() < self.conditions.ring_frames {
            queue.frames.push_back(bytes);
        } else {
            queue.overflows += 1;
        }
    }
}

/// The switch, its links and the clock. Clones are the same network.
#[derive(Clone)]
pub struct Network(Arc<Mutex<Switch>>);

impl Network {
    /// A perfect network with no hosts, at time zero.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Switch {
            now: Instant(0),
            random: fastrand::Rng::with_seed(seed),
            conditions: Conditions::default(),
            hosts: Vec::new(),
            in_flight: BTreeMap::new(),
            scheduled: 0,
            filter: None,
            log: None,
        })))
    }

    /// Adds a host, and returns a port for each of its queues. Hosts are numbered from zero.
    pub fn attach(&self, mac: [u8; 6], queues: usize) -> Vec<SimPort> {
        let mut switch = self.0.lock();
        let host = switch.hosts.len();
        switch.hosts.push(Host {
            mac,
            queues: (0..queues).map(|_| Queue::default()).collect(),
            steering: 0,
            free_at: [Instant(0); 2],
        });
        let port = |queue| SimPort {
            network: self.clone(),
            host,
            queue,
            random: switch.random.fork(),
            received: Vec::new(),
            reserved: Vec::new(),
            committed: Vec::new(),
        };
        (0..queues).map(port).collect()
    }

    /// Changes what happens to frames from now on.
    pub fn set_conditions(&self, conditions: Conditions) {
        self.0.lock().conditions = conditions;
    }

    /// Shows every frame to `filter`, in place of any earlier one. It must not use the network.
    pub fn set_filter(&self, filter: impl FnMut(&mut Sent) -> Verdict + Send + 'static) {
        self.0.lock().filter = Some(Box::new(filter));
    }

    /// Has a host's frames arrive on this queue from now on.
    pub fn steer(&self, host: usize, queue: usize) {
        self.0.lock().hosts[host].steering = queue;
    }

    /// Starts an empty log of the frames that hosts send.
    pub fn record(&self) {
        self.0.lock().log = Some(Vec::new());
    }

    /// Takes what the log holds; recording goes on.
    pub fn take_log(&self) -> Vec<Sent> {
        std::mem::take(self.0.lock().log.as_mut().expect("the network is recording"))
    }

    /// Puts any bytes on a host's receive queue at once.
    pub fn inject(&self, host: usize, frame: &[u8]) {
        assert!(frame.len() <= MAX_FRAME_BYTES, "no port delivers {} bytes", frame.len());
        self.0.lock().deliver(host, frame.to_vec());
    }

    /// The virtual clock, which only [`advance_to`](Self::advance_to) moves.
    pub fn now(&self) -> Instant {
        self.0.lock().now
    }

    /// When a port next has something to receive.
    pub fn next_arrival(&self) -> Instant {
        let switch = self.0.lock();
        if switch.hosts.iter().flat_map(|host| &host.queues).any(|queue| !queue.frames.is_empty()) {
            return switch.now;
        }
        switch.in_flight.first_key_value().map_or(Instant::NEVER, |(&(arrives, _), _)| arrives)
    }

    /// Moves the clock forward, and delivers the frames that are due.
    pub fn advance_to(&self, now: Instant) {
        let mut switch = self.0.lock();
        switch.now = switch.now.max(now);
        while let Some(first) = switch.in_flight.first_entry().filter(|first| first.key().0 <= now) {
            let (to, bytes) = first.remove();
            switch.deliver(to, bytes);
        }
    }
}

/// One queue of one host. It is as awkward as [`Port`] allows: frames come and go in one segment
/// or two, cut anywhere, and room for sending is full of rubbish.
pub struct SimPort {
    network: Network,
    host: usize,
    queue: usize,
    random: fastrand::Rng,
    /// Each frame, with the size of its first segment.
    received: Vec<(Vec<u8>, usize)>,
    reserved: Vec<u8>,
    committed: Vec<Vec<u8>>,
}

fn head_bytes(random: &mut fastrand::Rng, bytes: usize) -> usize {
    if bytes > MIN_HEAD_BYTES && random.bool() { random.usize(MIN_HEAD_BYTES..bytes) } else { bytes }
}

impl Port for SimPort {
    fn receive(&mut self, limit: usize) -> usize {
        assert!(self.received.is_empty(), "the last batch was not released");
        let frames = &mut self.network.0.lock().hosts[self.host].queues[self.queue].frames;
        for frame in frames.drain(..limit.min(frames.len())) {
            let head_bytes = head_bytes(&mut self.random, frame.len());
            self.received.push((frame, head_bytes));
        }
        self.received.len()
    }

    fn frame(&self, index: usize) -> Frame<'_> {
        let (frame, head_bytes) = &self.received[index];
        let (head, tail) = frame.split_at(*head_bytes);
        Frame { head, tail }
    }

    fn occupancy(&mut self) -> f32 {
        let switch = self.network.0.lock();
        switch.hosts[self.host].queues[self.queue].frames.len() as f32 / switch.conditions.ring_frames as f32
    }

    fn release(&mut self) {
        self.received.clear();
    }

    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        assert!(bytes <= MAX_FRAME_BYTES, "no port carries {bytes} bytes");
        let switch = self.network.0.lock();
        let backlog = switch.hosts[self.host].free_at[0] - switch.now;
        if self.random.f64() < switch.conditions.backpressure || backlog > Links::RING_TIME {
            return None;
        }
        self.reserved = vec![self.random.u8(1..); bytes];
        let (head, tail) = self.reserved.split_at_mut(head_bytes(&mut self.random, bytes));
        Some(FrameMut { head, tail })
    }

    fn commit(&mut self) {
        assert!(!self.reserved.is_empty(), "nothing is reserved");
        self.committed.push(std::mem::take(&mut self.reserved));
    }

    fn flush(&mut self) -> bool {
        self.committed.drain(..).for_each(|frame| self.network.0.lock().forward(self.host, frame));
        false
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn drops(&self) -> PortDrops {
        let receive_ring_full = self.network.0.lock().hosts[self.host].queues[self.queue].overflows;
        PortDrops { receive_ring_full, ..PortDrops::default() }
    }
}
