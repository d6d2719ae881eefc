//! The UDP backend, as a user with no privileges and nothing set meets it.

use std::net::UdpSocket;
use std::process::Command;

use serde_json::Value;
use xroce_lab::{
    Bridge, GUEST_LIMIT, Guest, Host, LIMIT, Output, Process, Router, Wire, exclusive, require, tool,
    veth_pair,
};

use crate::doctor::{assert_only, complaints};
use crate::stock::measured_sizes;
use crate::support::{
    MEETING_PORT, XROCE, assert_explains, compile_listening, finish, start_tcp_server, xroce_run,
};
use crate::users::{Installation, NOBODY, OUTSIDER};

/// A user with no privileges, who has xroce and what the tests run with it.
struct User(Installation);

impl User {
    fn new() -> Self {
        let installation = Installation::new();
        for file in [compile_listening(), tool("pyverbs-suite"), tool("pyverbs-rxe-passes.txt")] {
            installation.add(file);
        }
        Self(installation)
    }

    fn xroce(&self, host: &Host, line: &str) -> Command {
        self.0.line(host, NOBODY, line)
    }

    fn run(&self, host: &Host, line: &str) -> Command {
        self.xroce(host, &format!("run {line}"))
    }

    /// A server that waits for its client on TCP.
    fn serve(&self, host: &Host, line: &str, port: u16) -> Process {
        let mut server = Process::spawn(&mut self.run(host, line));
        server.wait_for_listener(port, LIMIT);
        server
    }

    /// One that waits through the connection manager.
    fn listen(&self, host: &Host, options: &str, line: &str) -> Process {
        let mut command = self.run(host, &format!("{options} -- sh -c"));
        command.arg(format!("LD_PRELOAD=$PWD/listening:$LD_PRELOAD exec {line}"));
        let mut server = Process::spawn(&mut command);
        server.wait_for_line("rdma_listen has returned", LIMIT);
        server
    }

    /// Runs `line` at both ends, and returns the client's output.
    #[track_caller]
    fn converse(&self, [near, far]: &[Host; 2], line: &str, port: u16) -> Output {
        let server = self.serve(far, line, port);
        let client = finish(&mut self.run(near, &format!("{line} {}", far.ipv4))).succeeded();
        server.succeed(LIMIT);
        client
    }

    #[track_caller]
    fn rping(&self, [near, far]: &[Host; 2], interface: &str, address: &str) -> Output {
        let server =
            self.listen(far, &format!("-d {interface}"), &format!("rping -s -a {address} -V -C 3 -S 9000"));
        let line = format!("-d {interface} -- rping -c -v -a {address} -V -C 3 -S 9000");
        let client = finish(&mut self.run(near, &line)).succeeded();
        assert!(client.stdout.contains("rdma-ping-2:"), "{client}");
        server.succeed(LIMIT);
        client
    }
}

#[test]
fn stock_programs_run_through_a_router_with_one_line_that_says_why() {
    require!("cc", "setpriv", "ib_write_bw", "rping", "ibv_ud_pingpong", "ucx_perftest", "fi_pingpong");
    let (_alone, (_router, hosts), user) = (exclusive(), Router::with_hosts(Wire::default()), User::new());
    let [near, far] = &hosts;
    for test in ["write", "read", "send", "atomic"]
        .iter()
        .flat_map(|it| ["bw", "lat"].map(|of| format!("ib_{it}_{of}")))
    {
        let client = user.converse(&hosts, &format!("-d eth0 -- {test} -F -n 100"), MEETING_PORT);
        assert_eq!(measured_sizes(&client).len(), 1, "{client}");
        assert_eq!(client.stderr.matches("xroce:").count(), 1, "{client}");
        assert_explains(&client, &["using UDP sockets on eth0", "CAP_NET_RAW"]);

        let server = user.listen(far, "-d eth0", &format!("{test} -R -F -n 100"));
        let client = finish(&mut user.run(near, &format!("-d eth0 -- {test} -R -F -n 100 {}", far.ipv4)));
        assert_eq!(measured_sizes(&client.succeeded()).len(), 1, "{}", server.succeed(LIMIT));
    }
    for address in [far.ipv4.to_string(), far.ipv6.to_string()] {
        user.rping(&hosts, "eth0", &address);
    }
    for (line, port, proof) in [
        ("ibv_uc_pingpong -g 0 -n 50 -c -s 9000", MEETING_PORT, "50 iters"),
        ("ibv_ud_pingpong -g 0 -n 50 -c -e", MEETING_PORT, "50 iters"),
        ("env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -t tag_bw -s 10000 -n 500 -w 10", 13337, "Final:"),
        ("fi_pingpong -p verbs -e msg -c -I 20 -S 5000", 47592, "=20"),
    ] {
        let client = user.converse(&hosts, &format!("--backend udp -d eth0 -- {line}"), port);
        assert!(client.stdout.contains(proof) && !client.stderr.contains("xroce"), "{client}");
    }
}

