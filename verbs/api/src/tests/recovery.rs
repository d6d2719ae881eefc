//! Chosen packets are lost, and the connection recovers or gives up as IBA 9.7 says.

use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Header, Kind, Nak, Syndrome};

use super::harness::*;
use super::puppet::*;
use crate::*;

const ALWAYS: std::ops::Range<usize> = 0..usize::MAX;

#[test]
fn a_lost_packet_is_resent_across_the_psn_wrap() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (source, target) = (a.host.register(pattern(1, 8192)), b.host.register(vec![0; 8192]));
    sim.lose(3..4, |header| header.opcode.kind == Kind::Write);
    a.post(SendRequest::write(source.slice(..), target.remote(0)));
    sim.settle();

    assert_eq!(a.statuses(), [Status::Success]);
    assert_eq!(contents(&target), contents(&source));
    let (_, nak) = sim.sent_by(1)[0];
    assert_eq!((nak.aeth.syndrome, nak.psn), (Syndrome::Nak(Nak::Sequence), Psn::new(0)));
    assert_eq!(a.queue_pair.counters().retransmitted_packets, 1);
}

#[test]
fn a_lost_last_packet_costs_one_silence() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (source, target) = (a.host.register(pattern(1, 4096)), b.host.register(vec![0; 4096]));
    sim.lose(3..4, |header| header.opcode.kind == Kind::Write);
    a.post(SendRequest::write(source.slice(..), target.remote(0)));
    sim.run_for(Nanos::millis(21));
    assert_eq!((a.statuses(), contents(&target)), (vec![Status::Success], contents(&source)));
}

#[test]
fn a_request_that_may_wait_for_the_window_has_the_one_before_acknowledged() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (local, remote) = (a.host.register(vec![0; 8]), b.host.register(vec![0; 8]));
    for waiting in [
        SendRequest::read(local.slice(..), remote.remote(0)),
        SendRequest::fetch_add(local.slice(..), remote.remote(0), 1),
        SendRequest::atomic_write(1, remote.remote(0)),
    ] {
        a.queue_pair.post_send(SendRequest::write(Data::Word(1), remote.remote(0))).unwrap();
        a.post(waiting);
        sim.settle();
        assert!(sim.sent_by(0)[0].1.ack_request);
    }
}

#[test]
fn a_bad_local_key_fails_even_while_the_link_is_down() {
    let (sim, a, _b) = Sim::connected(&Terms::default());
    a.host.device.engine().set_link_up(false);
    a.post(SendRequest::send(Slice { address: 0, length: 8, key: 1 }));
    sim.run_for(Nanos::micros(10));
    assert_eq!(a.statuses(), [Status::LocalProtection]);
}

#[test]
fn a_lost_atomic_reply_adds_once() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (results, counter) = (a.host.register(vec![0; 16]), b.host.register(40u64.to_ne_bytes().into()));
    sim.lose(0..3, |header| header.opcode.kind == Kind::AtomicAcknowledge);
    a.post(SendRequest::fetch_add(results.slice(..8), counter.remote(0), 2));
    a.post(SendRequest::compare_swap(results.slice(8..), counter.remote(0), 42, 7));
    sim.settle();

    assert_eq!(a.statuses(), [Status::Success; 2]);
    assert_eq!([word(&results, 0), word(&results, 8), word(&counter, 0)], [40, 42, 7]);
    assert!(b.host.device.counters().duplicate_packets >= 2);
}

#[test]
fn a_later_ack_does_not_complete_an_unanswered_read() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (local, remote) = (a.host.register(vec![0; 64]), b.host.register(pattern(1, 128)));
    sim.lose(ALWAYS, |header| header.opcode.kind == Kind::ReadResponse);
    a.post(SendRequest::write(Data::Word(1), remote.remote(64)).id(1));
    a.post(SendRequest::read(local.slice(..), remote.remote(0)).id(2));
    a.post(SendRequest::write(Data::Word(2), remote.remote(72)).id(3));
    sim.run_for(Nanos::millis(5));

    let completed = || a.completions().into_iter().map(|it| it.ok().unwrap().id).collect::<Vec<_>>();
    let last_write = Psn::new(0xff_ffff);
    assert!(sim.sent_by(1).iter().any(|(_, it)| it.opcode.kind == Kind::Acknowledge && it.psn == last_write));
    assert_eq!(completed(), [1]);

    sim.lose(0..0, |_| true);
    sim.settle();
    assert_eq!(completed(), [2, 3]);
    assert_eq!(contents(&local), pattern(1, 64));
}

#[test]
fn a_read_asks_again_for_only_a_lost_middle_reply() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (local, remote) = (a.host.register(vec![0; 6000]), b.host.register(pattern(1, 6000)));
    sim.lose(2..3, |header| header.opcode.kind == Kind::ReadResponse);
    a.post(SendRequest::read(local.slice(..), remote.remote(0)));
    sim.settle();

    assert_eq!(a.statuses(), [Status::Success]);
    assert_eq!(contents(&local), contents(&remote));
    let requests: Vec<_> =
        sim.sent_by(0).iter().map(|(_, it)| (it.psn.get(), it.remote, it.message_bytes)).collect();
    assert_eq!(requests, [(0xff_fffd, remote.remote(0), 6000), (0xff_ffff, remote.remote(2048), 1024)]);
}

