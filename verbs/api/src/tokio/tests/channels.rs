use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use super::*;
use crate::tokio::Stream;
use crate::tokio::flow::{FRAGMENT_BYTES, WINDOW};
use crate::{Access, Data, ErrorKind, QueuePairOptions, SendRequest, cm};

#[tokio::test]
async fn messages_of_every_size_up_to_the_limit_arrive_whole() {
    let [a, b] = channels(&hosts()).await;
    let window = WINDOW as usize * FRAGMENT_BYTES;
    for bytes in [0, 1, FRAGMENT_BYTES, FRAGMENT_BYTES + 1, window, window + 1, Channel::MAX_MESSAGE_BYTES] {
        let message = pattern(1, bytes);
        let ((), received) =
            bounded(async { tokio::try_join!(a.send(&message), b.receive()) }).await.unwrap();
        assert!(*received.unwrap() == message, "{bytes}");
    }
    let error = a.send(&vec![0; Channel::MAX_MESSAGE_BYTES + 1]).await.unwrap_err();
    assert_eq!((error.kind(), error.to_string().contains("16 MiB")), (ErrorKind::TooLarge, true));
}

#[tokio::test]
async fn a_slow_reader_stops_messages_without_an_rnr_nak_and_reads_go_on() {
    let hosts = hosts();
    let ([a, b], region) = (channels(&hosts).await, hosts[1].register(vec![7], Access::REMOTE_READ).unwrap());
    for _ in 0..WINDOW {
        bounded(a.send(b"fits")).await.unwrap();
    }
    assert!(waits(a.send(b"waits")).await);
    assert_eq!(*bounded(a.connection().read(region.remote(0), 1)).await.unwrap(), [7]);
    for _ in 0..WINDOW / 2 {
        assert_eq!(*b.receive().await.unwrap().unwrap(), *b"fits");
    }
    bounded(a.send(b"goes")).await.unwrap();
    assert_eq!(hosts[0].0.domain.device().counters().received_rnr_naks, 0);
}

#[tokio::test]
async fn a_reader_that_stays_away_has_a_receive_for_all_that_may_come() {
    let hosts = hosts();
    let [a, b] = channels(&hosts).await;
    let send = async |end: &Channel, count| {
        for _ in 0..count {
            bounded(end.send(b"")).await.unwrap();
        }
    };
    let receive = async |end: &Channel, count| {
        for _ in 0..count {
            bounded(end.receive()).await.unwrap().unwrap();
        }
    };
    send(&b, WINDOW).await;
    send(&a, WINDOW).await;
    receive(&b, WINDOW / 2).await;
    // Two returns of credits, a full window and the end.
    receive(&a, WINDOW).await;
    send(&a, WINDOW / 2).await;
    bounded(a.shutdown()).await.unwrap();
    assert_eq!(hosts[0].0.domain.device().counters().received_rnr_naks, 0);
}

#[tokio::test]
async fn a_channel_that_is_dropped_delivers_what_it_sent_and_then_the_end() {
    let hosts = hosts_with(Some("loss=5%,seed=1"));
    let [a, b] = channels(&hosts).await;
    for number in 0..WINDOW {
        a.send(&pattern(number.into(), FRAGMENT_BYTES)).await.unwrap();
    }
    drop(a);
    bounded(until(|| lent(&hosts[0]) == 0)).await;
    for number in 0..WINDOW {
        assert!(*b.receive().await.unwrap().unwrap() == pattern(number.into(), FRAGMENT_BYTES));
    }
    assert!(b.receive().await.unwrap().is_none());
    bounded(b.shutdown()).await.unwrap();
}

#[tokio::test]
async fn an_end_that_has_shut_down_still_receives() {
    let [a, b] = channels(&hosts()).await;
    bounded(a.shutdown()).await.unwrap();
    assert!(bounded(b.receive()).await.unwrap().is_none());
    let reply = pattern(2, 1 << 20);
    let ((), received) = bounded(async { tokio::try_join!(b.send(&reply), a.receive()) }).await.unwrap();
    assert!(*received.unwrap() == reply);
    assert_eq!(std::io::Error::from(a.send(b"").await.unwrap_err()).kind(), std::io::ErrorKind::BrokenPipe);
}

