//! xroce against the kernel's Soft-RoCE, as client and again as server.
//!
//! A guest is slow to boot, so this is one test of many runs. Each is reported by name, and a failure does
//! not stop the rest. `RXE_RUNS=TEXT` keeps only those whose name contains the text.
//!
//! Sizes and loss are spread over the runs, since emulation leaves no time for every combination.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Instant;

use xroce_lab::{
    Bridge, GUEST_LIMIT, Guest, Host, INTERFACE, LIMIT, Output, Process, Wire, binary, exclusive,
    require_guest,
};

use crate::stock::measured_sizes;
use crate::support::{MEETING_PORT, XROCE, compile, start_cm_server};
use crate::{beside, futures, networks};

#[test]
fn xroce_works_with_rxe_as_client_and_as_server() {
    require_guest!("cc", "ethtool", "nft", "tcpdump", "tshark", "rping", "ibv_rc_pingpong", "ib_write_bw");
    let (_alone, (bridge, [host])) = (exclusive(), Bridge::with_hosts(Wire::default()));
    let guest = Guest::boot(&bridge);
    let mut runs = Runs::default();
    for role in [Role::Client, Role::Server] {
        let pair = Pair { bridge: &bridge, host: &host, guest: &guest, role, backend: "xdp" };
        connection_manager(&mut runs, pair);
        rejections(&mut runs, pair);
        pingpongs(&mut runs, pair);
        perftest(&mut runs, pair);
        benchmark(&mut runs, pair);
        loss(&mut runs, pair);
    }
    runs.run("futures".to_owned(), || {
        let start = || guest.spawn(&format!("exec {} {}", futures::RPING, host.ipv4));
        futures::serve_rping(&host, start).succeed(GUEST_LIMIT);
    });
    host.sh("ethtool -K eth0 tx-udp-segmentation off tx off");
    let capture = bridge.capture("udp port 4791");
    for role in [Role::Client, Role::Server] {
        udp(&mut runs, Pair { bridge: &bridge, host: &host, guest: &guest, role, backend: "udp" });
    }
    runs.run("udp: ICRCs".to_owned(), || capture.finish().check_icrc());
    runs.run("udp: interfaces".to_owned(), || crate::udp::it_serves_bonds_vlans_ipvlans_and_tunnels(&guest));
    runs.run("bond".to_owned(), || {
        crate::nics::a_connection_to_an_access_port_outlives_a_bonds_failover(&guest)
    });
    runs.run("priorities".to_owned(), || {
        crate::nics::the_vlan_priority_is_the_one_that_linux_derives(&guest)
    });
    runs.run("VLANs".to_owned(), || networks::vlans_work_against_rxe_and_the_wrong_one_is_named(&guest));
    runs.run("beside: one process".to_owned(), || {
        beside::one_process_moves_data_between_rxe_and_xroce(&guest)
    });
    runs.run("beside: stock".to_owned(), || {
        beside::stock_programs_still_use_the_kernels_device(&guest, &host)
    });
    // Last, since it lowers the guest's MTU.
    runs.run("questions".to_owned(), || crate::questions::rxe_differs_only_as_documented(&guest));
    assert!(runs.passed > 0 && runs.failed.is_empty(), "{} passed; failed: {:#?}", runs.passed, runs.failed);
}

fn connection_manager(runs: &mut Runs, pair: Pair) {
    let ipv6 = if pair.role == Role::Client { pair.guest.ipv6 } else { pair.host.ipv6 };
    let rping_ipv6 = format!("-c -v -a {ipv6}");
    for (program, server, client, port, proof) in [
        ("rping -V -C 3 -S 33", "-s", "-c -v -a SERVER", 7174, "rdma-ping-2:"),
        ("rping -V -C 3 -S 20001", "-s -a ::", &rping_ipv6, 7174, "rdma-ping-2:"),
        ("ucmatose -c 3 -C 3 -S 5001", "", "-s SERVER", 7471, "return status 0"),
        ("udaddy -C 3 -S 33", "", "-s SERVER", 7174, "return status 0"),
    ] {
        runs.run(pair.name(program), || {
            let [server, client] = [server, client].map(|flags| format!("{program} {flags}"));
            let [client, _] = pair.converse(&client, &server, Listens::Cm(port));
            assert!(client.stdout.contains(proof), "no {proof:?}: {client}");
        });
    }
}

