//! `xroce status`, `stats` and `capture`, on programs that are running.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use xroce_lab::{Host, LIMIT, Process, Signal, Wire, eventually, exclusive, require, veth_pair};

use crate::support::{XROCE, assert_explains, finish, json, start_tcp_server, xroce_run};
use crate::users::{Installation, NOBODY, ask_device};

fn xroce(host: &Host, line: &str) -> Command {
    let mut command = host.command(XROCE);
    command.args(line.split_whitespace());
    command
}

/// The first device's counters.
#[track_caller]
fn stats(host: &Host) -> Value {
    json(finish(&mut xroce(host, "stats --json")))["devices"][0].clone()
}

fn pingpong(host: &Host, rounds: u32) -> Command {
    let mut command = xroce_run(host, "ibv_rc_pingpong");
    command.args(["-g", "0", "-e", "-m", "4096", "-n", &rounds.to_string()]);
    command
}

/// A pingpong that waits for its client.
fn server(host: &Host, rounds: u32) -> Process {
    start_tcp_server(&mut pingpong(host, rounds))
}

#[test]
fn anyone_sees_who_uses_an_interface_and_only_its_user_looks_inside() {
    require!("ibv_rc_pingpong", "setpriv", "/usr/bin/python3");
    let [host, other] = &veth_pair(Wire::default());
    let mut server = server(host, 1);
    let installation = Installation::new();
    let nobody = |line| finish(&mut installation.line(host, NOBODY, line));

    let row = &json(nobody("status eth0 --json"))["interfaces"][0];
    assert!(row["driver"] == "veth" && row["roce_mtu"] == 4096 && row["speed_mbps"] == 10000, "{row}");
    assert!(row["used_by"][0]["pid"] == server.id() && row["gids"][1]["address"] == "198.18.0.1", "{row}");
    assert!(nobody("status").stdout.contains(&format!("ibv_rc_pingpong[{}]", server.id())));
    assert_explains(&nobody("stats"), &["belongs to user 0"]);
    assert_explains(&nobody("capture -w -"), &["belongs to user 0"]);
    assert_eq!(stats(other), Value::Null);

    // The device itself refuses too.
    assert!(ask_device(host, NOBODY).contains("other_user"));

    server.kill();
    assert!(!finish(&mut xroce(host, "status")).succeeded().stdout.contains("pingpong"));
}

