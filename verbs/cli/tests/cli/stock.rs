//! Debian's ibverbs-utils and perftest, and rdma-core's own test suite.

use xroce_lab::{Host, INTERFACE, LIMIT, Output, Process, Wire, exclusive, require, tool, veth_pair};

use crate::support::{MEETING_PORT, XROCE, assert_explains, converse, finish, start_cm_server, xroce_run};

#[test]
fn the_device_is_listed_and_described() {
    require!("ibv_devices", "ibv_devinfo");
    let [host, _peer] = &veth_pair(Wire::default());
    let list = finish(&mut xroce_run(host, "ibv_devices")).succeeded();
    assert!(list.stdout.contains("xroce0") && list.stdout.contains("000000fffe000001"), "{list}");

    let details = finish(xroce_run(host, "ibv_devinfo").arg("-v")).succeeded();
    let text = details.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        "hca_id: xroce0",
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "link_layer: Ethernet",
        "MEM_WINDOW_TYPE_2B",
        "GID[ 0]: ::ffff:198.18.0.1, RoCE v2",
        "GID[ 1]: ::ffff:198.18.0.1, RoCE v2",
        "2001:db8::1, RoCE v2",
    ] {
        assert!(text.contains(fact), "no {fact:?}: {details}");
    }
    assert_eq!(details.stderr, "");
}

#[test]
fn an_interface_that_cannot_be_opened_is_explained_and_the_others_work() {
    require!("ibv_devinfo");
    let [host, _peer] = &veth_pair(Wire::default());
    host.ip("link add spare type veth peer name far");
    let describe = |device| {
        finish(host.command(XROCE).args(["run", "-d", "spare", "-d", INTERFACE, "ibv_devinfo", "-d", device]))
    };
    assert_explains(&describe("xroce0"), &["spare", "down"]);
    let details = describe("xroce1").succeeded();
    assert!(details.stdout.contains("PORT_ACTIVE"), "{details}");
}

/// Runs a program at both ends, with no line from xroce at either, and returns the client's output.
#[track_caller]
fn quietly(hosts: &[Host; 2], program: &str, arguments: &str) -> Output {
    let [client, server] = converse(hosts, program, arguments, MEETING_PORT);
    assert!(!client.stderr.contains("xroce") && !server.stderr.contains("xroce"), "{client}\n{server}");
    client
}

#[test]
fn the_pingpongs_run_polling_and_with_events() {
    require!("ibv_rc_pingpong");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let common = ["rc", "uc", "ud", "srq"].into_iter().flat_map(|kind| [(kind, ""), (kind, "-e")]);
    for (kind, flags) in common.chain([
        ("rc", "-c"),
        ("rc", "-N"),
        ("rc", "-o -P -c"),
        ("rc", "-O -c"),
        ("rc", "-t"),
        ("rc", "-j -c"),
    ]) {
        let client = quietly(&hosts, &format!("ibv_{kind}_pingpong"), &format!("-g 0 -n 200 {flags}"));
        assert!(
            client.stdout.contains("200 iters in") && !client.stdout.contains("invalid data"),
            "{client}"
        );
    }
}

#[test]
fn ibv_xsrq_pingpong_runs_polling_with_events_and_on_demand() {
    require!("ibv_xsrq_pingpong");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    for flags in ["", "-e", "-o"] {
        let client = quietly(&hosts, "ibv_xsrq_pingpong", &format!("-g 0 -n 200 {flags}"));
        assert!(client.stdout.contains("success"), "{client}");
    }
}

/// The message sizes for which perftest printed a row of results.
pub fn measured_sizes(output: &Output) -> Vec<u64> {
    let rows = output.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    rows.filter_map(|row| row.split_whitespace().next()?.parse().ok()).collect()
}

/// Runs `program` with its defaults and then with each of `variants`.
fn perftest(program: &str, variants: &[&str]) {
    require!(program);
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    for flags in [""].iter().chain(variants) {
        let (iterations, sizes) = if *flags == "-a" { (5, 23) } else { (100, 1) };
        let client = quietly(&hosts, program, &format!("-n {iterations} {flags}"));
        assert_eq!(measured_sizes(&client).len(), sizes, "{client}");
    }
}

#[test]
fn ib_write_bw_runs() {
    perftest("ib_write_bw", &["-a", "-b", "-q 8", "-c UC", "-c XRC", "--odp"]);
}

