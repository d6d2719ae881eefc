//! Each of the device's limits works at its value and is refused beyond it, with little memory and time.

use std::net::IpAddr;

use xroce_datapath::wire::{Header, Kind, Nak, Syndrome};
use xroce_lab::capped;

use super::harness::*;
use super::puppet::*;
use crate::*;

const LIMITS: Limits = Limits::DEVICE;
const READ_REQUEST: u8 = 0x0c;

/// Makes objects up to the limit, sees one more refused, and allowed once another has gone.
#[track_caller]
fn exhaust<T>(limit: u32, create: impl Fn() -> Result<T>) -> Vec<T> {
    let mut all: Vec<_> = (0..limit).map(|_| create().unwrap()).collect();
    assert_eq!(create().err().map(|error| error.kind()), Some(ErrorKind::Exhausted));
    drop(all.swap_remove(0));
    all.push(create().unwrap());
    all
}

#[test]
fn objects_are_counted() {
    capped(512, 20, || {
        let sim = Sim::new(1, 1, 1);
        let (host @ Host { device, domain }, limits) = (&sim.hosts[0], sim.hosts[0].device.limits());
        let address = Address::new(host.gid());
        exhaust(limits.domains - 1, || device.create_domain());
        exhaust(limits.regions, || domain.register(Vec::new(), Access::empty()));
        exhaust(limits.windows, || domain.create_window(WindowType::Two));
        exhaust(limits.completion_queues, || device.create_completion_queue(1));
        exhaust(limits.shared_receive_queues, || domain.create_shared_receive_queue(1, 1, 0));
        exhaust(limits.address_handles, || domain.create_address_handle(&address));
    });
}

#[test]
fn the_last_queue_pairs_work() {
    capped(512, 20, || {
        let sim = Sim::new(1, 1, 1);
        let host = &sim.hosts[0];
        let mut options = QueuePairOptions::reliable(&host.device.create_completion_queue(2).unwrap());
        (options.capacities.send_depth, options.capacities.receive_depth) = (1, 1);
        let mut all = exhaust(LIMITS.queue_pairs, || host.domain.create_queue_pair(&options));
        let [a, b] =
            [all.pop().unwrap(), all.swap_remove(0)].map(|queue_pair| End { host: host.clone(), queue_pair });
        a.join(&b, &Terms::default());
        let target = b.expect(8);
        a.post(SendRequest::send(Data::Word(1)));
        sim.settle();
        assert_eq!((a.statuses(), word(&target, 0)), (vec![Status::Success; 2], 1));
    });
}

#[test]
fn sizes_beyond_the_limits_are_too_large() {
    capped(64, 5, || {
        let sim = Sim::new(1, 1, 1);
        let Host { device, domain } = &sim.hosts[0];
        let (queue, shared) = (
            device.create_completion_queue(1).unwrap(),
            domain.create_shared_receive_queue(1, 1, 0).unwrap(),
        );
        let usual = Capacities::default();
        let queue_pairs = [
            Capacities { send_depth: LIMITS.work_requests + 1, ..usual },
            Capacities { receive_depth: LIMITS.work_requests + 1, ..usual },
            Capacities { send_pieces: LIMITS.pieces + 1, ..usual },
            Capacities { receive_pieces: LIMITS.pieces + 1, ..usual },
            Capacities { inline_bytes: LIMITS.inline_bytes + 1, ..usual },
        ]
        .map(|capacities| {
            domain
                .create_queue_pair(&QueuePairOptions { capacities, ..QueuePairOptions::reliable(&queue) })
                .err()
        });
        let others = [
            device.create_completion_queue(LIMITS.completions + 1).err(),
            queue.resize(LIMITS.completions + 1).err(),
            domain.create_shared_receive_queue(LIMITS.work_requests + 1, 1, 0).err(),
            domain.create_shared_receive_queue(1, LIMITS.pieces + 1, 0).err(),
            shared.resize(LIMITS.work_requests + 1).err(),
        ];
        assert_eq!(
            [queue_pairs, others].concat().into_iter().flatten().map(|it| it.kind()).collect::<Vec<_>>(),
            [ErrorKind::TooLarge; 10]
        );
    });
}

