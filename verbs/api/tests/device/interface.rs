//! What a device makes of its network interface.

use std::net::IpAddr;

use xroce::*;
use xroce_lab::{INTERFACE, LIMIT, Wire, eventually, exclusive, require, veth_pair};

use crate::support::*;

fn open(mtu: u32) -> Pair {
    Pair::on_veth(Wire { mtu, queues: 1 }, [&inline(1), &inline(1)])
}

#[track_caller]
fn await_event(device: &Device, wanted: Event) {
    let mut events = std::iter::from_fn(|| device.next_event(Some(LIMIT))).take(100);
    assert!(events.any(|it| it.event == wanted), "no {wanted:?}");
}

#[test]
fn a_path_mtu_that_does_not_fit_names_the_largest_and_the_link_mtu_needed() {
    require!();
    let pair = open(1500);
    let end = pair.domains[0].create_queue_pair(&QueuePairOptions::reliable(&pair.queues()[0])).unwrap();
    let mut options = ConnectOptions::default();
    options.mtu = Some(Mtu::Bytes4096);
    let peer = Endpoint::new(pair.device(1).gid(0).unwrap().gid, end.number(), end.endpoint().unwrap().psn);
    let error = end.connect(peer, &options).unwrap_err().to_string();
    assert!(error.contains("largest that fits is 1024") && error.contains("link MTU of 4192"), "{error}");
    assert_eq!((pair.device(0).port().mtu, end.state()), (Mtu::Bytes1024, State::Init));
}

#[test]
fn a_new_mtu_raises_an_event_and_shows_in_the_port() {
    xroce_lab::require!();
    let [host, _peer] = &xroce_lab::veth_pair(xroce_lab::Wire::default());
    let device = host.run(|| Device::open(xroce_lab::INTERFACE, &xroce::Config::default())).unwrap();
    host.ip("link set eth0 mtu 1500");
    await_event(&device, Event::PortActive);
    assert_eq!(device.port().mtu, xroce::Mtu::Bytes1024);
}

fn write_once(pair: &Pair, workers: [usize; 2]) {
    let queues = pair.queues();
    let ([a, _b], target) = (pair.connect(&queues, workers), pair.register(1, vec![0; 8]));
    a.post_send(SendRequest::write(Data::Inline(b"it works"), target.remote(0)).signaled()).unwrap();
    succeed(&queues[0]);
    assert_eq!(contents(&target), b"it works");
}

#[test]
fn a_device_opens_without_link_or_address_and_works_once_they_come() {
    require!();
    let hosts = veth_pair(Wire::default());
    hosts[0].sh("ip link set eth0 down; ip address flush dev eth0");
    let pair = Pair::on_hosts(exclusive(), hosts, [&inline(1), &inline(1)]);
    assert!(pair.device(0).check_port().is_err() && pair.device(0).gids().is_empty());
    pair.hosts.as_ref().unwrap()[0].sh("ip link set eth0 up; ip address add 198.18.0.1/24 dev eth0");
    eventually("both ports", || [0, 1].iter().all(|&side| pair.device(side).check_port().is_ok()));
    eventually("the address", || pair.device(0).gid(0).is_ok_and(|it| it.gid.ip().is_ipv4()));
    write_once(&pair, [0, 0]);
}

#[test]
fn a_queue_that_is_added_later_is_bound() {
    require!("ethtool");
    let hosts = veth_pair(Wire { mtu: 1500, queues: 4 });
    hosts.iter().for_each(|host| drop(host.sh("ethtool -L eth0 rx 1 tx 1")));
    let open = |side: usize, workers| hosts[side].run(|| Device::open(INTERFACE, &inline(workers))).unwrap();
    let early = open(1, 1);
    hosts.iter().rev().for_each(|host| drop(host.sh("ethtool -L eth0 rx 4")));
    hosts.iter().for_each(|host| drop(host.sh("ethtool -L eth0 tx 4")));
    eventually("four queues", || early.path_report().queues.len() == 4);
    write_once(&Pair::of([&open(0, 4), &early]), [3, 0]);
}

#[test]
fn an_interface_with_256_queues_opens_with_the_defaults() {
    require!();
    let mut last = inline(1);
    last.queues = Some(vec![255, 0]);
    let pair = Pair::on_veth(Wire { mtu: 1500, queues: 256 }, [&last, &inline(1)]);
    assert_eq!(pair.device(1).path_report().queues.len(), 256);
    write_once(&pair, [0, 0]);
}

