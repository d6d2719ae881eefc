//! Loans. The hosts' tasks get no turn until a test waits, so the tests grant them.

use std::task::{Context, Waker};

use tokio::task::unconstrained;
use xroce_lab::LIMIT;

use super::*;
use crate::tokio::Channel;
use crate::tokio::tests::{bounded, channels, connections, hosts};

fn serial(end: &Channel) -> u64 {
    end.connection().queues().serial
}

fn lend(end: &Channel, time: Duration) {
    end.connection().host.reactor.poller.lock().loan = Some((serial(end), Instant::now() + time));
}

/// Polls once, for the task that `waker` stands for. That must not last as long as a loan.
fn poll_as<T>(waker: &Waker, future: impl Future<Output = T>) -> Poll<T> {
    let start = Instant::now();
    let outcome = pin!(unconstrained(future)).poll(&mut Context::from_waker(waker));
    assert!(start.elapsed() < LIMIT / 2, "the reader polled in vain");
    outcome
}

fn send(end: &Channel, message: &str) {
    assert_eq!(poll_as(Waker::noop(), end.send(message.as_bytes())), Poll::Ready(Ok(())));
}

fn receive(end: &Channel) -> Poll<Result<Vec<u8>>> {
    poll_as(Waker::noop(), end.receive()).map_ok(|message| message.unwrap().to_vec())
}

#[tokio::test]
async fn a_slice_is_lent_for_one_connections_completions_and_until_the_next_dispatch() {
    let hosts = hosts();
    let ([a, b], [_other, peer]) = (channels(&hosts).await, channels(&hosts).await);
    let (reactor, end) = (&a.connection().host.reactor, Instant::now() + LIMIT);
    let mut poller = reactor.poller.lock();
    for (senders, slice_end, loan) in [
        (&[&b, &b][..], Some(end), Some((serial(&a), end))),
        (&[], Some(end), None),
        (&[&b, &peer], Some(end), None),
        (&[&b], None, None),
    ] {
        senders.iter().for_each(|sender| send(sender, "news"));
        while poller.batch.len() < senders.len() && Instant::now() < end {
            reactor.fill(&mut poller.batch).unwrap();
        }
        reactor.dispatch(&mut poller, slice_end).unwrap();
        assert_eq!(poller.loan, loan, "{} senders", senders.len());
    }
}

#[tokio::test]
async fn an_answer_is_taken_without_the_hosts_task() {
    let [a, b] = channels(&hosts()).await;
    send(&a, "question");
    send(&b, "answer");
    lend(&a, LIMIT);
    assert_eq!(receive(&a), Poll::Ready(Ok("answer".into())));
}

#[tokio::test]
async fn a_reader_does_not_poll_without_a_question_and_a_loan_of_its_own() {
    let hosts = hosts();
    let ([a, b], [other, _peer]) = (channels(&hosts).await, channels(&hosts).await);
    send(&b, "news");
    lend(&a, LIMIT);
    assert!(receive(&a).is_pending());
    let another_task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    assert!(poll_as(&another_task, a.send(b"question")).is_ready());
    assert!(receive(&a).is_pending());
    for (borrower, time) in [(&other, LIMIT), (&a, Duration::ZERO)] {
        send(&a, "question");
        lend(borrower, time);
        assert!(receive(&a).is_pending());
    }
    assert_eq!(*bounded(a.receive()).await.unwrap().unwrap(), *b"news");
}

#[tokio::test]
async fn a_reader_stops_at_another_connections_message_and_loses_nothing() {
    let hosts = hosts();
    let ([a, b], [other, peer]) = (channels(&hosts).await, channels(&hosts).await);
    send(&a, "question");
    send(&peer, "first");
    lend(&a, LIMIT);
    assert!(receive(&a).is_pending());
    send(&peer, "second");
    send(&b, "answer");
    for (end, message) in [(&other, "first"), (&other, "second"), (&a, "answer")] {
        assert_eq!(*bounded(end.receive()).await.unwrap().unwrap(), *message.as_bytes());
    }
}

#[tokio::test]
async fn a_reader_hears_that_its_peer_has_left() {
    let [a, b] = connections(&hosts()).await;
    let a = Channel::new(a).unwrap();
    send(&a, "question");
    drop(b);
    lend(&a, LIMIT);
    assert_eq!(receive(&a).map_err(|error| error.kind()), Poll::Ready(Err(ErrorKind::Disconnected)));
}
