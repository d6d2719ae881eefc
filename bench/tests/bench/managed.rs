//! `-R`, which connects through the connection manager.

use xroce_lab::{INTERFACE, LIMIT, Process, binary, poll, require};

use crate::support::{Network, all_tests, assert_refused, bench, json, messages_in};

const ADVICE: &str = "-R needs xroce-bench on both ends";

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
fn perftest_is_turned_away_with_the_reason() {
    require!("ib_write_bw");
    let network = Network::new();
    let perftest = |arguments: &str| {
        let mut command = network.client.command(binary("xroce"));
        command.args(["run", "-d", INTERFACE, "ib_write_bw"]).args(arguments.split_whitespace());
        Process::spawn(command.arg(network.server.ipv4.to_string())).wait(LIMIT)
    };
    for arguments in ["-R", ""] {
        let server = network.start_server("write-bw -R");
        // The connection manager listens a moment after TCP does.
        poll(LIMIT, || (!perftest(arguments).stderr.contains("nothing listens")).then_some(()));
        assert_refused(&server.wait(LIMIT), &[ADVICE]);
    }
    // To a client, a server under perftest's -R looks like none at all.
    assert_refused(&network.start_client("write-bw -R").wait(LIMIT), &["no server", ADVICE]);
}

#[test]
fn it_is_refused_where_it_cannot_work() {
    assert_refused(&bench("write-bw -R --local"), &["--rdma_cm", "--local"]);
    assert_refused(&bench("send-bw -R -c UD -d eth0"), &["-R", "RC"]);
}
