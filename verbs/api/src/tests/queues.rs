//! Shared receive queues, completion queues and channels.

use std::time::Duration;

use xroce_datapath::port::sim::Conditions;

use super::harness::*;
use crate::*;

const NOW: Option<Duration> = Some(Duration::ZERO);

/// A connection from host 0 to an end on host 1 that has these options.
fn connect(sim: &Sim, change: impl FnOnce(&mut QueuePairOptions)) -> (End, End) {
    let a = sim.hosts[0].end(Service::ReliableConnected, |_| {});
    let b = sim.hosts[1].end(Service::ReliableConnected, change);
    a.join(&b, &Terms::default());
    (a, b)
}

fn send_empty(sim: &Sim, from: &End, count: usize) {
    (0..count).for_each(|_| from.post(SendRequest::send(&[])));
    sim.settle();
}

fn ids(queue: &CompletionQueue) -> Vec<u64> {
    std::iter::from_fn(|| queue.poll().ok()?).map(|completion| completion.id).collect()
}

#[test]
fn interleaved_messages_on_several_workers_each_get_their_own_shared_receive() {
    let sim = Sim::new(1, 2, 2);
    sim.network.set_conditions(Conditions { loss: 0.05, ..Conditions::default() });
    let shared = sim.hosts[1].domain.create_shared_receive_queue(4, 1, 0).unwrap();
    let targets = [(); 4].map(|()| sim.hosts[1].register(vec![0; 100_000]));
    (0..).zip(&targets).for_each(|(id, target)| shared.post_receive(id, &[target.slice(..)]).unwrap());
    let sources = [1, 2, 3, 4].map(|seed| sim.hosts[0].register(pattern(seed, 100_000)));
    let ends = [(); 4].map(|()| connect(&sim, |it| it.shared_receives = Some(shared.clone())));
    ends.iter().zip(&sources).for_each(|((a, _), source)| a.post(SendRequest::send(source.slice(..))));
    sim.settle();
    for ((_, b), source) in ends.iter().zip(&sources) {
        assert!(contents(&targets[b.completions()[0].id as usize]) == contents(source));
    }
    assert_says(ends[0].1.queue_pair.post_receive(0, &[]).unwrap_err(), &["shared receive queue"]);
}

#[test]
fn a_shared_queue_warns_once_keeps_its_receives_when_resized_and_outlives_a_failure() {
    let sim = Sim::new(1, 2, 1);
    let host = &sim.hosts[1];
    let shared = host.domain.create_shared_receive_queue(4, 1, 77).unwrap();
    let (a, b) = connect(&sim, |it| it.shared_receives = Some(shared.clone()));
    (0..4).for_each(|id| shared.post_receive(id, &[]).unwrap());
    assert_eq!(shared.post_receive(4, &[]).unwrap_err().kind(), ErrorKind::QueueFull);
    assert!(shared.resize(3).is_err() && shared.set_limit(5).is_err());
    shared.resize(6).unwrap();
    (4..6).for_each(|id| shared.post_receive(id, &[]).unwrap());
    shared.set_limit(4).unwrap();

    send_empty(&sim, &a, 2);
    assert_eq!((host.events(), shared.limit(), shared.depth()), (vec![], 4, 6));
    send_empty(&sim, &a, 3);
    let warning = AsyncEvent { event: Event::SharedReceiveLimit, source: Source::SharedReceiveQueue(77) };
    assert_eq!((host.device.next_event(NOW), host.events(), shared.limit()), (Some(warning), vec![], 0));

    b.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
    assert_eq!(host.events(), [Event::LastReceiveReached]);
    assert_eq!(ids(&b.queue_pair.options().receive_completions), [0, 1, 2, 3, 4]);
    let (a, b) = connect(&sim, |it| it.shared_receives = Some(shared.clone()));
    send_empty(&sim, &a, 1);
    assert_eq!(b.completions()[0].id, 5);
}

