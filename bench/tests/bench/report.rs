//! `xroce-bench report`: the shape of what it writes, never the speed. Also the marking that it relies on.

use std::fs;
use std::path::Path;

use serde_json::Value;
use xroce_lab::{LIMIT, exclusive, require};

use crate::support::{Network, assert_refused, bench, lose_from};

fn quick(rows: &str, folder: &Path) -> String {
    format!("report --rows {rows} --rounds 2 --seconds 100ms --output {}", folder.display())
}

fn document(folder: &Path) -> Value {
    serde_json::from_str(&fs::read_to_string(folder.join("report.json")).unwrap()).unwrap()
}

#[test]
fn a_report_shares_its_baseline_writes_its_files_and_leaves_no_namespace() {
    require!("nft");
    let (_alone, folder) = (exclusive(), tempfile::tempdir().unwrap());
    let output = bench(&quick("loss", folder.path())).succeeded();

    let report = document(folder.path());
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(), ["loss-0.1", "loss-1"]);
    for row in rows {
        let [figure, baseline, ratio] =
            ["figure", "baseline", "ratio"].map(|name| row[name].as_f64().unwrap());
        assert!(figure > 0.0 && (figure / baseline / ratio - 1.0).abs() < 1e-9, "{row}");
        assert!(row["verdict"] == "met" || row["verdict"] == "missed", "{row}");
    }
    let runs = report["runs"].as_object().unwrap();
    assert_eq!(runs.values().map(|run| run["samples"].as_array().unwrap().len()).collect::<Vec<_>>(), [2; 3]);

    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("report.md").trim(), output.stdout.trim());
    assert!(read("loss.svg").starts_with("<svg") && read("report.html").contains("Goodput by loss"));
    assert!(rows[1]["loss"]["percent"].as_f64().unwrap() > 0.0, "{report}");
    let names = fs::read_dir("/run/netns").unwrap().map(|entry| entry.unwrap().file_name());
    let owners = names
        .filter_map(|name| Some(name.to_str()?.strip_prefix("xroce-report-")?.split('-').next()?.to_owned()));
    assert_eq!(owners.filter(|owner| !Path::new("/proc").join(owner).exists()).count(), 0);
}

#[test]
fn resends_are_counted_at_both_ends() {
    require!("nft");
    let (_alone, folder) = (exclusive(), tempfile::tempdir().unwrap());
    bench(&quick("resends-read-5", folder.path())).succeeded();
    // The requester alone resends less than one for each.
    let row = &document(folder.path())["rows"][0];
    assert!(row["figure"].as_f64().unwrap() > 1.2, "{row}");
}

#[test]
fn the_path_of_same_host_and_served_traffic_is_named() {
    require!("ib_write_bw", "ucx_perftest");
    let (_alone, folder) = (exclusive(), tempfile::tempdir().unwrap());
    bench(&quick("serve-write-bw,same-host-ring,same-host-long", folder.path())).succeeded();
    let report = document(folder.path());
    let paths = [0, 1, 2].map(|row| report["rows"][row]["path"].as_str().unwrap());
    assert_eq!(paths[..2], ["relayed by the server", "on the shared ring"]);
    assert!(paths[2].ends_with("% pulled"), "{paths:?}");
}

#[test]
fn two_hosts_write_the_same_figures_with_a_raw_baseline_and_the_loss_of_each_direction() {
    require!("nft");
    let network = Network::new();
    lose_from(&network.bridge, 1, 50);
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let arguments = |end: usize| quick("raw-write,loss-write,loss-read", folders[end].path());
    let server = network.start_server(&arguments(1));
    network.start_client(&arguments(0)).succeed(LIMIT);
    server.succeed(LIMIT);

    let [client, server] = folders.each_ref().map(|folder| document(folder.path()));
    let figures =
        |report: &Value| [0, 1, 2].map(|row| report["rows"][row]["figure"].as_f64().unwrap() as f32);
    let [_, writes_lost, reads_lost] = figures(&client);
    assert_eq!(figures(&client), figures(&server));
    assert!(writes_lost > 1.5 && reads_lost < writes_lost / 2.0, "{client}");
    assert!(client["rows"][1]["verdict"] == "missed" && client["rows"][1]["loss"]["naks"] != 0, "{client}");

    let raw = &client["runs"][client["rows"][0]["baseline_name"].as_str().unwrap()]["samples"][0];
    assert!(raw["arrived_gbps"].as_f64().unwrap() < raw["gbps"].as_f64().unwrap(), "{raw}");
    assert!(client["peer"] == server["host"] && client["peer"]["driver"] == "veth", "{client}");
    let page = fs::read_to_string(folders[1].path().join("report.html")).unwrap();
    for words in ["Targets met", "Bandwidth over time", "RNR waits", ">veth<"] {
        assert!(page.contains(words), "no {words:?} in {page}");
    }
}

#[test]
fn a_report_refuses_what_cannot_work() {
    assert_refused(&bench("report --rows vet"), &["vet", "--list"]);
    assert_refused(&bench("report --seconds 0"), &["100ms"]);
    assert_refused(&bench("report --tools /nowhere"), &["/nowhere", "link-ceiling"]);
}

#[test]
fn marking_by_nftables_puts_cnps_on_the_wire() {
    require!("nft", "tcpdump", "tshark");
    let network = Network::new();
    network.bridge.sh("nft 'table bridge congested { chain pass { type filter hook forward priority 0; \
         udp dport 4791 ip ecn != not-ect ip ecn set ce; }; }'");
    let capture = network.bridge.capture("udp port 4791");
    let document = network.run("write-bw -s 9001 -n 20 --verify");
    assert_eq!(document["results"][0]["verified_messages"], 20);

    let pcap = capture.finish();
    pcap.check_icrc();
    let senders = pcap.tshark(&["-Y", "infiniband.bth.opcode == 0x81", "-T", "fields", "-e", "ip.src"]);
    assert!(senders.lines().any(|sender| sender == network.server.ipv4.to_string()), "{senders:?}");
    assert!(document["counters"]["received_cnps"].as_u64().unwrap() > 0, "{document}");
}