#[test]
fn ib_read_bw_runs() {
    perftest("ib_read_bw", &["-a", "-b", "-q 8", "-c XRC", "--odp"]);
}

#[test]
fn ib_send_bw_runs() {
    perftest(
        "ib_send_bw",
        &["-a", "-b", "-q 8", "-c UC", "-c UD", "-e", "--use-srq", "-c XRC", "-c XRC -b", "--odp"],
    );
}

#[test]
fn ib_atomic_bw_runs() {
    perftest("ib_atomic_bw", &["-b", "-q 8", "-A CMP_AND_SWAP", "-c XRC"]);
}

#[test]
fn ib_write_lat_runs() {
    perftest("ib_write_lat", &["-a", "-c UC"]);
}

#[test]
fn ib_read_lat_runs() {
    perftest("ib_read_lat", &["-a"]);
}

#[test]
fn ib_send_lat_runs() {
    perftest("ib_send_lat", &["-a", "-c UC", "-c UD", "-e", "-c XRC"]);
}

#[test]
fn ib_atomic_lat_runs() {
    perftest("ib_atomic_lat", &["-A CMP_AND_SWAP"]);
}

#[test]
#[ignore = "it takes minutes"]
fn perftest_passes_ten_times_in_each_mode() {
    require!("cc", "ib_write_bw");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    // A delayed TCP ACK can move veth's NAPI to the receiver's core, which starves it. UC and UD then lose packets,
    // and perftest waits for them for ever.
    for host in &hosts {
        let routes = finish(host.command("ip").args(["route", "show", "dev", INTERFACE])).succeeded().stdout;
        host.ip(&format!("route change {} dev {INTERFACE} quickack 1", routes.split(' ').next().unwrap()));
    }
    let sending = ["-e", "-c UC", "-c UD", "-R -c UD", "-e -c UD", "--use-srq"];
    let operations = [("write", &["-c UC"][..]), ("read", &["-e"]), ("send", &sending), ("atomic", &["-e"])];
    for (operation, own) in operations {
        for (measure, common) in [("bw", &["", "-R", "--rate_limit=2.5"][..]), ("lat", &["", "-R"])] {
            for flags in common.iter().chain(own).flat_map(|flags| [flags; 10]) {
                let (program, flags) = (format!("ib_{operation}_{measure}"), format!("-F -n 500 {flags}"));
                let client = if flags.contains("-R") {
                    let server =
                        start_cm_server(&mut xroce_run(&hosts[1], "env"), &format!("{program} {flags}"));
                    let mut client = xroce_run(&hosts[0], &program);
                    let client = finish(client.args(flags.split_whitespace()).arg(hosts[1].ipv4.to_string()));
                    [client.succeeded(), server.succeed(LIMIT)].into_iter().next().unwrap()
                } else {
                    quietly(&hosts, &program, &flags)
                };
                assert!(measured_sizes(&client).len() == 1 && !client.stderr.contains("xroce"), "{client}");
            }
        }
    }
}

/// Each end watches the last byte of its buffer and calls nothing meanwhile.
#[test]
fn ib_write_lat_sees_the_last_byte_at_sizes_around_the_mtu() {
    require!("ib_write_lat");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    for size in [4095, 4096, 4097, 8192] {
        let client = quietly(&hosts, "ib_write_lat", &format!("-m 4096 -n 100 -s {size}"));
        assert_eq!(measured_sizes(&client), [size], "{client}");
    }
}

#[test]
fn pyverbs_passes_all_that_rxe_does() {
    require!("/usr/share/doc/rdma-core/tests/run_tests.py");
    let (_alone, [host, _peer]) = (exclusive(), &veth_pair(Wire::default()));
    let mut suite = xroce_run(host, tool("pyverbs-suite"));
    suite.args([INTERFACE, ".", "--dev", "xroce0", "--gid", "1"]);
    let report = Process::spawn(&mut suite).succeed(3 * LIMIT);
    assert_pyverbs_passes(&report);
}

/// All that rxe passes, and 130 in all.
#[track_caller]
pub fn assert_pyverbs_passes(report: &Output) {
    let summary = report.stdout.split_once("97 of the 97 tests that rxe passes, ").map(|(_, rest)| rest);
    let more = summary.and_then(|it| it.split_once(" more, 0 failing")?.0.parse::<u32>().ok());
    assert!(more.is_some_and(|more| 97 + more >= 130), "{report}");
}
