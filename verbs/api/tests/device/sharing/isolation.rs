//! Who is admitted, and what a member that does not play by the rules can do.

use std::net::IpAddr;

use rustix::net;
use serde_json::json;
use xroce_datapath::journal::{Ack, AckTable};
use xroce_datapath::port::Port;
use xroce_lab::{Wire, eventually, exclusive, require, veth_pair};

use super::mock::*;
use super::*;

const RC_SEND: u8 = 0x04;
const RC_FLUSH: u8 = 0x1c;
const UD_SEND: u8 = 0x64;
const XRC_SEND: u8 = 0xa4;
const XRC_ACK: u8 = 0xb1;

/// Has the mock send a frame, and returns whether the server passed it on.
fn gets_through(server: &Server, mock: &mut Mock, frame: &[u8]) -> bool {
    let forbidden = || server.counters().drops.get(DropReason::Forbidden);
    let before = forbidden();
    mock.send(frame);
    // This one is always refused, which shows that the lane was read.
    mock.send(&frame[..5]);
    // The server empties the lane before it withdraws a target, and the next answer comes after that.
    let target = json!({"Target": {"host": "198.18.9.9", "number": 9}});
    mock.want(target.clone()).unwrap();
    say(&mock.server, PROTOCOL, json!({"Unwant": target}));
    mock.want(port(60000, "Shared")).unwrap();
    let refused = forbidden() - before;
    assert_ne!(refused, 0, "the server has yet to read the lane");
    refused == 1
}

#[test]
fn users_of_a_server_reach_each_other_but_cannot_take_each_others_peers() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let [first, twin, second] = [61001, 61001, 61002].map(|user| open(&a, user).unwrap());
    let remote = open(&b, ROOT).unwrap();
    meet(&first, &second, &a);
    meet(&remote, &second, &a);
    multicast_among(&[&first, &twin, &second, &remote]);

    let [here, there] = End::connected(&first, &remote);
    let error = End::reliable(&second).connect(&there).unwrap_err();
    assert!(error.to_string().contains("another user's queue pair is connected"), "{error}");
    drop(here);
    eventually("the peer to be free", || End::reliable(&second).connect(&there).is_ok());
}

#[test]
fn a_member_can_send_only_its_own_roce_and_harm_only_itself() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let mut mock = Mock::join(&a);
    let (victim, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    let [here, there] = End::connected(&victim, &remote);
    let (own, theirs) = (u32::from(mock.block) << 16 | 99, here.queue_pair.number());

    let honest = frame(&a, &b, UD_SEND, (Qpn::new(99), own), &[0; 8]);
    let changed = |at: usize, value: u8| [&honest[..at], &[value], &honest[at + 1..]].concat();
    let forbidden = [
        frame(&a, &b, UD_SEND, (Qpn::new(99), theirs.get()), &[0; 8]),
        frame(&a, &b, RC_SEND, (there.queue_pair.number(), 0), &[]),
        frame(&a, &a, RC_SEND, (theirs, 0), &[]),
        frame(&a, &b, RC_FLUSH, (there.queue_pair.number(), 0), &[0; 12]),
        frame(&a, &b, XRC_SEND, (there.queue_pair.number(), own), &[]),
        frame(&a, &a, XRC_ACK, (theirs, own), &[]),
        // Source MAC, ethertype, IP protocol, source address, UDP port.
        changed(11, 9),
        changed(13, 6),
        changed(23, 6),
        changed(29, 9),
        changed(37, 53),
        honest[..5].to_vec(),
    ];
    forbidden.iter().chain([&honest]).for_each(|frame| mock.send(frame));
    eventually("the honest frame", || server.counters().relayed_packets != 0);
    let counters = server.counters();
    assert_eq!(
        (counters.drops.get(DropReason::Forbidden), counters.relayed_packets),
        (forbidden.len() as u64, 1)
    );

    here.write_to(&there, 1);
    there.write_to(&here, 2);
    assert_eq!(mock.lane.receive(64), 0, "it saw another's frames");

    let sender = End::datagram(&remote);
    eventually("its ring to overflow", || {
        for _ in 0..64 {
            sender.send_datagram(IpAddr::from(a.ipv4), Qpn::new(own), 4096);
            succeed(&sender.queue);
        }
        server.counters().drops.get(DropReason::ProcessBehind) != 0
    });
    here.write_to(&there, 3);
    rustix::io::pwrite(&mock.memory, &pattern(4, 1 << 20), 8).unwrap();
    eventually("the nonsense to be noticed", || {
        server.counters().drops.get(DropReason::InvalidDescriptor) != 0
    });
    there.write_to(&here, 5);
}