#[test]
fn counters_name_each_drop_and_prometheus_reads_them() {
    require!("ibv_rc_pingpong", "/usr/lib/python3/dist-packages/prometheus_client");
    let [sender, host] = &veth_pair(Wire::default());
    let _server = server(host, 1);
    let socket = sender.run(|| std::net::UdpSocket::bind((sender.ipv4, 0))).unwrap();
    (0..3).for_each(|_| assert_eq!(socket.send_to(b"short", (host.ipv4, 4791)).unwrap(), 5));
    eventually("three drops", || stats(host)["drops"]["truncated"] == 3);
    let queue_pairs = stats(host)["queue_pairs"].take();
    assert!(
        queue_pairs.as_array().unwrap().iter().any(|it| it["service"] == "RC" && it["state"] == "INIT"),
        "{queue_pairs}"
    );

    let watch = finish(&mut xroce(host, "stats -d eth0 --watch 0.1 --count 2")).succeeded();
    assert!(
        watch.stdout.matches("dropped: truncated  3").count() == 2 && watch.stdout.contains("PER SECOND"),
        "{watch}"
    );
    let parse = "import sys; from prometheus_client.parser import text_string_to_metric_families as parse
print([(s.name, s.labels[\"reason\"], int(s.value)) for family in parse(sys.stdin.read()) for s in family.samples if s.value and family.type == \"counter\"])";
    let samples = host.sh(&format!("{XROCE:?} stats --prometheus | /usr/bin/python3 -c '{parse}'"));
    assert_eq!(samples, "[('xroce_dropped_frames_total', 'truncated', 3)]\n");
}

#[test]
fn tshark_reads_both_directions_of_a_capture() {
    require!("ibv_rc_pingpong", "tshark");
    let (_alone, [client, host]) = (exclusive(), &veth_pair(Wire::default()));
    let (server, dir) = (server(host, 20), tempfile::tempdir().unwrap());
    let file = dir.path().join("capture.pcapng");
    let mut capture = Process::spawn(xroce(host, "capture --json -w").arg(&file));
    capture.wait_for_line("capturing", LIMIT);
    assert_explains(&finish(&mut xroce(host, "capture -w -")), &["captured already"]);
    finish(pingpong(client, 20).arg(host.ipv4.to_string())).succeeded();
    server.succeed(LIMIT);

    let summary = json(capture.wait(LIMIT));
    let fields =
        ["frame.packet_flags_direction", "ip.src", "infiniband.bth.opcode", "frame.len"].map(|it| ["-e", it]);
    let rows =
        finish(Command::new("tshark").args(["-T", "fields"]).args(fields.concat()).arg("-r").arg(&file))
            .succeeded();
    assert!(
        summary["captured_frames"] == rows.stdout.lines().count() && summary["missed_frames"] == 0,
        "{summary}"
    );
    for send in ["1\t198.18.0.1\t4\t4154", "2\t198.18.0.2\t4\t4154"] {
        assert!(rows.stdout.matches(send).count() >= 20, "{rows}");
    }
    finish(Command::new(xroce_lab::tool("check-icrc")).arg(&file)).succeeded();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_capture_gets_the_last_frames_however_the_process_ends() {
    require!("ibv_rc_pingpong");
    let [sender, host] = &veth_pair(Wire::default());
    let socket = sender.run(|| std::net::UdpSocket::bind((sender.ipv4, 0))).unwrap();
    for signal in [Signal::KILL, Signal::TERM] {
        let mut server = server(host, 1);
        let mut capture = Process::spawn(&mut xroce(host, "capture --json -w /dev/null"));
        capture.wait_for_line("capturing", LIMIT);
        // Far more than a socket would hold for it meanwhile.
        capture.signal(Signal::STOP);
        for sent in (100..=1000).step_by(100) {
            (0..100).for_each(|_| assert_eq!(socket.send_to(&[0; 4000], (host.ipv4, 4791)).unwrap(), 4000));
            eventually("the frames to arrive", || stats(host)["drops"]["bad_icrc"] == sent);
        }
        server.signal(signal);
        server.wait(LIMIT);
        capture.signal(Signal::CONT);
        let summary = json(capture.wait(LIMIT));
        assert!(summary["captured_frames"] == 1000 && summary["missed_frames"] == 0, "{summary}");
    }
}

#[test]
fn a_device_closes_under_a_capture_and_ends_it() {
    require!();
    let [host, _peer] = &veth_pair(Wire::default());
    let device = host.run(|| xroce::Device::open("eth0", &xroce::Config::default())).unwrap();
    let mut capture = Process::spawn(&mut xroce(host, "capture -w /dev/null"));
    capture.wait_for_line("capturing", LIMIT);
    let closing = std::thread::spawn(|| drop(device));
    capture.succeed(LIMIT);
    closing.join().unwrap();
}

#[test]
fn a_stuck_capture_stalls_nothing_and_reports_what_it_missed() {
    require!("ibv_rc_pingpong");
    let (_alone, [client, host]) = (exclusive(), &veth_pair(Wire::default()));
    let _server = server(host, 100_000_000);
    let mut capture = Process::spawn(&mut xroce(host, "capture --json -w /dev/null"));
    capture.wait_for_line("capturing", LIMIT);
    capture.signal(Signal::STOP);
    let _client = Process::spawn(pingpong(client, 100_000_000).arg(host.ipv4.to_string()));
    eventually("more frames than the ring holds", || {
        stats(host)["counters"]["received_packets"].as_u64() > Some(10_000)
    });
    capture.signal(Signal::INT);
    capture.signal(Signal::CONT);
    let summary = json(capture.wait(LIMIT));
    assert!(
        summary["captured_frames"].as_u64() > Some(7000) && summary["missed_frames"].as_u64() > Some(0),
        "{summary}"
    );
    assert_eq!(json(finish(&mut xroce(host, "capture --json -c 5 -w /dev/null")))["captured_frames"], 5);
}
