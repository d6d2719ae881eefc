//! ACKs between two ends that take turns.

use xroce_datapath::time::Nanos;
use xroce_datapath::wire::Kind;

use super::harness::*;
use crate::*;

const ROUNDS: u64 = 400;

/// Plays ping-pong. Returns the kinds of packet that the answering end sent, and the time it took.
fn converse(waits_for_completion: bool) -> (Vec<Kind>, Nanos) {
    let (sim, near, far) = Sim::connected(&Terms::default());
    let (ends, mut completed) = ([near, far], [0, 0]);
    for turn in 0..2 * ROUNDS {
        let (speaker, listener) = (turn as usize % 2, 1 - turn as usize % 2);
        let mut has_heard = |end: usize| {
            let (heard, sent): (Vec<_>, Vec<_>) =
                ends[end].completions().into_iter().partition(|it| it.kind == CompletionKind::Receive);
            completed[end] += sent.len() as u64;
            (!heard.is_empty(), completed[end])
        };
        sim.run_until(|| !waits_for_completion || has_heard(speaker).1 == turn / 2);
        ends[listener].queue_pair.post_receive(0, &[]).unwrap();
        ends[speaker].post(SendRequest::send(&[]));
        sim.run_until(|| has_heard(listener).0);
    }
    let elapsed = Nanos(sim.now().0);
    sim.settle();
    assert!(sim.hosts.iter().all(|host| host.device.counters().retransmitted_packets == 0));
    (sim.sent_by(1).iter().map(|(_, header)| header.opcode.kind).collect(), elapsed)
}

#[test]
fn one_ack_covers_several_turns() {
    let (kinds, _) = converse(false);
    let acks = kinds.iter().filter(|&&kind| kind == Kind::Acknowledge).count() as u64;
    assert!((ROUNDS / 8..=ROUNDS / 8 + 2).contains(&acks), "{acks} ACKs");
}

#[test]
fn a_peer_that_waits_for_each_ack_is_seldom_kept_waiting() {
    let ((_, flowing), (_, waiting)) = (converse(false), converse(true));
    assert!(waiting.0 < flowing.0 * 3 / 2, "{waiting:?} against {flowing:?}");
}

#[test]
fn an_ack_that_the_peer_waits_for_leaves_just_ahead_of_the_reply() {
    let (kinds, _) = converse(true);
    let last = &kinds[kinds.len() - 8..];
    assert_eq!(last, [Kind::Acknowledge, Kind::Send].repeat(4));
}

#[test]
fn a_program_that_sleeps_on_events_acknowledges_before_it_replies() {
    let (sim, near, far) = Sim::connected(&Terms::default());
    far.queue_pair.options().receive_completions.arm(false);
    for (speaker, listener) in [(&near, &far), (&far, &near)].repeat(20) {
        listener.queue_pair.post_receive(0, &[]).unwrap();
        speaker.post(SendRequest::send(&[]));
        sim.run_until(|| listener.completions().iter().any(|it| it.kind == CompletionKind::Receive));
    }
    let kinds: Vec<_> = sim.sent_by(1).iter().map(|(_, header)| header.opcode.kind).collect();
    assert_eq!(kinds, [Kind::Acknowledge, Kind::Send].repeat(20));
}
