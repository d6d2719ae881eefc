//! Random mixes of every operation on a bad network, against a model that runs them one by one.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;

use super::harness::*;
use crate::*;

const MEMORY_BYTES: usize = 1 << 17;
/// A third of all accesses start here, so that their order shows in the result.
const HOT_BYTES: usize = 256;
const PIECES: usize = 4;
const INLINE_BYTES: usize = 600;
const REQUESTS: u64 = 80;

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Send,
    Write,
    Read,
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
    AtomicWrite(u64),
    Flush,
}

struct Planned {
    id: u64,
    verb: Verb,
    pieces: Vec<Range<usize>>,
    inline: Option<Vec<u8>>,
    remote: usize,
    immediate: Option<u32>,
    signaled: bool,
    fenced: bool,
}

/// What a receive completion must report, and what its buffer must hold by then.
struct Delivery {
    kind: CompletionKind,
    bytes: usize,
    immediate: Option<u32>,
    contents: Vec<u8>,
}

/// Both memories of one direction of a connection, as they must be after the requests so far.
struct Model {
    local: Vec<u8>,
    remote: Vec<u8>,
    /// What READs and atomics since the last fence write here, and what those READs read there.
    /// Only a fence makes a later request's use of these predictable (IBA 10.8.3.3).
    fetching_into: Vec<Range<usize>>,
    reading: Vec<Range<usize>>,
    completions: VecDeque<(u64, CompletionKind)>,
    deliveries: VecDeque<Delivery>,
    /// No more requests than this may share a completion, or the send queue would stay full.
    send_depth: u64,
}

fn overlaps(ranges: &[Range<usize>], range: &Range<usize>) -> bool {
    ranges.iter().any(|other| other.start < range.end && range.start < other.end)
}

fn place(random: &mut Rng, bytes: usize) -> Range<usize> {
    let start =
        if random.u8(..3) == 0 { random.usize(..HOT_BYTES) } else { random.usize(..=MEMORY_BYTES - bytes) };
    start..start + bytes
}

