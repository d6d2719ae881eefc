//! `xroce-bench fabric`, on hosts that are namespaces on a bridge.

use std::time::Instant;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use xroce_lab::{Bridge, Exclusive, Host, LIMIT, Output, Process, Signal, Wire, exclusive, require};

use crate::support::{BENCH, assert_refused, lose_from, serve_on, token};

struct Fabric<const N: usize> {
    servers: Vec<Process>,
    hosts: [Host; N],
    bridge: Bridge,
    secret: NamedTempFile,
    folder: TempDir,
    _processors: Exclusive,
}

impl<const N: usize> Fabric<N> {
    fn new() -> Self {
        let ((bridge, hosts), secret) = (Bridge::with_hosts(Wire::default()), token("s3cret\n"));
        let servers = hosts
            .iter()
            .map(|host| serve_on(host, &format!("--token-file {}", secret.path().display())))
            .collect();
        Self {
            servers,
            hosts,
            bridge,
            secret,
            folder: tempfile::tempdir().unwrap(),
            _processors: exclusive(),
        }
    }

    fn start(&self, arguments: &str) -> Process {
        let names = self.hosts.each_ref().map(|host| host.ipv4.to_string()).join(",");
        let mut command = self.hosts[0].command(BENCH);
        command
            .current_dir(&self.folder)
            .args(["fabric", "--hosts", &names, "--token-file"])
            .arg(self.secret.path());
        Process::spawn(command.args(arguments.split_whitespace()))
    }

    fn run(&self, arguments: &str) -> Output {
        self.start(arguments).wait(2 * LIMIT)
    }

    fn survey(&self, arguments: &str) -> Value {
        let output = self.run(&format!("{arguments} --json"));
        let survey: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
        assert_eq!(output.status.success(), suspects(&survey).is_empty(), "{output}");
        survey
    }

    /// Of all that goes to host `number`.
    fn throttle(&self, number: usize, rate: &str) {
        self.bridge.sh(&format!("tc qdisc replace dev port{number} root tbf rate {rate} burst 32k limit 1m"));
    }
}

/// With each host as the last part of its address.
fn suspects(survey: &Value) -> Vec<String> {
    let line = |it: &Value| {
        format!("{}>{} {}", it["from"], it["to"], it["reason"]).replace('"', "").replace("198.18.0.", "")
    };
    survey["suspects"].as_array().unwrap().iter().map(line).collect()
}

fn pairs(survey: &Value) -> &[Value] {
    survey["pairs"].as_array().unwrap()
}

#[test]
fn a_lossy_direction_is_named_and_a_host_that_is_down_stops_nothing() {
    require!("nft", "tc");
    let mut fabric = Fabric::<4>::new();
    (1..=4).for_each(|number| fabric.throttle(number, "200mbit"));
    lose_from(&fabric.bridge, 2, 100);
    fabric.servers.pop();
    let survey = fabric.survey("-s 64K -D 200ms");
    let found = suspects(&survey);
    assert!(
        found[0].starts_with("4>4 is down: no server at 4") && found[1].starts_with("2>* loses"),
        "{found:?}"
    );
    assert_eq!(
        pairs(&survey)
            .iter()
            .filter(|pair| pair["gbps"].is_f64() && pair["latency"]["p99_us"].is_f64())
            .count(),
        6
    );
    assert_eq!(pairs(&survey).iter().filter(|pair| pair["error"] == "198.18.0.4 is down").count(), 6);
    assert_eq!(survey["hosts"][0]["facts"]["driver"], "veth");

    let saved = |name| std::fs::read_to_string(fabric.folder.path().join("xroce-report").join(name)).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&saved("report.json")).unwrap(), survey);
    assert!(saved("report.html").contains("<b>From 198.18.0.2 to every host</b> loses"));

    // The data of a READ goes the other way than its request.
    let table = fabric.run("-s 64K -D 100ms --test read-bw --parallel 2").stdout;
    for words in
        ["Gb/s", "latency in us", "lost in %", "    down", "RNR waits", "From 198.18.0.2 to every host loses"]
    {
        assert!(table.contains(words), "{table}");
    }
}