#[test]
fn the_deepest_queues_fill_and_empty() {
    capped(512, 30, || {
        let sim = Sim::new(1, 1, 1);
        let (host, depth) = (&sim.hosts[0], LIMITS.work_requests);
        let queue = host.device.create_completion_queue(LIMITS.completions).unwrap();
        let end = host.end(Service::UnreliableConnected, |it| {
            (it.send_completions, it.receive_completions) = (queue.clone(), queue.clone());
            (it.capacities.send_depth, it.capacities.receive_depth) = (depth, depth);
        });
        end.connect_to(host.gid(), end.queue_pair.number(), &Terms::default());
        for _ in 0..depth {
            end.post(SendRequest::send(&[]));
            end.queue_pair.post_receive(0, &[]).unwrap();
        }
        assert_eq!(
            end.queue_pair.post_send(SendRequest::send(&[])).unwrap_err().kind(),
            ErrorKind::QueueFull
        );
        assert_eq!(end.queue_pair.post_receive(0, &[]).unwrap_err().kind(), ErrorKind::QueueFull);
        sim.settle();
        // Flushing receives is the quickest way to the rest of the completion queue.
        end.queue_pair.modify(&Attributes::to(State::Error)).unwrap();
        for _ in 2..LIMITS.completions / depth {
            (0..depth).for_each(|_| end.queue_pair.post_receive(0, &[]).unwrap());
            sim.settle();
        }
        let mut successes = 0;
        let count = queue.poll_each(usize::MAX, |it| successes += u32::from(it.status == Status::Success));
        assert_eq!((count, successes, host.events()), (Ok(LIMITS.completions as usize), 2 * depth, vec![]));
    });
}

#[test]
fn the_most_pieces_inline_bytes_and_reads_work() {
    capped(64, 5, || {
        let mut terms = Terms::with(|it| (it.mtu, it.max_reads) = (Some(Mtu::Bytes256), LIMITS.reads));
        let sizes = &mut terms.capacities;
        (sizes.send_pieces, sizes.receive_pieces, sizes.inline_bytes) =
            (LIMITS.pieces, LIMITS.pieces, LIMITS.inline_bytes);
        let (sim, a, b) = Sim::connected(&terms);
        let (pieces, inline) = (LIMITS.pieces as usize, pattern(1, LIMITS.inline_bytes as usize + 1));
        let (source, target) = (a.host.register(pattern(2, 4096)), b.host.register(vec![0; 4096]));
        let split = |region: &MemoryRegion, count| {
            (0..count).map(|it| region.slice(it * 33..it * 33 + 33)).collect::<Vec<_>>()
        };
        assert!(a.queue_pair.post_send(SendRequest::send(&split(&source, pieces + 1)[..])).is_err());
        assert!(a.queue_pair.post_send(SendRequest::send(Data::Inline(&inline))).is_err());
        assert!(b.queue_pair.post_receive(0, &split(&target, pieces + 1)).is_err());

        b.queue_pair.post_receive(0, &split(&target, pieces)).unwrap();
        a.post(SendRequest::send(&split(&source, pieces)[..]));
        a.post(SendRequest::write(Data::Inline(&inline[1..]), target.remote(2048)));
        sim.settle();
        assert_eq!(contents(&target)[..pieces * 33], contents(&source)[..pieces * 33]);
        assert!(contents(&target)[2048..].starts_with(&inline[1..]));

        // With every reply lost, the responder must remember all the results at once.
        let reads = usize::from(LIMITS.reads);
        sim.lose(0..reads, |header| header.opcode.is_response());
        (0..reads).for_each(|it| {
            a.post(SendRequest::fetch_add(source.slice(8 * it..8 * it + 8), target.remote(4088), 1))
        });
        sim.settle();
        assert!(
            (0..reads).all(|it| word(&source, 8 * it) == it as u64) && word(&target, 4088) == reads as u64
        );
        a.queue_pair.modify(&Attributes::to(State::SendQueueDrained)).unwrap();
        assert!(
            a.queue_pair
                .modify(&Attributes { max_reads: Some(LIMITS.reads + 1), ..Attributes::default() })
                .is_err()
        );
    });
}

#[test]
fn the_most_multicast_groups_and_members_work() {
    capped(128, 5, || {
        let sim = Sim::new(1, 1, 1);
        let (host, group) = (&sim.hosts[0], |index: u32| Gid::from(IpAddr::from([239, 0, 0, index as u8])));
        let ends: Vec<_> =
            (0..=LIMITS.multicast_members).map(|_| host.end(Service::UnreliableDatagram, |_| {})).collect();
        let (spare, members) = ends.split_first().unwrap();
        let last = group(LIMITS.multicast_groups - 1);
        (0..LIMITS.multicast_groups).for_each(|index| members[0].queue_pair.attach(group(index)).unwrap());
        members.iter().for_each(|end| end.queue_pair.attach(last).unwrap());
        for refused in [last, group(LIMITS.multicast_groups)] {
            assert_eq!(spare.queue_pair.attach(refused).unwrap_err().kind(), ErrorKind::Exhausted);
        }
        ends.iter().for_each(|end| end.queue_pair.activate(1).unwrap());
        let _targets: Vec<_> = members.iter().map(|end| end.expect(40)).collect();
        let to_all = host.domain.create_address_handle(&Address::new(last)).unwrap();
        spare.post(SendRequest::send(&[]).to(&to_all, Qpn::MULTICAST, 1));
        sim.settle();
        assert!(members.iter().all(|end| end.statuses() == [Status::Success]));
    });
}

