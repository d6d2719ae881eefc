//! librdmacm: the stock programs that connect through it, and the cases in `c/connections.c`.

use xroce_lab::{Host, LIMIT, Process, Wire, exclusive, require, veth_pair};

use crate::support::{
    XROCE, assert_explains, converse, finish, lone_case, start_cm_server, two_ended_case, xroce_run,
};

/// Starts a command line in which `SERVER` stands for the second host's IPv4 address.
fn start(hosts: &[Host; 2], host: usize, line: &str) -> Process {
    let line = line.replace("SERVER", &hosts[1].ipv4.to_string());
    Process::spawn(xroce_run(&hosts[host], "stdbuf").arg("-oL").args(line.split_whitespace()))
}

/// The same for a server on the second host. Returns once it listens.
#[track_caller]
fn start_server(hosts: &[Host; 2], line: &str) -> Process {
    let line = line.replace("SERVER", &hosts[1].ipv4.to_string());
    start_cm_server(xroce_run(&hosts[1], "stdbuf").arg("-oL"), &line)
}

/// Runs a server and a client, which must both succeed with no word from xroce. Returns the client's output.
#[track_caller]
fn serve(hosts: &[Host; 2], server: &str, client: &str) -> String {
    let server = start_server(hosts, server);
    let (client, server) = (start(hosts, 0, client).succeed(LIMIT), server.succeed(LIMIT));
    assert!(!client.stderr.contains("xroce") && !server.stderr.contains("xroce"), "{client}\n{server}");
    client.stdout
}

#[test]
fn rping_validates_its_data() {
    require!("cc", "rping");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let (ipv4, ipv6) = ("SERVER".to_owned(), hosts[1].ipv6.to_string());
    // With -q the program takes its queue pair through the states itself.
    for (flags, bound, address) in
        [("-S 33", "0.0.0.0", &ipv4), ("-S 60000 -q", &ipv4, &ipv4), ("", "::", &ipv6)]
    {
        let [server, client] = [("-s", bound), ("-c -v", address)]
            .map(|(role, at)| format!("rping {role} -a {at} -V -C 5 {flags}"));
        assert!(serve(&hosts, &server, &client).contains("ping data: rdma-ping-4:"));
    }
}

#[test]
fn ucmatose_makes_many_connections_and_migrates_them() {
    require!("cc", "ucmatose");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let client = serve(&hosts, "ucmatose -c 50 -m", "ucmatose -c 50 -m -t 96 -s SERVER");
    assert!(client.contains("test complete\nreturn status 0"), "{client}");
}

#[test]
fn udaddy_looks_up_its_peer() {
    require!("cc", "udaddy");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let client = serve(&hosts, "udaddy -c 4", "udaddy -c 4 -s SERVER");
    assert!(client.contains("test complete\nreturn status 0"), "{client}");
}

#[test]
fn mckey_reaches_a_group() {
    require!("mckey");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let mut receiver = start(&hosts, 1, "mckey -m 239.1.2.3 -b SERVER -c 2");
    receiver.wait_for_line("joined", LIMIT);
    assert!(hosts[1].ip("maddress show").contains("239.1.2.3"), "the kernel has not joined");
    start(&hosts, 0, &format!("mckey -m 239.1.2.3 -b {} -s -o", hosts[0].ipv4)).succeed(LIMIT);
    assert!(receiver.succeed(LIMIT).stdout.contains("return status 0"));
}

#[test]
fn synchronous_endpoints_exchange_a_message() {
    require!("cc", "rdma_server", "rdma_client");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    assert!(serve(&hosts, "rdma_server", "rdma_client -s SERVER").contains("rdma_client: end 0"));
}

#[test]
fn perftest_connects_through_the_connection_manager() {
    require!("cc", "ib_write_bw");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    for operation in ["write", "read", "send", "atomic"] {
        for measure in ["bw", "lat"] {
            let server = format!("ib_{operation}_{measure} -R -F -n 100");
            let client = serve(&hosts, &server, &format!("{server} SERVER"));
            assert!(client.lines().any(|row| row.split_whitespace().nth(1) == Some("100")), "{client}");
        }
    }
}

#[test]
fn libfabric_plays_pingpong_over_connected_endpoints() {
    require!("fi_pingpong");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let [client, _] = converse(&hosts, "fi_pingpong", "-p verbs -e msg -c -I 20 -S 5000", 47592);
    assert!(client.stdout.contains("=20"), "{client}");
}

#[test]
fn ucx_matches_tags() {
    require!("ucx_perftest");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let line = "UCX_TLS=rc_verbs,ud_verbs ucx_perftest -t tag_bw -s 10000 -n 500 -w 10";
    let [client, _] = converse(&hosts, "env", line, 13337);
    assert!(client.stdout.contains("Final:"), "{client}");
}

