//! perftest's command lines, the limits, and what a result records.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;
use xroce_lab::{LIMIT, Process, require};

use crate::support::{Network, all_tests, assert_refused, bench, json};

fn local(arguments: &str) -> Value {
    json(bench(&format!("{arguments} --local --link memory --json")))
}

#[test]
fn lines_from_tuning_guides_run() {
    for (line, iterations) in [
        (
            "write_bw -i 1 -F --report_gbit -x 0 -S 3 --tclass=106 -q 2 --mr_per_qp --perform_warm_up -n 20",
            40,
        ),
        (
            "send_bw -T 106 --use-srq -q 3 -r 64 --recv_post_list=4 --use_old_post_send -N -n 20 --dcqcn off",
            60,
        ),
        (
            "read_bw --reversed --retry_count=3 --pkey_index 0 --force-link=ethernet --perform_warm_up -n 20",
            20,
        ),
        ("atomic_bw --threads 2 -q 2 --verify -n 20", 80),
        ("send_lat --perform_warm_up --use-srq -H -n 20", 20),
    ] {
        assert_eq!(local(line)["results"][0]["iterations"], iterations, "{line}");
    }
    let sizes = local("write-bw -s 64K,4K,4096 -n 5");
    assert_eq!(
        sizes["results"].as_array().unwrap().iter().map(|it| &it["bytes"]).collect::<Vec<_>>(),
        [4096, 65536]
    );
}

#[test]
fn every_flag_of_stock_perftest_is_known_by_name() {
    require!("ib_write_bw");
    let help = |test: &str| {
        Process::spawn(Command::new(format!("ib_{}", test.replace('-', "_"))).arg("--help"))
            .wait(LIMIT)
            .stdout
    };
    let text: String = all_tests().map(help).collect();
    let heads = text
        .lines()
        .filter(|line| line.trim_start().starts_with('-'))
        .flat_map(|line| line.split_whitespace().take(2));
    let flags: BTreeSet<_> =
        heads.filter(|word| word.starts_with('-')).filter_map(|word| word.split(['=', ',']).next()).collect();
    assert!(flags.len() > 100, "{flags:?}");
    for flag in flags {
        let output = bench(&format!("write-bw {flag} 1"));
        assert!(!output.stderr.contains("unexpected argument '-"), "{flag}: {output}");
    }
}

#[test]
fn what_does_not_apply_is_refused_by_name_with_the_reason() {
    for (arguments, words) in [
        ("write-bw --use_cuda=0", &["--use_cuda", "host memory"][..]),
        ("write-bw -O", &["-O (--dualport)", "one port"]),
        ("write-bw -i 2", &["-i", "one port"]),
        ("write-bw -c DC", &["DC", "vendor"]),
        ("write-bw -s 65,536", &["one size or a list"]),
        ("write-bw -D 4 -f 2", &["-f", "twice"]),
        ("write-bw -a --run_infinitely", &["one size"]),
        ("write-bw --threads 0", &["1 to 64"]),
        ("write-bw --threads 2 --cpus 0", &["a core for each"]),
        ("write-bw --verify --rate_limit 1", &["--verify", "--rate_limit"]),
        ("write-bw --max-p99 5", &["--max-p99", "write-lat"]),
        ("send-lat --limit_bw 5", &["--limit_bw", "send-bw"]),
        ("read-bw --rate_limit 1 --rate_limit_type HW", &["SW"]),
    ] {
        assert_refused(&bench(&format!("{arguments} --local --link memory")), words);
    }
}

#[test]
fn a_rate_limit_is_never_exceeded_and_margins_are_left_out() {
    for (flags, gbps) in [
        ("write-bw --rate_limit 0.1 -q 2", 0.1),
        ("read-bw --rate_limit 1000 --rate_units p", 1000.0 * 8192.0 * 8e-9),
        ("send-bw --rate_limit 10 --rate_units M --rate_limit_type HW", 10.0 * 8.0 * 1.048576e-3),
    ] {
        let result = &local(&format!("{flags} -s 8K -n 200 --cpus 0"))["results"][0];
        assert!(result["gbps"].as_f64() <= Some(1.1 * gbps), "{flags}: {result}");
    }
    let result = &local("write-bw --rate_limit 1000 --rate_units p -D 1 -f 400ms --cpus 0")["results"][0];
    assert!(result["iterations"].as_u64() < Some(600), "{result}");
}

