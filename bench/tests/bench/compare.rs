//! `xroce-bench compare`, on what version 0.1.0 wrote and on copies of it with known changes.

use std::fs;

use serde_json::{Value, json};
use xroce_lab::{Output, require};

use crate::support::{Network, assert_refused, bench};

const WRITES: &str = include_str!("../fixtures/0.1.0-write-bw.json");
const LATENCY: &str = include_str!("../fixtures/0.1.0-send-lat.json");
const REPORT: &str = include_str!("../fixtures/0.1.0-report.json");

fn compare(old: impl AsRef<[u8]>, new: impl AsRef<[u8]>, options: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = [("old.json", old.as_ref()), ("new.json", new.as_ref())].map(|(name, bytes)| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    });
    bench(&format!("compare {} {} {options}", old.display(), new.display()))
}

fn edited(document: &str, edit: impl FnOnce(&mut Value)) -> String {
    let mut document = serde_json::from_str(document).unwrap();
    edit(&mut document);
    document.to_string()
}

fn scale(figure: &mut Value, factor: f64) {
    *figure = json!(figure.as_f64().unwrap() * factor);
}

fn slowed(factor: f64) -> String {
    edited(WRITES, |document| scale(&mut document["results"][0]["gbps"], factor))
}

/// The names and verdicts of all but the figures that are within noise or not judged.
#[track_caller]
fn changes(old: &str, new: &str, status: i32) -> Vec<String> {
    let output = compare(old, new, "--json");
    assert_eq!(output.status.code(), Some(status), "{output}");
    let document: Value = serde_json::from_str(&output.stdout).unwrap();
    let line = |figure: &Value| format!("{} {}", figure["name"], figure["verdict"]).replace('"', "");
    let lines = document["figures"].as_array().unwrap().iter().map(line);
    lines.filter(|line| !line.ends_with("within_noise") && !line.ends_with("not_judged")).collect()
}

#[test]
fn a_third_less_is_a_regression_and_a_tenth_less_is_noise() {
    assert_eq!(changes(WRITES, &slowed(0.67), 1), ["-s 64K: bandwidth worse"]);
    assert_eq!(changes(&slowed(0.67), WRITES, 0), ["-s 64K: bandwidth better"]);
    assert_eq!(changes(WRITES, &slowed(0.9), 0), [""; 0]);
    let strict = compare(WRITES, slowed(0.9), "--tolerance 5%");
    assert!(strict.status.code() == Some(1) && strict.stdout.contains("-10.0%  WORSE"), "{strict}");

    let later = |name| edited(LATENCY, |document| scale(&mut document["results"][0][name], 1.5));
    assert_eq!(changes(LATENCY, &later("p50_us"), 1), ["-s 2: latency, p50 worse"]);
    assert_eq!(changes(LATENCY, &later("p99_us"), 0), [""; 0]);
}

#[test]
fn a_reports_rows_are_judged_by_their_rounds() {
    // The rounds of the first row lie close together, and those of the second far apart.
    let slower = edited(REPORT, |report| {
        for row in 0..2 {
            scale(&mut report["rows"][row]["figure"], 0.7);
            let run = report["rows"][row]["run"].as_str().unwrap().to_owned();
            let rounds = report["runs"][run]["samples"].as_array_mut().unwrap();
            rounds.iter_mut().for_each(|round| scale(&mut round["gbps"], 0.7));
        }
        report["rows"][2]["figure"] = Value::Null;
        report["rows"][2]["verdict"] = "failed".into();
        report["rows"][2]["reason"] = "no answer".into();
        report["rows"].as_array_mut().unwrap().pop();
    });
    assert_eq!(
        changes(REPORT, &slower, 1),
        ["veth-write-4096 worse", "latency-write failed", "idle only_old"]
    );
}

