use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use xroce_lab::{Bridge, Host, LIMIT, Router, Wire, eventually, require, veth_pair};

fn carry_datagram(from: &Host, to: &Host, address: IpAddr) {
    let [sender, receiver] = [from, to].map(|host| host.run(|| UdpSocket::bind("[::]:0").unwrap()));
    receiver.set_read_timeout(Some(LIMIT)).unwrap();
    sender.send_to(&[7; 4000], (address, receiver.local_addr().unwrap().port())).unwrap();
    assert_eq!(receiver.recv(&mut [0; 5000]).unwrap(), 4000);
}

#[test]
fn every_topology_carries_both_families() {
    require!();
    let (_bridge, bridged) = Bridge::with_hosts(Wire::default());
    let (_router, routed) = Router::with_hosts(Wire::default());
    for [a, b] in [veth_pair(Wire { queues: 2, ..Wire::default() }), bridged, routed] {
        carry_datagram(&a, &b, b.ipv4.into());
        carry_datagram(&b, &a, a.ipv6.into());
        assert!(b.ip("address show").contains(&b.link_local.to_string()));
        let file = Path::new("/run/netns").join(a.name());
        drop(a);
        assert!(!file.exists());
    }
}

#[test]
fn the_bridge_loses_only_roce_and_captures_it_all() {
    require!("nft", "tcpdump");
    let (bridge, [a, b]) = Bridge::with_hosts(Wire::default());
    carry_datagram(&a, &b, b.ipv4.into());
    let sender = a.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    let send = |count| (0..count).for_each(|_| drop(sender.send_to(&[0; 8], (b.ipv4, 4791))));

    let capture = bridge.capture("udp port 4791");
    bridge.set_loss(100.0);
    send(10);
    eventually("ten losses", || bridge.lost_frames() == 10);
    carry_datagram(&a, &b, b.ipv4.into());
    bridge.set_loss(25.0);
    send(800);
    let pcap = capture.finish();
    assert!((100..300).contains(&bridge.lost_frames()));
    bridge.set_loss(0.0);
    assert_eq!(bridge.lost_frames(), 0);

    let (file_header, record_header, frame) = (24, 16, 50);
    assert_eq!(pcap.path().metadata().unwrap().len(), file_header + 810 * (record_header + frame));
}
