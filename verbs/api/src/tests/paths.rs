//! Queue pairs to one peer share a window: they fill a slow link together, and none can harm the others.

use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::Kind;

use super::congestion::{Stream, drop_tail, fairness, rates, terms};
use super::harness::*;
use super::puppet::PUPPET;
use crate::*;

const MESSAGE_BYTES: usize = 64 << 10;

/// Hosts that each have a link of 1 Gb/s in front of them, with a queue of 256 KiB that only drops.
fn throttled(hosts: u8, workers: usize) -> Sim {
    let sim = Sim::new(1, hosts, workers);
    sim.network.set_conditions(drop_tail(10, 1, 256 << 10));
    sim
}

/// Streams whose data goes to host 0, from each of the others in turn.
fn streams(sim: &Sim, count: usize, read: bool) -> Vec<Stream> {
    let stream = |index| {
        let source = 1 + index % (sim.hosts.len() - 1);
        Stream::new(sim, if read { [0, source] } else { [source, 0] }, MESSAGE_BYTES, read)
    };
    (0..count).map(stream).collect()
}

/// A queue pair of host 1 that sends to one of host 0 that does not exist.
fn stranded(sim: &Sim, source: &MemoryRegion) -> End {
    let end = sim.hosts[1].end(Service::ReliableConnected, |_| {});
    end.connect_to(sim.hosts[0].gid(), PUPPET, &terms());
    (0..8).for_each(|_| end.post(SendRequest::send(source.slice(..))));
    end
}

#[test]
fn any_number_of_queue_pairs_fill_a_slow_link_fairly() {
    for (count, workers) in [(16, 1), (256, 1), (256, 4), (64, 16)] {
        for read in [false, true] {
            let sim = throttled(2, workers);
            let rates = rates(&sim, &streams(&sim, count, read), Nanos(0), Nanos::millis(500));
            let (total, fairness) = (rates.iter().sum::<f64>(), fairness(&rates));
            println!(
                "{count} QPs, {workers} workers, read {read}: {total:.3} Gb/s of 1, Jain's index {fairness:.3}"
            );
            assert!(total >= 0.85 && fairness >= 0.85);
        }
    }
}

/// They stand for processes too, which share no window either.
#[test]
fn more_senders_than_the_queue_holds_packets_all_get_through() {
    for read in [false, true] {
        let sim = throttled(81, 1);
        let rates = rates(&sim, &streams(&sim, 80, read), Nanos::millis(300), Nanos::millis(400));
        let total: f64 = rates.iter().sum();
        println!("80 hosts, read {read}: {total:.3} Gb/s of 1, Jain's index {:.3}", fairness(&rates));
        assert!(total >= 0.85 && !rates.contains(&0.0));
    }
}

#[test]
fn a_resend_that_waits_for_the_window_uses_up_no_retries() {
    let sim = throttled(2, 1);
    let crowd = streams(&sim, 256, false);
    rates(&sim, &crowd, Nanos(0), Nanos::millis(100));
    let [a, b] = sim.connect([1, 0], &Terms::with(|it| it.retry_count = 0));
    let (_target, number) = (b.expect(8), b.queue_pair.number());
    sim.lose(0..2, move |header| header.destination == number);
    a.post(SendRequest::send(Data::Word(1)));
    // Its second resend waits for a round of the others' turns, which is twice its timeout.
    rates(&sim, &crowd, Nanos(0), Nanos::millis(220));
    assert_eq!(a.statuses(), []);
    rates(&sim, &crowd, Nanos(0), Nanos::millis(200));
    assert_eq!(a.statuses(), [Status::Success]);
}

