//! Stock programs on the networks that people have: IPv6, routers, RoCEv1, and VLANs against rxe.

use std::net::UdpSocket;
use std::process::Command;

use serde_json::Value;
use xroce_lab::{
    Bridge, Capture, GUEST_LIMIT, Guest, Host, LIMIT, Output, Process, Router, Wire, eventually, exclusive,
    require, veth_pair,
};

use crate::support::{
    MEETING_PORT, XROCE, assert_explains, converse, finish, start_cm_server, start_tcp_server, xroce_run,
};

/// The index that `xroce status` gives for an address.
fn gid_index(host: &Host, address: impl ToString, version: &str) -> u64 {
    let status: Value = serde_json::from_str(&host.sh(&format!("{XROCE:?} status eth0 --json"))).unwrap();
    let mut gids = status["interfaces"][0]["gids"].as_array().unwrap().iter();
    gids.find(|gid| gid["address"] == address.to_string() && gid["version"] == version).unwrap()["index"]
        .as_u64()
        .unwrap()
}

/// Starts a server and then a client, each from its own GID. Returns them in the other order.
fn start_pingpong(hosts: &[Host; 2], indexes: [u64; 2]) -> [Process; 2] {
    let command = |end: usize| {
        let mut command = xroce_run(&hosts[end], "ibv_rc_pingpong");
        command.args(["-c", "-n", "5", "-g", &indexes[end].to_string()]);
        command
    };
    let server = start_tcp_server(&mut command(1));
    [Process::spawn(command(0).arg(hosts[1].ipv4.to_string())), server]
}

#[track_caller]
fn pingpong(hosts: &[Host; 2], address: fn(&Host) -> String, version: &str) {
    for end in start_pingpong(hosts, hosts.each_ref().map(|host| gid_index(host, address(host), version))) {
        let output = end.succeed(LIMIT);
        assert!(output.stdout.contains("5 iters in") && !output.stdout.contains("invalid data"), "{output}");
    }
}

#[track_caller]
fn rping([client, server]: &[Host; 2], address: &str) {
    let server = start_cm_server(&mut xroce_run(server, "env"), &format!("rping -s -V -C 3 -a {address}"));
    let output = finish(xroce_run(client, "rping").args(["-c", "-v", "-V", "-C", "3", "-a", address]));
    assert!(output.status.success() && output.stdout.contains("rdma-ping-2:"), "{output}");
    server.succeed(LIMIT);
}

#[test]
fn both_families_cross_a_router_with_the_hop_limit_of_the_route() {
    require!("cc", "ibv_rc_pingpong", "rping", "tcpdump", "tshark");
    let (_alone, (router, hosts)) = (exclusive(), Router::with_hosts(Wire::default()));
    hosts[0].ip("route change default via 198.18.0.254 hoplimit 9");
    let capture =
        Capture::start(&router, "port1", "udp port 4791 and (dst 198.18.1.2 or dst 2001:db8:0:1::2)");
    for address in [|host: &Host| host.ipv4.to_string(), |host: &Host| host.ipv6.to_string()] {
        pingpong(&hosts, address, "v2");
        rping(&hosts, &address(&hosts[1]));
    }
    let limits = capture.finish().tshark(&["-T", "fields", "-e", "ip.ttl", "-e", "ipv6.hlim"]);
    let mut limits: Vec<_> = limits.split_whitespace().collect();
    limits.dedup();
    assert_eq!(limits, ["8", "63"]);
}

#[test]
fn pingpong_runs_over_link_local_addresses_and_roce_v1() {
    require!("ibv_rc_pingpong", "tcpdump");
    let (_alone, (bridge, hosts)) = (exclusive(), Bridge::with_hosts(Wire::default()));
    pingpong(&hosts, |host| host.link_local.to_string(), "v2");
    let capture = bridge.capture("ether proto 0x8915");
    pingpong(&hosts, |host| host.link_local.to_string(), "v1");
    pingpong(&hosts, |host| host.ipv4.to_string(), "v1");
    capture.finish().check_icrc();
}