/// Cuts a size into up to four, of which some may be empty.
fn cut(random: &mut Rng, bytes: usize) -> Vec<usize> {
    let mut cuts: Vec<_> =
        (0..random.usize(..PIECES)).map(|_| random.usize(..=bytes)).chain([0, bytes]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

impl Model {
    fn plan(&mut self, random: &mut Rng, id: u64, mtu: usize) -> Planned {
        let word_at = 8 * random.usize(..4);
        let found = u64::from_ne_bytes(*self.remote[word_at..].first_chunk().unwrap());
        let verb = match random.u8(..13) {
            0..3 => Verb::Send,
            3..6 => Verb::Write,
            6..9 => Verb::Read,
            9 => Verb::CompareSwap { compare: found ^ random.u64(..2), swap: random.u64(..) },
            10 => Verb::FetchAdd(random.u64(..)),
            11 => Verb::Flush,
            _ => Verb::AtomicWrite(random.u64(..)),
        };
        let sized = matches!(verb, Verb::Send | Verb::Write | Verb::Read);
        let bytes = match random.u8(..16) {
            _ if !sized => 8,
            0 => 0,
            1 => random.usize(..(100 * mtu).min(MEMORY_BYTES / 2)),
            2..6 => mtu * random.usize(1..4) + random.usize(..3) - 1,
            6..10 => random.usize(..6 * mtu),
            _ => random.usize(1..INLINE_BYTES),
        };
        let pushes = matches!(verb, Verb::Send | Verb::Write);
        let mut planned = Planned {
            id,
            verb,
            pieces: cut(random, bytes).into_iter().map(|bytes| place(random, bytes)).collect(),
            inline: (pushes && bytes <= INLINE_BYTES && random.bool())
                .then(|| pattern(random.u64(..), bytes)),
            remote: if sized { place(random, bytes).start } else { word_at },
            immediate: (pushes && random.bool()).then(|| random.u32(..)),
            signaled: id == REQUESTS - 1
                || random.u8(..3) == 0
                || id + 1 - self.completions.back().map_or(0, |last| last.0 + 1) == self.send_depth,
            fenced: random.u8(..16) == 0,
        };
        planned.fenced |= !matches!(verb, Verb::Send | Verb::Read)
            && overlaps(&self.reading, &(planned.remote..planned.remote + bytes))
            || pushes && planned.pieces.iter().any(|piece| overlaps(&self.fetching_into, piece));
        self.run(&planned, bytes);
        planned
    }

    fn run(&mut self, planned: &Planned, bytes: usize) {
        if planned.fenced {
            self.fetching_into.clear();
            self.reading.clear();
        }
        let there = planned.remote..planned.remote + bytes;
        let gathered =
            || planned.pieces.iter().flat_map(|piece| &self.local[piece.clone()]).copied().collect();
        let (message, found) =
            (planned.inline.clone().unwrap_or_else(gathered), self.remote[there.clone()].to_vec());
        let word = || u64::from_ne_bytes(*found.first_chunk().unwrap());
        let (kind, stored) = match planned.verb {
            Verb::Send => (CompletionKind::Send, found.clone()),
            Verb::Write => (CompletionKind::Write, message.clone()),
            Verb::Read => (CompletionKind::Read, found.clone()),
            Verb::CompareSwap { compare, swap } => (
                CompletionKind::CompareSwap,
                if word() == compare { swap } else { word() }.to_ne_bytes().into(),
            ),
            Verb::FetchAdd(add) => (CompletionKind::FetchAdd, word().wrapping_add(add).to_ne_bytes().into()),
            Verb::AtomicWrite(value) => (CompletionKind::AtomicWrite, value.to_ne_bytes().into()),
            Verb::Flush => (CompletionKind::Flush, found.clone()),
        };
        self.remote[there.clone()].copy_from_slice(&stored);
        self.completions.extend(planned.signaled.then_some((planned.id, kind)));
        let delivery = |kind, contents| Delivery { kind, bytes, immediate: planned.immediate, contents };
        match planned.verb {
            Verb::Send => self.deliveries.push_back(delivery(CompletionKind::Receive, message)),
            Verb::Write if planned.immediate.is_some() => {
                self.deliveries.push_back(delivery(CompletionKind::ReceiveWrite, Vec::new()));
            }
            Verb::Write | Verb::AtomicWrite(_) | Verb::Flush => {}
            Verb::Read | Verb::CompareSwap { .. } | Verb::FetchAdd(_) => {
                planned
                    .pieces
                    .iter()
                    .cloned()
                    .flatten()
                    .zip(found)
                    .for_each(|(at, byte)| self.local[at] = byte);
                self.fetching_into.extend(planned.pieces.iter().cloned());
                self.reading.extend((planned.verb == Verb::Read).then_some(there));
            }
        }
    }
}

/// On XRC, where a stream's receives are posted and complete.
struct Exposed {
    srq: SharedReceiveQueue,
    completions: CompletionQueue,
    _target: XrcTarget,
}

/// One direction of a connection: its requests, the receives that they need, and its model.
struct Stream {
    requester: QueuePair,
    responder: End,
    xrc: Option<Exposed>,
    local: MemoryRegion,
    remote: MemoryRegion,
    plan: VecDeque<Planned>,
    /// The buffers of the receives that are posted, one for each of the model's first deliveries.
    posted: VecDeque<MemoryRegion>,
    model: Model,
}

impl Stream {
    fn new(random: &mut Rng, from: &End, to: &End, mtu: Mtu) -> Self {
        let mut model = Model {
            local: pattern(random.u64(..), MEMORY_BYTES),
            remote: pattern(random.u64(..), MEMORY_BYTES),
            fetching_into: Vec::new(),
            reading: Vec::new(),
            completions: VecDeque::new(),
            deliveries: VecDeque::new(),
            send_depth: from.queue_pair.options().capacities.send_depth.into(),
        };
        Self {
            requester: from.queue_pair.clone(),
            responder: End { host: to.host.clone(), queue_pair: to.queue_pair.clone() },
            xrc: None,
            local: from.host.register(model.local.clone()),
            remote: to.host.register(model.remote.clone()),
            plan: (0..REQUESTS).map(|id| model.plan(random, id, mtu.bytes() as usize)).collect(),
            posted: VecDeque::new(),
            model,
        }
    }

    fn post_request(&mut self) {
        let Some(planned) = self.plan.front() else { return };
        let pieces: Vec<_> = planned.pieces.iter().map(|piece| self.local.slice(piece.clone())).collect();
        let data = planned.inline.as_deref().map_or(Data::Pieces(&pieces), Data::Inline);
        let remote = self.remote.remote(planned.remote);
        let request = match (planned.verb, planned.immediate) {
            (Verb::Send, None) => SendRequest::send(data),
            (Verb::Send, Some(immediate)) => SendRequest::send_with_immediate(data, immediate),
            (Verb::Write, None) => SendRequest::write(data, remote),
            (Verb::Write, Some(immediate)) => SendRequest::write_with_immediate(data, remote, immediate),
            (Verb::Read, _) => SendRequest::read(data, remote),
            (Verb::CompareSwap { compare, swap }, _) => {
                SendRequest::compare_swap(data, remote, compare, swap)
            }
            (Verb::FetchAdd(add), _) => SendRequest::fetch_add(data, remote, add),
            (Verb::AtomicWrite(value), _) => SendRequest::atomic_write(value, remote),
            (Verb::Flush, _) => SendRequest::flush(remote, 8),
        };
        let request = if planned.signaled { request.signaled() } else { request };
        let request = if planned.fenced { request.fenced() } else { request };
        let request = request.to_srq(self.xrc.as_ref().and_then(|it| it.srq.xrc_number()).unwrap_or(0));
        match self.requester.post_send(request.id(planned.id)) {
            Ok(()) => drop(self.plan.pop_front()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::QueueFull, "{error}"),
        }
    }

    fn post_receive(&mut self, random: &mut Rng) {
        let Some(delivery) = self.model.deliveries.get(self.posted.len()) else { return };
        let buffer = self.responder.host.register(vec![0; delivery.contents.len() + random.usize(..2)]);
        let mut end = 0;
        let piece = |bytes| {
            end += bytes;
            buffer.slice(end - bytes..end)
        };
        let pieces: Vec<_> = cut(random, buffer.len()).into_iter().map(piece).collect();
        match &self.xrc {
            Some(xrc) => xrc.srq.post_receive(buffer.key().into(), &pieces).unwrap(),
            None => self.responder.queue_pair.post_receive(buffer.key().into(), &pieces).unwrap(),
        }
        self.posted.push_back(buffer);
    }

    /// Holds each new completion against the model, and returns whether all have come.
    fn check_completions(&mut self) -> bool {
        while let Some(done) = self.requester.options().send_completions.poll().unwrap() {
            let done = done.ok().unwrap_or_else(|error| panic!("{error}"));
            assert_eq!(Some((done.id, done.kind)), self.model.completions.pop_front());
        }
        let own = &self.responder.queue_pair.options().receive_completions;
        while let Some(done) = self.xrc.as_ref().map_or(own, |it| &it.completions).poll().unwrap() {
            let (buffer, due) =
                (self.posted.pop_front().unwrap(), self.model.deliveries.pop_front().unwrap());
            assert_eq!(
                (done.status, done.id, done.kind, done.bytes as usize, done.immediate()),
                (Status::Success, buffer.key().into(), due.kind, due.bytes, due.immediate)
            );
            assert!(buffer.deregister().starts_with(&due.contents), "a message arrived with wrong bytes");
        }
        self.model.completions.is_empty()
    }

    fn check_memory(&self) {
        assert!(self.model.deliveries.is_empty(), "a message completed without arriving");
        assert!(contents(&self.local) == self.model.local, "the requester's memory is not the model's");
        assert!(contents(&self.remote) == self.model.remote, "the responder's memory is not the model's");
    }
}

/// A connection on random terms, between two hosts, on one, or from a queue pair to itself. Some are XRC.
fn connect(sim: &Sim, random: &mut Rng, timeout: u8) -> Vec<Stream> {
    let mtu = Mtu::from_code(random.u32(1..=5)).unwrap();
    let mut terms = Terms::with(|it| {
        (it.mtu, it.timeout, it.min_rnr_timer) = (Some(mtu), timeout, random.u8(1..8));
        it.max_reads = [1, 2, 4, 16][random.usize(..4)];
    });
    terms.psn = Psn::new(random.u32(..200).wrapping_neg());
    terms.capacities.inline_bytes = INLINE_BYTES as u32;
    terms.capacities.send_depth = [1, 5, 32, 128][random.usize(..4)];
    let end = |host: &Host| {
        host.end(Service::ReliableConnected, |it| {
            it.capacities = terms.capacities;
            it.receive_completions = host.device.create_completion_queue(REQUESTS as u32).unwrap();
        })
    };
    let shape = random.u8(..14);
    if shape >= 10 {
        let (near, far) = (&sim.hosts[0], &sim.hosts[usize::from(shape != 10)]);
        let (domain, completions) = (
            far.device.create_xrc_domain().unwrap(),
            far.device.create_completion_queue(REQUESTS as u32).unwrap(),
        );
        let srq = domain
            .create_shared_receive_queue(&far.domain, &completions, REQUESTS as u32, PIECES as u32, 0)
            .unwrap();
        let (near, (far, _target)) =
            (near.end(Service::XrcInitiator, |it| it.capacities = terms.capacities), far.target(&domain));
        near.join(&far, &terms);
        return vec![Stream {
            xrc: Some(Exposed { srq, completions, _target }),
            ..Stream::new(random, &near, &far, mtu)
        }];
    }
    let near = end(&sim.hosts[0]);
    if shape == 0 {
        near.connect_to(near.host.gid(), near.queue_pair.number(), &terms);
        return vec![Stream::new(random, &near, &near, mtu)];
    }
    let far = end(&sim.hosts[usize::from(shape != 1)]);
    near.join(&far, &terms);
    vec![Stream::new(random, &near, &far, mtu), Stream::new(random, &far, &near, mtu)]
}

/// Runs one seed, and returns the sum of both devices' counters. Unless `calm`, receives are posted
/// late and frames wander between queues.
fn run(seed: u64, conditions: Conditions, timeout: u8, calm: bool) -> Counters {
    println!("seed {seed}: {conditions:?}");
    let mut random = Rng::with_seed(seed);
    let workers = random.usize(1..=2);
    let sim = Sim::new(seed, 2, workers);
    sim.network.set_conditions(conditions);
    let mut streams: Vec<_> =
        (0..random.u8(1..=4)).flat_map(|_| connect(&sim, &mut random, timeout)).collect();
    sim.run_until(|| {
        if !calm && random.u16(..500) == 0 {
            sim.network.steer(random.usize(..2), random.usize(..workers));
        }
        let mut done = true;
        for stream in &mut streams {
            let receives = if calm { 8 } else { u8::from(random.u8(..4) == 0) };
            (0..receives).for_each(|_| stream.post_receive(&mut random));
            (0..random.u8(1..8)).for_each(|_| stream.post_request());
            done &= stream.check_completions();
        }
        done
    });
    // Late copies must change nothing.
    sim.settle();
    for stream in &mut streams {
        stream.check_completions();
        stream.check_memory();
    }
    let mut counters = sim.hosts[0].device.counters();
    counters += sim.hosts[1].device.counters();
    counters
}

#[test]
fn on_a_perfect_network_nothing_is_sent_twice_or_waits_for_a_timer() {
    for seed in seeds(30) {
        let counters = run(seed, Conditions { backpressure: 0.05, ..Conditions::default() }, 14, true);
        assert_eq!((counters.retransmitted_packets, counters.early_retransmissions), (0, 0));
    }
}

#[test]
fn requests_take_effect_once_and_in_order_under_loss() {
    for (seed, loss) in seeds(40).zip([0.01, 0.05, 0.1, 0.2].into_iter().cycle()) {
        // Eight losses in a row rightly end a connection, so heavy loss gets a long timeout.
        run(
            1000 + seed,
            Conditions { loss, ..Conditions::default() },
            if loss < 0.1 { 6 } else { 20 },
            false,
        );
    }
}

#[test]
fn requests_take_effect_once_and_in_order_under_every_fault_at_once() {
    let mut total = Counters::default();
    for seed in seeds(80) {
        let mut random = Rng::with_seed(seed);
        let lateness = Nanos::micros([10, 100, 5000][random.usize(..3)]);
        let mut chance = |most: f64| [0.0, most / 10.0, most][random.usize(..3)];
        let conditions = Conditions {
            loss: chance(0.2),
            duplication: chance(0.2),
            reordering: chance(0.3),
            corruption: chance(0.05),
            backpressure: chance(0.3),
            lateness,
            ..Conditions::default()
        };
        total += run(2000 + seed, conditions, 20, false);
    }
    let Counters { duplicate_packets, kept_packets, sent_naks, sent_rnr_naks, moved_queue_pairs, .. } = total;
    let corrupted = total.drops.get(DropReason::BadIcrc);
    let met = [duplicate_packets, kept_packets, sent_naks, sent_rnr_naks, moved_queue_pairs, corrupted];
    assert!(!met.contains(&0), "the mixes miss a case: {total:?}");
}
