//! The codec and the manager against what Linux and a hardware adapter put on the wire.

use pcap_file::pcap::PcapReader;

use super::super::mad::{Addressing, Req, Timeout};
use super::*;

const RPING: &[u8] = include_bytes!("captures/cm-rping.pcap");
const REJECT: &[u8] = include_bytes!("captures/cm-reject.pcap");
const UDADDY: &[u8] = include_bytes!("captures/cm-sidr-udaddy.pcap");

/// The payloads of a capture's IPv4 datagrams to queue pair 1.
fn datagrams(pcap: &[u8]) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(pcap).unwrap();
    let mut found = Vec::new();
    while let Some(packet) = reader.next_packet() {
        let frame = packet.unwrap().data;
        let bth = &frame[if frame[12..14] == [0x81, 0] { 46 } else { 42 }..];
        if bth[0] == 0x64 && bth[5..8] == [0, 0, 1] {
            found.push(bth[20..][..DATAGRAM_BYTES].to_vec());
        }
    }
    found
}

fn request(bytes: &[u8]) -> Req {
    let Body::Req(request) = Mad::decode(bytes).unwrap().body else { panic!("not a REQ") };
    request
}

fn transmitted(manager: &mut Manager) -> Vec<u8> {
    manager.poll_transmit().expect("an answer").bytes.to_vec()
}

#[test]
fn every_message_from_linux_encodes_back_to_the_same_bytes() {
    let all = [RPING, REJECT, UDADDY].map(datagrams).concat();
    assert_eq!(all.len(), 9);
    for bytes in all {
        assert_eq!(Mad::decode(&bytes).unwrap().encode()[..], bytes);
    }
}

#[test]
fn request_from_linux_reads_as_tshark_shows_it() {
    let expected = Req {
        sender: CommunicationId(0x2a10_0925),
        addressing: Some(Addressing {
            space: PortSpace::Tcp,
            source: (ADDRESSES[CLIENT], 0xd803).into(),
            destination: (ADDRESSES[SERVER], PORT).into(),
        }),
        guid: 0x5054_c8ff_fefe_91a6,
        reliable: true,
        offer: Offer { responder_resources: 1, initiator_depth: 1, private_data: vec![0; 56], ..offer(0x1f) },
        psn: Psn::new(0xe4_5c93),
        sender_gid: ADDRESSES[CLIENT],
        receiver_gid: ADDRESSES[SERVER],
        route: Route {
            mtu: Mtu::Bytes1024,
            flow_label: 0xa4463,
            traffic_class: 0,
            hop_limit: 64,
            service_level: 0,
            ack_timeout: 17,
        },
        receiver_timeout: Timeout(20),
        sender_timeout: Timeout(20),
        retries: 15,
    };
    assert_eq!(request(&datagrams(RPING)[0]), expected);
}

#[test]
fn server_of_rping_answers_as_linux_did() {
    let [req, rep, rtu, dreq, drep] = &datagrams(RPING)[..] else { panic!("five messages") };
    let now = Instant::now();
    let mut server = Manager::new(0x5054_c0ff_feaf_de86, 0x07, Mtu::Bytes1024, 1);
    server.last_id = 0x35_16d2;
    server.listen(now, binding(PortSpace::Tcp), 3);

    server.handle_datagram(now, path(SERVER), req);
    let (id, Notice::Requested { remote_port: 0xd803, .. }) = server.poll_notice().unwrap() else { panic!() };
    // In the capture, the server's first request has the PSN that the REQ named.
    assert_eq!(server.terms(id).unwrap().send_psn, Psn::new(0xe4_5c93));
    server.connections.get_mut(&id).unwrap().terms.as_mut().unwrap().receive_psn = Psn::new(0x90_73f0);
    server.accept(now, id, Offer { responder_resources: 1, initiator_depth: 1, ..offer(0x2d) }).unwrap();
    assert_eq!(&transmitted(&mut server), rep);

    server.handle_datagram(now, path(SERVER), rtu);
    assert_eq!(server.poll_notice(), Some((id, Notice::Established)));
    server.handle_datagram(now, path(SERVER), dreq);
    assert_eq!(server.poll_notice(), Some((id, Notice::Disconnected)));
    assert_eq!(&transmitted(&mut server), drep);
}

