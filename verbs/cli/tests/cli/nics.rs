//! Interfaces as servers have them: zero-copy drivers, bonds, bridges with VLANs, and lossless classes.

use std::net::UdpSocket;

use serde_json::Value;
use xroce_lab::{Bridge, GUEST_LIMIT, Guest, Kernel, LIMIT, Wire, binary, exclusive, require, veth_pair};

use crate::endings::outlive;
use crate::support::{
    MEETING_PORT, XROCE, assert_explains, compile, finish, start_cm_server, start_tcp_server, xroce_run,
};

#[test]
#[ignore = "it fetches a newer kernel and QEMU, and takes minutes"]
fn zero_copy_works_on_igb() {
    zero_copy_works_on("igb");
}

#[test]
#[ignore = "it fetches a newer kernel and QEMU, and takes minutes"]
fn zero_copy_works_on_virtio_net() {
    zero_copy_works_on("virtio");
}

fn zero_copy_works_on(nic: &'static str) {
    require!("cc", "ethtool", "ib_write_bw", "ping", "rping");
    if !Guest::available_with(Kernel::ZeroCopy(nic)) {
        return;
    }
    let (_alone, (bridge, [host])) = (exclusive(), Bridge::with_hosts(Wire { mtu: 3000, queues: 1 }));
    host.sh("ethtool -K eth0 tx off");
    let (guest, bench) = (Guest::boot_with(&bridge, Kernel::ZeroCopy(nic)), binary("xroce-bench"));

    for line in
        ["write-bw", "read-bw", "send-bw", "write-bw --zero-copy=4M", "write-bw --busy-poll --worker-cpus 1"]
    {
        let test = line.split(' ').next().unwrap();
        let server = start_tcp_server(host.command(&bench).args([test, "-d", "eth0", "-e"]));
        let report =
            guest.sh(&format!("{bench:?} {line} -d eth0 --verify -s 20000 -n 100 -u 18 {}", host.ipv4));
        assert!(report.contains("zero-copy mode"), "{line}: {report}");
        server.succeed(LIMIT);
    }
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_send_lat"] {
        let server = start_tcp_server(xroce_run(&host, program).args(["-F", "-n", "100", "-u", "18"]));
        guest.sh(&format!("{XROCE:?} run -d eth0 {program} -F -n 100 -u 18 {}", host.ipv4));
        server.succeed(LIMIT);
    }
    let rping = format!("rping -v -V -C 3 -S 9000 -a {}", host.ipv4);
    let server = start_cm_server(&mut xroce_run(&host, "env"), &format!("{rping} -s"));
    assert!(guest.sh(&format!("{XROCE:?} run -d eth0 {rping} -c")).contains("rdma-ping-2:"));
    server.succeed(LIMIT);

    // The NIC receives the host's own traffic into the buffers of a process that is stopped and flooded.
    let stopped = guest.spawn(&format!("echo $$; exec {XROCE:?} run -d eth0 ibv_rc_pingpong -e -g 0"));
    stopped.wait_for_listener(MEETING_PORT, GUEST_LIMIT);
    guest.sh(&format!("kill -STOP {}", stopped.stdout().lines().next().unwrap()));
    for _ in 0..40 {
        let socket = host.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        (0..200).for_each(|_| drop(socket.send_to(&[0; 64], (guest.ipv4, 4791))));
        host.sh(&format!("ping -c 1 -i 0.2 -w 20 {}", guest.ipv4));
    }
}

/// The classes of all RoCE frames, while `run` runs, with repetitions left out.
fn dscps(bridge: &Bridge, run: impl FnOnce()) -> Vec<String> {
    let capture = bridge.capture("udp port 4791");
    run();
    let marks = capture.finish().tshark(&["-T", "fields", "-e", "ip.dsfield.dscp"]);
    let mut marks: Vec<_> = marks.lines().map(str::to_owned).collect();
    marks.dedup();
    marks
}

#[test]
fn a_connection_and_its_managers_messages_take_the_ports_class_unless_it_names_one() {
    require!("cc", "tcpdump", "tshark", "ucmatose");
    let (_alone, (bridge, [client, server])) = (exclusive(), Bridge::with_hosts(Wire::default()));
    for (option, dscp) in [("-C 2", "26"), ("-C 2 -t 160", "40")] {
        let marks = dscps(&bridge, || {
            let class = ("XROCE_TRAFFIC_CLASS", "32,eth0=106");
            let listener =
                start_cm_server(xroce_run(&server, "env").envs([class]), &format!("ucmatose {option}"));
            let mut command = xroce_run(&client, "ucmatose");
            finish(command.envs([class]).args(option.split(' ')).arg("-s").arg(server.ipv4.to_string()))
                .succeeded();
            listener.succeed(LIMIT);
        });
        assert_eq!(marks, [dscp]);
    }
}

#[test]
fn a_killed_process_has_its_last_word_in_its_connections_class() {
    require!("cc", "tcpdump", "tshark");
    let (_alone, (bridge, [client, server])) = (exclusive(), Bridge::with_hosts(Wire::default()));
    let on = |host| {
        let mut command = xroce_run(host, compile("endings"));
        command.env("XROCE_TRAFFIC_CLASS", "106");
        command
    };
    let marks =
        dscps(&bridge, || outlive(on(&server), server.ipv4, &mut on(&client), "last_message", "kill"));
    assert_eq!(marks, ["26"]);
}

#[test]
fn an_interface_that_returns_is_listened_on_again() {
    require!("cc");
    let (_alone, [host, _peer]) = (exclusive(), &veth_pair(Wire::default()));
    let mut program = xroce_run(host, compile("returning"));
    let output = finish(program.env("XROCE_CPUS", "0").arg(host.ipv4.to_string())).succeeded();
    assert!(!output.stderr.contains("another worker"), "{output}");
}

