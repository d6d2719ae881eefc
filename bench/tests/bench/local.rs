//! `--local`, the options, and the shape of the output. Only the veth link needs privileges.

use std::process::Command;

use serde_json::Value;
use xroce_lab::{LIMIT, Process, exclusive, require};

use crate::support::{BENCH, all_tests, assert_refused, bench, json, messages_in};

/// Both ends on one thread, which leaves the other processors to other tests.
fn on_one_thread(arguments: &str) -> Value {
    let cpu = allowed_cpus()[0];
    json(bench(&format!("{arguments} --local --link memory --cpus {cpu} --json")))
}

fn allowed_cpus() -> Vec<usize> {
    let set = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[test]
fn a_run_outlasts_its_reader_but_not_a_full_disk() {
    let run = |output: std::process::Stdio| {
        let arguments = "write-bw --local --link memory -n 5".split(' ');
        Command::new(BENCH).args(arguments).stdout(output).output().unwrap().status.success()
    };
    let unread = std::io::pipe().unwrap().1;
    assert!(run(unread.into()) && !run(std::fs::File::create("/dev/full").unwrap().into()));
}

fn verify_every_test(link: &str) {
    let _processors = exclusive();
    for test in all_tests() {
        let document = json(bench(&format!("{test} --local --link {link} --verify -n 300 --json")));
        assert_eq!(document["link"], link);
        assert_eq!(document["results"][0]["verified_messages"], messages_in(test, 300), "{test}");
    }
}

#[test]
fn every_test_verifies_over_veth() {
    require!();
    verify_every_test("veth");
}

#[test]
fn every_test_verifies_over_memory() {
    verify_every_test("memory");
}

#[test]
fn every_test_verifies_on_one_thread() {
    for test in all_tests() {
        let document = on_one_thread(&format!("{test} --verify -n 600"));
        assert_eq!(document["results"][0]["verified_messages"], messages_in(test, 600), "{test}");
        assert_eq!(document["cpus"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn veth_is_the_default_link_and_touches_no_other() {
    require!();
    let _processors = exclusive();
    let host = xroce_lab::Namespace::new("local");
    let links = host.ip("link");
    let table =
        Process::spawn(host.command(BENCH).args(["write-bw", "--local", "-n", "50"])).succeed(LIMIT).stdout;
    for words in ["veth", "native", "copy", "4096"] {
        assert!(table.contains(words), "no {words:?} in {table}");
    }
    assert_eq!(host.ip("link"), links);
}

#[test]
fn without_privileges_local_uses_memory_and_says_so() {
    require!("setpriv");
    let _processors = exclusive();
    let run = |arguments: &str| {
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all", BENCH]).args(arguments.split(' '));
        Process::spawn(&mut command).wait(LIMIT)
    };
    let output = run("write-bw --local -n 50 --json");
    assert!(output.stderr.contains("memory") && output.stderr.lines().count() == 1, "{output}");
    assert_eq!(json(output)["link"], "memory");
    assert_refused(&run("write-bw --local --link veth"), &["root", "--link memory"]);
}

#[test]
fn bandwidth_json_keeps_the_contract() {
    let document = on_one_thread("read-bw -s 64K -m 4096 -n 200");
    let [result] = &document["results"].as_array().unwrap()[..] else { panic!("{document}") };
    assert_eq!((&result["bytes"], &result["iterations"]), (&65536.into(), &200.into()));
    let gigabits_from_messages = number(&result["mpps"]) * 65536.0 * 8.0 / 1000.0;
    assert!((number(&result["gbps"]) / gigabits_from_messages - 1.0).abs() < 1e-6, "{result}");
    // The responses are the server's packets, so this holds only if both ends are counted.
    assert!(number(&document["counters"]["sent_packets"]) >= 200.0 * 17.0, "{document}");
    assert!(document["counters"]["retransmitted_packets"].is_u64(), "{document}");
}

#[test]
fn latency_json_keeps_the_contract() {
    let result = &on_one_thread("send-lat")["results"][0];
    assert_eq!((&result["bytes"], &result["iterations"]), (&2.into(), &1000.into()));
    let figures = ["min_us", "p50_us", "p99_us", "p999_us", "max_us"].map(|name| number(&result[name]));
    assert!(figures[0] > 0.0 && figures.is_sorted(), "{result}");
}

#[test]
fn the_table_has_perftests_columns() {
    let _processors = exclusive();
    for (arguments, heading, columns) in [
        ("write-bw -F", "BW average[MiB/sec]", 5),
        ("write-bw --report_gbits", "BW average[Gb/sec]", 5),
        ("read-lat", "t_typical[usec]", 9),
    ] {
        let table = bench(&format!("{arguments} --local --link memory -s 1KiB -n 1k")).succeeded().stdout;
        let mut lines = table.lines().skip_while(|line| !line.starts_with(" #bytes"));
        assert!(lines.next().is_some_and(|line| line.contains(heading)), "{table}");
        let row: Vec<f64> =
            lines.next().unwrap().split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        assert_eq!((row.len(), row[0], row[1]), (columns, 1024.0, 1000.0), "{table}");
    }
}

#[test]
fn options_change_what_runs_and_still_verify() {
    for (arguments, iterations, verified) in [
        ("write-bw -b", 700, 1400),
        ("read-bw -b -q 3 -o 2", 2100, 4200),
        ("send-bw -b -q 3", 2100, 4200),
        ("atomic-bw -q 5 -A CMP_AND_SWAP", 3500, 3500),
        ("write-bw -l 32 -t 40 -s 8", 700, 700),
        ("write-bw -I 64 -s 33", 700, 700),
        ("send-lat -I 64 -s 33 -Q 16", 700, 1400),
        ("write-bw -c UC -s 5000 -q 2", 1400, 1400),
        ("write-lat -c uc -s 5000", 700, 1400),
        ("send-bw -c UC -s 5000 -m 256", 700, 700),
        ("send-bw -c UD -b", 700, 1400),
        ("send-lat -c UD -s 100", 700, 1400),
    ] {
        let result = &on_one_thread(&format!("{arguments} -n 700"))["results"][0];
        assert_eq!(result["iterations"], iterations, "{arguments}");
        let result = &on_one_thread(&format!("{arguments} -n 700 --verify"))["results"][0];
        assert_eq!(result["verified_messages"], verified, "{arguments}");
    }
}

#[test]
fn no_mix_of_depth_list_and_signalling_stalls() {
    for queue in ["-t 1", "-t 7 -l 7", "-t 128 -l 32 -Q 100", "-t 10 -l 3 -Q 1000", "-t 2000 -r 1"] {
        let result = &on_one_thread(&format!("write-bw -s 8 -n 1001 {queue}"))["results"][0];
        assert_eq!(result["iterations"], 1001, "{queue}");
    }
}

#[test]
fn all_sizes_run_from_two_bytes_to_the_largest() {
    for (arguments, largest) in
        [("write-bw -b", 23), ("write-lat", 23), ("read-bw", 23), ("send-bw -c UD -m 1024", 10)]
    {
        let document = on_one_thread(&format!("{arguments} -a -n 3 --verify"));
        let sizes: Vec<_> =
            document["results"].as_array().unwrap().iter().map(|row| row["bytes"].clone()).collect();
        assert_eq!(sizes, (1..=largest).map(|power| 1 << power).collect::<Vec<u64>>(), "{arguments}");
    }
}

#[test]
fn a_timed_run_lasts_its_time_and_counts_what_it_did() {
    for (test, options) in
        [("write-bw", "-s 8"), ("send-bw", "-b -q 2 --verify"), ("read-lat", ""), ("write-lat", "")]
    {
        let start = std::time::Instant::now();
        let document = on_one_thread(&format!("{test} {options} -D 200ms"));
        assert!(start.elapsed().as_millis() >= 200, "{test}");
        let iterations = number(&document["results"][0]["iterations"]);
        assert!((3.0..=number(&document["counters"]["sent_packets"])).contains(&iterations), "{document}");
    }
}

#[test]
fn ends_that_sleep_on_events_complete() {
    let _processors = exclusive();
    for test in all_tests().filter(|&test| test != "write-lat") {
        let document = json(bench(&format!("{test} --local --link memory -e --verify -n 100 --json")));
        assert_eq!(document["results"][0]["verified_messages"], messages_in(test, 100), "{test}");
    }
}