#[test]
fn pyverbs_passes_as_on_af_xdp() {
    require!("cc", "setpriv", "/usr/share/doc/rdma-core/tests/run_tests.py");
    let (_alone, [host, _peer], user) = (exclusive(), &veth_pair(Wire::default()), User::new());
    let mut suite = user.run(host, "-d eth0 -- ./pyverbs-suite eth0 . --dev xroce0 --gid 1");
    let report = Process::spawn(&mut suite).succeed(3 * LIMIT);
    crate::stock::assert_pyverbs_passes(&report);
}

#[test]
fn it_talks_to_af_xdp_in_both_roles_with_the_right_icrc_and_class() {
    require!("cc", "setpriv", "ethtool", "tcpdump", "tshark", "ib_write_bw");
    let (_alone, (bridge, [udp, xdp]), user) =
        (exclusive(), Bridge::with_hosts(Wire::default()), User::new());
    udp.sh("ethtool -K eth0 tx-udp-segmentation off");
    let capture = bridge.capture("udp port 4791");
    for (test, index) in [("write", 0), ("read", 0), ("send", 2)] {
        let line = format!("ib_{test}_bw -F -n 10 -s 65537 -x {index} --tclass=104");
        let command = |host: &Host| match host.ipv4 == udp.ipv4 {
            true => user.run(host, &format!("-d eth0 -- {line}")),
            false => {
                let mut command = xroce_run(host, "env");
                command.args(line.split(' '));
                command
            }
        };
        for [client, server] in [[&udp, &xdp], [&xdp, &udp]] {
            let serving = start_tcp_server(&mut command(server));
            assert_eq!(
                measured_sizes(&finish(command(client).arg(server.ipv4.to_string())).succeeded()),
                [65537]
            );
            serving.succeed(LIMIT);
        }
    }
    let pcap = capture.finish();
    pcap.check_icrc();
    let count = |filter: String| pcap.tshark(&["-Y", &filter]).lines().count();
    assert!(count(format!("ip.src == {} && ip.id > 5 && ip.dsfield == 106", udp.ipv4)) > 100);
    assert!(count(format!("ipv6.src == {} && ipv6.tclass == 106", udp.ipv6)) > 100);
}

#[test]
fn marked_packets_draw_cnps_in_their_own_class_and_the_sender_takes_those() {
    require!("cc", "setpriv", "nft", "tcpdump", "tshark", "ib_write_bw");
    let (_alone, (bridge, [near, far]), user) =
        (exclusive(), &Bridge::with_hosts(Wire::default()), User::new());
    bridge.sh(
        "nft 'table bridge lab { chain mark_all { type filter hook forward priority 0; ip ecn ect0 ip ecn set ce; }; }'",
    );
    let capture = bridge.capture("udp port 4791 and udp[8] = 0x81");
    let line = "-d eth0 -- ib_write_bw -F -D 600";
    let _server = user.serve(far, line, MEETING_PORT);
    let _client = Process::spawn(&mut user.run(near, &format!("{line} {}", far.ipv4)));
    for (host, counter) in [(far, "marked_packets"), (near, "received_cnps")] {
        xroce_lab::eventually(counter, || {
            let stats = finish(host.command(XROCE).args(["stats", "--json"])).stdout;
            serde_json::from_str::<Value>(&stats)
                .is_ok_and(|it| it["devices"][0]["counters"][counter].as_u64() > Some(0))
        });
    }
    let pcap = capture.finish();
    pcap.check_icrc();
    let classes = pcap.tshark(&["-T", "fields", "-e", "ip.dsfield.dscp"]);
    assert!(!classes.is_empty() && classes.lines().all(|class| class == "48"), "{classes}");
}