#[test]
fn responses_behind_a_gap_stay_out_of_sight_and_its_successors_are_asked_for_in_order() {
    let (sim, end) = facing_puppet(&Terms::default());
    let (local, remote) = (end.host.register(vec![0; 6 << 10]), Remote { address: 0, key: 1 });
    end.post(SendRequest::read(local.slice(..5 << 10), remote));
    end.post(SendRequest::read(local.slice(5 << 10..), remote));
    end.post(SendRequest::write(Data::Word(1), remote).fenced());
    let answer = |packets: &[u32]| {
        for &packet in packets {
            sim.puppet_sends(&header_for(&end, 0x10, packet), &[packet as u8 + 1; 1024]);
        }
        sim.run_for(Nanos::micros(20));
        let requests = sim.sent_by(1).into_iter().map(|(_, it)| (it.remote.address >> 10, it.message_bytes));
        let placed = contents(&local).iter().filter(|&&byte| byte != 0).count() >> 10;
        (requests.collect::<Vec<_>>(), placed, end.statuses().len())
    };
    assert_eq!(answer(&[]), (vec![(0, 5120), (0, 1024)], 0, 0));
    assert_eq!(answer(&[0, 2, 5]), (vec![(1, 1024)], 1, 0));
    assert_eq!(answer(&[1]), (vec![(3, 2048)], 3, 0));
    assert_eq!(answer(&[3]), (vec![], 4, 0));
    assert_eq!(answer(&[4]), (vec![(0, 8)], 6, 2));
    assert!(contents(&local).chunks(1024).zip(1..).all(|(packet, fill)| packet == [fill; 1024]));
}

#[test]
fn what_a_responder_that_goes_back_has_dropped_is_asked_for_again() {
    let start = || {
        let (sim, end) = facing_puppet(&Terms::default());
        let local = end.host.register(vec![0; 8]);
        (0..5).for_each(|_| end.post(SendRequest::read(local.slice(..), Remote { address: 0, key: 1 })));
        sim.run_for(Nanos::micros(20));
        assert_eq!(sim.sent_by(1).len(), 5);
        (sim, end, local)
    };
    let requests_after = |sim: &Sim, end: &End, packet: u32, is_nak: bool| {
        match is_nak {
            true => sim.puppet_sends(&acknowledgement(end, packet, Syndrome::Nak(Nak::Sequence)), &[]),
            false => sim.puppet_sends(&header_for(end, 0x10, packet), &[1; 8]),
        }
        sim.run_for(Nanos::micros(20));
        let number = |psn: Psn| Psn::new(psn.get().wrapping_sub(Terms::default().psn.get())).get();
        sim.sent_by(1).iter().map(|(_, it)| number(it.psn)).collect::<Vec<_>>()
    };
    // It dropped the replies that were queued when the first was asked for again.
    let (sim, end, _local) = start();
    assert_eq!(requests_after(&sim, &end, 1, false), [0]);
    assert_eq!(requests_after(&sim, &end, 0, false), [2, 3, 4]);

    // It dropped the requests behind a lost one.
    let (sim, end, _local) = start();
    assert_eq!(requests_after(&sim, &end, 0, true), [0]);
    assert_eq!(requests_after(&sim, &end, 0, false), [0; 0]);
    assert_eq!(requests_after(&sim, &end, 1, true), [1]);
    assert_eq!(requests_after(&sim, &end, 1, false), [2, 3, 4]);
}

#[test]
fn a_requester_that_goes_back_gets_every_reply_again_in_order() {
    for from in [3, 19, 40] {
        let (sim, end) = facing_puppet(&Terms::default());
        let region = end.host.register(vec![0; 64 << 10]);
        let read_from = |from: u32| {
            for first in (from / 8..16).map(|read| (8 * read).max(from)) {
                let (remote, message_bytes) =
                    (region.remote(1024 * (first as usize % 8)), 1024 * (8 - first % 8));
                sim.puppet_sends(&Header { remote, message_bytes, ..header_for(&end, 0x0c, first) }, &[]);
            }
        };
        read_from(0);
        sim.run_until(|| end.queue_pair.counters().sent_packets > from.into());
        assert!(sim.sent_by(1).len() < 128);
        read_from(from);
        sim.settle();
        let sent: Vec<_> = sim.sent_by(1).iter().map(|(_, it)| it.psn).collect();
        assert_eq!(sent, (from..128).map(|packet| header_for(&end, 0, packet).psn).collect::<Vec<_>>());
    }
}