/// Both ends name the same few megabytes many times over, so that it needs little memory. The
/// pieces differ in size, so that the target's last lap holds the source at a known shift.
#[test]
fn a_message_of_two_gibibytes_arrives_and_one_byte_more_is_refused() {
    capped(256, 60, || {
        const SHIFT: usize = 3;
        let mut terms = Terms::with(|it| it.mtu = Some(Mtu::Bytes4096));
        (terms.capacities.send_pieces, terms.capacities.receive_pieces) = (LIMITS.pieces, LIMITS.pieces);
        let sim = Sim::new(1, 2, 1);
        let ([a, b], lap) = (sim.connect([0, 1], &terms), (LIMITS.message_bytes / LIMITS.pieces) as usize);
        let (source, target) = (a.host.register(pattern(1, lap + SHIFT)), b.host.register(vec![0; lap]));
        let mut pieces = [source.slice(..lap); LIMITS.pieces as usize];
        pieces[31] = source.slice(..=lap);
        assert_says(a.queue_pair.post_send(SendRequest::send(&pieces)).unwrap_err(), &["longer than 2 GiB"]);

        (pieces[0], pieces[31]) = (source.slice(SHIFT..lap), source.slice(..));
        b.queue_pair.post_receive(0, &[target.slice(..); LIMITS.pieces as usize]).unwrap();
        a.post(SendRequest::send(&pieces));
        sim.settle();
        assert_eq!((a.statuses(), b.completions()[0].bytes), (vec![Status::Success], LIMITS.message_bytes));
        assert!(target.deregister() == source.deregister()[SHIFT..]);
    });
}

#[test]
#[ignore = "it moves 8 GiB, and needs 4 GiB of memory"]
fn a_write_and_a_read_of_two_gibibytes_carry_every_byte() {
    capped(4096 + 128, 600, || {
        let (sim, bytes) = (Sim::new(1, 2, 1), LIMITS.message_bytes as usize);
        let (mut source, mut target) = (pattern(1, bytes), vec![0; bytes]);
        // At the smallest MTU the message takes half of all PSNs.
        for (mtu, reads) in
            [Mtu::Bytes4096, Mtu::Bytes256].into_iter().flat_map(|mtu| [(mtu, false), (mtu, true)])
        {
            let [a, b] = sim.connect([0, 1], &Terms::with(|it| it.mtu = Some(mtu)));
            let (from, to) = (a.host.register(source), b.host.register(target));
            let end = if reads { &b } else { &a };
            end.post(match reads {
                true => SendRequest::read(to.slice(..), from.remote(0)),
                false => SendRequest::write(from.slice(..), to.remote(0)),
            });
            sim.settle();
            (source, target) = (from.deregister(), to.deregister());
            assert_eq!(end.statuses(), [Status::Success]);
            assert!(source == target, "MTU {mtu}, READ: {reads}");
            target.fill(0);
        }
    });
}

#[test]
fn a_peers_write_or_read_of_more_than_two_gibibytes_is_refused() {
    const WRITE_FIRST: u8 = 0x06;
    for (code, payload) in [(WRITE_FIRST, &[0; 1024][..]), (READ_REQUEST, &[])] {
        let (sim, end) = facing_puppet(&Terms::default());
        // It is never touched, and so takes no memory.
        let region = end.host.register(vec![0; LIMITS.message_bytes as usize + 1]);
        let header = Header {
            remote: region.remote(0),
            message_bytes: LIMITS.message_bytes + 1,
            ..header_for(&end, code, 0)
        };
        sim.puppet_sends(&header, payload);
        sim.settle();
        assert_eq!(sim.sent_by(1)[0].1.aeth.syndrome, Syndrome::Nak(Nak::InvalidRequest));
    }
}

#[test]
fn a_responder_holds_sixteen_reads_whatever_it_was_set_to_and_one_more_must_come_again() {
    let (sim, end) = facing_puppet(&Terms::with(|it| it.max_reads = 1));
    let (region, most) = (end.host.register(vec![0; 8]), u32::from(LIMITS.reads));
    let read = |index| {
        let header =
            Header { remote: region.remote(0), message_bytes: 8, ..header_for(&end, READ_REQUEST, index) };
        sim.puppet_sends(&header, &[]);
    };
    let responses = || {
        sim.settle();
        sim.sent_by(1).iter().filter(|(_, header)| header.opcode.kind == Kind::ReadResponse).count()
    };
    (0..=most).for_each(read);
    assert_eq!((responses(), end.host.drops(DropReason::TooManyReads)), (most as usize, 1));
    read(most);
    assert_eq!(responses(), 1);
}