#[test]
fn on_one_host_a_queue_pair_hears_only_the_process_that_it_named() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let (server, mut mock) = (serve(&a), Mock::join(&a));
    let [first, second] = [61001, 61002].map(|user| open(&a, user).unwrap());
    let [one, other] = [&first, &second].map(End::reliable);
    let number = one.queue_pair.number();
    // Being the first to name it gains nothing.
    mock.want(json!({"Target": {"host": a.ipv4, "number": number.get()}})).unwrap();
    assert!(mock.want(json!({"Sender": {"number": number.get(), "block": mock.block}})).is_err());
    one.connect(&other).and_then(|()| other.connect(&one)).unwrap();
    assert!(!gets_through(&server, &mut mock, &frame(&a, &a, RC_SEND, (number, 0), &[])));
    other.write_to(&one, 1);
}

#[test]
fn a_peer_is_taken_however_its_address_and_number_are_written() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let (server, mut mock) = (serve(&a), Mock::join(&a));
    let (user, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    let [_here, there] = End::connected(&user, &remote);
    let number = there.queue_pair.number();
    for host in [IpAddr::from(b.ipv4), b.ipv4.to_ipv6_mapped().into()] {
        for written in [number.get(), number.get() | 1 << 24] {
            let objection = mock.want(json!({"Target": {"host": host, "number": written}})).unwrap_err();
            assert!(objection.contains("another user's queue pair is connected"), "{objection}");
        }
    }
    assert!(!gets_through(&server, &mut mock, &frame(&a, &b, RC_SEND, (number, 0), &[])));
}

#[test]
fn the_next_process_in_a_block_inherits_no_right_to_send_across_a_restart() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let [receiver, ending, staying] = [(); 3].map(|()| Mock::join(&a));
    let [stale, live] = [20, 21].map(|slot| Qpn::new(u32::from(receiver.block) << 16 | slot));
    for (number, sender) in [(stale, &ending), (live, &staying)] {
        receiver.want(json!({"Sender": {"number": number.get(), "block": sender.block}})).unwrap();
    }
    let block = ending.block;
    drop(ending);
    assert!(hear(&receiver.server).0.get("Gone").is_some());
    let heir = Mock::join_in(&a, Some(block));

    drop(server);
    let server = serve(&a);
    let [receiver, mut heir, mut staying] = [receiver, heir, staying].map(|mock| mock.rejoin(&a));
    receiver.want(json!({"Sender": {"number": stale.get(), "block": block}})).unwrap();
    assert!(gets_through(&server, &mut staying, &frame(&a, &a, RC_SEND, (live, 0), &[])));
    assert!(!gets_through(&server, &mut heir, &frame(&a, &a, RC_SEND, (stale, 0), &[])));

    // Nor can it acknowledge in the name of the process before it.
    let ack = Ack { peer: stale.get(), psn: 7, msn: 1, at_nanos: 1 };
    AckTable::map(&heir.acks).unwrap().set(Qpn::new(20), ack);
    drop(heir);
    let news = hear(&receiver.server).0;
    assert!(news.get("Gone").is_some(), "{news}");
}

