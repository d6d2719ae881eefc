//! Requests and responses that break the protocol: the NAK that each earns, and what each NAK means.

use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Feth, Header, Nak, Syndrome, forge};

use super::harness::*;
use super::puppet::*;
use crate::*;

#[test]
fn a_malformed_request_gets_an_invalid_request_nak_at_its_psn() {
    // Each packet is an opcode, the length that it announces, and the payload that it has.
    type Packets = &'static [(u8, u32, usize)];
    let cases: [(&str, Packets); 14] = [
        ("a middle with no first", &[(0x01, 0, 1024)]),
        ("a first inside a message", &[(0x00, 0, 1024), (0x00, 0, 1024)]),
        ("a WRITE's end on a SEND", &[(0x00, 0, 1024), (0x08, 0, 8)]),
        ("a READ inside a message", &[(0x00, 0, 1024), (0x0c, 8, 0)]),
        ("a short first", &[(0x00, 0, 512)]),
        ("more than the MTU", &[(0x04, 0, 1028)]),
        ("a WRITE longer than announced", &[(0x0a, 8, 12)]),
        ("a WRITE shorter than announced", &[(0x06, 4000, 1024), (0x08, 0, 8)]),
        ("a WRITE beyond 2 GiB", &[(0x06, (1 << 31) + 1, 1024)]),
        ("a READ beyond 2 GiB", &[(0x0c, (1 << 31) + 1, 0)]),
        ("a READ with a payload", &[(0x0c, 8, 8)]),
        ("an atomic with a payload", &[(0x14, 0, 8)]),
        ("an ATOMIC WRITE of four bytes", &[(0x1d, 4, 4)]),
        ("a reserved opcode", &[(0x1f, 0, 0)]),
    ];
    for (name, packets) in cases {
        let (sim, end) = facing_puppet(&Terms::default());
        let region = end.expect(8192);
        let mut last = None;
        for (index, &(code, message_bytes, payload)) in (0..).zip(packets) {
            let header = Header { remote: region.remote(0), message_bytes, ..header_for(&end, code, index) };
            sim.puppet_sends(&header, &vec![1; payload]);
            last = Some(header.psn);
        }
        sim.settle();
        let replies: Vec<_> = sim.sent_by(1).iter().map(|(_, it)| (it.aeth.syndrome, Some(it.psn))).collect();
        assert_eq!(replies, [(Syndrome::Nak(Nak::InvalidRequest), last)], "{name}");
        // A SEND's receive reports it, and then no event does.
        let expected = match packets[0].0 {
            0x00 | 0x04 => (vec![], vec![Status::RemoteInvalidRequest]),
            _ => (vec![Event::InvalidRequest], vec![Status::Flushed]),
        };
        assert_eq!((end.host.events(), end.statuses()), expected, "{name}");
    }
}

#[test]
fn a_flush_needs_its_right_a_placement_that_can_be_had_and_a_range_inside_its_region() {
    let (invalid, denied) = (Status::RemoteInvalidRequest, Status::RemoteAccess);
    for (feth, access, bytes, status) in [
        (Feth::GLOBAL, Access::REMOTE_FLUSH, 64, Status::Success),
        (Feth::GLOBAL, Access::REMOTE_FLUSH, 65, denied),
        (Feth::GLOBAL | Feth::WHOLE_REGION, Access::REMOTE_FLUSH, 65, Status::Success),
        (Feth::GLOBAL, Access::REMOTE_READ, 64, denied),
        (Feth::GLOBAL | Feth::WHOLE_REGION, Access::REMOTE_READ, 0, denied),
        (Feth::GLOBAL | Feth::PERSISTENT, Access::FULL, 64, denied),
        (0, Access::FULL, 64, invalid),
        (Feth::GLOBAL | 1 << 5, Access::FULL, 64, invalid),
    ] {
        let (sim, near, far) = Sim::connected(&Terms::default());
        let region = far.host.domain.register(vec![0; 64], access).unwrap();
        near.post(SendRequest::flush_as(region.remote(0), bytes, Feth(feth)));
        sim.settle();
        assert_eq!(near.statuses(), [status], "{feth:#x} {access} {bytes}");
    }
}

