//! The loss that a run reports, against what the bridge really dropped.

use xroce_lab::{INTERFACE, LIMIT, Process, binary, poll, require};

use crate::support::{Network, all_tests, bench, json, lose_from};

#[test]
fn a_clean_link_loses_nothing_in_any_test() {
    for test in all_tests().chain(["send-bw -c UD -n 50", "write-bw -b -q 3 -s 1,9K -n 50"]) {
        let document = json(bench(&format!("{test} --local --link memory --cpus 0 --json")));
        let loss = &document["loss"];
        assert!(loss["is_exact"] == true && loss["packets"].as_u64() >= Some(50), "{test}: {loss}");
        assert_eq!(loss["lost_packets"], 0, "{test}");
    }
}

#[test]
fn each_lost_packet_is_counted_in_its_direction() {
    require!("nft");
    for (arguments, lossy_host, direction, other) in [
        ("write-bw", 1, "outbound", "inbound"),
        ("read-bw", 2, "inbound", "outbound"),
        ("send-bw -c UC -t 4 -s 8K --rate_limit 0.5", 1, "outbound", "inbound"),
    ] {
        let network = Network::new();
        lose_from(&network.bridge, lossy_host, 200);
        let loss = &network.run(&format!("{arguments} -n 500"))["results"][0]["loss"];
        assert_eq!(loss[direction]["lost_packets"], network.bridge.lost_frames(), "{arguments}: {loss}");
        assert!(
            loss[other]["lost_packets"] == 0 && loss["percent"].as_f64() > Some(0.3),
            "{arguments}: {loss}"
        );
    }
}

#[test]
fn the_table_and_doctor_show_loss_with_the_events() {
    require!("nft");
    let network = Network::new();
    lose_from(&network.bridge, 1, 200);
    let [client, _server] = network.start("write-bw -n 200");
    let table = client.succeed(LIMIT).stdout;
    let line =
        table.lines().find(|line| line.contains("Packets lost: 0.")).unwrap_or_else(|| panic!("{table}"));
    assert!(
        ["to the peer", "NAKs", "timeouts", "RNR waits", "CNPs"].iter().all(|it| line.contains(it)),
        "{line}"
    );
    drop(_server);

    // A reader sees the responses that it misses, although no NAK tells of them.
    lose_from(&network.bridge, 2, 200);
    let _ends = network.start("read-bw -D 600 --rate_limit 0.5 -e");
    let warning = poll(LIMIT, || {
        let report =
            Process::spawn(network.client.command(binary("xroce")).args(["doctor", INTERFACE])).wait(LIMIT);
        report.stdout.lines().find(|line| line.starts_with("WARN  loss")).map(str::to_owned)
    });
    assert!(warning.is_some_and(|line| line.contains("packets were lost") && line.contains("CNPs")));
}
