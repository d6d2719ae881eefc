//! Once a region or a queue pair is gone, its memory is left alone, however busy the workers were.

use xroce::*;
use xroce_lab::{Wire, eventually, require};

use crate::support::*;

const BYTES: usize = 1 << 20;

/// Starts far more WRITEs than finish before the caller goes on, and waits for the first to land.
fn flood(from: &QueuePair, source: &MemoryRegion, target: &MemoryRegion) {
    let mut batch = from.send_batch();
    (0..128).for_each(|_| batch.push(SendRequest::write(source.slice(..), target.remote(0))).unwrap());
    drop(batch);
    eventually("the first byte", || {
        let mut first = [0];
        target.read_at(0, &mut first);
        first != [0]
    });
}

fn tear_down_under_traffic(pair: &Pair) {
    let source = pair.register(0, vec![1; BYTES]);
    for round in 0..3 {
        let (queues, workers) = (pair.queues(), [0, round % pair.device(1).path_report().workers]);
        let ([a, _b], target) = (pair.connect(&queues, workers), pair.register(1, vec![0; BYTES]));
        flood(&a, &source, &target);
        let (stale, mut buffer) = (target.remote(0), target.deregister());
        buffer.fill(0);
        // If the flood ended first, this is the request that fails.
        let _full = a.post_send(SendRequest::write(Data::Word(1), stale));
        assert_eq!(next(&queues[0]).status, Status::RemoteAccess);
        assert!(std::hint::black_box(buffer) == vec![0; BYTES]);

        let queues = pair.queues();
        let ([a, b], target) = (pair.connect(&queues, workers), pair.register(1, vec![0; BYTES]));
        flood(&a, &source, &target);
        let strays = || pair.device(1).counters().drops.get(DropReason::UnknownQueuePair);
        let before = strays();
        drop(b);
        target.write_at(0, &vec![0; BYTES]);
        let _full = a.post_send(SendRequest::write(Data::Word(1), target.remote(0)));
        eventually("packets for the dead queue pair", || strays() > before);
        drop(a);
        assert!(contents(&target) == vec![0; BYTES]);
    }
}

#[test]
fn memory_is_left_alone_on_the_memory_link() {
    tear_down_under_traffic(&Pair::in_memory([&inline(1), &inline(2)]));
    tear_down_under_traffic(&Pair::in_memory([&inline(1), &pinned(1)]));
}

#[test]
fn memory_is_left_alone_over_af_xdp() {
    require!();
    tear_down_under_traffic(&Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&inline(1), &inline(2)]));
}

#[test]
fn a_receiver_that_leaves_at_once_still_acknowledges() {
    let pair = Pair::in_memory([&inline(1), &inline(1)]);
    for _ in 0..20 {
        let queues = pair.queues();
        let [a, b] = pair.connect(&queues, [0, 0]);
        // An end that has just spoken holds its ACK back for its next request.
        for (from, to, side) in [(&b, &a, 0), (&a, &b, 1)] {
            to.post_receive(0, &[]).unwrap();
            let send = SendRequest::send(&[]);
            from.post_send(if side == 1 { send.signaled() } else { send }).unwrap();
            succeed(&queues[side]);
        }
        drop(b);
        assert_eq!(succeed(&queues[0]).kind, CompletionKind::Send);
    }
}