#[test]
fn each_pattern_runs_its_pairs_from_a_common_start() {
    require!();
    let fabric = Fabric::<3>::new();
    for (pattern, expected) in
        [("--incast 198.18.0.2", "12 32"), ("--ring", "12 23 31"), ("--all-to-all", "12 23 31 13 21 32")]
    {
        let survey = fabric.survey(&format!("{pattern} -D 200ms -q 2"));
        let route = |pair: &Value| {
            format!("{}{}", pair["from"], pair["to"]).replace('"', "").replace("198.18.0.", "")
        };
        assert_eq!(pairs(&survey).iter().map(route).collect::<Vec<_>>().join(" "), expected);
        let is_with_first =
            |pair: &Value| pair["error"].is_null() && pair["started"] == survey["pairs"][0]["started"];
        assert!(pairs(&survey).iter().all(is_with_first) && survey["fairness"].is_f64(), "{survey}");
    }
}

#[test]
fn servers_take_orders_only_with_their_secret_and_names_stay_text() {
    require!();
    let fabric = Fabric::<2>::new();
    let wrong = token("other");
    let found = suspects(&fabric.survey(&format!("--token-file {}", wrong.path().display())));
    assert!(found.len() == 2 && found.iter().all(|it| it.contains("another secret")), "{found:?}");

    let [one, two] = &fabric.hosts;
    assert_refused(&fabric.run(&format!("--hosts {},{}", two.ipv4, two.ipv6)), &["one server"]);
    let csv = fabric
        .run(&format!("--hosts {},{},@SUM(A1) -d eth0 -s 8 -D 50ms --csv", one.ipv4, two.link_local))
        .stdout;
    let rows: Vec<_> = csv.lines().collect();
    assert!(rows.len() == 7 && rows[2].starts_with(r#""fe80::ff:fe00:2","'@SUM(A1)","#), "{csv}");
}

#[test]
fn an_interrupt_keeps_what_was_measured_and_frees_the_servers() {
    require!();
    let mut fabric = Fabric::<2>::new();
    let bytes =
        || fabric.bridge.sh("cat /sys/class/net/port1/statistics/rx_bytes").trim().parse::<u64>().unwrap();
    let mut running = fabric.start("--ring -D 10min --json");
    xroce_lab::eventually("traffic", || bytes() > 10 << 20);
    running.signal(Signal::INT);
    let output = running.wait(LIMIT);
    let survey: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &survey["complete"]), (Some(130), &false.into()));
    assert!(
        survey["pairs"][0]["gbps"].as_f64() > Some(0.0) && survey["pairs"][0]["error"].is_null(),
        "{survey}"
    );
    fabric.servers[1].wait_for_line("the peer was interrupted", LIMIT);
}

#[test]
#[ignore = "takes seven minutes, and needs a quiet machine"]
fn six_hosts_are_judged_rightly() {
    require!("nft", "tc");
    let fabric = Fabric::<6>::new();
    for run in 0..10 {
        assert_eq!(suspects(&fabric.survey("")), [""; 0], "run {run}");
    }
    let incast = fabric.survey("--incast 198.18.0.1");
    println!("five into one: Jain's index is {}", incast["fairness"]);
    assert!(
        pairs(&incast).iter().all(|pair| pair["error"].is_null()) && incast["fairness"].as_f64() >= Some(0.9),
        "{incast}"
    );

    lose_from(&fabric.bridge, 2, 200);
    fabric.throttle(5, "500mbit");
    let start = Instant::now();
    let found = suspects(&fabric.survey(""));
    println!("in {:.1?}: {found:?}", start.elapsed());
    let [lossy, slow] = &found[..] else { panic!("{found:?}") };
    assert!(lossy.starts_with("2>* loses 0.") && slow.starts_with("*>5 is slow"), "{found:?}");
}
