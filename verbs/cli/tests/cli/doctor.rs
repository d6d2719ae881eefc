//! `xroce doctor`, with each fault staged. Those of VLANs and rxe are in the guest of `networks`.

use std::net::UdpSocket;

use serde_json::Value;
use xroce_lab::{Bridge, Host, Router, Wire, require, veth_pair};

use crate::support::{XROCE, finish};

/// Runs `BEFORE xroce doctor ARGUMENTS` in a shell, and returns the findings that are not ok.
#[track_caller]
pub fn complaints(host: &Host, before: &str, arguments: &str) -> Vec<String> {
    let output =
        finish(host.command("sh").args(["-c", &format!("{before} {XROCE:?} doctor --json {arguments}")]));
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    let findings = report["findings"].as_array().unwrap().iter().filter(|it| it["verdict"] != "ok");
    // The machine's own kernel may be one that deserves a warning.
    let findings = findings.filter(|it| it["check"] != "kernel" || it["verdict"] == "failure");
    let line =
        |it: &Value| ["verdict", "check", "detail", "remedy"].map(|key| it[key].as_str().unwrap()).join(": ");
    let lines: Vec<_> = findings.map(line).collect();
    assert_eq!(output.status.success(), !lines.iter().any(|line| line.starts_with("failure")), "{output}");
    lines
}

#[track_caller]
pub fn assert_only(complaints: Vec<String>, start: &str, words: &str) {
    assert!(
        matches!(&complaints[..], [only] if only.starts_with(start) && only.contains(words)),
        "{complaints:#?}"
    );
}

#[test]
fn a_sound_network_has_no_findings() {
    require!();
    let [host, peer] = &veth_pair(Wire::default());
    for address in [peer.ipv4.to_string(), peer.ipv6.to_string(), peer.link_local.to_string()] {
        assert_eq!(complaints(host, "", &format!("eth0 {address}")), [""; 0]);
    }
    assert!(
        host.sh(&format!("{XROCE:?} doctor eth0 {}", peer.ipv4)).contains("the path carries RoCE MTU 4096")
    );
}

#[test]
fn the_loopback_device_is_not_judged_by_a_backend() {
    require!();
    let [host, _peer] = &veth_pair(Wire::default());
    let report = host.sh(&format!("{XROCE:?} doctor lo"));
    assert!(
        report.contains("shared memory") && !report.contains("XDP") && !report.contains("UDP"),
        "{report}"
    );
}

#[test]
fn what_the_process_lacks_is_named() {
    require!("setarch", "setpriv", "prlimit");
    let [host, _peer] = &veth_pair(Wire { queues: 4, ..Wire::default() });
    for (before, start, words) in [
        ("setarch --uname-2.6", "failure: kernel", "older than 6.1"),
        (
            "XROCE_BACKEND=xdp setpriv --bounding-set -net_raw --inh-caps -all",
            "failure: capabilities",
            "setcap",
        ),
        (
            "XROCE_BACKEND=xdp prlimit --memlock=65536 setpriv --bounding-set -ipc_lock --inh-caps -all",
            "failure: locked_memory",
            "--memlock=35651584",
        ),
        ("XROCE_QUEUES=1", "failure: queues: RoCE that arrives on queues 0,2-3", "cannot steer by port"),
        ("XROCE_QUEUES=7", "failure: queues", "ethtool -L"),
    ] {
        assert_only(complaints(host, before, "eth0"), start, words);
    }
}

#[test]
fn what_is_wrong_with_the_interface_is_named() {
    require!("clang");
    let [host, _peer] = &veth_pair(Wire { mtu: 1500, queues: 1 });
    let socket = host.run(|| UdpSocket::bind((host.ipv4, 4791))).unwrap();
    assert_only(complaints(host, "", "eth0"), "warning: udp_port", "sport = :4791");
    assert_eq!(complaints(host, "XROCE_UDP_PORT=4792", "eth0"), [""; 0]);
    drop(socket);

    let dir = tempfile::tempdir().unwrap();
    let object = dir.path().join("pass.o");
    let source = r#"__attribute__((section("xdp"))) int pass(void *context) { return 2; }"#;
    host.sh(&format!("echo '{source}' | clang -O2 -target bpf -c -x c -o {object:?} -"));
    for (stage, start, words) in [
        (
            format!("ip link set eth0 xdp object {object:?} section xdp; XROCE_BACKEND=xdp"),
            "failure: xdp",
            "eth0 xdp off",
        ),
        ("ip link set dev eth0 xdp off; ip link set eth0 mtu 300;".into(), "failure: mtu", "mtu 1500"),
        (
            "ip link set eth0 mtu 1500; ip address flush eth0; ip link set eth0 down;".into(),
            "failure: interface",
            "eth0 up",
        ),
    ] {
        assert_only(complaints(host, &stage, "eth0"), start, words);
    }
    assert_only(complaints(host, "", "eht0"), "failure: interface", "lo, eth0");
    host.sh("ip link add br0 up type bridge; ip link set eth0 master br0 up; ip address add 198.18.0.1/24 dev br0");
    host.wait_for_carrier("br0");
    assert_eq!(complaints(host, "", "br0"), [""; 0]);
    let refusal = &complaints(host, "XROCE_BACKEND=xdp", "br0")[0];
    assert!(refusal.starts_with("failure: backend") && refusal.contains("use eth0 instead"), "{refusal}");
}

#[test]
fn a_missing_route_or_neighbour_and_a_narrow_switch_are_named() {
    require!();
    let (bridge, [host, _peer]) = &Bridge::with_hosts(Wire::default());
    assert_only(complaints(host, "", "eth0 198.19.0.1"), "failure: route", "ip route add");
    assert_only(complaints(host, "", "eth0 198.18.0.99"), "failure: neighbour", "does not answer");
    bridge.ip("link set port2 mtu 1500");
    assert_only(complaints(host, "", "eth0 198.18.0.2"), "failure: path_mtu", "carries only 1024");
}

#[test]
fn a_narrow_router_is_named() {
    require!();
    let (router, [host, peer]) = &Router::with_hosts(Wire::default());
    router.ip("link set port1 mtu 2200");
    assert_only(
        complaints(host, "", &format!("eth0 {}", peer.ipv6)),
        "failure: path_mtu",
        "carries only 2048",
    );
}
