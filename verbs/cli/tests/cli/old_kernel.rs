//! xroce on Linux 6.1, which has no multi-buffer AF_XDP, and on a processor with no CRC instructions.
//!
//! The guest's peer is xroce on this machine, which has both. Programs start slowly under emulation, so
//! each one proves several things.

use serde_json::Value;
use xroce_lab::{Bridge, GUEST_LIMIT, Guest, Kernel, LIMIT, Output, Process, Wire, binary, require};

use crate::support::{MEETING_PORT, XROCE, assert_explains, start_tcp_server, xroce_run};

const PINGPONG: &str = "-g 0 --chk --iters 5 --size 10000 --rx-depth 8";

#[test]
fn linux_6_1_carries_verified_traffic_at_a_lower_mtu() {
    require!("ibv_rc_pingpong");
    if !Guest::available_with(Kernel::Stock) {
        return;
    }
    // Nearly all of this is one emulated processor, which leaves another for the next test.
    let (bridge, [host]) = Bridge::with_hosts(Wire::default());
    let guest = Guest::boot_with(&bridge, Kernel::Stock);
    let bench = binary("xroce-bench");
    // After Debian 12, the release's own kernel has multi-buffer AF_XDP.
    let is_old = guest.sh("read -r release </proc/sys/kernel/osrelease; echo $release").starts_with("6.1.");
    let verify = |arguments: &str| {
        let script = format!("{bench:?} {arguments} --verify --json -s 10000 -n 5 -u 18");
        assert_verified(&guest.spawn(&script).succeed(GUEST_LIMIT), if is_old { 2048 } else { 4096 });
    };

    verify("read-bw --local --link veth");
    if is_old {
        let refusal = guest.spawn(&format!("{bench:?} write-bw --local -m 4096")).wait(GUEST_LIMIT);
        assert_explains(&refusal, &["4096", "-m 2048", "6.6"]);
        let status = guest.sh(&format!("{XROCE:?} status eth0 --json"));
        assert!(status.contains(r#""roce_mtu":2048"#), "{status}");
    }

    // The stock program owns the interface, so the benchmark's frames pass through it.
    let owner = guest.spawn(&format!("{XROCE:?} run -d eth0 -- ibv_rc_pingpong {PINGPONG}"));
    owner.wait_for_listener(MEETING_PORT, GUEST_LIMIT);
    let server = start_tcp_server(host.command(&bench).args(["write-bw", "-d", "eth0", "-e", "-u", "18"]));
    verify(&format!("write-bw -d eth0 {}", host.ipv4));
    server.succeed(LIMIT);

    let mut client = xroce_run(&host, "ibv_rc_pingpong");
    Process::spawn(client.args(PINGPONG.split(' ')).arg(guest.ipv4.to_string())).succeed(GUEST_LIMIT);
    let owner = owner.succeed(GUEST_LIMIT);
    assert!(owner.stdout.contains("5 iters") && !owner.stdout.contains("invalid data"), "{owner}");
}

#[track_caller]
fn assert_verified(output: &Output, mtu_bytes: u32) {
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(report["mtu"], mtu_bytes, "{output}");
    assert_eq!(report["results"][0]["verified_messages"], 5, "{output}");
}
