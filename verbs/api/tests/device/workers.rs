//! Several workers on a multi-queue link, and progress without the application.

use xroce::*;
use xroce_lab::{LIMIT, Wire, eventually, require};

use crate::support::*;

const MESSAGES: usize = 100;
const MESSAGE_BYTES: usize = 20_000;

/// Two connections whose packets each arrive on the other one's worker, into one completion queue.
fn queue_pairs_trade_workers(pair: &Pair) {
    let queues = pair.queues();
    let connections = [pair.connect(&queues, [0, 1]), pair.connect(&queues, [1, 0])];
    let source = pair.register(0, pattern(1, MESSAGES * MESSAGE_BYTES));
    let targets = [(); 2].map(|()| pair.register(1, vec![0; source.len()]));
    for index in 0..MESSAGES {
        let range = index * MESSAGE_BYTES..(index + 1) * MESSAGE_BYTES;
        for ([a, b], target) in connections.iter().zip(&targets) {
            b.post_receive(index as u64, &[target.slice(range.clone())]).unwrap();
            a.post_send(SendRequest::send(source.slice(range.clone())).id(index as u64).signaled()).unwrap();
        }
    }
    for (side, queue) in queues.iter().enumerate() {
        let done: Vec<_> = (0..2 * MESSAGES).map(|_| succeed(queue)).collect();
        for ends in &connections {
            let ids = done.iter().filter(|it| it.queue_pair == ends[side].number()).map(|it| it.id);
            assert!(ids.eq(0..MESSAGES as u64));
        }
    }
    assert!(targets.iter().all(|target| contents(target) == contents(&source)));
    eventually("both moves", || pair.device(1).counters().moved_queue_pairs == 2);
    assert_eq!(connections.each_ref().map(|[_, b]| b.worker()), [0, 1]);
    let counters = pair.device(1).counters();
    assert!(counters.handed_over_packets >= 256, "{counters:?}");
    assert_eq!(
        (counters.kept_packets, counters.sent_naks, counters.drops.total()),
        (0, 0, 0),
        "{counters:?}"
    );
}

fn atomics_of_two_workers_never_collide(pair: &Pair) {
    const EACH: usize = 1000;
    let queues = pair.queues();
    let connections = [pair.connect(&queues, [0, 0]), pair.connect(&queues, [1, 1])];
    let (results, counter) = (pair.register(0, vec![0; 16 * EACH]), pair.register(1, vec![0; 8]));
    for first in (0..2 * EACH).step_by(200) {
        for index in first..first + 200 {
            let add = SendRequest::fetch_add(results.slice(8 * index..8 * index + 8), counter.remote(0), 1);
            connections[index % 2][0].post_send(add.signaled()).unwrap();
        }
        (0..200).for_each(|_| drop(succeed(&queues[0])));
    }
    let mut found: Vec<_> =
        contents(&results).as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    found.sort_unstable();
    assert!(found.into_iter().eq(0..2 * EACH as u64));
    assert_eq!(connections.each_ref().map(|[_, b]| b.worker()), [0, 1]);
}

fn two_workers_cooperate(pair: &Pair) {
    queue_pairs_trade_workers(pair);
    atomics_of_two_workers_never_collide(pair);
}

#[test]
fn two_inline_workers_share_a_multi_queue_veth() {
    require!();
    two_workers_cooperate(&Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&inline(2), &inline(2)]));
}

#[test]
fn two_pinned_workers_share_a_multi_queue_veth() {
    require!();
    two_workers_cooperate(&Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&inline(2), &pinned(2)]));
}

#[test]
fn two_workers_share_the_memory_link() {
    two_workers_cooperate(&Pair::in_memory([&inline(2), &inline(2)]));
}

#[test]
fn a_transfer_ends_while_both_applications_sleep_and_wakes_them() {
    let pair = Pair::in_memory([&inline(1), &inline(1)]);
    let channels = [0, 1].map(|side| pair.device(side).create_completion_channel().unwrap());
    let queues = [0, 1]
        .map(|side| pair.device(side).create_completion_queue_with(4, Some(&channels[side]), 7).unwrap());
    let [a, b] = pair.connect(&queues, [0, 0]);
    let (source, target) = (pair.register(0, pattern(1, 4 << 20)), pair.register(1, vec![0; 4 << 20]));
    for bytes in [source.len()].into_iter().chain(0..50) {
        queues.iter().for_each(|queue| queue.arm(false));
        b.post_receive(0, &[target.slice(..)]).unwrap();
        a.post_send(SendRequest::send(source.slice(..bytes)).signaled()).unwrap();
        assert_eq!(channels.each_ref().map(|channel| channel.next_event(Some(LIMIT))), [Some(7); 2]);
        assert_eq!(queues.each_ref().map(|queue| queue.poll().unwrap().unwrap().bytes), [bytes as u32; 2]);
    }
    assert!(contents(&target) == contents(&source));
}

#[test]
fn a_completion_queue_is_resized_while_two_workers_fill_it() {
    let pair = Pair::in_memory([&inline(2), &inline(2)]);
    let queues = pair.queues();
    let connections = [pair.connect(&queues, [0, 0]), pair.connect(&queues, [1, 1])];
    for round in 0..10 {
        for (id, [a, b]) in (0..100).flat_map(|id| connections.iter().map(move |ends| (id, ends))) {
            b.post_receive(id, &[]).unwrap();
            a.post_send(SendRequest::send(&[]).signaled()).unwrap();
            if id % 10 == 0 {
                queues[1].resize(200 + round).unwrap();
            }
        }
        let done: Vec<_> = (0..200).map(|_| (succeed(&queues[0]), succeed(&queues[1])).1).collect();
        for [_, b] in &connections {
            assert!(done.iter().filter(|it| it.queue_pair == b.number()).map(|it| it.id).eq(0..100));
        }
    }
}