#[test]
fn a_repeated_read_does_not_wait_behind_more_than_a_window() {
    let (sim, end) = facing_puppet(&Terms::default());
    let region = end.host.register(vec![0; 1 << 20]);
    let read = |first, message_bytes| {
        sim.puppet_sends(
            &Header { remote: region.remote(0), message_bytes, ..header_for(&end, 0x0c, first) },
            &[],
        );
    };
    read(0, 8);
    read(1, 1 << 20);
    sim.run_until(|| !sim.sent_by(1).is_empty());
    read(0, 8);
    sim.settle();
    assert_eq!(sim.sent_by(1).iter().map(|(_, it)| it.psn).collect::<Vec<_>>(), [Terms::default().psn]);
}

#[test]
fn rnr_retries_wait_out_their_timer() {
    for (code, wait) in [(12, Nanos::micros(640)), (26, Nanos::micros(81_920))] {
        let (sim, a, b) = Sim::connected(&Terms::with(|it| it.min_rnr_timer = code));
        let target = b.host.register(vec![0; 8]);
        a.post(SendRequest::send(Data::Word(9)));
        sim.run_until(|| a.host.device.counters().received_rnr_naks == 20);
        b.queue_pair.post_receive(0, &[target.slice(..)]).unwrap();
        sim.settle();

        assert_eq!((a.statuses(), b.statuses()), (vec![Status::Success], vec![Status::Success]));
        assert_eq!(word(&target, 0), 9);
        let attempts = sim.sent_by(0);
        assert_eq!(attempts.len(), 21);
        for pair in attempts.windows(2) {
            assert!((wait..Nanos(wait.0 + 50_000)).contains(&(pair[1].0 - pair[0].0)), "{pair:?}");
        }
    }
}

#[test]
fn rnr_retries_run_out() {
    for retries in [0, 3] {
        let (sim, a, _b) = Sim::connected(&Terms::with(|it| it.rnr_retry = retries));
        a.post(SendRequest::send(Data::Word(1)));
        a.post(SendRequest::send(Data::Word(2)));
        sim.settle();

        assert_eq!(a.statuses(), [Status::RnrRetryExceeded, Status::Flushed]);
        assert_eq!(a.host.device.counters().received_rnr_naks, u64::from(retries) + 1);
        assert_eq!(a.queue_pair.state(), State::Error);
    }
}

#[test]
fn retries_run_out_after_their_timeouts_and_no_sooner() {
    for retries in [0, 7] {
        let (sim, a, _b) = Sim::connected(&Terms::with(|it| it.retry_count = retries));
        sim.network.set_conditions(Conditions { loss: 1.0, ..Conditions::default() });
        a.post(SendRequest::send(Data::Word(1)));
        a.post(SendRequest::send(Data::Word(2)));
        sim.run_for(Nanos((4096 << 14) * (u64::from(retries) + 1) - 10_000));
        assert_eq!(a.statuses(), []);

        sim.run_for(Nanos::micros(20));
        assert_eq!(a.statuses(), [Status::RetryExceeded, Status::Flushed]);
        assert_eq!(a.host.device.counters().timeouts, u64::from(retries) + 1);
    }
}

#[test]
fn the_shortest_timeouts_outlast_a_peer_that_naps_and_still_end() {
    for (timeout, retry_count) in [(1, 0), (1, 7), (7, 7), (13, 0)] {
        let (sim, a, b) =
            Sim::connected(&Terms::with(|it| (it.timeout, it.retry_count) = (timeout, retry_count)));
        let target = b.host.register(vec![0; 8]);
        a.post(SendRequest::write(Data::Word(1), target.remote(0)));
        for _ in 0..600 {
            a.host.device.engine().step_at(sim.now());
            sim.network.advance_to(sim.now() + Nanos::micros(100));
        }
        sim.settle();
        assert_eq!((a.statuses(), a.queue_pair.attributes().timeout), (vec![Status::Success], Some(timeout)));

        sim.lose(ALWAYS, |_| true);
        a.post(SendRequest::write(Data::Word(2), target.remote(0)));
        sim.run_for(Nanos::millis(68).times(u64::from(retry_count) + 1));
        assert_eq!(a.statuses(), [Status::RetryExceeded]);
    }
}

#[test]
fn a_timeout_of_zero_never_gives_up() {
    let (sim, a, b) = Sim::connected(&Terms::with(|it| (it.timeout, it.retry_count) = (0, 0)));
    let target = b.host.register(vec![0; 8]);
    sim.lose(0..40, |_| true);
    a.post(SendRequest::write(Data::Word(1), target.remote(0)));
    sim.settle();
    assert_eq!((a.statuses(), word(&target, 0)), (vec![Status::Success], 1));
}

#[test]
fn a_lost_ack_does_not_deliver_a_send_twice() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let target = b.host.register(vec![0; 8]);
    (0..2).for_each(|id| b.queue_pair.post_receive(id, &[target.slice(..)]).unwrap());
    sim.lose(0..2, |header| header.opcode.kind == Kind::Acknowledge);
    a.post(SendRequest::send(Data::Word(1)));
    sim.settle();

    assert_eq!((a.statuses(), b.statuses()), (vec![Status::Success], vec![Status::Success]));
    assert_eq!(b.host.drops(DropReason::NoReceive), 0);
    assert_eq!(b.host.device.counters().duplicate_packets, 2);
}