#[test]
fn an_armed_queue_announces_one_entry_and_if_asked_only_a_solicited_or_failed_one() {
    let sim = Sim::new(1, 2, 1);
    let channel = sim.hosts[1].device.create_completion_channel().unwrap();
    let queue = sim.hosts[1].device.create_completion_queue_with(16, Some(&channel), 42).unwrap();
    let (a, b) = connect(&sim, |it| it.receive_completions = queue.clone());
    (0..14).for_each(|id| b.queue_pair.post_receive(id, &[]).unwrap());
    let events_after = |count| {
        send_empty(&sim, &a, count);
        std::iter::from_fn(|| channel.next_event(NOW)).collect::<Vec<_>>()
    };
    assert!(events_after(1).is_empty());
    queue.arm(false);
    assert_eq!(events_after(0), [42], "an entry that waits counts, once");
    queue.arm(false);
    assert_eq!((events_after(0), events_after(2)), (vec![], vec![42]));
    queue.arm(true);
    assert!(events_after(1).is_empty());
    a.post(SendRequest::send(&[]).solicited());
    assert_eq!(events_after(0), [42]);
    for is_polled in [true, false] {
        a.post(SendRequest::send(&[]).solicited());
        assert!(events_after(0).is_empty());
        queue.poll_each(if is_polled { 16 } else { 0 }, drop).unwrap();
        queue.arm(true);
        assert_eq!(events_after(0).is_empty(), is_polled);
        a.post(SendRequest::send(&[]).solicited());
        assert_eq!(events_after(0).len(), usize::from(is_polled));
    }
    queue.arm(false);
    assert_eq!(events_after(0), [42]);
    queue.arm(true);
    b.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
    assert_eq!(events_after(0), [42]);
}

#[test]
fn a_resized_completion_queue_keeps_its_entries_in_order() {
    let sim = Sim::new(1, 2, 1);
    let queue = sim.hosts[1].device.create_completion_queue(3).unwrap();
    let (a, b) = connect(&sim, |it| it.receive_completions = queue.clone());
    (0..8).for_each(|id| b.queue_pair.post_receive(id, &[]).unwrap());
    send_empty(&sim, &a, 3);
    assert_says(queue.resize(2).unwrap_err(), &["3 completions are waiting"]);
    queue.resize(5).unwrap();
    queue.resize(8).unwrap();
    send_empty(&sim, &a, 5);
    assert_eq!((queue.capacity(), ids(&queue)), (8, (0..8).collect()));
}

#[test]
fn an_overrun_is_announced_fails_the_queue_pair_and_spares_earlier_entries() {
    for sending in [false, true] {
        let sim = Sim::new(1, 2, 1);
        let queue = sim.hosts[1].device.create_completion_queue(2).unwrap();
        let (a, b) = connect(&sim, |it| {
            (it.send_completions, it.receive_completions) = (queue.clone(), queue.clone())
        });
        let (from, to) = if sending { (&b, &a) } else { (&a, &b) };
        for id in 0..4 {
            to.queue_pair.post_receive(id, &[]).unwrap();
            from.post(SendRequest::send(&[]).id(id));
        }
        sim.settle();
        assert_eq!(b.host.events(), [Event::CompletionOverrun, Event::QueuePairFatal]);
        assert_eq!((b.queue_pair.state(), ids(&queue)), (State::Error, vec![0, 1]));
        assert_says(queue.poll().unwrap_err(), &["overran"]);
    }
}

#[test]
fn events_go_with_their_object() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    a.post(SendRequest::write(Data::Word(1), Remote::default()));
    sim.settle();
    assert_eq!(b.queue_pair.state(), State::Error);
    drop(b);
    assert_eq!(sim.hosts[1].events(), []);
}

#[test]
fn a_batch_keeps_what_came_before_a_refusal_unless_it_is_aborted() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let target = b.host.register(vec![0; 16]);
    let mut batch = a.queue_pair.send_batch();
    batch.push(SendRequest::write(Data::Word(1), target.remote(0))).unwrap();
    batch.abort();
    let mut batch = a.queue_pair.send_batch();
    batch.push(SendRequest::write(Data::Word(2), target.remote(8))).unwrap();
    assert!(batch.push(SendRequest::read(Data::Word(0), target.remote(0))).is_err());
    drop(batch);
    sim.settle();
    assert_eq!(([word(&target, 0), word(&target, 8)], a.statuses()), ([0, 2], vec![]));
}