#[test]
fn only_the_member_that_got_a_request_may_answer_it() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let [mut client, mut listener, mut stranger] = [(); 3].map(|()| Mock::join(&a));
    listener.want(port(7471, "Listening")).unwrap();
    let request = u32::from(client.block) << 24 | 5;
    let passes = |mock: &mut Mock, attribute: u8, receiver: u32, source_port: u16| {
        let (mut message, own) = ([0; 256], u32::from(mock.block) << 24 | 5);
        (message[1], message[17]) = (7, attribute);
        let ids = if attribute == 0x18 { [receiver, 0] } else { [own, receiver] };
        message[24..32].copy_from_slice(ids.map(u32::to_be_bytes).as_flattened());
        // The queue pair that it offers, as a reply and as a request.
        (message[36], message[56]) = (mock.block, mock.block);
        message[38..40].copy_from_slice(&7471_u16.to_be_bytes());
        message[166..168].copy_from_slice(&source_port.to_be_bytes());
        gets_through(&server, mock, &frame(&a, &a, UD_SEND, (Qpn::MANAGEMENT, 1), &message))
    };
    assert!(!passes(&mut client, 0x10, 0, 1023), "a request came from one of root's ports");
    assert!(passes(&mut client, 0x10, 0, 1024));
    // MRA, REJ, REP, DREQ and SIDR_REP.
    for attribute in [0x11, 0x12, 0x13, 0x15, 0x18] {
        let outcomes = [&mut stranger, &mut listener].map(|mock| passes(mock, attribute, request, 0));
        assert_eq!(outcomes, [false, true], "{attribute:#x}");
    }
    let other_class = frame(&a, &a, UD_SEND, (Qpn::MANAGEMENT, 1), &[4; 256]);
    assert!(!gets_through(&server, &mut stranger, &other_class));
}

#[test]
fn an_application_admits_only_its_own_user_and_joins_only_its_own_users_or_roots() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let refusal = |user| open(&a, user).unwrap_err().to_string();
    let owner = open(&a, ROOT).unwrap();
    assert!(refusal(61001).contains("of user 0, which admits no other user"), "{}", refusal(61001));
    let mut config = Config::default();
    config.udp_port = 4792;
    assert!(
        a.run(|| Device::open(INTERFACE, &config)).unwrap_err().to_string().contains("port 4791, not 4792")
    );
    drop(owner);

    let _squatter = as_user(&a, 61002, || listen("owner"));
    for user in [ROOT, 61001] {
        assert!(
            refusal(user).contains("of user 61002, which would see this user's frames"),
            "{}",
            refusal(user)
        );
    }
}

#[test]
fn both_sides_of_a_version_mismatch_name_both_versions() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let names_both = |text: &str| text.contains("xroce 9.8.7") && text.contains(env!("CARGO_PKG_VERSION"));
    let owner = open(&a, ROOT).unwrap();
    let refusal = a.run(|| hear(&apply(&abstract_name("owner"), 99, Some(1), 1)).0).to_string();
    assert!(names_both(&refusal), "{refusal}");
    drop(owner);

    let listener = a.run(|| listen("owner"));
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| open(&a, ROOT).unwrap_err().to_string());
        say(&net::accept(&listener).unwrap(), 99, json!("anything"));
        let error = opening.join().unwrap();
        assert!(names_both(&error), "{error}");
    });
}

#[test]
fn a_member_that_ends_leaves_one_ack_at_most_and_only_where_it_could_send() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let (ending, survivor) = (Mock::join(&a), Mock::join(&a));
    let [connected, other] = [20, 21].map(|slot| u32::from(survivor.block) << 16 | slot);
    survivor.want(json!({"Sender": {"number": connected, "block": ending.block}})).unwrap();
    let acks = AckTable::map(&ending.acks).unwrap();
    for (slot, peer) in (0..1 << 16).zip([connected, other, 0xff_ffff].into_iter().cycle()) {
        acks.set(Qpn::new(slot), Ack { peer, psn: 7, msn: 1, at_nanos: 1 });
    }
    drop(ending);
    let [ack, gone] = [(); 2].map(|()| hear(&survivor.server).0);
    assert_eq!((&ack["LastAck"]["to"], &ack["LastAck"]["psn"]), (&json!(connected), &json!(7)));
    assert!(gone.get("Gone").is_some(), "{gone}");
}