#[test]
fn killed_peer_restarts_on_its_port_and_is_accepted_at_once() {
    require!("cc", "rping");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let (server, client) = ("rping -s -P -V", "rping -c -V -a SERVER -C");
    let mut first_server = start_server(&hosts, server);
    start(&hosts, 0, &format!("{client} 1")).succeed(LIMIT);
    let mut doomed = start(&hosts, 0, &format!("{client} 1000000 -v"));
    doomed.wait_for_line("rdma-ping-1:", LIMIT);
    doomed.kill();
    start(&hosts, 0, &format!("{client} 3")).succeed(LIMIT);

    first_server.kill();
    let _second_server = start_server(&hosts, server);
    start(&hosts, 0, &format!("{client} 3")).succeed(LIMIT);
}

#[test]
fn device_with_no_listener_rejects_with_reason_8() {
    require!("cc");
    let [client, _] = two_ended_case("connections", "no_listener");
    assert_explains(&client, &["198.18.0.2:7471", "nothing listens"]);
}

#[test]
fn refusal_carries_its_private_data() {
    require!("cc");
    two_ended_case("connections", "refusal");
}

#[test]
fn absent_host_times_out_with_a_line_that_says_so() {
    require!("cc", "rping");
    assert_explains(&lone_case("connections", "absent_host"), &["198.18.0.99", "does not answer"]);
    let [host, _peer] = &veth_pair(Wire::default());
    let unrouted = finish(xroce_run(host, "rping").args(["-c", "-a", "198.19.0.1"]));
    assert_explains(&unrouted, &["no route to 198.19.0.1"]);
}

#[test]
fn options_reach_both_queue_pairs_and_an_exit_disconnects() {
    require!("cc");
    two_ended_case("connections", "options_and_exit");
}

#[test]
fn ports_are_chosen_held_and_shared() {
    require!("cc");
    lone_case("connections", "ports");
}

#[test]
fn migration_carries_pending_events_and_can_make_an_id_synchronous() {
    require!("cc");
    lone_case("connections", "migration");
}

#[test]
fn destruction_waits_for_held_events_and_withdraws_the_rest() {
    require!("cc");
    lone_case("connections", "destruction");
}

#[test]
fn a_listener_on_loopback_admits_only_this_host() {
    require!("cc");
    two_ended_case("connections", "loopback_listener");
}

#[test]
fn a_request_waits_for_a_port_that_is_bound_to_be_listened_on() {
    require!("cc");
    let _alone = exclusive();
    lone_case("connections", "about_to_listen");
}

#[test]
fn ports_that_come_and_go_at_random_take_few_locks() {
    require!("cc");
    lone_case("connections", "scattered_ports");
}

#[test]
fn the_device_is_the_one_that_the_routing_table_names() {
    require!("cc", "rping");
    let hosts = veth_pair(Wire::default());
    hosts[0].sh("ip link add first up type veth peer name far && ip link set far up
        ip address add 198.19.0.1/24 dev first && ip route add default via 198.19.0.254");
    let client = |devices| {
        let mut command = hosts[0].command(XROCE);
        finish(
            command
                .args(["run", "-d", devices, "rping", "-c", "-C", "1", "-a"])
                .arg(hosts[1].ipv4.to_string()),
        )
    };
    let server = start_server(&hosts, "rping -s -C 1");
    let astray = client("first");
    assert!(astray.stderr.contains("ADDR_ERROR, error -19"), "{astray}");
    assert_explains(&astray, &["no RDMA device"]);
    client("first,eth0").succeeded();
    server.succeed(LIMIT);
}

#[test]
fn id_receives_through_its_own_shared_queue() {
    require!("cc");
    lone_case("connections", "shared_receives");
}

#[test]
fn connections_within_one_process_leave_no_descriptor_behind() {
    require!("cc");
    lone_case("connections", "cycles");
}

#[test]
fn first_packet_establishes_an_unconfirmed_connection() {
    require!("cc");
    lone_case("connections", "first_packet");
}

#[test]
fn closing_the_context_of_an_id_does_no_harm() {
    require!("cc");
    lone_case("connections", "closed_context");
}

#[test]
fn forked_child_cannot_take_its_parents_events() {
    require!("cc");
    lone_case("connections", "inherited_channel");
}

#[test]
fn without_responder_resources_a_queue_pair_grants_no_reads() {
    require!("cc");
    lone_case("connections", "rights");
}

#[test]
fn synchronous_accept_gives_up_on_a_client_that_never_confirms() {
    require!("cc");
    lone_case("connections", "unconfirmed");
}
