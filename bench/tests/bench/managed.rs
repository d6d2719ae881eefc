//! `-R`, which connects through the connection manager.

use xroce_lab::{Host, INTERFACE, LIMIT, Process, binary, require};

use crate::support::{Network, all_tests, assert_refused, bench, json, messages_in};

#[test]
fn every_test_runs_on_managed_connections() {
    require!();
    let network = Network::new();
    for test in all_tests() {
        let document = network.run(&format!("{test} -R -n 10 --verify"));
        assert_eq!(document["results"][0]["verified_messages"], messages_in(test, 10), "{test}");
    }
}

#[test]
fn each_queue_pair_is_requested_on_the_wire_though_only_the_client_says_so() {
    require!("tcpdump", "tshark");
    let network = Network::new();
    let capture = network.bridge.capture("udp port 4791");
    let server = network.start_server("send-bw -m 1024 --json");
    let client = network.start_client("send-bw -R -q 3 -b -s 3K -n 5 --verify --json");
    for document in [client, server].map(|end| json(end.wait(LIMIT))) {
        assert_eq!((&document["rdma_cm"], &document["mtu"]), (&true.into(), &1024.into()));
    }
    let field = "infiniband.cm.req.localqpn";
    let requests = capture.finish().tshark(&["-Y", field, "-T", "fields", "-e", field]);
    assert_eq!(requests.lines().collect::<std::collections::BTreeSet<_>>().len(), 3, "{requests}");
}

#[test]
fn stock_perftest_is_met_through_the_connection_manager_in_either_role() {
    require!("ib_write_bw");
    let network = Network::new();
    let perftest = |host: &Host, line: &str| {
        let mut command = host.command(binary("xroce"));
        command
            .args(["run", "-d", INTERFACE])
            .args(format!("ib_{}", line.replacen('-', "_", 1)).split_whitespace());
        Process::spawn(&mut command)
    };
    let usual = all_tests().map(|test| format!("{test} -R"));
    for line in usual.chain(["write-bw -R -q 3 -b", "read-bw -z", "write-bw --reversed"].map(String::from)) {
        let line = format!("{line} -n 20 -F");
        let server = perftest(&network.server, &line);
        let ours = json(network.start_client(&format!("{line} --json")).wait(LIMIT));
        assert!(
            ours["results"][0]["iterations"].as_u64() >= Some(20) && ours["peer"].is_null(),
            "{line}: {ours}"
        );
        server.succeed(LIMIT);

        let mut server = network.start_server(&line);
        server.wait_for_line("Waiting for a client", LIMIT);
        let theirs = perftest(&network.client, &format!("{line} {}", network.server.ipv4)).succeed(LIMIT);
        assert_eq!(
            theirs.stdout.contains("Data ex. method : rdma_cm"),
            !line.contains("reversed"),
            "{theirs}"
        );
        server.succeed(LIMIT);
    }
    let server = network.start_server("write-bw -R");
    let _client = perftest(&network.client, &format!("write-bw {}", network.server.ipv4));
    assert_refused(&server.wait(LIMIT), &["perftest without -R"]);
}

#[test]
fn it_is_refused_where_it_cannot_work() {
    assert_refused(&bench("write-bw -R --local"), &["--rdma_cm", "--local"]);
    assert_refused(&bench("send-bw -R -c UD -d eth0"), &["-R", "RC"]);
}