#[tokio::test]
async fn a_stream_that_is_cut_is_an_error_after_the_bytes_that_came() {
    let hosts = hosts();
    let [mut a, mut b] = connections(&hosts).await.map(|connection| Stream::new(connection).unwrap());
    let region = hosts[1].register(vec![0], Access::REMOTE_READ).unwrap();
    a.write_all(b"half").await.unwrap();
    // Its response vouches for the SEND before it.
    a.connection().read(region.remote(0), 1).await.unwrap();
    a.connection().queues().fail(crate::Error::invalid("cut"));
    drop(a);
    let mut read = Vec::new();
    let error = bounded(b.read_to_end(&mut read)).await.unwrap_err();
    assert_eq!((&read[..], error.kind()), (&b"half"[..], std::io::ErrorKind::ConnectionReset));
}

#[tokio::test]
async fn a_shutdown_fails_if_the_peer_left_without_all_that_was_sent() {
    let [a, b] = connections(&hosts()).await;
    let a = Channel::new(a).unwrap();
    a.send(b"never received").await.unwrap();
    drop(b);
    assert_eq!(bounded(a.shutdown()).await.unwrap_err().kind(), ErrorKind::Disconnected);
}

#[tokio::test]
async fn a_peer_that_breaks_the_protocol_is_named_and_cut_off() {
    let (first, next, too_many_credits) = (0, 1 << 25, 1 << 27);
    for immediate in [None, Some(first | 3), Some(first | 17 << 20), Some(next), Some(too_many_credits | 4)] {
        let hosts = hosts();
        let (listener, device) = (hosts[1].listen(SERVER).unwrap(), hosts[0].0.domain.device().clone());
        let peer = tokio::task::spawn_blocking(move || {
            let options = QueuePairOptions::reliable(&device.create_completion_queue(1).unwrap());
            let queue_pair = device.create_domain().unwrap().create_queue_pair(&options).unwrap();
            let (connection, data) = (cm::connect(&queue_pair, SERVER).unwrap(), Data::Inline(b"four"));
            let request =
                immediate.map_or(SendRequest::send(data), |it| SendRequest::send_with_immediate(data, it));
            queue_pair.post_send(request).map(|()| connection).unwrap()
        });
        let channel = Channel::new(bounded(listener.accept()).await.unwrap()).unwrap();
        let error = bounded(channel.receive()).await.unwrap_err();
        assert!(error.to_string().contains("make one at both ends"), "{immediate:?}: {error}");
        assert_eq!(channel.send(b"").await, Err(error));
        drop(peer.await.unwrap());
    }
}

#[tokio::test]
async fn a_connection_and_its_channel_do_not_take_each_others_messages() {
    let hosts = hosts();
    let [a, b] = connections(&hosts).await;
    let a = Channel::new(a).unwrap();
    let errors = [
        a.connection().receive(1).await.map(drop),
        a.connection().send(buffer_of(&hosts[0], b"")).await.map(drop),
    ];
    assert!(errors.iter().all(|it| it.as_ref().is_err_and(|it| it.to_string().contains("a channel has"))));
    assert!(waits(b.receive(1)).await);
    assert!(Channel::new(b).unwrap_err().to_string().contains("still has a receive"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn tasks_on_several_threads_share_a_channel() {
    const TASKS: u64 = 8;
    let [a, b] = channels(&hosts()).await.map(Arc::new);
    let message =
        |number: u64| [&number.to_le_bytes()[..], &pattern(number, number as usize * 97 % 30_000)].concat();
    let (mut senders, mut receivers) = (JoinSet::new(), JoinSet::new());
    for task in 0..TASKS {
        let (a, b) = (Arc::clone(&a), Arc::clone(&b));
        senders.spawn(async move {
            for number in task * 100..(task + 1) * 100 {
                a.send(&message(number)).await.unwrap();
            }
        });
        receivers.spawn(async move {
            let mut numbers = Vec::new();
            while let Some(received) = b.receive().await.unwrap() {
                numbers.push(u64::from_le_bytes(received[..8].try_into().unwrap()));
                assert!(*received == message(*numbers.last().unwrap()));
            }
            numbers
        });
    }
    bounded(senders.join_all()).await;
    bounded(a.shutdown()).await.unwrap();
    let mut numbers = bounded(receivers.join_all()).await.concat();
    numbers.sort();
    assert!(numbers.into_iter().eq(0..TASKS * 100));
}
