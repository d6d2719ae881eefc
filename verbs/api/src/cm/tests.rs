//! The service and both layers above it, between two devices that are joined in memory.

use std::thread;
use std::time::{Duration, Instant};

use xroce_lab::{LIMIT, eventually};

use super::*;
use crate::{
    Access, Config, ConnectOptions, ErrorKind, Mtu, Qpn, QueuePair, QueuePairOptions, SendRequest, State,
    Status,
};

const SERVER: &str = "198.18.0.2:7471";

fn devices() -> [Device; 2] {
    Device::memory_pair(&Config::default(), &Config::default()).unwrap()
}

fn queue_pair(device: &Device) -> QueuePair {
    let completions = device.create_completion_queue(16).unwrap();
    device.create_domain().unwrap().create_queue_pair(&QueuePairOptions::reliable(&completions)).unwrap()
}

fn next(channel: &Channel) -> Event {
    channel.wait(Some(Instant::now() + LIMIT)).expect("an event").1
}

#[test]
fn connection_carries_private_data_options_and_reads() {
    let [here, there] = devices();
    let (ours, theirs, listener) =
        (queue_pair(&here), queue_pair(&there), Listener::bind(&there, "[::]:0").unwrap());
    let options = ConnectOptions { mtu: Some(Mtu::Bytes512), traffic_class: 0x60, ..Default::default() };
    let (client, server) = thread::scope(|scope| {
        let client = scope.spawn(|| {
            connect_with(&ours, ("198.18.0.2", listener.local_address().port()), &options, b"ping")
        });
        let request = listener.next_request(Some(LIMIT)).unwrap();
        assert_eq!(request.peer_address().ip().to_string(), "198.18.0.1");
        let server = request.accept(&theirs, &ConnectOptions::default(), b"pong").unwrap();
        (client.join().unwrap().unwrap(), server)
    });
    assert_eq!((&server.private_data()[..5], &client.private_data()[..5]), (&b"ping\0"[..], &b"pong\0"[..]));
    let attributes = theirs.attributes();
    assert_eq!((attributes.mtu, attributes.address.unwrap().traffic_class), (Some(Mtu::Bytes512), 0x60));

    for (reader, owner) in [(&ours, &theirs), (&theirs, &ours)] {
        let source = owner.domain().register(vec![7; 3000], Access::REMOTE_READ).unwrap();
        let target = reader.domain().register(vec![0; 3000], Access::LOCAL_WRITE).unwrap();
        reader.post_send(SendRequest::read(target.slice(..), source.remote(0)).signaled()).unwrap();
        reader.options().send_completions.wait(LIMIT).unwrap();
        assert_eq!(target.deregister(), vec![7; 3000]);
    }
}

#[test]
fn dropping_a_connection_flushes_the_peer_though_it_makes_no_call() {
    let [here, there] = devices();
    let (ours, theirs, listener) =
        (queue_pair(&here), queue_pair(&there), Listener::bind(&there, SERVER).unwrap());
    let client = thread::spawn(move || connect(&ours, SERVER).unwrap());
    let server = listener.accept(&theirs).unwrap();
    theirs.post_receive(9, &[]).unwrap();
    drop((client.join().unwrap(), here));

    eventually("the flush", || theirs.state() == State::Error);
    let completion = theirs.options().receive_completions.poll().unwrap().unwrap();
    assert_eq!((completion.id, completion.status), (9, Status::Flushed));
    assert!(server.wait_for_disconnect(Some(LIMIT)));
}

#[test]
fn refusals_say_why_and_leave_the_queue_pair_usable() {
    let [here, there] = devices();
    let ours = queue_pair(&here);
    let unheard = connect(&ours, SERVER).unwrap_err();
    assert_eq!(
        unheard.to_string(),
        "no connection with 198.18.0.2:7471: nothing listens on that port (reject reason 8)"
    );
    assert_eq!(crate::Error::from(unheard).kind(), ErrorKind::Refused);

    let listener = Listener::bind(&there, SERVER).unwrap();
    let server = thread::spawn(move || {
        listener.next_request(Some(LIMIT)).unwrap().reject(b"later").unwrap();
        listener.accept(&queue_pair(&there)).unwrap()
    });
    let Err(Failure::Rejected { reason: RejectReason::REFUSED, private_data, .. }) = connect(&ours, SERVER)
    else {
        panic!("not refused");
    };
    assert_eq!(&private_data[..6], b"later\0");
    let _both = (connect(&ours, SERVER).unwrap(), server.join().unwrap());
}