#[test]
fn limits_set_the_exit_status_and_the_figures_are_still_printed() {
    for (flags, complaint) in [
        ("write-bw --limit_bw 0.001 --limit_msgrate 0.000001", None),
        ("send-lat --max-p99 60s", None),
        ("write-bw --report_gbits -w 1e6", Some("Gb/sec, is below --limit_bw")),
        ("write-bw -y 1e6", Some("--limit_msgrate")),
        ("send-lat --max-p99 0.001", Some("--max-p99")),
    ] {
        let output = bench(&format!("{flags} -n 10 --local --link memory --cpus 0"));
        assert!(
            output.stdout.contains("#bytes") && output.status.code() == Some(complaint.is_some().into()),
            "{output}"
        );
        assert!(output.stderr.contains(complaint.unwrap_or_default()), "{output}");
    }
}

#[test]
fn perftests_own_outputs_are_there() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.json");
    let flags = format!("-b --report-both --cpu_util --out_json --out_json_file={}", file.display());
    let table = bench(&format!("write-bw -n 10 --local --link memory {flags}")).succeeded().stdout;
    assert!(["CPU_Util[%]", "local\n", "remote\n"].iter().all(|word| table.contains(word)), "{table}");
    let document: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(
        (&document["results"]["MsgSize"], &document["test_info"]["Mtu"]),
        (&65536.into(), &4096.into())
    );
    assert!(
        table.contains(&format!("{:.2}", document["results"]["BW_average"].as_f64().unwrap())),
        "{table}"
    );

    let figure = bench("read-lat -n 10 --local --link memory --output=latency").succeeded().stdout;
    assert!(figure.trim().parse::<f64>().unwrap() > 0.0);
}

#[test]
fn the_class_and_the_flow_labels_reach_the_wire_and_the_result_names_both_hosts() {
    require!("tcpdump", "tshark");
    let network = Network::new();
    let capture = network.bridge.capture("udp port 4791");
    let _server = network.start_server("write-bw");
    // The address has no zone, and takes that of -d.
    let line = format!(
        "write-bw -d eth0 -n 2 -s 8 -q 2 --tclass 104 --flow_label 0x12345,77 --json {}",
        network.server.link_local
    );
    let document = json(crate::support::spawn_on(&network.client, &line).wait(LIMIT));
    let fields = ["-Y", "infiniband.reth", "-T", "fields", "-e", "ipv6.tclass.dscp", "-e", "ipv6.flow"];
    let seen = capture.finish().tshark(&fields);
    assert_eq!(seen.lines().collect::<BTreeSet<_>>(), ["26\t0x00004d", "26\t0x012345"].into());

    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    for host in [&document["host"], &document["peer"]] {
        assert_eq!([&host["kernel"], &host["driver"], &host["interface"]], [kernel.trim(), "veth", "eth0"]);
    }
    assert!(
        document["version"] == env!("CARGO_PKG_VERSION") && document["date"].as_str().unwrap().ends_with('Z')
    );
}

#[test]
fn a_server_follows_its_client_into_several_threads() {
    require!();
    let network = Network::new();
    for flags in ["", "-R"] {
        let server = network.start_server("send-bw --json");
        let client =
            network.start_client(&format!("send-bw --threads 2 -q 2 -n 25 -s 1K,5K --verify --json {flags}"));
        for document in [client, server].map(|end| json(end.wait(LIMIT))) {
            assert_eq!([&document["threads"], &document["results"][1]["verified_messages"]], [2, 100]);
        }
    }
}