#[test]
fn a_gap_gets_one_sequence_nak() {
    let (sim, end) = facing_puppet(&Terms::default());
    for index in [1, 2, 3, 1000] {
        sim.puppet_sends(&header_for(&end, 0x0a, index), &[]);
        sim.settle();
    }
    let replies: Vec<_> = sim.sent_by(1).iter().map(|(_, it)| (it.aeth.syndrome, it.psn)).collect();
    assert_eq!(replies, [(Syndrome::Nak(Nak::Sequence), Terms::default().psn)]);
}

#[test]
fn a_nak_completes_what_came_before_fails_its_request_and_flushes_the_rest() {
    for (nak, status) in [
        (Nak::InvalidRequest, Status::RemoteInvalidRequest),
        (Nak::RemoteAccess, Status::RemoteAccess),
        (Nak::RemoteOperation, Status::RemoteOperation),
    ] {
        let (sim, end) = facing_puppet(&Terms::default());
        end.post(SendRequest::send(Data::Word(0)).id(1));
        // A failure completes even if it was not signalled.
        (2..4).for_each(|id| end.queue_pair.post_send(SendRequest::send(Data::Word(0)).id(id)).unwrap());
        sim.run_for(Nanos::micros(50));
        sim.puppet_sends(&acknowledgement(&end, 1, Syndrome::Nak(nak)), &[]);
        sim.settle();
        let outcomes: Vec<_> = end.completions().iter().map(|it| (it.id, it.status)).collect();
        assert_eq!(outcomes, [(1, Status::Success), (2, status), (3, Status::Flushed)]);
    }
}

#[test]
fn a_response_to_nothing_is_ignored_and_one_of_the_wrong_kind_fails() {
    let (sim, end) = facing_puppet(&Terms::default());
    let target = end.host.register(vec![0; 8]);
    end.post(SendRequest::read(target.slice(..), Remote::default()));
    sim.run_for(Nanos::micros(50));
    for packets in [u32::MAX, 1, 1 << 22] {
        sim.puppet_sends(&acknowledgement(&end, packets, Syndrome::Nak(Nak::RemoteAccess)), &[]);
        sim.puppet_sends(&header_for(&end, 0x10, packets), &[1; 8]);
    }
    sim.run_for(Nanos::micros(50));
    assert_eq!((end.statuses(), end.host.drops(DropReason::Stale)), (vec![], 6));

    sim.puppet_sends(&Header { operand: 1, ..header_for(&end, 0x12, 0) }, &[]);
    sim.settle();
    assert_eq!((end.statuses(), word(&target, 0)), (vec![Status::BadResponse], 0));
}

#[test]
fn a_response_that_does_not_acknowledge_completes_nothing_of_its_own() {
    let (sim, end) = facing_puppet(&Terms::default());
    end.post(SendRequest::send(Data::Word(0)));
    sim.run_for(Nanos::micros(50));
    sim.puppet_sends(&acknowledgement(&end, 0, Syndrome::Reserved), &[]);
    sim.run_for(Nanos::micros(50));
    assert_eq!((end.statuses(), end.host.drops(DropReason::Invalid)), (vec![], 1));
}

#[test]
fn a_receive_that_is_too_small_or_unwritable_fails_both_ends() {
    for (bytes, access, theirs, ours) in [
        (7, Access::LOCAL_WRITE, Status::LocalLength, Status::RemoteInvalidRequest),
        (8, Access::empty(), Status::LocalProtection, Status::RemoteOperation),
    ] {
        let (sim, a, b) = Sim::connected(&Terms::default());
        let target = b.host.domain.register(vec![0; 8], access).unwrap();
        (0..2).for_each(|id| b.queue_pair.post_receive(id, &[target.slice(..bytes)]).unwrap());
        a.post(SendRequest::send(Data::Word(u64::MAX)));
        sim.settle();
        assert_eq!((a.statuses(), b.statuses()), (vec![ours], vec![theirs, Status::Flushed]));
        assert_eq!((word(&target, 0), b.queue_pair.state()), (0, State::Error));
    }
}

#[test]
fn a_misaligned_atomic_is_an_invalid_request() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let (result, target) = (a.host.register(vec![0; 8]), b.host.register(vec![0; 16]));
    a.post(SendRequest::fetch_add(result.slice(..), target.remote(4), 1));
    sim.settle();
    assert_eq!((a.statuses(), contents(&target)), (vec![Status::RemoteInvalidRequest], vec![0; 16]));
    assert_says(b.fault(), &["not aligned"]);
}