#[test]
fn the_traffic_class_becomes_the_dscp() {
    require!("ib_write_bw", "tcpdump", "tshark");
    let (_alone, (bridge, hosts)) = (exclusive(), Bridge::with_hosts(Wire::default()));
    let capture = bridge.capture("udp port 4791");
    converse(&hosts, "ib_write_bw", "-F -n 5 -s 64 --tclass=104", MEETING_PORT);
    let marks = capture.finish().tshark(&["-T", "fields", "-e", "ip.dsfield.dscp"]);
    assert!(marks.lines().count() > 5 && marks.lines().all(|mark| mark == "26"), "{marks}");
}

#[test]
fn mixed_families_are_answered_with_the_index_to_use() {
    require!("ibv_rc_pingpong");
    let hosts = veth_pair(Wire::default());
    let [_client, server] = start_pingpong(&hosts, [gid_index(&hosts[0], hosts[0].link_local, "v2"), 0]);
    let advice = format!("use GID index {}", gid_index(&hosts[1], hosts[1].link_local, "v2"));
    assert_explains(&server.wait(LIMIT), &["is IPv4", &advice]);
}

/// A program that keeps the host's device open and does nothing.
fn idle_device(host: &Host) -> Process {
    start_tcp_server(xroce_run(host, "ibv_rc_pingpong").args(["-g", "0"]))
}

/// Sends datagrams from `source` until the device has counted one more for `reason`.
#[track_caller]
fn assert_dropped([sender, host]: &[Host; 2], source: &str, destination: &str, reason: &str) {
    let count = || {
        let stats: Value = serde_json::from_str(&host.sh(&format!("{XROCE:?} stats --json"))).unwrap();
        stats["devices"][0]["drops"][reason].as_u64().unwrap()
    };
    sender.ip(&format!("address replace {source}/32 dev lo"));
    sender.ip(&format!("neighbour replace {destination} dev eth0 lladdr 02:00:00:00:00:02"));
    let (before, socket) = (count(), sender.run(|| UdpSocket::bind((source, 0))).unwrap());
    eventually(reason, || socket.send_to(b"short", (destination, 4791)).is_ok() && count() > before);
}

#[test]
fn a_frame_that_claims_any_address_of_the_host_is_counted_as_forged() {
    require!("ibv_rc_pingpong");
    let hosts @ [_, host] = &veth_pair(Wire::default());
    host.ip("address add 198.18.0.7/24 dev eth0");
    let _device = idle_device(host);
    assert_dropped(hosts, "198.18.0.7", "198.18.0.2", "forged_source");
    assert_dropped(hosts, "198.19.0.1", "198.18.0.2", "truncated");
    host.ip("address add 198.19.0.1/32 dev lo");
    assert_dropped(hosts, "198.19.0.1", "198.18.0.2", "forged_source");

    // That is how two ports of one host are set up to hear each other.
    host.sysctl("net/ipv4/conf/eth0/accept_local", "1");
    host.ip("address add 198.19.0.2/32 dev lo");
    assert_dropped(hosts, "198.19.0.1", "198.18.0.2", "truncated");
    assert_dropped(hosts, "198.18.0.7", "198.18.0.2", "forged_source");
}