/// The program itself checks the reasons, 8 and 28, and the private data.
fn rejections(runs: &mut Runs, pair: Pair) {
    let program = pair.guest.shared_dir().join(format!("connections-{:?}", pair.role));
    std::fs::copy(compile("connections"), &program).unwrap();
    for case in ["no_listener", "refusal"] {
        runs.run(pair.name(case), || drop(pair.same(&format!("{} {case}", program.display()))));
    }
}

fn pingpongs(runs: &mut Runs, pair: Pair) {
    for line in ["ibv_rc_pingpong -s 20001", "ibv_uc_pingpong -s 4099", "ibv_ud_pingpong -s 33"] {
        runs.run(pair.name(line), || {
            for end in pair.same(&format!("{line} -g 1 -n 10 -r 16 -e -c")) {
                assert!(end.stdout.contains("10 iters in") && !end.stdout.contains("invalid data"), "{end}");
            }
        });
    }
}

/// Each test with its message size in three runs: perftest's, perftest's with `-R`, and the benchmark's.
const TESTS: [(&str, [u64; 3]); 8] = [
    ("write_bw", [33, 65537, 20001]),
    ("write_lat", [4097, 33, 33]),
    ("read_bw", [33, 65537, 20001]),
    ("read_lat", [20001, 1, 33]),
    ("send_bw", [33, 20001, 4097]),
    ("send_lat", [20001, 33, 1]),
    ("atomic_bw", [8; 3]),
    ("atomic_lat", [8; 3]),
];

/// The ACK timeout is a second, since the emulator can stall for longer than the usual one allows.
fn flags(test: &str, size: u64) -> String {
    let size = if test.starts_with("atomic") { String::new() } else { format!("-s {size}") };
    format!("{size} -n 10 -u 18 -F")
}

fn perftest(runs: &mut Runs, pair: Pair) {
    for (test, [plain_size, managed_size, _]) in TESTS {
        let line = format!("ib_{test} {} -x 1", flags(test, plain_size));
        runs.run(pair.name(&line), || assert_measured(&pair.same(&line)[0], plain_size));

        let line = format!("ib_{test} {} -R", flags(test, managed_size));
        runs.run(pair.name(&line), || {
            let [client, _] = pair.converse(&format!("{line} SERVER"), &line, Listens::Cm(MEETING_PORT));
            assert_measured(&client, managed_size);
        });
    }
}

fn benchmark(runs: &mut Runs, pair: Pair) {
    for (test, [.., size]) in TESTS {
        runs.run(pair.name(&format!("xroce-bench {test}")), || {
            let flags = flags(test, size);
            let ours = format!("{} {test} -d {INTERFACE} {flags}", binary("xroce-bench").display());
            let theirs = format!("ib_{test} -x 1 {flags}");
            let (client, server) = if pair.role == Role::Client { (ours, theirs) } else { (theirs, ours) };
            let [client, _] = pair.converse(&format!("{client} SERVER"), &server, Listens::Tcp);
            assert_measured(&client, size);
        });
    }
}

/// Trains both ways, in both families, and datagrams.
fn udp(runs: &mut Runs, pair: Pair) {
    let ipv6 = if pair.role == Role::Client { pair.guest.ipv6 } else { pair.host.ipv6 };
    for (server, client) in [("-s", "-a SERVER".to_owned()), ("-s -a ::", format!("-a {ipv6}"))] {
        runs.run(pair.name(&format!("rping {server}")), || {
            let [server, client] =
                [server, &format!("-c -v {client}")].map(|it| format!("rping -V -C 3 -S 20001 {it}"));
            let [client, _] = pair.converse(&client, &server, Listens::Cm(7174));
            assert!(client.stdout.contains("rdma-ping-2:"), "{client}");
        });
    }
    pingpongs(runs, pair);
}