#[test]
fn dead_connections_fail_in_time_and_leave_the_link_to_their_neighbour() {
    for count in [1, 200] {
        let sim = throttled(2, 1);
        let (healthy, source) = (streams(&sim, 1, false), sim.hosts[1].register(vec![0; MESSAGE_BYTES]));
        rates(&sim, &healthy, Nanos(0), Nanos::millis(50));
        let dead: Vec<_> = (0..count).map(|_| stranded(&sim, &source)).collect();
        let rate = rates(&sim, &healthy, Nanos(0), Nanos::millis(1500))[0];
        println!("beside {count} dead: {rate:.3} Gb/s of 1");
        assert!(rate >= if count == 1 { 0.9 } else { 0.6 });
        assert!(dead.iter().all(|end| end.statuses().first() == Some(&Status::RetryExceeded)));
    }
}

#[test]
fn thousands_of_connections_to_a_dead_host_fail_within_seconds_and_each_after_its_own_attempts() {
    let sim = Sim::new(1, 2, 1);
    let source = sim.hosts[1].register(vec![0; 8]);
    let dead: Vec<_> = (0..2000).map(|_| stranded(&sim, &source)).collect();
    sim.run_for(Nanos::millis(1500));
    for end in dead {
        assert_eq!(end.statuses().first(), Some(&Status::RetryExceeded));
        assert!(end.queue_pair.counters().retransmitted_packets >= 7);
    }
}

#[test]
fn a_neighbour_that_finds_no_receive_or_reads_slowly_leaves_the_link_to_the_others() {
    for read in [false, true] {
        let sim = throttled(2, 1);
        let mut both = streams(&sim, 2, read);
        let [near, far] = &both[1].ends;
        let source = near.host.register(vec![0; MESSAGE_BYTES]);
        let limit = Attributes { rate_limit_kbps: read.then_some(10_000), ..Attributes::default() };
        far.queue_pair.modify(&Attributes { min_rnr_timer: Some(1), ..limit }).unwrap();
        if !read {
            near.post(SendRequest::send(source.slice(..)));
        }
        both.reverse();
        let rate = rates(&sim, &both, Nanos(0), Nanos::millis(500))[1];
        println!("beside a stalled one, read {read}: {rate:.3} Gb/s of 1");
        assert!(rate >= 0.85);
    }
}

#[test]
fn a_long_round_trip_is_learned_once_for_all_queue_pairs() {
    for millis in [11, 13, 17, 25, 100] {
        let sim = Sim::new(1, 2, 1);
        sim.network.set_conditions(Conditions { delay: Nanos::millis(millis), ..Conditions::default() });
        let target = sim.hosts[1].register(vec![0; 8]);
        let connect = || sim.connect([0, 1], &Terms::with(|it| it.timeout = 18));
        let resends = |[end, _]: &[End; 2]| {
            end.post(SendRequest::write(Data::Word(1), target.remote(0)));
            sim.settle();
            assert_eq!(end.statuses(), [Status::Success]);
            end.queue_pair.counters().retransmitted_packets
        };
        let first = connect();
        (0..30).for_each(|_| assert_ne!(resends(&first), 0));
        assert_eq!(resends(&connect()), 0, "{millis} ms each way");
    }
}

#[test]
fn a_responder_gets_no_more_read_requests_at_once_than_were_posted() {
    for posted in [1, 2, 5] {
        let (sim, a, b) = Sim::connected(&Terms::default());
        let (local, remote) = (a.host.register(vec![0; 1 << 20]), b.host.register(pattern(1, 1 << 20)));
        (0..posted).for_each(|_| a.post(SendRequest::read(local.slice(..), remote.remote(0))));
        sim.settle();
        assert!(contents(&local) == contents(&remote));

        let outstanding = sim.network.take_log().into_iter().scan(0, |outstanding, frame| {
            let opcode = header(&frame).opcode;
            *outstanding += u8::from(opcode.kind == Kind::Read);
            *outstanding -= u8::from(opcode.kind == Kind::ReadResponse && opcode.position.ends());
            Some(*outstanding)
        });
        assert_eq!(outstanding.max(), Some(posted));
    }
}
