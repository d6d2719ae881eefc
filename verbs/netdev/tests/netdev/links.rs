use std::fmt::Write;
use std::sync::mpsc::{Receiver, channel, sync_channel};

use xroce_lab::{LIMIT, Wire, eventually, require, veth_pair};
use xroce_netdev::{Interface, LinkState, interfaces};

use crate::{assert_says, ip, open, unprivileged};

fn changes(interface: &Interface) -> Receiver<LinkState> {
    let (sender, receiver) = channel();
    interface.watch(Box::new(move |state| drop(sender.send(state.clone()))));
    receiver
}

#[track_caller]
fn next(changes: &Receiver<LinkState>, wanted: impl Fn(&LinkState) -> bool) -> LinkState {
    std::iter::from_fn(|| changes.recv_timeout(LIMIT).ok())
        .find(wanted)
        .expect("the change was never reported")
}

#[test]
fn the_state_is_the_kernels_and_needs_no_privilege() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    a.ip("address add 198.18.0.77/24 dev eth0");
    a.ip("link property add dev eth0 altname uplink");
    let state = unprivileged(&a, || Interface::open("uplink")).unwrap().state();
    assert_eq!((&*state.name, state.mac, state.mtu, state.speed_mbps), ("eth0", a.mac, 4200, Some(10_000)));
    let ips: Vec<_> = state.addresses.iter().map(|own| own.ip).collect();
    assert_eq!(ips, [a.ipv4.into(), ip("198.18.0.77"), a.ipv6.into(), a.link_local.into()]);
    state.check_usable().unwrap();

    let all = unprivileged(&a, interfaces).unwrap();
    assert!(all[0].loopback && all[0].speed_mbps.is_none());
    assert_eq!(all.last(), Some(&state));
}

#[test]
fn an_address_is_not_listed_while_it_is_tentative() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    a.sysctl("net/ipv6/conf/eth0/accept_dad", "1");
    a.sysctl("net/ipv6/conf/eth0/dad_transmits", "1000");
    a.ip("address add 2001:db8::77/64 dev eth0");
    assert!(open(&a, "eth0").state().addresses.iter().all(|own| own.ip != ip("2001:db8::77")));
}

#[test]
fn the_primary_address_is_one_that_routes_and_lasts() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    a.ip("-4 address flush dev eth0");
    for address in ["169.254.7.7/16", "198.19.0.1/24 scope link", "2001:db8::77/64 nodad preferred_lft 0"] {
        a.ip(&format!("address add dev eth0 {address}"));
        assert_eq!(open(&a, "eth0").state().addresses[0].ip, a.ipv6, "{address}");
    }
}

#[test]
fn an_interface_with_hundreds_of_names_is_found_and_followed() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    a.sh("for n in $(seq 450); do printf 'link property add dev eth0 altname n%0120d\\n' $n; done | ip -batch -");
    let interface = open(&a, "eth0");
    a.ip("link set eth0 mtu 2000");
    eventually("the MTU", || interface.state().mtu == 2000);
}

#[test]
fn a_change_of_channels_is_reported() {
    require!("ethtool");
    let [a, _b] = veth_pair(Wire { queues: 4, ..Wire::default() });
    let interface = open(&a, "eth0");
    let changes = changes(&interface);
    a.sh("ethtool -L eth0 rx 2");
    next(&changes, |state| state.receive_queues == 2);
}

#[test]
fn an_unusable_interface_says_what_to_do() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    assert_says(a.run(|| Interface::open("eth9")), "no interface named \"eth9\"; choose one of lo, eth0");
    a.ip("tuntap add tun0 mode tun");
    assert!(open(&a, "tun0").state().xdp_obstacle.unwrap().contains("tun0 is not an Ethernet interface"));
    a.ip("address flush dev eth0");
    assert_says(open(&a, "eth0").state().check_usable(), "`ip address add ADDRESS/PREFIX dev eth0`");
    b.ip("link set eth0 down");
    assert_says(open(&a, "eth0").state().check_usable(), "`ip link set eth0 up`");
    assert_says(open(&b, "eth0").route(None, a.ipv4.into()), "`ip link set eth0 up`");
}