#[test]
fn the_deepest_shared_receive_queue_and_a_read_take_the_most_pieces() {
    capped(128, 10, || {
        let (sim, pieces) = (Sim::new(1, 1, 1), LIMITS.pieces as usize);
        let host = &sim.hosts[0];
        let shared = host.domain.create_shared_receive_queue(LIMITS.work_requests, LIMITS.pieces, 0).unwrap();
        let end = host.end(Service::ReliableConnected, |it| {
            (it.shared_receives, it.capacities.send_pieces) = (Some(shared.clone()), LIMITS.pieces)
        });
        end.connect_to(host.gid(), end.queue_pair.number(), &Terms::default());
        let [source, received, read] = [1, 2, 3].map(|seed| host.register(pattern(seed, pieces)));
        let bytes = |region: &MemoryRegion| (0..pieces).map(|at| region.slice(at..=at)).collect::<Vec<_>>();
        let (receive, scattered) = (bytes(&received), bytes(&read));
        (0..LIMITS.work_requests).for_each(|_| shared.post_receive(0, &receive).unwrap());
        assert_eq!(shared.post_receive(0, &[]).unwrap_err().kind(), ErrorKind::QueueFull);
        end.post(SendRequest::send(source.slice(..)));
        end.post(SendRequest::read(&scattered[..], source.remote(0)));
        sim.settle();
        assert_eq!([contents(&received), contents(&read)], [contents(&source), contents(&source)]);
    });
}

#[test]
fn a_queue_that_there_is_no_memory_for_is_refused() {
    if !xroce_lab::caps_hold() {
        return xroce_lab::skip("memory cannot be capped under an emulator");
    }
    capped(48, 5, || {
        let sim = Sim::new(1, 1, 1);
        let Host { device, domain } = &sim.hosts[0];
        let queue = device.create_completion_queue(1).unwrap();
        let mut options = QueuePairOptions::reliable(&queue);
        let sizes = &mut options.capacities;
        (sizes.send_depth, sizes.inline_bytes) = (LIMITS.work_requests, LIMITS.inline_bytes);
        let shared = || domain.create_shared_receive_queue(LIMITS.work_requests, LIMITS.pieces, 0);
        for refusal in [
            device.create_completion_queue(LIMITS.completions).err(),
            queue.resize(LIMITS.completions).err(),
            (0..4).map(|_| domain.create_queue_pair(&options)).collect::<Result<Vec<_>>>().err(),
            (0..4).map(|_| shared()).collect::<Result<Vec<_>>>().err(),
        ] {
            assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Exhausted));
        }
    });
}

/// Going through all that is unread for each of them would take minutes.
#[test]
fn every_queue_pair_can_be_reset_and_destroyed_with_its_completions_and_events_unread() {
    capped(512, 20, || {
        let sim = Sim::new(1, 1, 1);
        let host = &sim.hosts[0];
        let queue = host.device.create_completion_queue(4 * LIMITS.queue_pairs).unwrap();
        let mut options = QueuePairOptions::reliable(&queue);
        options.shared_receives = Some(host.domain.create_shared_receive_queue(1, 1, 0).unwrap());
        options.capacities.send_depth = 4;
        let failed = |tag| {
            let queue_pair =
                host.domain.create_queue_pair(&QueuePairOptions { tag, ..options.clone() }).unwrap();
            queue_pair.initialize().and_then(|()| queue_pair.modify(&Attributes::to(State::Error))).unwrap();
            (0..4).for_each(|_| queue_pair.post_send(SendRequest::send(&[]).id(tag)).unwrap());
            queue_pair
        };
        let mut all: Vec<_> = (0..LIMITS.queue_pairs.into()).map(failed).collect();
        sim.settle();
        let _first = all.swap_remove(0);
        all.into_iter().for_each(|queue_pair| queue_pair.modify(&Attributes::to(State::Reset)).unwrap());
        assert_eq!(queue.poll_each(usize::MAX, |completion| assert_eq!(completion.id, 0)), Ok(4));
        assert_eq!(host.events(), [Event::LastReceiveReached]);
    });
}

#[test]
fn destroying_a_queue_leaves_the_events_of_another_device_on_the_same_channel() {
    let sim = Sim::new(1, 2, 1);
    let channel = sim.hosts[0].device.create_completion_channel().unwrap();
    let [ours, theirs] =
        [0, 1].map(|host| sim.hosts[host].device.create_completion_queue_with(1, Some(&channel), 7).unwrap());
    let queue_pair = sim.hosts[0].domain.create_queue_pair(&QueuePairOptions::reliable(&ours)).unwrap();
    ours.arm(false);
    queue_pair.initialize().and_then(|()| queue_pair.post_receive(0, &[])).unwrap();
    queue_pair.modify(&Attributes::to(State::Error)).unwrap();
    drop(theirs);
    assert_eq!(channel.next_event(Some(std::time::Duration::ZERO)), Some(7));
}