#[test]
fn a_users_processes_share_an_address_and_one_takes_over_and_no_other_user_gets_in() {
    require!("cc", "setpriv", "rping", "mckey", "ibv_rc_pingpong");
    let (_alone, hosts, user) = (exclusive(), veth_pair(Wire::default()), User::new());
    let [near, far] = &hosts;
    let mut owner = user.serve(far, "--workers 3 -d eth0 -- ibv_rc_pingpong -g 0", MEETING_PORT);
    let member = user.listen(far, "-d eth0", "rping -s -p 7000 -C 1");
    user.rping(&hosts, "eth0", &far.ipv4.to_string());

    let group = |host: &Host, role| {
        user.run(host, &format!("-d eth0 -- stdbuf -oL mckey -m 239.1.2.3 -b {} {role}", host.ipv4))
    };
    let mut receivers = [0, 1].map(|_| Process::spawn(&mut group(far, "")));
    receivers.iter_mut().for_each(|receiver| _ = receiver.wait_for_line("joined", LIMIT));
    finish(&mut group(near, "-s")).succeeded();
    receivers.into_iter().for_each(|receiver| _ = receiver.succeed(LIMIT));

    for options in ["", "--backend udp"] {
        let stranger =
            finish(&mut user.0.line(far, OUTSIDER, &format!("run {options} -d eth0 -- ibv_devinfo")));
        assert_explains(&stranger, &["eth0 belongs to", &owner.id().to_string()]);
    }
    assert!(far.run(|| UdpSocket::bind((far.ipv4, 4791))).is_err());
    assert_explains(
        &finish(&mut user.run(far, "--backend xdp -d eth0 -- ibv_devinfo")),
        &["whose backend is udp"],
    );

    let status = finish(&mut user.xroce(far, "status eth0 --json")).succeeded();
    let row = &serde_json::from_str::<Value>(&status.stdout).unwrap()["interfaces"][0];
    assert!(
        row["backend"] == "udp" && row["gids"].as_array().unwrap().iter().all(|gid| gid["version"] == "v2"),
        "{row}"
    );

    owner.kill();
    finish(&mut user.run(near, &format!("-d eth0 -- rping -c -p 7000 -C 1 -a {}", far.ipv4))).succeeded();
    member.succeed(LIMIT);
}

#[test]
fn stats_and_capture_show_what_came_in_trains() {
    require!("cc", "setpriv", "tshark", "ibv_rc_pingpong");
    let (_alone, [near, far], user) = (exclusive(), &veth_pair(Wire::default()), User::new());
    let line = "-d eth0 -- ibv_rc_pingpong -g 0 -e -s 20000 -n 20";
    let server = user.serve(far, line, MEETING_PORT);
    near.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().send_to(&[0; 64], (far.ipv4, 4791)).unwrap();
    xroce_lab::eventually("the count", || finish(&mut user.xroce(far, "stats")).stdout.contains("bad_icrc"));
    let mut capture = Process::spawn(&mut user.xroce(far, "capture -w both.pcap"));
    capture.wait_for_line("capturing", LIMIT);
    finish(&mut user.run(near, &format!("{line} {}", far.ipv4))).succeeded();
    server.succeed(LIMIT);
    capture.succeed(LIMIT);
    let file = user.0.path().join("both.pcap");
    finish(Command::new(tool("check-icrc")).arg(&file)).succeeded();
    let filter = format!("ip.src == {} && ip.id == 9 && ip.checksum.status == 1", near.ipv4);
    let found =
        finish(Command::new("tshark").args(["-o", "ip.check_checksum:TRUE", "-Y", &filter, "-r"]).arg(&file));
    assert!(found.stdout.lines().count() >= 10, "{found}");
}

#[test]
fn it_serves_a_bridge_and_an_overlay_which_root_too_opens_so() {
    require!("cc", "setpriv", "rping");
    let (_alone, hosts, user) = (exclusive(), veth_pair(Wire::default()), User::new());
    for (number, host) in (1..).zip(&hosts) {
        host.sh(&format!(
            "ip link add br0 up type bridge; ip address add 198.18.2.{number}/24 dev br0
             ip link add overlay up master br0 type vxlan id 7 dstport 4789 remote 198.18.0.{} dev eth0",
            3 - number
        ));
        host.wait_for_carrier("br0");
    }
    let _other = user.listen(&hosts[1], "-d eth0", "rping -s -p 7000");
    user.rping(&hosts, "br0", "198.18.2.2");
    user.rping(&hosts, "eth0", "198.18.0.2");
    let root = finish(hosts[0].command(XROCE).args(["run", "-d", "br0", "ibv_devinfo"])).succeeded();
    assert_explains(&root, &["using UDP sockets", "br0 is a bridge"]);
}

