use xroce_lab::{Bridge, LIMIT, Router, Wire, eventually, require, veth_pair};

use xroce_netdev::Flow;

use crate::{assert_says, ip, open};

#[test]
fn a_peer_on_the_link_is_reached_from_the_matching_address() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    a.ip("address add 198.19.0.1/24 dev eth0");
    b.ip("address add 198.19.0.2/24 dev eth0");
    let interface = open(&a, "eth0");
    for (source, destination) in [
        (a.ipv4.into(), b.ipv4.into()),
        (ip("198.19.0.1"), ip("198.19.0.2")),
        (a.ipv6.into(), b.ipv6.into()),
        (a.link_local.into(), b.link_local.into()),
    ] {
        let route = interface.route(None, destination).unwrap();
        assert_eq!((route.source.ip, route.next_hop.ip(), route.local), (source, destination, false));
        assert_eq!(route.next_hop.wait(LIMIT).unwrap(), b.mac);
    }
    let chosen = interface.route(Some(ip("::ffff:198.19.0.1")), ip("::ffff:198.18.0.2")).unwrap();
    assert_eq!(chosen.source.ip, ip("198.19.0.1"));
    let chosen = interface.route(Some(a.link_local.into()), b.ipv6.into()).unwrap();
    assert_eq!(chosen.source.ip, a.link_local);
}

#[test]
fn a_routed_peer_is_reached_through_the_gateway_with_the_routes_hop_limit() {
    require!();
    let (_router, [a, b]) = Router::with_hosts(Wire::default());
    a.sysctl("net/ipv4/ip_default_ttl", "33");
    a.sysctl("net/ipv6/conf/eth0/hop_limit", "44");
    a.ip("route add 198.19.0.0/24 via 198.18.0.254 hoplimit 5");
    a.ip("route add 198.19.1.0/24 via inet6 2001:db8::fe");
    a.ip("route add 2001:db8:9::/64 via 2001:db8::fe hoplimit 6");
    let interface = open(&a, "eth0");
    for (destination, gateway, hop_limit) in [
        (b.ipv4.into(), "198.18.0.254", 33),
        (b.ipv6.into(), "2001:db8::fe", 44),
        (ip("198.19.0.1"), "198.18.0.254", 5),
        (ip("198.19.1.1"), "2001:db8::fe", 33),
        (ip("2001:db8:9::1"), "2001:db8::fe", 6),
    ] {
        let route = interface.route(None, destination).unwrap();
        assert_eq!((route.next_hop.ip(), route.hop_limit), (ip(gateway), hop_limit), "{destination}");
        assert_eq!(route.next_hop.wait(LIMIT).unwrap(), [2, 0, 0, 0, 0, 0xfe]);
    }
}

#[test]
fn rules_and_ecmp_go_by_the_flow_and_a_route_has_its_own_mtu() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    a.sysctl("net/ipv4/fib_multipath_hash_policy", "1");
    a.sh("ip route add 198.19.0.0/24 mtu 1500 nexthop via 198.18.0.10 nexthop via 198.18.0.11
        ip route add default via 198.18.0.12 table 12; ip rule add ipproto udp dport 4792 table 12
        ip route add default via 198.18.0.13 table 13; ip rule add tos 0x10 table 13");
    let interface = open(&a, "eth0");
    let route = |traffic_class, source_port, destination_port| {
        interface
            .route_from(None, ip("198.19.0.1"), Flow { traffic_class, source_port, destination_port })
            .unwrap()
    };
    let gateways: std::collections::BTreeSet<_> =
        (0..64).map(|n| route(0, 0xc000 + n, 4791).next_hop.ip()).collect();
    assert_eq!(gateways, [ip("198.18.0.10"), ip("198.18.0.11")].into());
    assert_eq!(
        [route(0, 1, 4792), route(0x10, 1, 4791)].map(|it| it.next_hop.ip()),
        [ip("198.18.0.12"), ip("198.18.0.13")]
    );
    assert_eq!([route(0, 1, 4791), route(0, 1, 4792)].map(|it| it.mtu), [1500, 4200]);
}

