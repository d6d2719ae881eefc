//! What recovery costs: the packets resent for each one lost, and for a host that only lost its core.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use xroce_datapath::port::sim::{Conditions, Verdict};
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::Kind;

use super::congestion::drop_tail;
use super::harness::*;
use crate::*;

const DEPTH: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Write,
    Send,
    Read,
    FetchAdd,
}

const WORKS: [(Verb, usize); 9] = [
    (Verb::Write, 8),
    (Verb::Write, 16 << 10),
    (Verb::Send, 8),
    (Verb::Send, 16 << 10),
    (Verb::Read, 8),
    (Verb::Read, 1 << 10),
    (Verb::Read, 4 << 10),
    (Verb::Read, 256 << 10),
    (Verb::FetchAdd, 8),
];

/// Connections from host 0 to host 1 that keep their send queues full, at MTU 256.
struct Load {
    sim: Sim,
    work: (Verb, usize),
    connections: Vec<[End; 2]>,
    regions: [MemoryRegion; 2],
}

impl Load {
    fn new(work: (Verb, usize), queue_pairs: usize, conditions: Conditions) -> Self {
        let (sim, mut terms) = (Sim::new(1, 2, 1), Terms::with(|it| it.mtu = Some(Mtu::Bytes256)));
        sim.network.set_conditions(conditions);
        (terms.capacities.send_depth, terms.capacities.receive_depth) = (DEPTH, 4 * DEPTH);
        let connections = (0..queue_pairs).map(|_| sim.connect([0, 1], &terms)).collect();
        Self { regions: [0, 1].map(|host| sim.hosts[host].register(vec![0; work.1])), sim, work, connections }
    }

    fn top_up(&self) {
        let (local, remote) = (self.regions[0].slice(..), self.regions[1].remote(0));
        let request = match self.work.0 {
            Verb::Write => SendRequest::write(local, remote),
            Verb::Send => SendRequest::send(local),
            Verb::Read => SendRequest::read(local, remote),
            Verb::FetchAdd => SendRequest::fetch_add(local, remote, 1),
        };
        for [near, far] in &self.connections {
            assert!([near, far].iter().flat_map(|it| it.statuses()).all(|it| it == Status::Success));
            while self.work.0 == Verb::Send
                && far.queue_pair.post_receive(0, &[self.regions[1].slice(..)]).is_ok()
            {}
            while near.queue_pair.post_send(request.signaled()).is_ok() {}
        }
    }

    /// Runs only these hosts, as if the others had lost their cores.
    fn run(&self, hosts: &[usize], span: Nanos) {
        let (sim, mut quiet) = (&self.sim, 0);
        let end = sim.now() + span;
        while sim.now() < end {
            if hosts.contains(&0) && quiet == 0 {
                self.top_up();
            }
            let steps = hosts.iter().map(|&host| sim.hosts[host].device.engine().step_at(sim.now()));
            let (frames, deadline) = steps.fold((0, end), |(frames, deadline), (activity, next)| {
                (frames + activity.frames, next.min(deadline))
            });
            quiet = if frames == 0 { quiet + 1 } else { 0 };
            let soon = sim.now() + Nanos::micros(5);
            sim.network.advance_to(if quiet < 8 { soon } else { deadline.max(soon) });
        }
    }

    fn counters(&self) -> Counters {
        let mut counters = self.sim.hosts[0].device.counters();
        counters += self.sim.hosts[1].device.counters();
        counters
    }

    /// Has the network lose frames in both directions, and returns their running count.
    fn lose(&self, chance: f64) -> Arc<AtomicU64> {
        let (mut random, lost) = (Rng::with_seed(7), Arc::new(AtomicU64::new(0)));
        let count = Arc::clone(&lost);
        self.sim.network.set_filter(move |_| {
            let is_lost = random.f64() < chance;
            count.fetch_add(is_lost.into(), Ordering::Relaxed);
            if is_lost { Verdict::Drop } else { Verdict::Pass }
        });
        lost
    }
}