/// Many development kernels lack these kinds of interface, so this is one of the runs in the guest.
pub fn it_serves_bonds_vlans_ipvlans_and_tunnels(guest: &Guest) {
    guest.sh(r#"
        ip netns add udp1; ip netns add udp2
        ip link add port netns udp1 type veth peer name port netns udp2
        ip link add name lower up type dummy
        for n in 1 2; do
            ip link add l3 link lower netns udp$n type ipvlan mode l3
            printf '%s\n' 'link add name bond up type bond mode balance-xor' 'link set port master bond' 'link set l3 up' \
                'link add link bond name vlan up type vlan id 9' \
                "link add name tunnel up type ipip local 198.18.20.$n remote 198.18.20.$((3 - n))" \
                "address add 198.18.20.$n/24 dev bond" "address add 198.18.21.$n/24 dev vlan" \
                "address add 198.18.22.$n/24 dev l3" "address add 198.18.23.$n/24 dev tunnel" | ip -n udp$n -batch -
        done"#);
    for (interface, subnet) in [("vlan", 21), ("l3", 22), ("tunnel", 23)] {
        let line = format!("{XROCE:?} run -d {interface} ibv_rc_pingpong -e -c -n 5 -s 9000 -g 0");
        let server = guest.spawn(&format!("exec ip netns exec udp2 stdbuf -oL {line}"));
        server.wait_for_line("local address", GUEST_LIMIT);
        let client =
            guest.spawn(&format!("exec ip netns exec udp1 {line} 198.18.{subnet}.2")).succeed(GUEST_LIMIT);
        assert!(client.stdout.contains("5 iters in"), "{client}");
        assert_explains(&server.succeed(GUEST_LIMIT), &["using UDP sockets"]);
    }
    let beside_rxe =
        guest.spawn(&format!("{XROCE:?} run --backend udp -d eth0 ibv_devinfo")).wait(GUEST_LIMIT);
    assert_explains(&beside_rxe, &["UDP port 4791", "rdma_rxe"]);
}

#[test]
fn a_port_that_is_taken_names_its_holder() {
    require!("cc", "setpriv", "ibv_devinfo");
    let ([host, _peer], user) = (&veth_pair(Wire::default()), User::new());
    let _socket = host.run(|| UdpSocket::bind("[::]:4791")).unwrap();
    assert_explains(&finish(&mut user.run(host, "-d eth0 -- ibv_devinfo")), &["UDP port 4791", "root's"]);
    let ours = format!("[{}]", std::process::id());
    assert_only(complaints(host, "XROCE_BACKEND=udp", "eth0"), "failure: udp_port", &ours);
}

#[test]
fn doctor_finds_a_small_buffer_a_firewall_and_nat() {
    require!("nft");
    let (router, [host, peer]) = &Router::with_hosts(Wire::default());
    let doctor =
        |before| complaints(host, &format!("XROCE_BACKEND=udp {before}"), &format!("eth0 {}", peer.ipv4));
    assert_eq!(doctor(""), [""; 0]);
    assert_only(doctor("XROCE_MEMORY_BUDGET=425984"), "warning: receive_buffer", "rmem_max");
    let rule =
        |hook, rule| format!("nft 'table inet lab {{ chain lab {{ type {hook} priority 0; {rule}; }}; }}'");
    for (place, hook, verdict, start) in [
        (&**host, "filter hook output", "drop", "failure: udp_path"),
        (router, "filter hook forward", "reject with icmpx admin-prohibited", "failure: udp_path"),
        (peer, "filter hook input", "drop", "warning: udp_path"),
    ] {
        place.sh(&rule(hook, format!("udp dport 4791 {verdict}")));
        assert_only(doctor(""), start, "firewall");
        place.sh("nft flush ruleset");
    }
    let answered = || {
        let mut answering = Process::spawn(peer.command(XROCE).args(["doctor", "eth0", "--answer"]));
        answering.wait_for_line("waiting on", LIMIT);
        (doctor(""), answering.succeed(LIMIT)).0
    };
    assert_eq!(answered(), [""; 0]);
    router.sh(&rule("nat hook postrouting", "masquerade".into()));
    assert_only(answered(), "failure: udp_path: NAT", "198.18.1.254");
}