#[test]
fn a_next_hop_follows_its_route_and_its_rules() {
    require!();
    let (_bridge, [a, b, c]) = Bridge::with_hosts(Wire::default());
    a.ip("route add default via 198.18.0.2");
    let interface = open(&a, "eth0");
    let [moved, staying] =
        ["198.19.0.1", "198.19.0.2"].map(|peer| interface.route(None, ip(peer)).unwrap().next_hop);
    assert_eq!(moved.wait(LIMIT).unwrap(), b.mac);
    a.ip("route add 198.19.0.1 via 198.18.0.3");
    eventually("the new gateway", || moved.mac() == Some(c.mac));
    a.sh("ip route add default via 198.18.0.2 table 7; ip rule add to 198.19.0.1 table 7");
    eventually("the old one", || moved.mac() == Some(b.mac));
    assert_eq!((staying.mac(), staying.ip()), (Some(b.mac), b.ipv4.into()));
}

#[test]
fn own_addresses_and_groups_need_no_neighbour() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    for (name, destination, source, mac, local) in [
        ("eth0", "198.18.0.1", "198.18.0.1", a.mac, true),
        ("eth0", "2001:db8::1", "2001:db8::1", a.mac, true),
        ("eth0", "239.129.2.3", "198.18.0.1", [1, 0, 0x5e, 1, 2, 3], false),
        ("eth0", "ff0e::a:102:304", "2001:db8::1", [0x33, 0x33, 1, 2, 3, 4], false),
        ("lo", "127.0.1.1", "127.0.0.1", [0; 6], true),
        ("lo", "::1", "::1", [0; 6], true),
    ] {
        let route = open(&a, name).route(None, ip(destination)).unwrap();
        assert_eq!((route.source.ip, route.next_hop.mac(), route.local), (ip(source), Some(mac), local));
    }
}

#[test]
fn the_second_interface_on_a_subnet_reaches_it_too() {
    require!();
    let (bridge, [a, b]) = Bridge::with_hosts(Wire::default());
    a.ip(&format!("link add eth1 up type veth peer name second netns {}", bridge.name()));
    bridge.ip("link set second master br0 up");
    a.wait_for_carrier("eth1");
    a.ip("address add 198.18.0.9/24 dev eth1");
    a.ip("address add 2001:db8::9/64 dev eth1 nodad");
    let second = open(&a, "eth1");
    for (source, destination) in [(ip("198.18.0.9"), b.ipv4.into()), (ip("2001:db8::9"), b.ipv6.into())] {
        for given in [None, Some(source)] {
            let route = second.route(given, destination).unwrap();
            assert_eq!((route.source.ip, route.next_hop.wait(LIMIT).unwrap()), (source, b.mac));
        }
    }
}

#[test]
fn a_destination_out_of_reach_is_explained() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    a.ip("link add eth1 up type veth peer name eth2");
    a.ip("link set eth2 up");
    a.ip("address add 198.19.0.1/24 dev eth1");
    a.ip("address add 2001:db8:1::1/64 dev eth1 nodad");
    let interface = open(&a, "eth0");
    for (source, destination, expected) in [
        (None, "198.19.0.2", "leaves by eth1, not eth0"),
        (Some("198.18.0.1"), "198.19.0.2", "leaves by eth1, not eth0"),
        (Some("2001:db8::1"), "2001:db8:1::2", "leaves by eth1, not eth0"),
        (None, "198.19.0.1", "belongs to this host but not to eth0"),
        (None, "198.19.9.9", "no route to 198.19.9.9 through eth0"),
        (None, "2001:db8:9::9", "no route to 2001:db8:9::9 through eth0"),
        (None, "0.0.0.0", "not the address of a host"),
        (None, "198.18.0.255", "not the address of a host"),
        (Some("198.19.0.1"), "198.18.0.2", "198.19.0.1 is not an address of eth0"),
        (Some("198.18.0.1"), "2001:db8::2", "is IPv4 and the destination 2001:db8::2 is IPv6"),
    ] {
        assert_says(interface.route(source.map(ip), ip(destination)), expected);
    }
    a.ip("-4 address flush dev eth0");
    assert_says(open(&a, "eth0").route(None, b.ipv4.into()), "eth0 has no IPv4 address");
}
