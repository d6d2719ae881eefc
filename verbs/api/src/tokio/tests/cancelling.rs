//! Every future is dropped at seeded points: unpolled, waiting, and complete but not yet polled again.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::yield_now;

use super::*;
use crate::Access;
use crate::tokio::Stream;

struct Canceller {
    random: RefCell<Rng>,
    /// Futures that were dropped after they had been polled, and those that finished.
    interrupted: Cell<u32>,
    finished: Cell<u32>,
}

impl Canceller {
    fn new(seed: u64) -> Self {
        println!("seed {seed}");
        Self { random: Rng::with_seed(seed).into(), interrupted: 0.into(), finished: 0.into() }
    }

    fn below(&self, limit: usize) -> usize {
        self.random.borrow_mut().usize(..limit)
    }

    /// Mostly short, and up to `limit`.
    fn length(&self, limit: usize) -> usize {
        self.below((limit >> self.below(16)).max(1) + 1)
    }

    async fn run<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, polls) = (Box::pin(future), self.below(8));
        for _ in 0..polls {
            if let Poll::Ready(value) = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
                self.finished.set(self.finished.get() + 1);
                return Some(value);
            }
            for _ in 0..self.below(3) {
                yield_now().await;
            }
        }
        self.interrupted.set(self.interrupted.get() + u32::from(polls != 0));
        drop(future);
        yield_now().await;
        None
    }

    async fn retry<T, F: Future<Output = T>>(&self, start: impl Fn() -> F) -> T {
        loop {
            if let Some(value) = self.run(start()).await {
                return value;
            }
        }
    }

    async fn check(&self, hosts: &[Host; 2]) {
        let counts = [self.interrupted.get(), self.finished.get()];
        assert!(counts.iter().all(|&count| count >= 10), "the seed proves little: {counts:?}");
        until(|| hosts.iter().all(|host| lent(host) == 0)).await;
    }
}

/// Half of the first four seeds lose packets, and half never spin. The fifth is on `lo`, where long messages are pulled.
fn seeded_hosts(seed: u64) -> [Host; 2] {
    if seed == 4 {
        return [(); 2].map(|()| Host::new(&Device::open("lo", &Config::default()).unwrap()).unwrap());
    }
    let hosts = hosts_with((seed & 1 != 0).then(|| format!("loss=1%,seed={seed}")).as_deref());
    hosts.iter().filter(|_| seed & 2 != 0).for_each(|host| host.set_spin(Duration::ZERO));
    hosts
}

async fn for_each_seed(test: impl AsyncFn(&Canceller, &[Host; 2])) {
    for seed in 0..5 {
        let (canceller, hosts) = (Canceller::new(seed), seeded_hosts(seed));
        bounded(test(&canceller, &hosts)).await;
        bounded(canceller.check(&hosts)).await;
    }
}

#[tokio::test]
async fn a_channel_delivers_exactly_the_messages_whose_sends_returned() {
    for_each_seed(async |canceller, hosts| {
        let [a, b] = channels(hosts).await;
        let one_way = async |from: &Channel, to: &Channel| {
            let send = async {
                let mut sent = Vec::new();
                for number in 0..300 {
                    let message = pattern(number, canceller.length(1 << 20));
                    if let Some(outcome) = canceller.run(from.send(&message)).await {
                        sent.extend(outcome.map(|()| Some(message)).unwrap());
                    }
                }
                canceller.retry(|| from.shutdown()).await.unwrap();
                sent
            };
            let receive = async {
                let mut received = Vec::new();
                while let Some(message) = canceller.retry(|| to.receive()).await.unwrap() {
                    received.push(message.to_vec());
                }
                received
            };
            let (sent, received) = tokio::join!(send, receive);
            assert!(sent == received, "{} were sent and {} received", sent.len(), received.len());
        };
        tokio::join!(one_way(&a, &b), one_way(&b, &a));
    })
    .await;
}

#[tokio::test]
async fn a_stream_delivers_exactly_the_bytes_whose_writes_returned() {
    for_each_seed(async |canceller, hosts| {
        let [mut a, mut b] = connections(hosts).await.map(|connection| Stream::new(connection).unwrap());
        let write = async {
            let mut written = Vec::new();
            for number in 0..300 {
                let data = pattern(number, canceller.length(1 << 19));
                if let Some(bytes) = canceller.run(a.write(&data)).await {
                    written.extend(&data[..bytes.unwrap()]);
                }
            }
            while canceller.run(a.shutdown()).await.transpose().unwrap().is_none() {}
            written
        };
        let read = async {
            let mut read = Vec::<u8>::new();
            loop {
                let mut piece = vec![0; 1 + canceller.length(1 << 19)];
                match canceller.run(b.read(&mut piece)).await.transpose().unwrap() {
                    Some(0) => return read,
                    bytes => read.extend(&piece[..bytes.unwrap_or(0)]),
                }
            }
        };
        let (written, read): (Vec<u8>, _) = tokio::join!(write, read);
        assert!(written == read, "{} bytes were written and {} read", written.len(), read.len());
    })
    .await;
}