#[test]
fn client_of_rping_answers_as_linux_did() {
    let [_, rep, rtu, dreq, drep] = &datagrams(RPING)[..] else { panic!("five messages") };
    let now = Instant::now();
    let mut client = Manager::new(1, 0x2a, Mtu::Bytes1024, 1);
    client.last_id = 0x10_0924;
    let id = client.connect(now, PortSpace::Tcp, path(CLIENT), (0xd803, PORT), ROUTE, offer(0x1f)).unwrap();
    client.connections.get_mut(&id).unwrap().transaction = 0x2_2509_102a;
    let ours = request(&transmitted(&mut client));

    client.handle_datagram(now, path(CLIENT), rep);
    let terms = client.terms(id).unwrap();
    assert_eq!((terms.send_psn, terms.receive_psn), (Psn::new(0x90_73f0), ours.psn));
    assert_eq!(terms.remote_queue_pair, Qpn::new(0x2d));
    client.establish(id).unwrap();
    assert_eq!(&transmitted(&mut client), rtu);
    client.disconnect(now, id).unwrap();
    assert_eq!(&transmitted(&mut client), dreq);
    client.handle_datagram(now, path(CLIENT), drep);
    assert_eq!(client.context.notices.back(), Some(&(id, Notice::Disconnected)));
}

#[test]
fn port_without_a_listener_is_rejected_as_linux_did() {
    let [req, rej] = &datagrams(REJECT)[..] else { panic!("two messages") };
    let mut server = manager(1);
    server.handle_datagram(Instant::now(), path(SERVER), req);
    assert_eq!(&transmitted(&mut server), rej);
}

#[test]
fn lookup_of_udaddy_is_answered_as_linux_did() {
    let [req, rep] = &datagrams(UDADDY)[..] else { panic!("two messages") };
    let (now, mut server) = (Instant::now(), manager(1));
    server.listen(now, binding(PortSpace::Udp), 0);
    server.handle_datagram(now, path(SERVER), req);
    let (id, _) = server.poll_notice().unwrap();
    server.accept(now, id, offer(0x2e)).unwrap();
    assert_eq!(&transmitted(&mut server), rep);
}

#[test]
fn request_from_a_hardware_adapter_is_admitted() {
    let Some(file) = xroce_lab::shared("captures/hardware/liteeth.pcap") else { return };
    let req = &datagrams(&std::fs::read(file).unwrap())[0];
    let (now, mut server) = (Instant::now(), manager(1));
    server.listen(now, Binding { port: 0x6b13, ..binding(PortSpace::Tcp) }, 0);
    let (local, remote) = ([192, 170, 1, 50].into(), [192, 170, 1, 2].into());
    server.handle_datagram(now, Path::new(local, remote, 0), req);

    let (id, Notice::Requested { remote_port: 0xaffa, .. }) = server.poll_notice().unwrap() else { panic!() };
    let terms = server.terms(id).unwrap();
    assert_eq!((terms.remote_queue_pair, terms.send_psn), (Qpn::new(0x144), Psn::new(0xcf_7bf6)));
    assert_eq!((terms.responder_resources, terms.initiator_depth), (16, 16));
    assert_eq!((terms.route.mtu, terms.route.ack_timeout), (Mtu::Bytes1024, 18));
}

#[test]
fn damaged_messages_never_panic_or_outlive_their_owners() {
    let originals = [RPING, REJECT, UDADDY].map(datagrams).concat();
    let mut random = fastrand::Rng::with_seed(7);
    let mut link = Link::new();
    link.fates = Box::new(std::iter::repeat(Fate::Lose));
    let mut owned = Vec::new();
    for _ in 0..20_000 {
        let mut bytes = random.choice(&originals).unwrap().clone();
        if let Some(&CommunicationId(id)) = owned.last().filter(|_| random.bool()) {
            bytes[28..32].copy_from_slice(&id.to_be_bytes());
        }
        for _ in 0..random.usize(..4) {
            bytes[random.usize(..190)] = random.u8(..);
        }
        bytes.truncate(random.usize(..20 * DATAGRAM_BYTES));
        let server = &mut link.sides[SERVER];
        server.handle_datagram(link.now, path(SERVER), &bytes);
        while let Some((id, notice)) = server.poll_notice() {
            if let Notice::Requested { .. } = notice {
                server.claim(id);
                server.accept(link.now, id, offer(0x2d)).unwrap();
                owned.push(id);
            }
        }
    }
    assert!(owned.len() > 100 && link.sides[SERVER].counters().malformed > 100);
    owned.into_iter().for_each(|id| link.sides[SERVER].release(link.now, id));
    link.run_until_idle();
    link.assert_nothing_is_left();
}