#[test]
fn the_routes_mtu_bounds_the_path() {
    require!();
    let pair = open(4200);
    pair.hosts.as_ref().unwrap()[0].ip("route add 198.18.0.2 dev eth0 mtu 1500");
    let end = pair.domains[0].create_queue_pair(&QueuePairOptions::reliable(&pair.queues()[0])).unwrap();
    let peer = Endpoint::new(pair.device(1).gid(0).unwrap().gid, end.number(), end.endpoint().unwrap().psn);
    let mut options = ConnectOptions::default();
    options.mtu = Some(Mtu::Bytes2048);
    let error = end.connect(peer, &options).unwrap_err().to_string();
    assert!(
        error.contains("route to 198.18.0.2, whose MTU is 1500; the largest that fits is 1024"),
        "{error}"
    );
    end.connect(peer, &ConnectOptions::default()).unwrap();
}

#[test]
fn a_connection_outlives_a_flap_but_not_its_interface() {
    require!();
    let pair = open(4200);
    let (host, device, queues) = (&pair.hosts.as_ref().unwrap()[0], pair.device(0), pair.queues());
    let ([a, b], target) = (pair.connect(&queues, [0, 0]), pair.register(1, vec![0; 8]));
    host.ip(&format!("link set {INTERFACE} down"));
    await_event(device, Event::PortDown);
    a.post_send(SendRequest::write(Data::Inline(b"survived"), target.remote(0)).signaled()).unwrap();
    host.ip(&format!("link set {INTERFACE} up"));
    await_event(device, Event::PortActive);
    succeed(&queues[0]);
    assert_eq!(contents(&target), b"survived");

    a.post_receive(0, &[]).unwrap();
    host.ip(&format!("link delete {INTERFACE}"));
    await_event(device, Event::DeviceFatal);
    assert!(next(&queues[0]).ok().unwrap_err().to_string().contains("interface is gone"));
    drop(b);
}

#[test]
fn the_gid_table_fills_to_its_limit_and_its_last_entry_works() {
    require!();
    let pair = open(4200);
    let (device, queues) = (pair.device(0), pair.queues());
    let entries = device.limits().gid_entries;
    let add = format!(
        "for n in $(seq 100 240); do echo address add 198.18.0.$n/24 dev {INTERFACE}; done | ip -b -"
    );
    pair.hosts.as_ref().unwrap()[0].sh(&add);
    await_event(device, Event::GidChange);
    eventually("a full table", || device.gids().len() == entries as usize);
    assert!(device.gid(entries).is_err());

    // The peer's entry of the same version, whichever the last one is.
    let ours = device.gid(entries - 1).unwrap();
    let matches = |it: &GidEntry| it.version == ours.version && it.gid.ip().is_ipv4();
    let gids = [ours.clone(), pair.device(1).gids().into_iter().find(matches).unwrap()];
    let ends = [0, 1].map(|side| {
        pair.domains[side].create_queue_pair(&QueuePairOptions::reliable(&queues[side])).unwrap()
    });
    for (near, far) in [(0, 1), (1, 0)] {
        let mut options = ConnectOptions::default();
        (options.source_index, options.timeout) = (Some(gids[near].index), 21);
        ends[near]
            .connect(
                Endpoint::new(gids[far].gid, ends[far].number(), ends[far].endpoint().unwrap().psn),
                &options,
            )
            .unwrap();
    }
    ends[0].post_send(SendRequest::write(&[], Remote::default()).signaled()).unwrap();
    succeed(&queues[0]);
}

#[test]
fn an_attached_queue_pair_gets_a_groups_datagrams_from_the_wire() {
    require!();
    let pair = open(4200);
    let (queues, group) = (pair.queues(), Gid::from(IpAddr::from([239, 1, 2, 3])));
    let [a, b] = [0, 1].map(|side| {
        let options = QueuePairOptions::new(Service::UnreliableDatagram, &queues[side]);
        let end = pair.domains[side].create_queue_pair(&options).unwrap();
        end.activate(1).map(|()| end).unwrap()
    });
    let target = pair.register(1, vec![0; 45]);
    b.attach(group).unwrap();
    b.post_receive(0, &[target.slice(..)]).unwrap();
    let mut address = Address::new(group);
    address.source_index = Some(0);
    let to_all = pair.domains[0].create_address_handle(&address).unwrap();
    a.post_send(SendRequest::send(Data::Inline(b"hello")).to(&to_all, Qpn::MULTICAST, 1)).unwrap();
    assert_eq!(succeed(&queues[1]).source(), Some(a.number()));
    assert_eq!(contents(&target)[36..], *b"\xef\x01\x02\x03hello");
}
