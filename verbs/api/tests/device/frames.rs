//! Frame-backed regions: the rules on the memory link, and the absence of copies over AF_XDP.

use std::net::IpAddr;

use xroce::*;
use xroce_lab::{Bridge, Wire, eventually, exclusive, require};

use crate::support::{Pair, contents, inline, next, pattern};

const POOL_BYTES: u64 = 2 << 20;
const USES: [FrameUse; 4] =
    [FrameUse::Send, FrameUse::SendWithImmediate, FrameUse::Write, FrameUse::WriteWithImmediate];

fn config(workers: u32) -> Config {
    let mut config = inline(workers);
    config.frame_pool_bytes = POOL_BYTES;
    config
}

/// A queue pair with a completion queue of its own.
struct End {
    queue_pair: QueuePair,
}

impl End {
    fn new(domain: &ProtectionDomain, service: Service) -> Self {
        let completions = domain.device().create_completion_queue(16).unwrap();
        Self { queue_pair: domain.create_queue_pair(&QueuePairOptions::new(service, &completions)).unwrap() }
    }

    fn register(&self, bytes: Vec<u8>) -> MemoryRegion {
        self.queue_pair.domain().register(bytes, Access::FULL).unwrap()
    }

    fn post(&self, request: SendRequest<'_>) {
        self.queue_pair.post_send(request.signaled()).unwrap();
    }
}

fn connect(
    domains: [&ProtectionDomain; 2],
    service: Service,
    addresses: Option<[IpAddr; 2]>,
    mtu: Mtu,
) -> [End; 2] {
    let (ends, mut options) = (domains.map(|domain| End::new(domain, service)), ConnectOptions::default());
    (options.mtu, options.timeout) = (Some(mtu), 21);
    for (near, far) in [(0, 1), (1, 0)] {
        let mut peer = ends[far].queue_pair.endpoint().unwrap();
        peer.gid = addresses.map_or(peer.gid, |addresses| addresses[far].into());
        ends[near].queue_pair.connect(peer, &options).unwrap();
    }
    ends
}

fn reliable(pair: &Pair, mtu: Mtu) -> [End; 2] {
    connect(pair.domains.each_ref(), Service::ReliableConnected, None, mtu)
}

fn wait(end: &End) -> Result<Completion> {
    Ok(next(&end.queue_pair.options().send_completions).ok()?)
}

fn fill(buffer: &mut FrameBuffer, mut bytes: &[u8]) {
    for part in buffer.parts_mut().unwrap() {
        part.copy_from_slice(bytes.split_off(..part.len()).unwrap());
    }
    assert!(bytes.is_empty());
}

/// Sends messages that end around every edge of a packet and a chunk in every way, and checks each
/// byte at both ends. Returns their size in all.
fn exercise([a, b]: &[End; 2], longest: usize) -> u64 {
    let mut total = 0;
    for usage in USES {
        let mut buffer = a.queue_pair.lend_frames(usage, longest).unwrap();
        let edges =
            [0, 1, 255, 256, 1025, 3741, 3746, 3761, 3766, 3770, 3779, 3783, 3787, 4096, 4097, 7879, 8192];
        for bytes in edges.into_iter().chain([longest]) {
            let (message, target) = (pattern(total, bytes), b.register(vec![0; bytes]));
            buffer.resize(bytes).unwrap();
            fill(&mut buffer, &message);
            if usage != FrameUse::Write {
                b.queue_pair.post_receive(0, &[target.slice(..)]).unwrap();
            }
            a.post(match usage {
                FrameUse::Send => SendRequest::send(&buffer),
                FrameUse::SendWithImmediate => SendRequest::send_with_immediate(&buffer, 7),
                FrameUse::Write => SendRequest::write(&buffer, target.remote(0)),
                _ => SendRequest::write_with_immediate(&buffer, target.remote(0), 7),
            });
            assert_eq!(wait(a).unwrap().bytes as usize, bytes);
            if usage != FrameUse::Write {
                assert_eq!(wait(b).unwrap().immediate(), (usage != FrameUse::Send).then_some(7));
            }
            eventually("the message", || contents(&target) == message);
            assert!(
                buffer.parts_mut().unwrap().flatten().map(|byte| *byte).eq(message),
                "sending changed it"
            );
            total += bytes as u64;
        }
    }
    total
}