/// Posts empty WRITEs until the send queue refuses, signalling those that `signals` picks. Returns how many.
fn fill(sim: &Sim, end: &End, signals: impl Fn(usize) -> bool) -> usize {
    let post = |&index: &usize| {
        let request = SendRequest::write(&[], Remote::default());
        let outcome = end.queue_pair.post_send(if signals(index) { request.signaled() } else { request });
        sim.settle();
        outcome.map_err(|error| assert_eq!(error.kind(), ErrorKind::QueueFull)).is_ok()
    };
    (0..100).take_while(post).count()
}

/// An end with four send slots, whose completions go to `queue`, and its peer.
fn shallow(sim: &Sim, queue: &CompletionQueue) -> (End, End) {
    let (peer, end) = connect(sim, |it| {
        (it.send_completions, it.capacities.send_depth, it.signal_all) = (queue.clone(), 4, false)
    });
    (end, peer)
}

#[test]
fn a_send_slot_is_freed_when_its_completion_or_a_later_one_is_polled() {
    let sim = Sim::new(1, 2, 1);
    let queue = sim.hosts[1].device.create_completion_queue(4).unwrap();
    let (end, _peer) = shallow(&sim, &queue);
    assert_eq!(fill(&sim, &end, |index| index == 0 || index == 2), 4);
    queue.resize(8).unwrap();
    for freed in [1, 2, 0] {
        assert_eq!(queue.poll().unwrap().is_some(), freed != 0);
        assert_eq!(fill(&sim, &end, |_| false), freed);
    }
    // Nothing is left to flush, so only a reset helps.
    end.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
    assert_eq!((ids(&queue), fill(&sim, &end, |_| false)), (vec![], 0));
    for _ in 0..2 {
        for state in [State::Reset, State::Error] {
            end.queue_pair.modify(&Attributes::to(state)).unwrap();
        }
        assert_eq!((ids(&queue), fill(&sim, &end, |_| false)), (vec![], 4));
        assert_eq!(queue.poll().unwrap().unwrap().status, Status::Flushed);
        assert_eq!(fill(&sim, &end, |_| false), 1);
    }
}

#[test]
fn a_completion_frees_only_its_own_queue_pairs_slots_though_that_is_gone_or_another_is_reset() {
    let sim = Sim::new(1, 2, 1);
    let queue = sim.hosts[1].device.create_completion_queue(64).unwrap();
    for _ in 0..10 {
        let (end, _peer) = shallow(&sim, &queue);
        assert_eq!(fill(&sim, &end, |_| true), 4);
    }
    let [(end, _peer), (reset, _other_peer)] = [(); 2].map(|()| shallow(&sim, &queue));
    assert_eq!([&end, &reset].map(|it| fill(&sim, it, |_| true)), [4, 4]);
    reset.queue_pair.modify(&Attributes::to(State::Reset)).unwrap();
    assert_eq!((queue.poll_each(40, drop).unwrap(), fill(&sim, &end, |_| true)), (40, 0));
    assert_eq!((queue.poll_each(40, drop).unwrap(), fill(&sim, &end, |_| true)), (4, 4));
}

#[test]
fn a_moderated_notice_goes_with_its_queue() {
    let sim = Sim::new(1, 2, 1);
    let (host, channel) = (&sim.hosts[0], sim.hosts[0].device.create_completion_channel().unwrap());
    let holding_a_notice = |tag, millis| {
        let queue = host.device.create_completion_queue_with(8, Some(&channel), tag).unwrap();
        queue.moderate(8, Duration::from_millis(millis)).unwrap();
        queue.arm(false);
        let end = host.end(Service::ReliableConnected, |it| it.send_completions = queue);
        let peer = sim.hosts[1].end(Service::ReliableConnected, |_| {});
        end.join(&peer, &Terms::default());
        end.post(SendRequest::write(&[], Remote::default()));
        sim.settle();
        end
    };
    drop(holding_a_notice(1, 100));
    let _kept = holding_a_notice(2, 150);
    assert_eq!([Some(xroce_lab::LIMIT), NOW].map(|timeout| channel.next_event(timeout)), [Some(2), None]);
}