#[test]
fn without_responder_resources_writes_are_served_and_reads_and_atomics_are_invalid() {
    for verb in 0..5 {
        let (sim, a, b) = Sim::connected(&Terms::with(|it| it.max_reads = 0));
        let (local, remote) = (a.host.register(vec![0; 8]), b.host.register(vec![0; 8]));
        let (here, there) = (local.slice(..), remote.remote(0));
        a.post(SendRequest::write(Data::Word(7), there));
        a.post(
            [
                SendRequest::read(here, there),
                SendRequest::read(local.slice(..0), there),
                SendRequest::fetch_add(here, there, 1),
                SendRequest::compare_swap(here, there, 7, 1),
                SendRequest::atomic_write(1, there),
            ][verb],
        );
        sim.settle();
        assert_eq!(a.statuses(), [Status::Success, Status::RemoteInvalidRequest]);
        assert_eq!((word(&local, 0), word(&remote, 0)), (0, 7));
        assert_eq!((b.host.events(), b.queue_pair.state()), (vec![Event::InvalidRequest], State::Error));
        [a, b].iter().for_each(|end| assert_says(end.fault(), &["max_dest_rd_atomic"]));
    }
}

#[test]
fn without_responder_resources_a_read_that_poses_as_a_duplicate_gets_no_answer() {
    let (sim, end) = facing_puppet(&Terms::with(|it| it.max_reads = 0));
    let remote = end.host.register(vec![1; 8]);
    let read = Header { remote: remote.remote(0), message_bytes: 8, ..header_for(&end, 0x0c, u32::MAX) };
    sim.puppet_sends(&read, &[]);
    sim.settle();
    assert_eq!((sim.sent_by(1), end.host.drops(DropReason::Stale)), (vec![], 1));
}

#[test]
fn ends_with_unequal_mtus_get_an_error_and_no_hang() {
    for (ours, theirs) in [(Mtu::Bytes512, Mtu::Bytes1024), (Mtu::Bytes1024, Mtu::Bytes512)] {
        for reading in [false, true] {
            let sim = Sim::new(1, 2, 1);
            let [a, b] = [0, 1].map(|host| sim.hosts[host].end(Service::ReliableConnected, |_| {}));
            a.connect_to(b.host.gid(), b.queue_pair.number(), &Terms::with(|it| it.mtu = Some(ours)));
            b.connect_to(a.host.gid(), a.queue_pair.number(), &Terms::with(|it| it.mtu = Some(theirs)));
            let (local, remote) = (a.host.register(vec![0; 4096]), b.host.register(vec![0; 4096]));
            let verb = if reading { SendRequest::read } else { SendRequest::write };
            a.post(verb(local.slice(..), remote.remote(0)));
            sim.settle();
            assert_says(a.completions().remove(0).ok().unwrap_err(), &["same path MTU"]);
        }
    }
}

#[test]
fn a_connected_queue_pair_hears_only_its_peer_its_service_and_its_number() {
    let (sim, end) = facing_puppet(&Terms::default());
    let target = end.expect(8);
    let (peer, own, stranger) = (sim.hosts[0].gid(), end.host.gid(), Gid::new([9; 16]));
    let send = header_for(&end, 0x04, 0);
    let other_block = Qpn::new(send.destination.get() ^ 0x80_0000);
    for (source, destination, header) in [
        (stranger, own, send),
        (peer, stranger, send),
        (peer, own, header_for(&end, 0x24, 0)),
        (peer, own, Header { destination: other_block, ..send }),
    ] {
        sim.network.inject(1, &forge::frame(forge::flow(source, destination), &header, &[1; 8]));
    }
    // The same two addresses on another VLAN are other hosts.
    let mut tagged = sim.frame([0, 1], &send, &[1; 8]);
    tagged.splice(12..12, [0x81, 0, 0, 7]);
    sim.network.inject(1, &tagged);
    sim.settle();
    let drops = [DropReason::WrongPeer, DropReason::WrongService, DropReason::UnknownQueuePair];
    assert_eq!(drops.map(|reason| end.host.drops(reason)), [3, 1, 1]);
    assert_eq!((sim.sent_by(1), end.statuses(), word(&target, 0)), (vec![], vec![], 0));

    sim.puppet_sends(&send, &[1; 8]);
    sim.settle();
    assert_eq!(end.statuses(), [Status::Success]);
}