/// A lost READ response costs two at the least: the request for it, and itself.
#[test]
fn a_lost_packet_costs_two_resends_at_most() {
    let mut worst: f64 = 0.0;
    for (work, queue_pairs) in WORKS.into_iter().flat_map(|work| [(work, 1), (work, 8)]) {
        let costs = [(0.001, 30), (0.01, 150), (0.05, 400)].map(|(chance, enough)| {
            let load = Load::new(work, queue_pairs, drop_tail(5, 5, 4 << 20));
            let lost = load.lose(chance);
            while lost.load(Ordering::Relaxed) < enough {
                load.run(&[0, 1], Nanos::micros(200));
            }
            load.counters().retransmitted_packets as f64 / lost.load(Ordering::Relaxed) as f64
        });
        println!("{work:?} on {queue_pairs} QPs, at 0.1%, 1% and 5%: {costs:.2?}");
        worst = costs.into_iter().fold(worst, f64::max);
    }
    assert!(worst <= 2.0, "{worst}");
}

/// A loss just before makes the early timer as short as it gets.
#[test]
fn a_host_that_loses_its_core_costs_only_probes() {
    const STALLS: u64 = 12;
    for (work, queue_pairs) in WORKS.into_iter().flat_map(|work| [(work, 1), (work, 8)]) {
        let costs = [&[0][..], &[1], &[]].map(|running| {
            let load = Load::new(work, queue_pairs, drop_tail(5, 5, 4 << 20));
            load.run(&[0, 1], Nanos::micros(500));
            load.sim.lose(0..1, |header| header.opcode.kind != Kind::Acknowledge);
            load.run(&[0, 1], Nanos::millis(1));
            let before = load.counters().retransmitted_packets;
            for stall in 0..STALLS {
                load.run(running, Nanos::micros(1000 + 250 * stall));
                load.run(&[0, 1], Nanos::micros(500));
            }
            (load.counters().retransmitted_packets - before) as f64 / (STALLS * queue_pairs as u64) as f64
        });
        println!("{work:?} on {queue_pairs} QPs, a stall of responder, requester and both: {costs:.2?}");
        assert!(costs[0] <= 4.0 && costs[1] == 0.0 && costs[2] <= 0.25);
    }
}

#[test]
fn reads_are_back_at_their_rate_right_after_a_stall() {
    for (queue_pairs, millis) in [(1, 3), (1, 100), (8, 3), (8, 100)] {
        for running in [&[0][..], &[1], &[]] {
            let load = Load::new((Verb::Read, 4 << 10), queue_pairs, drop_tail(2, 2, 4 << 20));
            let received = || {
                let before = load.counters().received_bytes;
                load.run(&[0, 1], Nanos::millis(2));
                (load.counters().received_bytes - before) as f64
            };
            let (_, usual) = (received(), received());
            for _ in 0..3 {
                load.run(running, Nanos::millis(millis));
                received();
            }
            let share = received() / usual;
            assert!(share >= 0.95, "{queue_pairs} QPs, {running:?} alone for {millis} ms: {share}");
        }
    }
}

/// The responses that follow a gap are no further gaps.
#[test]
fn the_estimate_of_loss_is_near_what_was_lost() {
    for (work, micros) in WORKS.into_iter().flat_map(|work| [(work, 5), (work, 5000)]) {
        let load =
            Load::new(work, 1, Conditions { delay: Nanos::micros(micros), ..drop_tail(5, 5, 4 << 20) });
        let lost = load.lose(0.03);
        while lost.load(Ordering::Relaxed) < 100 {
            load.run(&[0, 1], Nanos::micros(200));
        }
        let counters = load.sim.hosts[0].device.counters();
        let signs = LossSigns::new(|name| counters.iter().find(|it| it.0 == name).unwrap().1);
        let share = signs.lost_packets as f64 / lost.load(Ordering::Relaxed) as f64;
        assert!((0.7..=1.0).contains(&share), "{work:?} with a delay of {micros} µs: {share}");
    }
}
