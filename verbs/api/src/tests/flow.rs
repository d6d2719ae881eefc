//! How much is in flight, and which worker handles it.

use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Header, Kind};

use super::harness::*;
use super::puppet::*;
use crate::*;

#[test]
fn no_ring_is_overrun_while_its_worker_stands_still() {
    for (verb, connections) in [(0, 1), (0, 100), (1, 1), (1, 100)] {
        let sim = Sim::new(1, 2, 1);
        let bytes = (4 << 20) / connections;
        let [local, remote] = [0, 1].map(|host| sim.hosts[host].register(vec![0; bytes]));
        let terms = Terms::with(|it| it.mtu = Some(Mtu::Bytes256));
        let ends: Vec<_> = (0..connections).map(|_| sim.connect([0, 1], &terms)).collect();
        for [end, _] in &ends {
            end.post([SendRequest::write, SendRequest::read][verb](local.slice(..), remote.remote(0)));
        }
        for round in 0..40 {
            sim.run_for(Nanos::micros(20));
            // One side runs alone, as if the other had lost its core.
            for _ in 0..100 {
                sim.hosts[round % 2].device.engine().step_at(sim.now());
                sim.network.advance_to(sim.now() + Nanos::micros(1));
            }
        }
        sim.settle();
        assert!(ends.iter().all(|[end, _]| end.statuses() == [Status::Success]));
        for counters in sim.hosts.iter().map(|host| host.device.counters()) {
            assert_eq!(
                (counters.drops.get(DropReason::ReceiveRingFull), counters.retransmitted_packets),
                (0, 0)
            );
        }
    }
}

#[test]
fn a_long_read_is_split_and_no_more_than_max_reads_are_outstanding() {
    for max_reads in [1, 2, 4] {
        let (sim, a, b) = Sim::connected(&Terms::with(|it| it.max_reads = max_reads));
        let (local, remote) = (a.host.register(vec![0; 1 << 20]), b.host.register(pattern(1, 1 << 20)));
        a.post(SendRequest::read(local.slice(..), remote.remote(0)));
        (0..20).for_each(|_| a.post(SendRequest::read(local.slice(..8), remote.remote(0))));
        sim.settle();
        assert!(contents(&local) == contents(&remote));

        let (mut outstanding, mut most) = (0, 0);
        for Header { opcode, message_bytes, .. } in sim.network.take_log().iter().map(header) {
            assert!(message_bytes <= 256 << 10);
            outstanding += u8::from(opcode.kind == Kind::Read);
            outstanding -= u8::from(opcode.kind == Kind::ReadResponse && opcode.position.ends());
            most = most.max(outstanding);
        }
        assert_eq!(most, max_reads);
    }
}

#[test]
fn one_ack_covers_many_requests() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let target = b.host.register(vec![0; 8]);
    (0..100).for_each(|value| a.post(SendRequest::write(Data::Word(value), target.remote(0))));
    sim.settle();
    assert_eq!((a.statuses(), word(&target, 0)), (vec![Status::Success; 100], 99));
    assert!(b.queue_pair.counters().sent_packets <= 10);
}

#[test]
fn a_read_behind_an_unsignalled_write_waits_for_no_timer() {
    let (sim, a, b) = Sim::connected(&Terms::with(|it| it.max_reads = 1));
    let (local, remote) = (a.host.register(vec![0; 1 << 16]), b.host.register(vec![0; 1 << 16]));
    a.queue_pair.post_send(SendRequest::write(Data::Word(5), remote.remote(0))).unwrap();
    a.post(SendRequest::read(local.slice(..), remote.remote(0)));
    sim.run_for(Nanos::micros(200));
    assert_eq!((a.statuses(), word(&local, 0)), (vec![Status::Success], 5));
    assert_eq!(a.queue_pair.counters().retransmitted_packets, 0);
}

