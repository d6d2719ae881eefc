//! Ports on a veth pair, held to what tcpdump sees between them.

use std::net::{IpAddr, UdpSocket};

use xroce_lab::{Bridge, Host, Wire, eventually, require, veth_pair};

use super::*;
use crate::port::{Frame, MAX_FRAME_BYTES, Port, PortDrops};
use crate::wire::{
    Addressing, Envelope, Framing, Gid, Header, Opcode, Packet, Psn, Qpn, ROCE_UDP_PORT, code,
};

fn holder(host: &Host) -> Holder {
    let ifindex = host.sh("cat /sys/class/net/eth0/ifindex").trim().parse().unwrap();
    Holder { ifindex, vlan: None, mac: host.mac }
}

fn open(host: &Host, trains: bool, workers: usize) -> Result<UdpSockets, UdpError> {
    let (holder, addresses) =
        (holder(host), [host.ipv4.into(), host.ipv6.into()].map(<Gid as From<IpAddr>>::from));
    let config = UdpConfig { udp_port: ROCE_UDP_PORT, memory_budget_bytes: usize::MAX, trains };
    host.run(|| {
        let mut sockets = UdpSockets::open(&config, workers)?;
        let own = addresses.iter().map(|&gid| ((gid, None), holder.ifindex)).collect();
        sockets.set_table(Table { own, host: addresses.into_iter().collect() });
        sockets.bind(&[holder]).map(|()| sockets)
    })
}

fn port(host: &Host, trains: bool) -> UdpPort {
    open(host, trains, 1).unwrap().ports().unwrap().remove(0)
}

/// A SEND whose PSN and payload follow from `number`.
fn frame([from, to]: &[Host; 2], framing: Framing, number: u32, bytes: usize) -> Vec<u8> {
    let gid = |host: &Host| {
        Gid::from(if framing == Framing::Ipv4 { IpAddr::from(host.ipv4) } else { host.ipv6.into() })
    };
    let envelope = Envelope::new(Addressing {
        framing,
        source_mac: from.mac,
        vlan: None,
        source: gid(from),
        destination: gid(to),
        traffic_class: 0x6a,
        flow_label: if framing == Framing::Ipv4 { 0 } else { 0x12345 },
        hop_limit: 9,
        source_port: 0xc123,
        destination_port: ROCE_UDP_PORT,
    });
    let header = Header::new(Opcode::from_code(code::SEND_ONLY), Qpn::new(77), Psn::new(number));
    let mut frame = vec![number as u8; envelope.frame_bytes(&header, bytes)];
    envelope.seal(&mut (&mut frame[..]).into(), to.mac, &header, bytes);
    frame
}

fn gist(frame: Frame<'_>) -> impl PartialEq + std::fmt::Debug + use<> {
    let packet @ Packet { network, .. } = Packet::parse(frame).unwrap();
    let flow = Addressing { source_port: 0, ..network.flow(&frame.to_vec()).unwrap().0 };
    (packet.is_intact(), flow, packet.header, packet.payload.to_vec())
}

/// Sends runs of seeded sizes in both families, and checks that just those come. Returns how many.
fn exchange(hosts: &[Host; 2], sender: &mut UdpPort, receiver: &mut UdpPort, gives_up: bool) -> usize {
    let (mut random, mut frames) = (fastrand::Rng::with_seed(7), Vec::new());
    for _ in 0..40 {
        let framing = if random.bool() { Framing::Ipv4 } else { Framing::Ipv6 };
        let bytes = [0, 1, 124, 125, 1024, 4096][random.usize(..6)];
        for _ in 0..[1, 2, 17, 70][random.usize(..4)] {
            frames.push(frame(hosts, framing, frames.len() as u32, bytes));
        }
    }
    for flight in frames.chunks(100) {
        for frame in flight {
            // One that is not committed leaves no trace.
            sender.reserve(MAX_FRAME_BYTES).unwrap().head.fill(0xee);
            assert!(sender.send_frame(frame[..].into()));
        }
        if gives_up {
            sender.sender.give_up_trains();
        }
        assert!(!sender.flush());
        let mut received = Vec::new();
        eventually("every frame", || {
            while let frames @ 1.. = receiver.receive(random.usize(1..80)) {
                assert!((0..frames).all(|index| receiver.vouches_for(index)));
                received.extend((0..frames).map(|index| gist(receiver.frame(index))));
            }
            received.len() >= flight.len()
        });
        assert!(received.into_iter().eq(flight.iter().map(|frame| gist(frame[..].into()))));
    }
    assert_eq!([sender.drops(), receiver.drops()], [PortDrops::default(); 2]);
    frames.len()
}

#[test]
fn whole_trains_come_back_as_the_frames_that_made_them() {
    require!();
    let hosts = veth_pair(Wire::default());
    exchange(&hosts, &mut port(&hosts[0], true), &mut port(&hosts[1], true), false);
}