#[test]
fn mistakes_name_their_remedy() {
    let [here, there] = devices();
    let listener = Listener::bind(&there, SERVER).unwrap();
    let too_long =
        connect_with(&queue_pair(&here), SERVER, &ConnectOptions::default(), &[1; 57]).unwrap_err();
    for (error, kind, words) in [
        (Listener::bind(&there, "0.0.0.0:7471").unwrap_err(), ErrorKind::AddressInUse, "use another port"),
        (Listener::bind(&here, SERVER).unwrap_err(), ErrorKind::AddressNotAvailable, "one of 198.18.0.1"),
        (Listener::bind(&here, "198.18.0.1").unwrap_err(), ErrorKind::InvalidInput, "HOST:PORT"),
        (listener.next_request(Some(Duration::ZERO)).unwrap_err(), ErrorKind::TimedOut, "no peer"),
        (too_long.into(), ErrorKind::InvalidInput, "at most 56"),
    ] {
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    drop(listener);
    Listener::bind(&there, SERVER).unwrap();
}

#[test]
fn lookup_finds_a_datagram_queue_pair_through_events() {
    let channel = Channel::new().unwrap();
    let [client, listener] = devices().map(|device| Id::new(vec![device], PortSpace::Udp));
    client.report_to(&channel);
    listener.report_to(&channel);
    listener.bind(SERVER.parse().unwrap()).unwrap();
    listener.listen(1).unwrap();
    client.resolve_address(None, SERVER.parse().unwrap(), LIMIT).unwrap();
    assert!(matches!(next(&channel), Event::AddressResolved));
    client.resolve_route().unwrap();
    assert!(matches!(next(&channel), Event::RouteResolved));
    client.connect(Offer::new(Qpn::default())).unwrap();

    let Event::Requested(request, _) = next(&channel) else { panic!("no request") };
    assert_eq!(request.peer_address(), client.local_address());
    request.accept(Offer::new(Qpn::new(77))).unwrap();
    let Event::Found { queue_pair, qkey, .. } = next(&channel) else { panic!("not found") };
    assert_eq!((queue_pair.get(), qkey), (77, DATAGRAM_QKEY));
}

#[test]
fn burst_beyond_the_backlog_is_served_in_the_end() {
    const CLIENTS: u32 = 600;
    let ([here, there], channel) = (devices(), Channel::new().unwrap());
    let listener = Id::new(vec![there], PortSpace::Tcp);
    listener.report_to(&channel);
    listener.bind(SERVER.parse().unwrap()).unwrap();
    listener.listen(400).unwrap();
    let start = |number| {
        let id = Id::new(vec![here.clone()], PortSpace::Tcp);
        id.resolve_address(None, SERVER.parse().unwrap(), LIMIT).unwrap();
        id.resolve_route().and_then(|()| id.connect(Offer::new(Qpn::new(number)))).unwrap();
        id
    };
    let _clients: Vec<_> = (0..CLIENTS).map(start).collect();
    let (server, _) = listener.device().unwrap();
    eventually("a full backlog", || counters(&server).backlog_full > 0);
    assert_eq!(counters(&server).connections, 400);

    let take = |_| match next(&channel) {
        Event::Requested(id, offer) => {
            id.report_to(&channel);
            (offer.queue_pair, id)
        }
        other => panic!("{other:?}"),
    };
    assert_eq!((0..CLIENTS).map(take).collect::<std::collections::HashMap<_, _>>().len(), CLIENTS as usize);
}

/// The process's open descriptors and resident memory in KiB.
fn footprint() -> (usize, usize) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1).unwrap();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), resident.parse().unwrap())
}

#[test]
fn ten_thousand_cycles_leave_only_their_digests_and_no_descriptors() {
    // Other tests would show in the footprint, so this one gets a process of its own.
    xroce_lab::capped(512, 300, cycle_ten_thousand_times);
}

fn cycle_ten_thousand_times() {
    let [here, there] = devices();
    let (ours, theirs, listener) =
        (queue_pair(&here), queue_pair(&there), Listener::bind(&there, SERVER).unwrap());
    let reset = |queue_pair: &QueuePair| queue_pair.modify(&crate::Attributes::to(State::Reset)).unwrap();
    let cycle = |count| {
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..count {
                    assert!(listener.accept(&theirs).unwrap().wait_for_disconnect(Some(LIMIT)));
                    reset(&theirs);
                }
            });
            for _ in 0..count {
                connect(&ours, SERVER).unwrap().disconnect().unwrap();
                reset(&ours);
            }
        });
        footprint()
    };
    // The first cycles fill timewait and touch every ring.
    let (before, after) = (cycle(2500), cycle(7500));
    assert_eq!(after.0, before.0, "descriptors");
    // Each request leaves a digest behind for a while, which with its share of a tree is under 32 bytes.
    assert!(
        after.1 <= before.1 + 256 + 7500 * 32 / 1024,
        "resident KiB went from {} to {}",
        before.1,
        after.1
    );
    for counters in [counters(&here), counters(&there)] {
        assert_eq!((counters.connections, counters.stale), (0, 0));
    }
}
