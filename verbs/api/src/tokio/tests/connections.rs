use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

use super::*;
use crate::{Access, ErrorKind};

#[tokio::test]
async fn one_sided_requests_reach_the_peers_region() {
    let hosts = hosts();
    let ([a, _b], data) = (connections(&hosts).await, pattern(1, 3 << 20));
    let region = hosts[1].register(vec![0; 8 + data.len()], Access::FULL).unwrap();
    assert!(*a.write(region.remote(8), buffer_of(&hosts[0], &data)).await.unwrap() == data);
    assert!(*a.read(region.remote(8), data.len()).await.unwrap() == data);
    assert_eq!(a.fetch_add(region.remote(0), 5).await, Ok(0));
    assert_eq!(a.compare_swap(region.remote(0), 4, 6).await, Ok(5));
    assert_eq!(a.compare_swap(region.remote(0), 5, 9).await, Ok(5));
    assert!(region.deregister() == [&9u64.to_ne_bytes()[..], &data].concat());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_requests_than_the_queues_hold_wait_their_turn() {
    let hosts = hosts();
    let [a, b] = connections(&hosts).await.map(Arc::new);
    let word = hosts[1].register(vec![0; 8], Access::FULL).unwrap();
    let (mut senders, mut receivers) = (JoinSet::new(), JoinSet::new());
    for _ in 0..500 {
        let (a, b, host, remote) = (Arc::clone(&a), Arc::clone(&b), hosts[0].clone(), word.remote(0));
        senders.spawn(async move {
            let number = a.fetch_add(remote, 1).await.unwrap();
            a.send(buffer_of(&host, &number.to_le_bytes())).await.unwrap();
        });
        receivers.spawn(async move {
            u64::from_le_bytes(b.receive(8).await.unwrap().unwrap()[..].try_into().unwrap())
        });
    }
    let (_, mut numbers) = bounded(async { tokio::join!(senders.join_all(), receivers.join_all()) }).await;
    numbers.sort();
    assert!(numbers.into_iter().eq(0..500));
}

#[tokio::test]
async fn requests_take_place_in_the_order_of_their_first_polls() {
    let hosts = hosts();
    let ([a, _b], word) = (connections(&hosts).await, hosts[1].register(vec![0; 8], Access::FULL).unwrap());
    let mut requests: Vec<_> =
        (0..300).map(|number| (number, Box::pin(a.fetch_add(word.remote(0), 1)))).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let all = poll_fn(|cx| {
        requests.retain_mut(|(number, request)| {
            request.as_mut().poll(cx).map(|former| assert_eq!(former, Ok(*number))).is_pending()
        });
        random.shuffle(&mut requests);
        if requests.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    });
    bounded(all).await;
}

#[tokio::test]
async fn a_request_that_fails_says_why_and_so_does_every_later_one() {
    let hosts = hosts();
    let ([a, _b], region) =
        (connections(&hosts).await, hosts[1].register(vec![0], Access::REMOTE_READ).unwrap());
    let error = bounded(a.read(region.remote(0), 2)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::WorkFailed && error.to_string().contains("remote access"), "{error}");
    assert_eq!(a.read(region.remote(0), 1).await.unwrap_err(), error);
    assert_eq!(a.receive(1).await.unwrap_err(), error);
}

#[tokio::test]
async fn a_peer_cannot_reach_the_pool() {
    let hosts = hosts();
    let ([a, _b], secret) = (connections(&hosts).await, buffer_of(&hosts[1], b"secret"));
    let remote = crate::Remote { address: secret.slice().address, key: secret.slice().key };
    assert_eq!(bounded(a.read(remote, 6)).await.unwrap_err().kind(), ErrorKind::WorkFailed);
    drop(secret);
    assert_eq!(*hosts[1].buffer(6).unwrap(), [0; 6]);
}

#[tokio::test]
async fn a_receive_gives_what_came_before_the_peer_left_and_then_nothing() {
    let hosts = hosts();
    let [a, b] = connections(&hosts).await;
    assert!(waits(b.receive(4)).await);
    bounded(a.send(buffer_of(&hosts[0], b"bye"))).await.unwrap();
    drop(a);
    assert_eq!(*b.receive(4).await.unwrap().unwrap(), *b"bye");
    assert!(bounded(b.receive(4)).await.unwrap().is_none());
    assert_eq!(b.send(hosts[1].buffer(1).unwrap()).await.unwrap_err().kind(), ErrorKind::Disconnected);
}

#[tokio::test]
async fn mistakes_are_named_and_leave_the_connection_working() {
    let hosts = hosts();
    let [a, b] = connections(&hosts).await;
    for (error, words) in [
        (a.send(hosts[1].buffer(1).unwrap()).await.map(drop), "another host's"),
        (hosts[0].buffer(usize::MAX).map(drop), "more than the limit"),
        (hosts[0].connect("198.18.0.2:1").await.map(drop), "nothing listens"),
        (hosts[0].connect("198.18.0.2").await.map(drop), "give HOST:PORT"),
    ] {
        assert!(error.as_ref().is_err_and(|error| error.to_string().contains(words)), "{error:?}");
    }
    bounded(async { tokio::try_join!(a.send(hosts[0].buffer(1).unwrap()), b.receive(1)) }).await.unwrap();
}

#[tokio::test]
async fn many_connections_may_all_have_full_queues() {
    let hosts = hosts();
    let (listener, mut pairs) = (hosts[1].listen(SERVER).unwrap(), Vec::new());
    for _ in 0..20 {
        let (a, b) =
            bounded(async { tokio::try_join!(hosts[0].connect(SERVER), listener.accept()) }).await.unwrap();
        pairs.push([a, b].map(|connection| Channel::new(connection).unwrap()));
    }
    // Nothing here waits, so no completion is polled until all are there.
    let fill = async {
        for channel in pairs.iter().flatten().cycle().take(40 * 32) {
            channel.send(b"full").await.unwrap();
        }
    };
    tokio::task::unconstrained(fill).await;
    std::thread::sleep(Duration::from_millis(50));
    for channel in pairs.iter().flatten().cycle().take(40 * 32) {
        assert_eq!(*bounded(channel.receive()).await.unwrap().unwrap(), *b"full");
    }
}

#[tokio::test]
async fn an_idle_task_uses_no_processor_and_wakes_for_a_message() {
    let [a, b] = channels(&hosts()).await;
    let receiver = tokio::spawn(async move { b.receive().await });
    tokio::time::sleep(Duration::from_millis(20)).await;
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let before = processor_time();
    tokio::time::sleep(Duration::from_millis(500)).await;
    let used = processor_time() - before;
    assert!(used < Duration::from_millis(5), "{used:?}");
    a.send(b"wake").await.unwrap();
    assert_eq!(*bounded(receiver).await.unwrap().unwrap().unwrap(), *b"wake");
}

#[test]
fn a_host_without_its_runtime_fails_and_does_not_hang() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let [a, _b] = runtime().block_on(async { channels(&hosts()).await });
    assert!(runtime().block_on(a.receive()).unwrap_err().to_string().contains("has shut down"));
    let device = a.connection().host.domain.device();
    assert!(Host::new(device).unwrap_err().to_string().contains("needs a tokio runtime"));
}