#[test]
fn a_fabrics_pairs_are_matched_by_their_hosts() {
    let pair = |from: &str, gbps: f64, p50_us: f64, percent: f64| {
        let (sizes, latency) = (json!([{"bytes": 4096, "gbps": gbps}]), json!({"p50_us": p50_us}));
        json!({"from": from, "to": "z", "sizes": sizes, "latency": latency, "loss": {"percent": percent}})
    };
    let down = json!({"from": "d", "to": "z", "sizes": [], "error": "d is down"});
    let fabric =
        |pairs: [Value; 4]| json!({"pattern": "incast", "test": "write-bw", "pairs": pairs}).to_string();
    let old = fabric(["a", "b", "c", "d"].map(|from| pair(from, 9.0, 5.0, 0.0)));
    let new = fabric([down, pair("c", 9.0, 5.0, 0.5), pair("b", 6.0, 5.0, 0.0), pair("a", 9.0, 25.0, 0.0)]);
    assert_eq!(
        changes(&old, &new, 1)[..4],
        [
            "d -> z failed",
            "c -> z: packets lost worse",
            "b -> z, -s 4K: bandwidth worse",
            "d -> z, -s 4K: bandwidth only_old"
        ]
    );
    assert_eq!(changes(&new, &new, 0), [""; 0]);
}

#[test]
fn todays_document_meets_the_releases_after_its_interval_lines() {
    let lines =
        bench("write-bw --local --link memory --cpus 0 -D 200ms --interval 50ms --json").succeeded().stdout;
    assert!(lines.lines().count() > 1, "{lines}");
    assert_eq!(changes(&lines, &lines, 0), [""; 0]);
    let output = compare(slowed(1e-6), lines, "").succeeded();
    let has_line =
        |words: &[&str]| output.stdout.lines().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(has_line(&["link", "veth", "memory"]) && has_line(&["bandwidth", "better"]), "{output}");
}

#[test]
fn what_differs_in_the_set_up_is_named_and_stays_text() {
    let on = |driver: &str, mtu: u32| {
        edited(WRITES, |document| {
            document["peer"] = json!({"driver": driver, "kernel": "6.12"});
            document["mtu"] = mtu.into();
        })
    };
    let output = compare(on("ice", 4096), on("mlx5\u{1b}[2J", 1024), "").succeeded();
    let lines = output.stdout.lines().skip_while(|line| !line.starts_with("The set-up differs")).skip(1);
    let words: Vec<_> = lines.take_while(|line| !line.is_empty()).flat_map(str::split_whitespace).collect();
    assert_eq!(words.join(" "), "MTU 4096 1024 peer: driver ice mlx5\\u{1b}[2J");
}

#[test]
fn files_are_read_as_editors_and_shells_save_them() {
    let windows = format!("\u{feff}{}", slowed(0.5).replace(",\"", ",\r\n\""));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let output = compare(WRITES, bytes, "");
        assert!(output.status.code() == Some(1) && output.stdout.contains("-50.0%"), "{output}");
    }
}

#[test]
fn what_cannot_be_compared_is_refused_with_status_2() {
    let with = |pointer: &str, value: Value| {
        edited(WRITES, |document| *document.pointer_mut(pointer).unwrap() = value)
    };
    for (new, cause) in [
        (LATENCY.into(), "send-lat"),
        (REPORT.into(), "a report on one machine"),
        (with("/queue_pairs", 8.into()), "-q 8"),
        (with("/results/0/bytes", 8.into()), "no figure in common"),
        (with("/results/0/gbps", "fast".into()), "\"fast\""),
        (slowed(-1.0), "negative"),
        (WRITES[..300].into(), "not JSON"),
        (WRITES.repeat(2), "more than one"),
        (String::new(), "no result"),
    ] {
        let output = compare(WRITES, new, "");
        assert_refused(&output, &["new.json", cause]);
        assert_eq!(output.status.code(), Some(2), "{output}");
    }
    assert_refused(&bench("compare /nowhere.json /nowhere.json"), &["/nowhere.json", "No such file"]);
    assert_refused(&compare(WRITES, WRITES, "--tolerance nan"), &["percentage"]);
}

#[test]
#[ignore = "needs a machine that can keep a slow link full"]
fn two_runs_on_one_link_pass_and_a_link_slowed_by_a_third_is_flagged() {
    require!("tc");
    let network = Network::new();
    let [first, second, slower] = [90, 90, 60].map(|mbit| {
        network.bridge.sh(&format!("tc qdisc replace dev port2 root tbf rate {mbit}mbit burst 32k limit 4m"));
        network.run("write-bw -t 16 -D 1").to_string()
    });
    assert_eq!(changes(&first, &second, 0), [""; 0]);
    assert_eq!(changes(&first, &slower, 1), ["-s 64K: bandwidth worse"]);
}
