//! Figures while a run goes on, and what is kept when it ends early.

use serde_json::Value;
use xroce_lab::{LIMIT, Output, Signal, require};

use crate::support::{Network, bench};

fn lines(output: &Output) -> Vec<Value> {
    output
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{output}")))
        .collect()
}

#[test]
fn intervals_come_as_a_table_csv_or_json_lines() {
    let run = |arguments: &str| {
        bench(&format!("{arguments} --local --link memory --cpus 0 -D 0.4 --interval 100ms")).succeeded()
    };
    let table = run("write-bw").stdout;
    assert!(
        table.lines().any(|line| line.starts_with(" 65536") && line.contains("% lost; 0 NAKs")),
        "{table}"
    );

    let csv = run("send-lat --csv").stdout;
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert!(rows.len() >= 3 && rows.iter().all(|row| row.len() == 16 && !row[8].is_empty()), "{csv}");
    assert_eq!([rows[0][0], rows[rows.len() - 1][0]], ["seconds", ""]);

    for (test, figure) in [("write-bw", "gbps"), ("read-lat", "p99_us")] {
        let mut intervals = lines(&run(&format!("{test} --json")));
        let document = intervals.pop().unwrap();
        assert!(
            !intervals.is_empty() && document["intervals"] == Value::from(intervals.clone()),
            "{document}"
        );
        assert!(intervals.iter().all(|it| it[figure].is_f64() && it["loss"]["percent"] == 0.0));
        let counted: u64 = intervals.iter().map(|it| it["iterations"].as_u64().unwrap()).sum();
        assert!((1..=document["results"][0]["iterations"].as_u64().unwrap()).contains(&counted));
    }
}

#[test]
fn ctrl_c_at_either_end_is_how_an_endless_run_ends_well() {
    require!();
    let network = Network::new();
    for (test, victim) in
        [("write-bw", 0), ("write-bw --verify -q 2", 1), ("send-bw -b", 1), ("send-lat", 0), ("write-lat", 1)]
    {
        let mut ends = network.start(&format!("{test} --run_infinitely -D 50ms --json"));
        ends[0].wait_for_line("seconds", LIMIT);
        ends[victim].signal(Signal::INT);
        let [client, server] = ends.map(|end| lines(&end.succeed(LIMIT)).pop().unwrap());
        assert!(client["complete"] == true && client["loss"]["is_exact"] == true, "{test}: {client}");
        assert!(client["results"][0]["iterations"].as_u64() > Some(0), "{test}: {client}");
        assert_eq!(client["loss"]["outbound"], server["loss"]["inbound"], "{test}");
    }
}

#[test]
fn an_interrupt_or_a_failure_keeps_what_was_measured() {
    require!();
    let network = Network::new();
    for (arguments, signal, victim, status, error) in [
        ("write-bw -s 8,64K -n 100G", Signal::INT, 0, 130, "interrupted"),
        ("send-lat -n 100G -Q 7", Signal::TERM, 1, 1, "the peer was interrupted"),
        ("read-bw -D 600", Signal::KILL, 1, 1, "peer"),
    ] {
        let mut ends = network.start(&format!("{arguments} --interval 50ms --json"));
        ends[0].wait_for_line("seconds", LIMIT);
        ends[victim].signal(signal);
        let [client, _] = ends.map(|end| end.wait(LIMIT));
        let document = lines(&client).pop().unwrap();
        assert_eq!((client.status.code(), &document["complete"]), (Some(status), &false.into()), "{client}");
        assert!(
            document["error"].as_str().unwrap().contains(error) && client.stderr.contains(error),
            "{client}"
        );
        let [only] = &document["results"].as_array().unwrap()[..] else { panic!("{document}") };
        assert!(only["iterations"].as_u64() > Some(0), "{document}");
    }
}
