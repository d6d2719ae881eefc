//! The states of a queue pair, and reading its attributes back.

use xroce_datapath::port::sim::{Conditions, Verdict};
use xroce_datapath::time::Nanos;

use super::harness::*;
use crate::*;

fn drain(end: &End) {
    let drain = Attributes { notify_drained: Some(true), ..Attributes::to(State::SendQueueDrained) };
    end.queue_pair.modify(&drain).unwrap();
}

#[test]
fn the_error_state_flushes_everything_in_order_and_whatever_is_posted_later() {
    let (sim, a, _b) = Sim::connected(&Terms::default());
    let post = |id| {
        a.queue_pair.post_send(SendRequest::send(Data::Word(0)).id(id)).unwrap();
        a.queue_pair.post_receive(10 + id, &[]).unwrap();
        sim.run_for(Nanos::micros(50));
    };
    (0..2).for_each(post);
    a.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
    post(2);
    let flushed: Vec<_> = a.completions().iter().map(|it| (it.id, it.status)).collect();
    assert_eq!(flushed, [0, 1, 10, 11, 2, 12].map(|id| (id, Status::Flushed)));
    sim.settle();
}

#[test]
fn a_reset_forgets_requests_and_half_messages_and_allows_a_new_connection() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (old, _old_target) = (a.host.register(vec![1; 20_000]), b.expect(20_000));
    sim.lose(2..3, |_| true);
    a.post(SendRequest::send(old.slice(..)));
    sim.run_for(Nanos::micros(8));
    [&a, &b].iter().for_each(|end| end.queue_pair.modify(&Attributes::to(State::Reset)).unwrap());
    sim.settle();
    assert!(
        a.queue_pair.post_send(SendRequest::send(&[])).is_err() && a.queue_pair.post_receive(0, &[]).is_err()
    );

    // The same PSNs again, with a gap, so that packets kept from the old connection would show.
    a.join(&b, &Terms::default());
    let (new, target) = (a.host.register(vec![2; 20_000]), b.expect(20_000));
    sim.lose(2..6, |_| true);
    a.post(SendRequest::send(new.slice(..)));
    sim.settle();
    assert_eq!((a.statuses(), b.statuses()), (vec![Status::Success], vec![Status::Success]));
    assert!(contents(&target) == contents(&new));
}

#[test]
fn packets_are_taken_from_rtr_on_and_the_first_is_announced() {
    let sim = Sim::new(1, 2, 1);
    let [a, b] = [0, 1].map(|host| sim.hosts[host].end(Service::ReliableConnected, |_| {}));
    a.connect_to(b.host.gid(), b.queue_pair.number(), &Terms::default());
    b.queue_pair.initialize().unwrap();
    let _targets = (b.expect(8), b.expect(8));
    (0..2).for_each(|_| a.post(SendRequest::send(Data::Word(1))));
    sim.run_for(Nanos::micros(50));
    assert_eq!(b.host.drops(DropReason::WrongState), 2);

    let ready = Attributes {
        address: Some(Address::new(a.host.gid())),
        mtu: Some(Mtu::Bytes1024),
        peer: Some(a.queue_pair.number()),
        receive_psn: Some(Terms::default().psn),
        max_peer_reads: Some(1),
        min_rnr_timer: Some(1),
        ..Attributes::to(State::ReadyToReceive)
    };
    b.queue_pair.modify(&ready).unwrap();
    sim.settle();
    assert_eq!((a.statuses(), b.host.events()), (vec![Status::Success; 2], vec![Event::Established]));
    assert_says(b.queue_pair.post_send(SendRequest::send(&[])).unwrap_err(), &["RTR", "RTS first"]);
}

#[test]
fn draining_finishes_what_has_begun_and_holds_the_rest() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (source, target) = (a.host.register(pattern(1, 200_000)), b.host.register(vec![0; 200_008]));
    sim.lose(50..51, |_| true);
    a.post(SendRequest::write(source.slice(..), target.remote(8)));
    a.post(SendRequest::write(Data::Word(1), target.remote(0)));
    sim.run_for(Nanos::micros(2));
    drain(&a);
    let slower = Attributes { timeout: Some(20), ..Attributes::default() };
    assert!(a.queue_pair.is_draining() && a.host.events().is_empty());
    assert_eq!(a.queue_pair.modify(&slower).unwrap_err().kind(), ErrorKind::Busy);

    sim.settle();
    assert_eq!((a.statuses(), a.host.events()), (vec![Status::Success], vec![Event::SendQueueDrained]));
    assert!(word(&target, 0) == 0 && contents(&target)[8..] == contents(&source));
    a.queue_pair.modify(&slower).unwrap();
    a.queue_pair.modify(&Attributes::to(State::ReadyToSend)).unwrap();
    sim.settle();
    assert_eq!((a.statuses(), word(&target, 0)), (vec![Status::Success], 1));
}

#[test]
fn draining_behind_unsignalled_requests_waits_for_no_timer() {
    for micros in 1..30 {
        let (sim, a, b) = Sim::connected(&Terms::default());
        // Sending stops anywhere, and packets arrive one by one, so no ACK covers more than it must.
        sim.network.set_conditions(Conditions { backpressure: 0.3, ..Conditions::default() });
        let mut frames = 0;
        sim.network.set_filter(move |_| {
            frames += 1;
            Verdict::Delay(Nanos::micros(2 * frames))
        });
        let (source, target) = (a.host.register(vec![0; 3000]), b.host.register(vec![0; 3000]));
        for bytes in [1, 3000, 1, 1, 2000].into_iter().cycle().take(128) {
            a.queue_pair.post_send(SendRequest::write(source.slice(..bytes), target.remote(0))).unwrap();
        }
        sim.run_for(Nanos::micros(micros));
        drain(&a);
        sim.run_for(Nanos::millis(2));
        assert_eq!(a.host.events(), [Event::SendQueueDrained], "after {micros} µs");
    }
}

#[test]
fn queries_return_what_was_set_and_the_next_psns() {
    let terms = Terms::with(|it| {
        (it.timeout, it.retry_count, it.rnr_retry, it.min_rnr_timer, it.max_reads) = (9, 3, 4, 5, 6)
    });
    let (sim, a, b) = Sim::connected(&terms);
    let (source, _target) = (a.host.register(vec![0; 5000]), b.expect(5000));
    a.post(SendRequest::send(source.slice(..)));
    sim.settle();

    let it = a.queue_pair.attributes();
    let numbers =
        [it.timeout, it.retry_count, it.rnr_retry, it.min_rnr_timer, it.max_reads, it.max_peer_reads];
    assert_eq!(numbers, [9, 3, 4, 5, 6, 6].map(Some));
    assert_eq!(
        (it.state, it.mtu, it.access),
        (Some(State::ReadyToSend), terms.options.mtu, Some(Access::REMOTE))
    );
    assert_eq!((it.address, it.peer), (Some(Address::new(b.host.gid())), Some(b.queue_pair.number())));
    assert_eq!([it.send_psn, b.queue_pair.attributes().receive_psn], [Some(Psn::new(2)); 2]);
    assert_eq!((a.queue_pair.counters().sent_bytes, b.queue_pair.counters().received_packets), (5000, 5));

    let (port, gids) = (a.host.device.port(), a.host.device.gids());
    assert_eq!((port.up, port.mtu), (true, Mtu::Bytes4096));
    assert_eq!([gids[0].gid.to_string(), gids[1].gid.to_string()], ["198.18.0.1"; 2]);
}