#[test]
fn a_listener_has_a_request_step_down_to_its_routes_mtu() {
    require!("cc", "rping");
    let [client, server] = &veth_pair(Wire::default());
    server.ip(&format!("route add {} dev eth0 mtu 1500", client.ipv4));
    let rping = format!("-V -C 2 -S 9000 -a {}", server.ipv4);
    let listener = start_cm_server(&mut xroce_run(server, "env"), &format!("rping -s {rping}"));
    let output = finish(xroce_run(client, "rping").args(["-c", "-v"]).args(rping.split(' '))).succeeded();
    assert!(output.stdout.contains("rdma-ping-1:"), "{output}");
    assert_explains(&listener.succeed(LIMIT), &["path MTU 4096, where 1024 is the most"]);
}

#[test]
fn a_worker_is_told_of_another_on_its_core() {
    require!("ibv_rc_pingpong", "ibv_devinfo");
    let (_alone, [host, _peer]) = (exclusive(), &veth_pair(Wire::default()));
    let _first =
        start_tcp_server(xroce_run(host, "ibv_rc_pingpong").env("XROCE_CPUS", "0").args(["-g", "0"]));
    let second = finish(host.command(XROCE).args(["run", "--cpus", "0", "-d", "lo", "ibv_devinfo"]));
    assert_explains(&second, &["another worker spins on core 0"]);
    let doctor = finish(host.command(XROCE).env("XROCE_CPUS", "1000").args(["doctor", "eth0"]));
    assert!(
        !doctor.status.success() && doctor.stdout.contains("no thread can run on cores 1000"),
        "{doctor}"
    );
}

/// `near` has a bond of two ports, and `far` a bridge. Behind that, `access` has an untagged port of VLAN 5.
const NETWORK: &str = "
    for name in bonded switch access; do ip netns add $name; done
    ip -n switch -batch - <<END
link add name br0 up type bridge mcast_snooping 0
link add one up master br0 type veth peer name one netns bonded
link add two up master br0 type veth peer name two netns bonded
link add three up master br0 type veth peer name port netns access
END
    ip -n bonded -batch - <<END
link add name bond0 up type bond mode active-backup miimon 100
link set one master bond0
link set two master bond0
address add 198.18.30.1/24 dev bond0
END
    ip -n access -batch - <<END
link add name br0 up type bridge vlan_filtering 1
link set port master br0 up
link add link br0 name br0.5 up type vlan id 5
address add 198.18.30.2/24 dev br0.5
END
    bridge -n access vlan add dev port vid 5 pvid untagged
    bridge -n access vlan add dev br0 vid 5 self";

/// One of the runs in [`crate::rxe`].
pub fn a_connection_to_an_access_port_outlives_a_bonds_failover(guest: &Guest) {
    guest.sh(NETWORK);
    let bench = format!("{:?} write-bw --backend xdp -e -u 20", binary("xroce-bench"));
    let server = guest.spawn(&format!("exec ip netns exec access {bench} -d port"));
    guest.sh("until ip netns exec access ss -ltn | grep -q 18515; do sleep 0.1; done");
    let client = guest.spawn(&format!(
        "exec ip netns exec bonded {bench} -d bond0 --verify --json -s 4000 -D 12 198.18.30.2"
    ));
    // Each time, frames must pass the port that is then active.
    guest.sh(r#"flows() {
            count() { ip netns exec switch cat /sys/class/net/$1/statistics/rx_packets; }
            local start=$(count $1); until (($(count $1) > start + 100)); do sleep 0.1; done
        }
        ip -n bonded link set bond0 type bond active_slave one; flows one
        ip -n switch link set one down; flows two"#);
    let report: Value = serde_json::from_str(&client.succeed(GUEST_LIMIT).stdout).unwrap();
    assert!(report["results"][0]["verified_messages"].as_u64() > Some(0), "{report}");
    server.succeed(GUEST_LIMIT);
}

/// One of the runs in [`crate::rxe`]. The kernel's UDP is the judge of what the class maps to.
pub fn the_vlan_priority_is_the_one_that_linux_derives(guest: &Guest) {
    guest.sh(r#"ip netns add class1; ip netns add class2
        ip link add port netns class1 type veth peer name port netns class2
        for n in 1 2; do
            printf '%s\n' 'link set port up' 'link add link port name vlan up type vlan id 9 egress-qos-map 0:1 2:3 4:5 6:7' \
                "address add 198.18.31.$n/24 dev vlan" | ip -n class$n -batch -
            ip netns exec class$n ethtool -K port txvlan off rxvlan off
        done
        ip netns exec class1 ping -c 1 -w 20 198.18.31.2"#);
    for (class, priority) in [(106, ", p 3,"), (24, ", p 5,")] {
        for backend in ["udp", "xdp"] {
            // Only a ConnectRequest counts, and not the last word of the run before, which was killed.
            let tcpdump =
                guest.spawn("exec ip netns exec class2 tcpdump --immediate-mode -enc 1 -i port 'vlan and udp[44:2] = 0x10'");
            tcpdump.wait_for_line("listening on", GUEST_LIMIT);
            let _request = guest.spawn(&format!(
                "exec ip netns exec class1 {XROCE:?} run --backend {backend} --traffic-class {class} -d vlan \
                    rping -c -a 198.18.31.2"
            ));
            let frame = tcpdump.succeed(GUEST_LIMIT).stdout;
            assert!(frame.contains(priority), "{backend}, class {class}: {frame}");
        }
    }
}