#[test]
fn addresses_beyond_the_gid_table_are_named_by_the_device_and_the_tools() {
    require!("ibv_rc_pingpong", "rping");
    let hosts @ [_, host] = &veth_pair(Wire::default());
    let mut device = idle_device(host);
    host.sh("for last in $(seq 10 150); do echo address add 198.18.0.$last/24 dev eth0; done | ip -batch -");
    device.wait_for_line("no entry, and no RoCEv2", LIMIT);
    assert_dropped(hosts, "198.18.0.1", "198.18.0.150", "no_gid");

    let complaint = "the 128 GIDs of eth0 are taken, so 198.18.0.135 and 17 more get no entry";
    assert_explains(&finish(host.command(XROCE).arg("status")).succeeded(), &[complaint]);
    assert!(finish(host.command(XROCE).args(["doctor", "eth0"])).stdout.contains(complaint));
    host.ip("route add 198.18.0.1 dev eth0 src 198.18.0.150");
    let refusal = finish(xroce_run(host, "rping").args(["-c", "-a", "198.18.0.1"]));
    assert_explains(&refusal, &["cannot send from 198.18.0.150", "128 GIDs"]);
}

/// rxe works only in the guest's first namespace, so xroce gets the other end of a veth pair, in `far`.
/// rxe hands its tags to the veth beside the frame, as a NIC that strips them does.
const VLAN_NETWORK: &str = "
    ip netns add far
    ip link add near up type veth peer name eth0 netns far
    ip link add link near name near.100 up type vlan id 100
    ip address add 198.18.100.1/24 dev near.100
    rdma link add rxe1 type rxe netdev near
    ip -n far -batch - <<END
link set eth0 up
address add 198.18.1.2/24 dev eth0
link add link eth0 name eth0.100 up type vlan id 100
address add 198.18.100.2/24 dev eth0.100
END";

/// One of the runs in [`crate::rxe`], whose guest it leaves with a second device.
pub fn vlans_work_against_rxe_and_the_wrong_one_is_named(guest: &Guest) {
    let far = |line: &str| guest.spawn(&format!("ip netns exec far {XROCE:?} {line}")).wait(GUEST_LIMIT);
    let says = |output: Output, text: &str| assert!(output.stdout.contains(text), "no {text:?}: {output}");
    guest.sh(VLAN_NETWORK);

    let pcap = guest.shared_dir().join("vlan.pcap");
    let tcpdump = guest.spawn(&format!(
        "tcpdump -Z root --immediate-mode -c 1 -i near -w {pcap:?} udp and src 198.18.100.2"
    ));
    let rxe_gid =
        "$(basename $(grep -ls ffff:c612:6401 /sys/class/infiniband/rxe1/ports/1/gids/* | head -1))";
    let server = guest.spawn(&format!("ibv_rc_pingpong -d rxe1 -e -c -n 5 -g {rxe_gid}"));
    tcpdump.wait_for_line("listening on", GUEST_LIMIT);
    server.wait_for_listener(MEETING_PORT, GUEST_LIMIT);
    says(far("run -d eth0.100 ibv_rc_pingpong -e -c -n 5 -g 0 -l 5 198.18.100.1"), "5 iters in");
    server.succeed(GUEST_LIMIT);
    tcpdump.succeed(GUEST_LIMIT);
    let tag = finish(
        Command::new("tshark")
            .args(["-T", "fields", "-e", "vlan.id", "-e", "vlan.priority", "-r"])
            .arg(&pcap),
    );
    assert_eq!(tag.stdout, "100\t5\n", "{tag}");

    let server = guest.spawn("rping -s -V -C 3 -a 198.18.100.1");
    server.wait_for_cm_listener(7174, GUEST_LIMIT);
    says(far("run -d eth0 rping -c -v -V -C 3 -a 198.18.100.1"), "rdma-ping-2:");
    drop(server);

    says(far("doctor eth0"), "the driver tells XDP the tags");
    says(guest.spawn(&format!("{XROCE:?} doctor near")).wait(GUEST_LIMIT), "rdma link delete rxe1");

    guest.sh("printf '%s\\n' 'link delete eth0.100' 'link add link eth0 name eth0.200 up type vlan id 200' \
              'address add 198.18.100.2/24 dev eth0.200' | ip -n far -batch -");
    assert_explains(&far("run -d eth0 rping -c -a 198.18.100.1"), &["does not answer", "VLAN 200"]);
    guest.sh("rdma link delete rxe1");
}