/// Whether every chunk of the pool can be lent again.
fn pool_is_whole(pair: &Pair) -> bool {
    let [end, _] = reliable(pair, Mtu::Bytes2048);
    end.queue_pair.lend_frames(FrameUse::Send, POOL_BYTES as usize / 2).is_ok()
}

#[test]
fn on_the_memory_link_lent_frames_are_copied_and_counted() {
    let pair = Pair::in_memory([&config(1); 2]);
    let ends = reliable(&pair, Mtu::Bytes256);
    assert!(!ends[0].queue_pair.lend_frames(FrameUse::Send, 1).unwrap().is_zero_copy());
    let bytes = exercise(&ends, 10_000);
    let counters = pair.device(0).counters();
    assert!(counters.copied_bytes == counters.sent_bytes && counters.sent_bytes >= bytes);
}

#[test]
fn a_posted_buffer_is_out_of_reach_until_its_request_ends() {
    let pair = Pair::in_memory([&config(1); 2]);
    let endings: [fn(End); 4] = [
        |end| end.queue_pair.modify(&Attributes::to(State::Error)).unwrap(),
        |end| end.queue_pair.modify(&Attributes::to(State::Reset)).unwrap(),
        |end| drop(end),
        |end| {
            let buffer = end.queue_pair.lend_frames(FrameUse::Send, 1).unwrap();
            let mut batch = end.queue_pair.send_batch();
            batch.push(SendRequest::send(&buffer)).unwrap();
            assert!(!buffer.is_idle());
            batch.abort();
            assert!(buffer.is_idle());
        },
    ];
    for (index, ending) in endings.into_iter().enumerate() {
        // With no receive posted, the SEND is retried without end.
        let [a, _b] = reliable(&pair, Mtu::Bytes1024);
        let mut buffer = a.queue_pair.lend_frames(FrameUse::Send, 5000).unwrap();
        a.post(SendRequest::send(&buffer));
        assert_eq!(buffer.parts_mut().err().unwrap().kind(), ErrorKind::Busy);
        assert_eq!(a.queue_pair.post_send(SendRequest::send(&buffer)).unwrap_err().kind(), ErrorKind::Busy);
        let _alive = (index < 2).then(|| a.queue_pair.clone());
        ending(a);
        assert_eq!(buffer.parts_mut().unwrap().count(), 5);
        drop(buffer);
        assert!(pool_is_whole(&pair));
    }
}

#[test]
fn a_buffer_dropped_in_flight_is_still_sent_and_comes_back_zeroed() {
    let pair = Pair::in_memory([&config(1); 2]);
    let [a, b] = reliable(&pair, Mtu::Bytes4096);
    let (bytes, target) = (POOL_BYTES as usize / 2, b.register(vec![0; POOL_BYTES as usize / 2]));
    let mut buffer = a.queue_pair.lend_frames(FrameUse::Send, bytes).unwrap();
    fill(&mut buffer, &pattern(1, bytes));
    a.post(SendRequest::send(&buffer));
    drop(buffer);
    let error = a.queue_pair.lend_frames(FrameUse::Send, 1).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Exhausted && error.to_string().contains("XROCE_FRAME_POOL"),
        "{error}"
    );

    b.queue_pair.post_receive(0, &[target.slice(..)]).unwrap();
    wait(&a).unwrap();
    assert!(contents(&target) == pattern(1, bytes));
    let mut again = a.queue_pair.lend_frames(FrameUse::Write, bytes).unwrap();
    assert!(again.parts_mut().unwrap().flatten().all(|byte| *byte == 0));
}

#[test]
fn a_buffer_is_refused_where_its_layout_does_not_hold() {
    let pair = Pair::in_memory([&config(1); 2]);
    let ([a, _b], [other, _peer]) = (reliable(&pair, Mtu::Bytes1024), reliable(&pair, Mtu::Bytes4096));
    let refusal = |outcome: Result<()>, hint: &str| {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    };
    let mut buffer = a.queue_pair.lend_frames(FrameUse::Send, 5000).unwrap();
    let datagram = End::new(&pair.domains[0], Service::UnreliableDatagram).queue_pair;
    datagram.activate(1).unwrap();
    refusal(datagram.lend_frames(FrameUse::Send, 1).map(drop), "connect an RC or UC");
    refusal(datagram.post_send(SendRequest::send(&buffer)), "datagram");
    refusal(a.queue_pair.lend_frames(FrameUse::Send, usize::MAX).map(drop), "limit");
    refusal(buffer.resize(5001), "limit of 5000");
    refusal(a.queue_pair.post_send(SendRequest::write(&buffer, Remote::default())), "lend one for Write");
    refusal(a.queue_pair.post_send(SendRequest::read(&buffer, Remote::default())), "only be sent or written");
    other.post(SendRequest::send(&buffer));
    refusal(wait(&other).map(drop), "another path MTU");
    assert!(buffer.is_idle());
    let mut vast = config(1);
    vast.frame_pool_bytes = u64::MAX;
    refusal(Device::memory_pair(&vast, &vast).map(drop), "4G or less");
}

