//! Who is admitted, and what a member that does not play by the rules can do.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, SocketAddrUnix, SocketType,
};
use serde_json::{Value, json};
use xroce_datapath::fork::NotInherited;
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::ShmPort;
use xroce_lab::{Wire, eventually, exclusive, require, veth_pair};

use super::*;

fn socket(name: &str) -> (OwnedFd, SocketAddrUnix) {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)
            .unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(LIMIT)).unwrap();
    let ifindex = net::netdevice::name_to_index(&socket, INTERFACE).unwrap();
    (socket, SocketAddrUnix::new_abstract_name(format!("xroce-share/{ifindex}/{name}").as_bytes()).unwrap())
}

fn try_listen(name: &str) -> Option<OwnedFd> {
    let (socket, address) = socket(name);
    net::bind(&socket, &address).and_then(|()| net::listen(&socket, 8)).ok().map(|()| socket)
}

fn say(socket: &OwnedFd, protocol: u32, message: Value) {
    let letter = json!({"protocol": protocol, "version": "9.8.7", "message": message});
    rustix::io::write(socket, letter.to_string().as_bytes()).unwrap();
}

fn hear(socket: &OwnedFd) -> (Value, Vec<OwnedFd>) {
    let (mut bytes, mut space) = ([0; 8192], [MaybeUninit::uninit(); 256]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = net::RecvFlags::CMSG_CLOEXEC;
    let length = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).unwrap().bytes;
    let descriptors = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    (serde_json::from_slice::<Value>(&bytes[..length]).unwrap()["message"].take(), descriptors)
}

fn apply(protocol: u32, block: u8) -> OwnedFd {
    let (socket, address) = socket("owner");
    net::connect(&socket, &address).unwrap();
    let application =
        json!({"block": block, "workers": 1, "udp_port": 4791, "privileged": true, "serving": false});
    say(&socket, protocol, json!({"Apply": application}));
    socket
}

/// A member that writes its own frames, and never reads any.
struct Mock {
    lane: ShmPort,
    memory: OwnedFd,
    _sockets: [OwnedFd; 2],
}

impl Mock {
    /// Returns its block too. It comes before the devices, so only the server's is taken.
    fn join(host: &Host) -> (Self, u8) {
        as_user(host, 61009, || {
            let claim = |number| Some((try_listen(&format!("block/{number}"))?, number));
            let (block, number) = claim(1).or_else(|| claim(2)).unwrap();
            let owner = apply(1, number);
            let [memory, doorbell] = hear(&owner).1.try_into().unwrap();
            let (welcome, program) = hear(&owner);
            assert!(welcome.get("Welcome").is_some() && program.is_empty(), "{welcome}");
            let lane =
                ShmPort::adopt([memory.try_clone().unwrap(), doorbell].map(NotInherited::new)).unwrap();
            (Self { lane, memory, _sockets: [block, owner] }, number)
        })
    }

    fn send(&mut self, frame: &[u8]) {
        self.lane.reserve(frame.len()).unwrap().write(0, frame);
        self.lane.commit();
        self.lane.flush();
    }
}

/// A packet with this opcode and a DETH, over IPv4. The owner does not check the ICRC.
fn frame(from: &Host, to: &Host, opcode: u8, destination: Qpn, source: u32) -> Vec<u8> {
    let ip =
        [&[0x45, 0, 0, 60, 0, 0, 0x40, 0, 64, 17, 0, 0][..], &from.ipv4.octets(), &to.ipv4.octets()].concat();
    let (udp, bth) = ([0xc0, 0, 0x12, 0xb7, 0, 40, 0, 0], [opcode, 0x40, 0xff, 0xff]);
    let words = [destination.get(), 0, QUEUE_KEY, source, 0, 0, 0].map(u32::to_be_bytes);
    [&to.mac[..], &from.mac, &[8, 0], &ip, &udp, &bth, words.as_flattened()].concat()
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
    let (mut mock, block) = Mock::join(&a);
    let (victim, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    let [here, there] = End::connected(&victim, &remote);
    let (own, theirs) = (u32::from(block) << 16 | 99, here.queue_pair.number());

    let (rc_send, ud_send) = (0x04, 0x64);
    let honest = frame(&a, &b, ud_send, Qpn::new(99), own);
    let changed = |at: usize, value: u8| [&honest[..at], &[value], &honest[at + 1..]].concat();
    let forbidden = [
        frame(&a, &b, ud_send, Qpn::new(99), theirs.get()),
        frame(&a, &b, rc_send, there.queue_pair.number(), 0),
        frame(&a, &a, rc_send, theirs, 0),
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
    let impostor = as_user(&a, 61009, || hear(&apply(1, (theirs.get() >> 16) as u8)).0);
    assert!(impostor["Refusal"]["reason"].as_str().unwrap().contains("is not this process's"));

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

    let _squatter = as_user(&a, 61002, || try_listen("owner").unwrap());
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
    let refusal = a.run(|| hear(&apply(99, 1)).0).to_string();
    assert!(names_both(&refusal), "{refusal}");
    drop(owner);

    let listener = a.run(|| try_listen("owner").unwrap());
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| open(&a, ROOT).unwrap_err().to_string());
        say(&net::accept(&listener).unwrap(), 99, json!("anything"));
        let error = opening.join().unwrap();
        assert!(names_both(&error), "{error}");
    });
}