#[test]
fn every_packet_on_the_wire_has_the_right_icrc() {
    require!("ethtool", "tcpdump", "tshark");
    let (bridge, hosts) = Bridge::with_hosts(Wire::default());
    hosts[0].sh("ethtool -K eth0 tx-udp-segmentation off");
    for (trains, gives_up) in [(true, false), (true, true), (false, false)] {
        let capture = bridge.capture("udp port 4791");
        let frames = exchange(&hosts, &mut port(&hosts[0], trains), &mut port(&hosts[1], true), gives_up);
        let pcap = capture.finish();
        pcap.check_icrc();
        let count = |filter| pcap.tshark(&["-Y", filter]).lines().count();
        assert_eq!(count("infiniband && udp.srcport >= 49152 && !(ip.flags.df == 0)"), frames);
        assert_eq!(
            count(if trains { "ip.id == 63" } else { "ip.id > 0 || udp.checksum > 0" }) != 0,
            trains && !gives_up
        );
    }
}

#[test]
fn a_datagram_that_is_not_the_devices_is_counted() {
    require!();
    let [host, peer] = &veth_pair(Wire { mtu: 9000, queues: 1 });
    host.ip("address add 198.18.0.77/24 dev eth0");
    let mut port = port(host, true);
    let send = |from: &Host, to: IpAddr, bytes| {
        let any: IpAddr = if to.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
        from.run(|| UdpSocket::bind((any, 0)))
            .unwrap()
            .send_to(&vec![4; bytes], (to, ROCE_UDP_PORT))
            .unwrap();
    };
    send(peer, [198, 18, 0, 77].into(), 16);
    send(peer, host.ipv4.into(), 8000);
    send(host, host.ipv4.into(), 16);
    send(host, host.ipv6.into(), 16);
    let expected = PortDrops { no_gid: 1, oversize: 1, forged_source: 2, ..PortDrops::default() };
    eventually("the counts", || port.receive(64) == 0 && port.drops() == expected);
    // Anyone may send from the peer's address to the host's own.
    host.sysctl("net/ipv6/ip_nonlocal_bind", "1");
    let impostor = host.run(|| UdpSocket::bind((peer.ipv6, 0))).unwrap();
    impostor.send_to(&[4; 100], (host.ipv6, ROCE_UDP_PORT)).unwrap();
    eventually("a frame", || port.receive(64) == 1);
    assert_eq!(port.frame(0).len(), 14 + 40 + 8);
    for bytes in [0, 3, 16, 17, 4000] {
        send(peer, host.ipv4.into(), bytes);
        eventually("a frame", || port.receive(64) == 1);
        assert!(!port.vouches_for(0) && !Packet::parse(port.frame(0)).is_ok_and(|packet| packet.is_intact()));
    }
}

#[test]
fn a_port_that_is_taken_names_its_holder_and_no_second_device_shares_one() {
    require!();
    let hosts @ [peer, host] = &veth_pair(Wire::default());
    let ours = format!("[{}]", std::process::id());
    let socket = host.run(|| UdpSocket::bind((host.ipv4, ROCE_UDP_PORT))).unwrap();
    assert!(open(host, true, 1).err().unwrap().to_string().contains(&ours));
    drop(socket);
    let sockets = open(host, true, 3).unwrap();
    assert!(matches!(open(host, true, 3), Err(UdpError::PortTaken { .. })));
    // Any one device keeps it on every interface.
    let guards = [(); 2].map(|()| host.run(|| Guard::new(ROCE_UDP_PORT)).unwrap());
    drop(sockets);
    let elsewhere = host.run(super::socket::Socket::new).unwrap();
    elsewhere.set(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, 99).unwrap();
    assert!(elsewhere.bind(ROCE_UDP_PORT).is_err());
    // And they take nothing from a successor.
    exchange(hosts, &mut port(peer, true), &mut port(host, true), false);
    drop(guards);
    eventually("the port to be free", || elsewhere.bind(ROCE_UDP_PORT).is_ok());
}

#[test]
fn packets_leave_without_their_flow_label_once_anyone_has_leased_one() {
    require!("ping");
    let hosts = veth_pair(Wire::default());
    let mut lessee = hosts[0].command("ping");
    let lessee = xroce_lab::Process::spawn(lessee.args(["-F", "0x777", &hosts[1].ipv6.to_string()]));
    eventually("the lease", || hosts[0].sh("cat /proc/net/ip6_flowlabel").contains("00777"));
    let (mut sender, mut receiver) = (port(&hosts[0], true), port(&hosts[1], true));
    assert!(sender.send_frame(frame(&hosts, Framing::Ipv6, 1, 8)[..].into()) && !sender.flush());
    eventually("the frame", || receiver.receive(1) == 1);
    assert!(receiver.vouches_for(0) && sender.drops() == PortDrops::default());
    drop(lessee);
}