#[test]
fn under_loss_lent_frames_are_resent_with_no_copy_and_the_right_icrc() {
    require!("nft", "tcpdump");
    let (bridge, machines) = Bridge::with_hosts(Wire::default());
    bridge.set_loss(1.0);
    let ipv6 = machines.each_ref().map(|machine| machine.ipv6.into());
    let (pair, mut bytes) = (Pair::on_hosts(exclusive(), machines, [&config(1); 2]), 0);
    let capture = bridge.capture("udp port 4791");
    for (addresses, mtu) in [(None, Mtu::Bytes4096), (Some(ipv6), Mtu::Bytes4096), (None, Mtu::Bytes1024)] {
        bytes +=
            exercise(&connect(pair.domains.each_ref(), Service::ReliableConnected, addresses, mtu), 400_001);
    }
    let counters = pair.device(0).counters();
    assert!(bridge.lost_frames() > 0 && counters.retransmitted_packets > 0 && counters.sent_bytes > bytes);
    assert_eq!(counters.copied_bytes, 0);
    assert!(pool_is_whole(&pair));
    capture.finish().check_icrc();
}

#[test]
fn only_what_is_sent_from_lent_frames_to_the_wire_escapes_the_copy() {
    require!();
    let pair = Pair::on_veth(Wire::default(), [&config(1); 2]);
    let copied = || pair.device(0).counters().copied_bytes;
    exercise(&connect(pair.domains.each_ref(), Service::UnreliableConnected, None, Mtu::Bytes2048), 10_000);
    assert_eq!(copied(), 0);

    let [a, b] = reliable(&pair, Mtu::Bytes4096);
    assert!(a.queue_pair.lend_frames(FrameUse::Send, 1).unwrap().is_zero_copy());
    let (ours, theirs) = (a.register(vec![0; 5000]), b.register(vec![0; 5000]));
    a.post(SendRequest::write(ours.slice(..), theirs.remote(0)));
    b.post(SendRequest::read(theirs.slice(..), ours.remote(0)));
    [&a, &b].map(wait).into_iter().for_each(|outcome| drop(outcome.unwrap()));
    assert!(copied() >= 10_000);

    let (before, local) =
        (copied(), connect([&pair.domains[0]; 2], Service::ReliableConnected, None, Mtu::Bytes4096));
    assert!(!local[0].queue_pair.lend_frames(FrameUse::Send, 1).unwrap().is_zero_copy());
    let bytes = exercise(&local, 10_000);
    assert!(copied() - before >= bytes);
}

#[test]
fn a_queue_pair_takes_its_posted_frames_to_another_worker() {
    require!();
    let pair = Pair::on_veth(Wire { queues: 2, ..Wire::default() }, [&config(2); 2]);
    let [a, b] = pair.connect(&pair.queues(), [1, 0]).map(|queue_pair| End { queue_pair });
    let mut buffer = a.queue_pair.lend_frames(FrameUse::Send, 20_000).unwrap();
    fill(&mut buffer, &pattern(1, 20_000));
    // The SEND is retried for want of a receive, while the peer's WRITE draws the queue pair away.
    a.post(SendRequest::send(&buffer));
    let (ours, theirs) = (a.register(vec![0; 1 << 18]), b.register(vec![0; 1 << 18]));
    eventually("a move", || {
        b.post(SendRequest::write(theirs.slice(..), ours.remote(0)));
        wait(&b).unwrap();
        pair.device(0).counters().moved_queue_pairs > 0
    });
    b.queue_pair.post_receive(0, &[theirs.slice(..)]).unwrap();
    wait(&a).unwrap();

    assert!(contents(&theirs)[..20_000] == pattern(1, 20_000));
    let workers = pair.device(0).worker_counters();
    assert!(workers.iter().all(|counters| counters.sent_bytes > 0 && counters.copied_bytes == 0));
    drop(buffer);
    assert!(pool_is_whole(&pair));
}
