//! What an adapter would meet on the wire, by the [strict peer](StrictPeer).

use xroce_datapath::wire::{Header, Kind};

use super::harness::*;
use super::strict::{MTU, StrictPeer, Tally};
use crate::*;

/// Loses each of these requests once, or as often as it is listed.
fn losing(counts: &[usize]) -> impl FnMut(&Header, usize) -> bool + use<> {
    let mut left = counts.to_vec();
    move |header, count| {
        let found = left.iter().position(|&it| it == count && !header.opcode.is_response());
        found.map(|at| left.remove(at)).is_some()
    }
}

/// The peer writes 200 packets.
fn tally_of_write(loses: impl FnMut(&Header, usize) -> bool + 'static) -> Tally {
    let mut peer = StrictPeer::new(&Terms::default(), loses);
    let (bytes, target) = (pattern(1, 200 * MTU), peer.end.host.register(vec![0; 200 * MTU]));
    peer.post(Kind::Write, target.remote(0), &bytes);
    peer.finish(0);
    assert_eq!(contents(&target), bytes);
    peer.tally
}

#[test]
fn one_loss_rewinds_the_peer_once() {
    for lost in [&[0][..], &[50], &[198], &[50, 51, 52, 53], &[50, 52, 54]] {
        assert_eq!(tally_of_write(losing(lost)), Tally { rewinds: 1, ..Tally::default() }, "{lost:?}");
    }
}

#[test]
fn where_every_packet_asks_for_an_ack_a_gap_rewinds_the_peer_at_most_once() {
    for (lost, gaps) in [(&[50, 51, 52, 53][..], 1), (&[50, 52, 54, 56, 58, 60, 62, 64, 66], 9)] {
        let mut peer = StrictPeer::new(&Terms::default(), losing(lost));
        let (bytes, target) = (pattern(1, 800), peer.end.host.register(vec![0; 800]));
        (0..800).step_by(8).for_each(|at| peer.post(Kind::Write, target.remote(at), &bytes[at..][..8]));
        peer.finish(0);
        assert!(contents(&target) == bytes);
        assert!((1..=gaps).contains(&peer.tally.rewinds) && peer.tally.timeouts == 0, "{:?}", peer.tally);
    }
}

#[test]
fn a_resend_that_is_lost_too_costs_no_timeout() {
    for lost in [&[50, 50][..], &[198, 198], &[50, 54, 54]] {
        assert_eq!(tally_of_write(losing(lost)), Tally { rewinds: 2, ..Tally::default() }, "{lost:?}");
    }
}

#[test]
fn a_duplicate_is_acknowledged_although_it_does_not_ask() {
    // The only ACK is lost, and so is every repetition of the packet that asks for one.
    let mut has_lost = false;
    let tally = tally_of_write(move |header, _| match header.opcode.kind {
        Kind::Acknowledge if header.psn == Psn::new(196) => !std::mem::replace(&mut has_lost, true),
        _ => has_lost && header.ack_request,
    });
    assert_eq!(tally, Tally { timeouts: 1, ..Tally::default() });
}

#[test]
fn one_try_draws_one_rnr_nak() {
    let mut peer = StrictPeer::new(&Terms::default(), losing(&[0]));
    let first = peer.end.expect(8);
    for message in [b"message1", b"message2", b"message3"] {
        peer.post(Kind::Send, first.remote(0), message);
    }
    (0..90).for_each(|_| peer.step());
    assert_eq!(peer.tally, Tally { rewinds: 1, rnr_naks: 1, ..Tally::default() });
    let rest = [peer.end.expect(8), peer.end.expect(8)];
    assert_eq!(peer.finish(3), [Status::Success; 3]);
    assert_eq!([&first, &rest[0], &rest[1]].map(contents).concat(), b"message1message2message3");
}

#[test]
fn waiting_for_a_receive_spends_no_retry() {
    let mut peer = StrictPeer::new(&Terms::default(), losing(&[]));
    peer.post(Kind::Send, Remote { address: 0, key: 0 }, &pattern(1, 5 * MTU));
    (0..2000).for_each(|_| peer.step());
    let target = peer.end.expect(5 * MTU);
    assert_eq!((peer.finish(1), contents(&target)), (vec![Status::Success], pattern(1, 5 * MTU)));
    assert!(peer.tally.rnr_naks > 10 && peer.tally.rewinds == 0, "{:?}", peer.tally);
}

#[test]
fn at_1_percent_loss_nothing_fails_and_reads_keep_within_the_peers_limit() {
    const BYTES: usize = 600 * MTU;
    for seed in seeds(6) {
        let allowed = [1, 2, 16][seed as usize % 3];
        let mut random = fastrand::Rng::with_seed(seed);
        let terms = Terms::with(|options| options.max_reads = allowed);
        let mut peer = StrictPeer::new(&terms, move |_, _| random.u32(..100) == 0);
        peer.memory = [pattern(1, BYTES), vec![0; BYTES]].concat();
        let [fetched, source, target] =
            [vec![0; BYTES], pattern(2, BYTES), vec![0; BYTES]].map(|bytes| peer.end.host.register(bytes));
        let (remote, theirs) = (|at: usize| Remote { address: at as u64, key: 1 }, pattern(3, BYTES));
        // One long message of each kind, and then short ones.
        let starts: Vec<_> = [0].into_iter().chain((400 * MTU..=BYTES).step_by(10 * MTU)).collect();
        for range in starts.windows(2).map(|pair| pair[0]..pair[1]) {
            peer.end.post(SendRequest::read(fetched.slice(range.clone()), remote(range.start)));
            peer.end.post(SendRequest::write(source.slice(range.clone()), remote(BYTES + range.start)));
            peer.post(Kind::Write, target.remote(range.start), &theirs[range]);
        }
        assert_eq!(peer.finish(42), [Status::Success; 42], "seed {seed}: {}", peer.end.fault());
        assert!(peer.memory == [contents(&fetched), pattern(2, BYTES)].concat(), "seed {seed}");
        assert!(contents(&target) == theirs, "seed {seed}");
        assert!((1..=allowed.into()).contains(&peer.tally.most_reads), "seed {seed}: {:?}", peer.tally);
    }
}