#[test]
fn every_kind_of_change_is_reported() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let changes = changes(&interface);
    let has = |state: &LinkState| state.addresses.iter().any(|own| own.ip == ip("198.19.0.1"));

    a.ip("address add 198.19.0.1/24 dev eth0");
    next(&changes, has);
    a.ip("address delete 198.19.0.1/24 dev eth0");
    next(&changes, |state| !has(state));
    a.ip("link set eth0 mtu 1500");
    assert_eq!(next(&changes, |state| state.mtu == 1500).addresses[0].mtu, 1500);
    b.ip("link set eth0 down");
    next(&changes, |state| !state.up);
    b.ip("link set eth0 up");
    next(&changes, |state| state.up);
    a.ip("link delete eth0");
    let last = next(&changes, |state| !state.exists);
    assert_eq!(last, interface.state());
    assert_says(interface.route(None, b.ipv4.into()), "eth0 was deleted");

    drop(interface);
    assert_eq!(changes.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}

#[test]
fn changes_survive_an_overrun_of_the_notification_socket() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    a.ip("neighbour add 198.18.0.2 lladdr 02:00:00:00:00:aa dev eth0");
    let hop = interface.route(None, b.ipv4.into()).unwrap().next_hop;

    // A rendezvous holds the monitor thread in its watcher while the socket overflows.
    let (sender, gate) = sync_channel(0);
    interface.watch(Box::new(move |_| _ = (sender.send(()), sender.send(()))));
    a.ip("link set eth0 mtu 2000");
    gate.recv_timeout(LIMIT).unwrap();
    let mut batch = String::new();
    (0..2000).for_each(|n| writeln!(batch, "link set lo mtu {}", 2000 + n).unwrap());
    a.sh(&format!("ip -batch - <<END\n{batch}END"));
    a.ip("address add 198.19.0.1/24 dev eth0");
    a.ip("neighbour replace 198.18.0.2 lladdr 02:00:00:00:00:bb dev eth0");
    drop(gate);

    eventually("the address", || interface.state().addresses.iter().any(|own| own.ip == ip("198.19.0.1")));
    assert_eq!(hop.mac(), Some([2, 0, 0, 0, 0, 0xbb]));
}

#[test]
fn the_monitor_thread_takes_no_signals() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let (sender, receiver) = channel();
    interface
        .watch(Box::new(move |_| drop(sender.send(std::fs::read_to_string("/proc/thread-self/status")))));
    a.ip("link set eth0 mtu 2000");
    let status = receiver.recv_timeout(LIMIT).unwrap().unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
    let mask = u64::from_str_radix(mask, 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGALRM, libc::SIGTERM, libc::SIGUSR1] {
        assert_ne!(mask & 1 << (signal - 1), 0, "signal {signal}");
    }
}

#[test]
fn a_bridge_does_not_suit_af_xdp_and_its_port_uses_its_addresses() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    a.ip("address flush dev eth0");
    a.ip("link add br0 address 02:00:00:00:00:99 up type bridge");
    a.ip("link set eth0 master br0");
    a.ip("address add 198.18.0.1/24 dev br0");
    a.wait_for_carrier("br0");
    assert!(open(&a, "br0").state().xdp_obstacle.unwrap().contains("use eth0 instead"));

    let port = open(&a, "eth0");
    let route = port.route(None, b.ipv4.into()).unwrap();
    assert_eq!((&*route.source.interface, route.source.mac), ("br0", [2, 0, 0, 0, 0, 0x99]));
    assert_eq!(route.next_hop.wait(LIMIT).unwrap(), b.mac);
}

#[test]
fn groups_are_joined_for_as_long_as_their_guards_live() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let interface = open(&a, "eth0");
    let source = &interface.state().addresses[0];
    // More than one socket may join.
    let groups: Vec<_> = (100..130).flat_map(|n| [format!("239.1.1.{n}"), format!("ff0e::{n}")]).collect();
    let joined = || {
        let table = a.ip("maddress show dev eth0");
        groups.iter().filter(|group| table.contains(*group)).count()
    };
    let guards: Vec<_> =
        groups.iter().map(|group| interface.join_multicast(ip(group), source).unwrap()).collect();
    assert_eq!(joined(), groups.len());
    drop(guards);
    // A child that another test is just starting holds copies of the sockets until it executes.
    eventually("the groups to be left", || joined() == 0);
    assert_says(interface.join_multicast(ip("198.18.0.2"), source), "not a multicast address");
}
