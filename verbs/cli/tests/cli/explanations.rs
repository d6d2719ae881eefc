//! The line on standard error that goes with each failure. `c/mistakes.c` makes the mistakes, and checks
//! the standard codes.

use xroce_lab::{INTERFACE, Wire, require, veth_pair};

use crate::support::{XROCE, assert_explains, compile, finish, lone_case, two_ended_case, xroce_run};

#[test]
fn a_missing_grh_is_named_with_the_fields_to_set() {
    require!("cc");
    assert_explains(&lone_case("mistakes", "no_grh"), &["RoCE needs a GRH", "is_global", "GID"]);
}

#[test]
fn missing_and_surplus_attributes_are_named() {
    require!("cc");
    let words = ["INIT to RTR", "needs IBV_QP_RQ_PSN, IBV_QP_MIN_RNR_TIMER", "does not take IBV_QP_QKEY"];
    assert_explains(&lone_case("mistakes", "wrong_attributes"), &words);
}

#[test]
fn the_ports_and_gids_that_exist_are_listed() {
    require!("cc");
    assert_explains(&lone_case("mistakes", "no_such_port"), &["port 2", "only port is 1"]);
    assert_explains(&lone_case("mistakes", "no_such_gid"), &["index 17", "0 (198.18.0.1)", "(2001:db8::1)"]);
}

#[test]
fn too_large_a_path_mtu_gets_the_largest_that_fits_and_the_link_mtu_needed() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire { mtu: 1500, queues: 1 });
    let output = finish(xroce_run(host, compile("mistakes")).arg("large_mtu")).succeeded();
    assert_explains(&output, &["path MTU 4096", "largest that fits is 1024", "link MTU of 4192"]);
}

#[test]
fn exhausted_retries_name_the_path_and_whether_the_peer_was_ever_heard() {
    require!("cc");
    let path = "198.18.0.2 (on eth0, next hop 198.18.0.2 at 02:00:00:00:00:02)";
    let [host, peer] = &veth_pair(Wire::default());
    let output = finish(xroce_run(host, compile("mistakes")).args(["silent_peer", &peer.ipv4.to_string()]));
    assert_explains(&output.succeeded(), &[path, "nothing was ever heard"]);

    let [client, _] = two_ended_case("mistakes", "vanished_peer");
    assert_explains(&client, &[path, "heard from before"]);
}

#[test]
fn the_side_that_knows_says_which_check_failed() {
    require!("cc");
    for (case, check) in [
        ("bad_remote_key", "names no registered region"),
        ("bad_remote_range", "reach outside"),
        ("bad_remote_right", "lacks the right REMOTE_WRITE"),
    ] {
        let [client, server] = two_ended_case("mistakes", case);
        assert_explains(&server, &["refused a peer's request", check]);
        assert_explains(&client, &["198.18.0.2", "refused the request"]);
    }
    assert_explains(&lone_case("mistakes", "bad_local_key"), &["local memory", "0xbadbad"]);
}

#[test]
fn memory_that_cannot_be_registered_is_named_by_its_address() {
    require!("cc");
    for (case, fault) in [("unmapped_memory", "not mapped"), ("read_only_memory", "read-only")] {
        let output = lone_case("mistakes", case);
        assert!(output.stdout.starts_with("0x"), "{output}");
        assert_explains(&output, &[&output.stdout, fault]);
    }
}

#[test]
fn probing_is_quiet() {
    require!("cc");
    assert_eq!(lone_case("mistakes", "probing").stderr, "");
}

#[test]
fn a_repeated_mistake_does_not_flood_the_terminal() {
    require!("cc");
    let lines = lone_case("mistakes", "no_grh_for_ever").stderr.lines().count();
    assert!((1..100).contains(&lines), "{lines} lines for 10000 mistakes");
}

#[test]
fn the_lines_can_be_turned_off() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let mut command = host.command(XROCE);
    command.args(["run", "--quiet", "-d", INTERFACE]).arg(compile("mistakes")).arg("no_grh");
    assert_eq!(finish(&mut command).succeeded().stderr, "");
}
