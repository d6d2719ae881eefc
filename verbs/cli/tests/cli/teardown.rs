//! Destroying things, in any order and from any thread. The checks are in the cases in `c/teardown.c`.

use xroce_lab::{LIMIT, Wire, exclusive, require, veth_pair};

use crate::support::{compile, finish, lone_case, start_tcp_server, xroce_run};

#[test]
fn any_order_ends_in_success_or_ebusy_which_gets_no_line() {
    require!("cc");
    let _alone = exclusive();
    for case in ["verbs_objects", "connections"] {
        let output = lone_case("teardown", case);
        assert!(!output.stderr.contains("in use") && !output.stderr.contains("panicked"), "{output}");
    }
}

#[test]
fn a_thread_that_comes_to_a_destroyed_channel_waits_or_gets_an_error() {
    require!("cc");
    lone_case("teardown", "late_waiter");
}

#[test]
fn a_peer_on_this_host_that_just_exits_draws_no_line() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let server = start_tcp_server(xroce_run(host, compile("teardown")).arg("plain_exit"));
    let client = finish(xroce_run(host, compile("teardown")).args(["plain_exit", "127.0.0.1"])).succeeded();
    assert_eq!([client.stderr, server.succeed(LIMIT).stderr], ["", ""]);
}