/// Two thousand packets a run, so that some are sure to be lost.
fn loss(runs: &mut Runs, pair: Pair) {
    for (program, size, flags) in [
        ("ib_write_bw", 10001, "-s 10001 -n 50 -t 2"),
        ("ib_read_bw", 10001, "-s 10001 -n 50 -t 4"),
        ("ib_read_bw", 33, "-s 33 -n 1000 -t 16"),
        ("ib_atomic_bw", 8, "-n 1000 -t 16"),
    ] {
        pair.bridge.set_loss(1.0);
        runs.run(pair.name(&format!("{program} {flags} with 1% loss")), || {
            let [client, _] = pair.same(&format!("{program} {flags} -m 256 -u 16 -F -x 1"));
            assert_measured(&client, size);
            assert!(pair.bridge.lost_frames() > 0, "nothing was lost");
        });
    }
    pair.bridge.set_loss(0.0);
}

#[track_caller]
fn assert_measured(client: &Output, size: u64) {
    assert_eq!(measured_sizes(client), [size], "{client}");
}

#[derive(Default)]
struct Runs {
    passed: usize,
    failed: Vec<String>,
}

impl Runs {
    /// Every failure may cost a time limit, so the test gives up after this many.
    const MAX_FAILURES: usize = 4;

    fn run(&mut self, name: String, body: impl FnOnce()) {
        let wanted = std::env::var("RXE_RUNS").unwrap_or_default();
        if !name.contains(&wanted) || self.failed.len() == Self::MAX_FAILURES {
            return;
        }
        let start = Instant::now();
        let passed = catch_unwind(AssertUnwindSafe(body)).is_ok();
        println!("{name} ... {} in {:.1?}", if passed { "ok" } else { "FAILED" }, start.elapsed());
        if passed { self.passed += 1 } else { self.failed.push(name) }
    }
}

/// The part that xroce plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Client,
    Server,
}

/// Where a server waits for its client.
#[derive(Clone, Copy)]
enum Listens {
    Tcp,
    Cm(u16),
}

#[derive(Clone, Copy)]
struct Pair<'a> {
    bridge: &'a Bridge,
    host: &'a Host,
    guest: &'a Guest,
    role: Role,
    backend: &'static str,
}

impl Pair<'_> {
    fn name(self, run: &str) -> String {
        format!("{}: {:?}: {run}", self.backend, self.role)
    }

    /// Runs one command line at both ends, which meet over TCP.
    #[track_caller]
    fn same(self, line: &str) -> [Output; 2] {
        self.converse(&format!("{line} SERVER"), line, Listens::Tcp)
    }

    /// Both ends must succeed. `SERVER` stands for its address. Returns the client's output and the server's.
    #[track_caller]
    fn converse(self, client: &str, server: &str, listens: Listens) -> [Output; 2] {
        if self.role == Role::Client {
            let server = self.guest.spawn(&format!("exec {server}"));
            match listens {
                Listens::Tcp => server.wait_for_listener(MEETING_PORT, GUEST_LIMIT),
                Listens::Cm(port) => server.wait_for_cm_listener(port, GUEST_LIMIT),
            }
            let client = self.on_xroce(&client.replace("SERVER", &self.guest.ipv4.to_string()));
            return [client.succeed(LIMIT), server.succeed(LIMIT)];
        }
        let server = match listens {
            Listens::Tcp => {
                let mut server = self.on_xroce(server);
                server.wait_for_listener(MEETING_PORT, LIMIT);
                server
            }
            Listens::Cm(_) => start_cm_server(&mut self.launcher(server), server),
        };
        let script = format!("exec {} 2>&1", client.replace("SERVER", &self.host.ipv4.to_string()));
        [self.guest.spawn(&script).succeed(LIMIT), server.succeed(LIMIT)]
    }

    fn on_xroce(self, line: &str) -> Process {
        Process::spawn(self.launcher(line).args(line.split_whitespace()))
    }

    /// What goes before `line`. It lowers the priority, so that polling leaves the emulator the processor
    /// that it needs.
    fn launcher(self, line: &str) -> Command {
        let mut command = self.host.command("nice");
        command.args(["-n", "3"]);
        if !line.contains("xroce-bench") {
            command.args([XROCE, "run", "--backend", self.backend, "-d", INTERFACE, "--"]);
        }
        command
    }
}