#[test]
fn replies_slow_down_for_a_requester_that_they_overran() {
    let (sim, end) = facing_puppet(&Terms::default());
    let region = end.host.register(vec![0; 2 << 20]);
    let read_from = |packet: u32| {
        let (remote, message_bytes) = (region.remote(1024 * packet as usize), (2 << 20) - 1024 * packet);
        sim.puppet_sends(&Header { remote, message_bytes, ..header_for(&end, 0x0c, packet) }, &[]);
    };
    read_from(0);
    sim.run_for(Nanos::millis(1));
    assert_eq!(sim.sent_by(1).len(), 2048);

    // It took 100 packets in that millisecond.
    read_from(100);
    sim.run_for(Nanos::millis(5));
    let paced = sim.sent_by(1).len();
    assert!((400..1000).contains(&paced), "{paced}");
    sim.settle();
    assert_eq!(paced + sim.sent_by(1).len(), 1948);
}

#[test]
fn short_reads_are_not_slowed_by_a_stall_that_looked_like_an_overrun() {
    let (sim, end) = facing_puppet(&Terms::with(|it| it.mtu = Some(Mtu::Bytes4096)));
    let region = end.host.register(vec![0; 2 << 20]);
    let read = |first: u32, packets: u32| {
        let (remote, message_bytes, start) = (region.remote(0), 4096 * packets, sim.now());
        sim.puppet_sends(&Header { remote, message_bytes, ..header_for(&end, 0x0c, first) }, &[]);
        sim.settle();
        (sim.now() - start).0
    };
    read(0, 512);
    sim.run_for(Nanos::millis(30));
    read(100, 412);
    let nanos: u64 = (0..100).map(|index| read(512 + 16 * index, 16)).sum();
    let gbps = 100.0 * 8.0 * 65536.0 / nanos as f64;
    assert!(gbps > 20.0, "{gbps} Gb/s");
}

#[test]
fn peers_that_never_answer_do_not_hold_up_one_that_does() {
    let sim = Sim::new(1, 2, 1);
    let source = sim.hosts[0].register(vec![0; 1 << 16]);
    let stranded = |_| {
        let end = sim.hosts[0].end(Service::ReliableConnected, |_| {});
        end.connect_to(sim.hosts[1].gid(), PUPPET, &Terms::with(|it| it.timeout = 0));
        end.post(SendRequest::send(source.slice(..)));
        end
    };
    let _stranded: Vec<_> = (0..600).map(stranded).collect();
    let [a, b] = sim.connect([0, 1], &Terms::default());
    let _target = b.expect(1 << 16);
    a.post(SendRequest::send(source.slice(..)));
    sim.run_for(Nanos::millis(5000));
    assert_eq!(a.statuses(), [Status::Success]);
}

#[test]
fn a_queue_pair_follows_its_packets_with_nothing_lost_or_reordered() {
    let sim = Sim::new(1, 2, 2);
    sim.network.set_conditions(Conditions { delay: Nanos::micros(1), ..Conditions::default() });
    let [a, b] = sim.connect([0, 1], &Terms::default());
    let source = a.host.register(pattern(1, 2 << 20));
    for worker in [1, 0, 1] {
        let target = b.expect(2 << 20);
        sim.network.steer(1, worker);
        a.post(SendRequest::send(source.slice(..)));
        sim.settle();
        assert_eq!((b.queue_pair.worker(), b.statuses()), (worker, vec![Status::Success]));
        assert!(contents(&target) == contents(&source));
    }
    let counters = b.host.device.counters();
    assert_eq!((counters.moved_queue_pairs, counters.kept_packets, counters.drops.total()), (3, 0, 0));
}

#[test]
fn a_queue_pair_may_be_destroyed_at_any_point_of_a_move() {
    let sim = Sim::new(1, 2, 2);
    let [source, target] = [0, 1].map(|host| sim.hosts[host].register(vec![0; 1 << 20]));
    let start = || {
        let [a, b] = sim.connect([0, 1], &Terms::default());
        sim.network.steer(1, 1 - b.queue_pair.worker());
        a.post(SendRequest::write(source.slice(..), target.remote(0)));
        (a, b)
    };
    for micros in 1..60 {
        let _ends = start();
        sim.run_for(Nanos::micros(micros));
    }
    sim.settle();
    let (a, b) = start();
    let home = b.queue_pair.worker();
    sim.settle();
    assert_eq!((a.statuses(), b.queue_pair.worker()), (vec![Status::Success], 1 - home));
}
