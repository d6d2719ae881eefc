use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::netdev::{Mac, NextHop};
use xroce_lab::{Bridge, LIMIT, Wire, eventually, require, veth_pair};
use xroce_netdev::Interface;

use crate::{assert_says, ip, open, unprivileged};

const NEW_MAC: Mac = [2, 0, 0, 0, 0, 0xaa];

fn hop(interface: &Interface, destination: impl Into<std::net::IpAddr>) -> Arc<NextHop> {
    interface.route(None, destination.into()).unwrap().next_hop
}

#[test]
fn a_cold_table_is_filled_without_privileges() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    assert_eq!(a.ip("neighbour show"), "");
    unprivileged(&a, || {
        let interface = Interface::open("eth0").unwrap();
        for hop in [hop(&interface, b.ipv4), hop(&interface, b.ipv6), hop(&interface, b.link_local)] {
            assert_eq!(hop.wait(LIMIT).unwrap(), b.mac);
        }
        interface.join_multicast(ip("239.1.1.1"), &interface.state().addresses[0]).unwrap();
    });
}

#[test]
fn a_next_hop_is_shared_and_freed_with_its_last_user() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let first = hop(&interface, b.ipv4);
    assert!(Arc::ptr_eq(&first, &hop(&interface, b.ipv4)));
    let weak = Arc::downgrade(&first);
    drop(first);
    eventually("the next hop to be freed", || weak.strong_count() == 0);
}

#[test]
fn an_absent_neighbour_fails_and_is_found_once_it_appears() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let absent = hop(&interface, ip("198.18.0.9"));
    assert!(absent.wait(Duration::ZERO).is_err());
    assert_says(absent.wait(LIMIT), "198.18.0.9 does not answer on eth0 (untagged)");
    assert!(absent.failed());

    b.ip("address add 198.18.0.9/24 dev eth0");
    assert_eq!(hop(&interface, ip("198.18.0.9")).wait(LIMIT).unwrap(), b.mac);
    assert!(!absent.failed());
}

#[test]
fn closing_the_interface_fails_what_is_unresolved() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let unresolved = hop(&interface, ip("198.18.0.9"));
    drop(interface);
    assert!(unresolved.failed());
}

#[test]
fn an_announced_mac_is_followed_and_outlasts_a_flap() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let hop = hop(&interface, b.ipv4);
    hop.wait(LIMIT).unwrap();
    b.sysctl("net/ipv4/conf/eth0/arp_notify", "1");
    a.sysctl("net/ipv4/neigh/eth0/locktime", "0");
    b.ip("link set eth0 address 02:00:00:00:00:aa");
    eventually("the new MAC", || hop.mac() == Some(NEW_MAC));

    a.ip("link set eth0 down");
    eventually("the link to go down", || !interface.state().up);
    assert_eq!((a.ip("neighbour show"), hop.mac(), hop.failed()), (String::new(), Some(NEW_MAC), false));
}

#[test]
fn suspicion_finds_a_mac_that_changed_in_silence() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    // Only a prompt from us can then make the kernel ask the whole link again.
    for family in ["ipv4", "ipv6"] {
        a.sysctl(&format!("net/{family}/neigh/eth0/base_reachable_time_ms"), "600000");
        a.sysctl(&format!("net/{family}/neigh/eth0/ucast_solicit"), "1000");
    }
    let interface = open(&a, "eth0");
    let hops = [hop(&interface, b.ipv4), hop(&interface, b.ipv6)];
    hops.iter().for_each(|hop| assert_eq!(hop.wait(LIMIT).unwrap(), b.mac));
    b.ip("link set eth0 address 02:00:00:00:00:aa");
    eventually("the new MAC", || {
        hops.iter().for_each(|hop| hop.suspect());
        hops.iter().all(|hop| hop.mac() == Some(NEW_MAC))
    });
}

#[test]
fn constant_suspicion_sends_few_probes_and_leaves_static_entries_alone() {
    require!("tcpdump");
    let (bridge, [a, b]) = Bridge::with_hosts(Wire::default());
    a.ip("neighbour add 198.18.0.9 lladdr 02:00:00:00:00:aa dev eth0 nud permanent");
    let interface = open(&a, "eth0");
    let hops = [hop(&interface, b.ipv4), hop(&interface, ip("198.18.0.9"))];
    hops[0].wait(LIMIT).unwrap();

    let start = Instant::now();
    let capture = bridge.capture("arp and arp[6:2] = 1");
    for _ in 0..1200 {
        hops.iter().for_each(|hop| hop.suspect());
        std::thread::sleep(Duration::from_millis(1));
    }
    let (file_header_bytes, record_bytes) = (24, 16 + 42);
    let requests = (capture.finish().path().metadata().unwrap().len() - file_header_bytes) / record_bytes;
    assert!(requests <= 2 * (start.elapsed().as_secs() + 1), "{requests} requests");
    assert!(a.ip("neighbour show 198.18.0.9").contains("02:00:00:00:00:aa PERMANENT"));
    assert_eq!(hops[1].mac(), Some(NEW_MAC));
}