#[tokio::test]
async fn a_dropped_send_arrives_whole_or_not_at_all_and_a_dropped_receive_loses_nothing() {
    const MAX_BYTES: usize = 1 << 16;
    for_each_seed(async |canceller, hosts| {
        let [a, b] = connections(hosts).await;
        let send = async {
            let mut tried = VecDeque::new();
            for number in 0..200 {
                let message = pattern(number, 8 + canceller.length(MAX_BYTES - 8));
                let returned =
                    canceller.run(a.send(buffer_of(&hosts[0], &message))).await.transpose().unwrap();
                assert!(returned.as_ref().is_none_or(|buffer| **buffer == message));
                tried.push_back((message, returned.is_some()));
            }
            a.send(hosts[0].buffer(0).unwrap()).await.unwrap();
            tried
        };
        let receive = async {
            let mut received = Vec::new();
            loop {
                match canceller.retry(|| b.receive(MAX_BYTES)).await.unwrap().unwrap() {
                    last if last.is_empty() => return received,
                    message => received.push(message.to_vec()),
                }
            }
        };
        let (mut tried, received) = tokio::join!(send, receive);
        for message in received {
            let place =
                tried.iter().position(|(sent, _)| *sent == message).expect("a message was never sent");
            assert!(tried.drain(..=place).take(place).all(|(_, returned)| !returned), "a message was lost");
        }
        assert!(tried.iter().all(|(_, returned)| !returned), "a message was lost");
    })
    .await;
}

#[tokio::test]
async fn a_dropped_request_touches_no_buffer_that_is_lent_again() {
    const BYTES: usize = 1 << 18;
    for_each_seed(async |canceller, hosts| {
        let [a, _b] = connections(hosts).await;
        let constant = pattern(0, BYTES);
        let [source, target, word] = [constant.clone(), vec![0; BYTES], vec![0; 8]]
            .map(|it| hosts[1].register(it, Access::FULL).unwrap());
        let (mut canaries, mut least, mut most) = (VecDeque::new(), 0, 0);
        for round in 1..=200 {
            match canceller.below(4) {
                0 => drop(canceller.run(a.read(source.remote(0), BYTES)).await.inspect(|read| {
                    assert!(**read.as_ref().unwrap() == constant);
                })),
                1 => drop(
                    canceller.run(a.write(target.remote(0), buffer_of(&hosts[0], &vec![round; BYTES]))).await,
                ),
                2 => {
                    most += 1;
                    if let Some(former) = canceller.run(a.fetch_add(word.remote(0), 1)).await {
                        assert!((least..most).contains(former.as_ref().unwrap()));
                        least = former.unwrap() + 1;
                    }
                }
                _ => drop(canceller.run(a.compare_swap(word.remote(0), u64::MAX, 0)).await),
            }
            // These get the blocks that came back last. A READ that is still under way would spoil one, and a
            // WRITE would carry its bytes.
            canaries.extend([BYTES, 8].map(|bytes| buffer_of(&hosts[0], &vec![u8::MAX; bytes])));
            if round % 8 == 0 {
                let written = a.read(target.remote(0), BYTES).await.unwrap();
                assert!(written[0] <= round && written.iter().all(|&byte| byte == written[0]));
                assert!(canaries.drain(..).all(|canary| canary.iter().all(|&byte| byte == u8::MAX)));
            }
        }
        a.read(source.remote(0), 0).await.unwrap();
        assert_eq!(lent(&hosts[0]), 0, "a connection that is idle holds buffers");
    })
    .await;
}

#[tokio::test]
async fn a_dropped_accept_loses_no_peer_and_a_dropped_connect_leaves_nothing() {
    for_each_seed(async |canceller, [client, server]| {
        const PEERS: u8 = 12;
        let listener = listen(server);
        let connect = async {
            let mut channels = Vec::new();
            for number in 0..PEERS {
                drop(canceller.run(client.connect(listener.local_address())).await);
                channels.push(Channel::new(client.connect(listener.local_address()).await.unwrap()).unwrap());
                channels.last().unwrap().send(&[number]).await.unwrap();
            }
            channels
        };
        let accept = async {
            let mut numbers = Vec::new();
            while numbers.len() < PEERS.into() {
                let channel = Channel::new(canceller.retry(|| listener.accept()).await.unwrap()).unwrap();
                // A connect that was dropped late is a peer that came and went.
                numbers.extend(channel.receive().await.into_iter().flatten().map(|message| message[0]));
            }
            numbers.sort();
            numbers
        };
        assert!(tokio::join!(connect, accept).1.into_iter().eq(0..PEERS));
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_is_dropped_amid_reads_leaves_their_buffers_alone() {
    const BYTES: usize = 1 << 20;
    for_each_seed(async |canceller, hosts| {
        let source = hosts[1].register(vec![1; BYTES], Access::REMOTE_READ).unwrap();
        for _ in 0..12 {
            let [a, b] = connections(hosts).await;
            canceller.retry(|| a.read(source.remote(0), 1)).await.unwrap();
            for _ in 0..4 {
                drop(canceller.run(a.read(source.remote(0), BYTES)).await);
            }
            drop(a);
            let canaries = [(); 4].map(|()| hosts[0].buffer(BYTES).unwrap());
            assert!(b.receive(0).await.is_ok_and(|message| message.is_none()));
            assert!(canaries.iter().all(|canary| !canary.contains(&1)));
        }
    })
    .await;
}
