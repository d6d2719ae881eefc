//! `xroce run --check`. The buggy programs and their corrections are in `c/checked.c`.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{Host, INTERFACE, LIMIT, Output, Process, Wire, exclusive, require, veth_pair};

use crate::support::{MEETING_PORT, XROCE, compile_with, finish, start_cm_server, start_tcp_server};

/// Each case, the words of its one finding, and the function that the backtrace must name.
const FINDINGS: [(&str, &str, &str); 19] = [
    ("changed_buffer", "error: the buffer of this request", "post_write"),
    ("changed_buffer_in_a_batch", "error: the buffer of this request", ""),
    ("changed_buffer_after_no_answer", "error: the buffer of this request", ""),
    ("freed_memory", "error: the memory of a region of 4096 bytes", "give_up"),
    ("moved_memory", "error: the memory of a region of 4096 bytes", "move"),
    ("unmapped_memory", "error: the memory of a region of 4096 bytes", "unmap"),
    (
        "small_completion_queue",
        "error: 6 requests in flight may each complete into a completion queue of 5",
        "",
    ),
    ("deep_sends", "had more than the 5 sends posted", "post_write"),
    ("deep_receives", "had more than the 5 receives posted", ""),
    ("many_pieces", "has num_sge 1, and it asked for 0; raise cap.max_send_sge", "perform"),
    ("long_inline", "sends 32 bytes inline, and asked for 16", ""),
    ("never_signals", "has filled its send queue of 5 with requests that give no completion", ""),
    ("many_reads", "has 3 READs or atomics in flight, and its peer allows 2", ""),
    ("unequal_mtus", "has an MTU of 1024 and its peer one of 512", "perform"),
    ("rnr_wait", "warning: a message found no receive", ""),
    ("unacknowledged_completion_event", "error: this call waits for ever", "close_end"),
    ("unacknowledged_connection_event", "error: this call waits for ever", ""),
    ("left_at_exit", "warning: left at exit: 1 ibv_context, 1 ibv_pd;", ""),
    (
        "left_at_closing",
        "warning: left as their context is closed: 1 ibv_comp_channel, 1 ibv_cq, 1 ibv_mr,",
        "",
    ),
];

fn program() -> PathBuf {
    compile_with("checked", &["-g", "-libverbs", "-lrdmacm"])
}

/// Other tests' hosts have the same addresses, so each test has a directory for the files of its queue pairs.
fn checked(host: &Host, interface: &str, files: &TempDir) -> Command {
    let mut command = host.command(XROCE);
    command.env("TMPDIR", files.path()).args(["run", "--check", "-d", interface, "--"]);
    command
}

#[test]
fn each_bug_is_reported_once_at_its_line_and_its_correction_passes() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let program = program();
    let files = &TempDir::new().unwrap();
    for (case, words, function) in FINDINGS {
        let corrected = finish(checked(host, "lo", files).arg(&program).arg(case)).succeeded();
        assert_eq!((&*corrected.stdout, &*corrected.stderr), ("done\n", ""), "{case}");

        let buggy = finish(checked(host, "lo", files).arg(&program).args([case, "buggy"]));
        let is_finding = |line: &&str| line.starts_with("xroce: error") || line.starts_with("xroce: warning");
        let findings: Vec<_> = buggy.stderr.lines().filter(is_finding).collect();
        assert!(matches!(findings[..], [finding] if finding.contains(words)), "{case}: {buggy}");
        let frame = format!("    in {} at ", if function.is_empty() { case } else { function });
        assert!(
            buggy.stderr.lines().any(|it| it.starts_with(&frame) && it.contains("/c/")),
            "{case}: {buggy}"
        );
        for own_frame in ["xroce_dropin", "verbs/dropin"] {
            assert!(!buggy.stderr.contains(own_frame), "{case}: {buggy}");
        }
        assert_eq!(
            buggy.status.code(),
            Some(findings[0].starts_with("xroce: error").into()),
            "{case}: {buggy}"
        );
        assert!(buggy.stdout == "done\n" || words.contains("for ever"), "{case}: {buggy}");
    }
}

#[test]
fn an_error_fails_the_run_although_its_process_does_not_decide_the_status() {
    require!("cc");
    let ([host, _peer], files) = (&veth_pair(Wire::default()), &TempDir::new().unwrap());
    let program = program();
    let output =
        finish(checked(host, "lo", files).args(["sh", "-c", "$0 long_inline buggy; true"]).arg(program));
    assert_eq!(output.status.code(), Some(1), "{output}");
}

#[test]
fn an_error_fails_its_process_only_if_no_parent_hears_of_it() {
    require!("cc");
    let ([host, _peer], files) = (&veth_pair(Wire::default()), &TempDir::new().unwrap());
    let program = program();
    let script = ["sh", "-c", "XROCE_CHECK=1 $0 long_inline buggy; echo $?"];
    let heard = finish(checked(host, "lo", files).args(script).arg(&program));
    assert_eq!((&*heard.stdout, heard.status.code()), ("done\n0\n", Some(1)), "{heard}");
    let unheard = finish(
        host.command(XROCE).env("TMPDIR", files.path()).args(["run", "-d", "lo"]).args(script).arg(&program),
    );
    assert_eq!(unheard.stdout, "done\n1\n", "{unheard}");
}

#[test]
fn another_hosts_answer_on_another_connection_frees_a_buffer() {
    require!("cc");
    let ([near, far], files) = (&veth_pair(Wire::default()), &TempDir::new().unwrap());
    let program = program();
    let case = "answer_on_another_connection";
    let server = start_tcp_server(checked(far, INTERFACE, files).arg(&program).arg(case));
    let client = finish(checked(near, INTERFACE, files).arg(&program).args([case, &far.ipv4.to_string()]));
    assert_no_error([client, server.wait(LIMIT)]);
}

#[test]
fn without_the_flag_nothing_is_checked() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let program = program();
    for case in ["changed_buffer", "freed_memory", "long_inline", "left_at_exit"] {
        let output =
            finish(host.command(XROCE).args(["run", "-d", "lo"]).arg(&program).args([case, "buggy"]));
        assert_eq!(output.succeeded().stderr, "");
    }
}

fn assert_no_error(ends: [Output; 2]) {
    for output in ends {
        assert!(output.status.success() && !output.stderr.contains("xroce: error"), "{output}");
    }
}

#[test]
fn stock_programs_draw_no_error() {
    require!("cc", "ib_write_bw", "ibv_rc_pingpong", "rping", "ucx_perftest", "fi_pingpong");
    let (_alone, [near, far]) = (exclusive(), &veth_pair(Wire::default()));
    let (address, files) = (far.ipv4.to_string(), &TempDir::new().unwrap());
    let run =
        |host, line: &str| Process::spawn(checked(host, INTERFACE, files).args(line.split_whitespace()));
    let converse = |line: &str, port| {
        let mut server = run(far, line);
        server.wait_for_listener(port, LIMIT);
        assert_no_error([run(near, &format!("{line} {address}")).wait(LIMIT), server.wait(LIMIT)]);
    };
    for verb in ["write", "read", "send", "atomic"] {
        converse(&format!("ib_{verb}_bw -F -n 300 -q 2"), MEETING_PORT);
        converse(&format!("ib_{verb}_lat -F -n 300"), MEETING_PORT);
    }
    for line in [
        "ib_send_bw -F -n 300 -b -s 4096",
        "ib_write_lat -F -n 300 -s 4096",
        "ibv_rc_pingpong -g 0 -n 200 -N",
    ] {
        converse(line, MEETING_PORT);
    }
    for test in ["tag_lat -s 8", "tag_bw -s 100000", "ucp_get -s 10000"] {
        converse(&format!("env UCX_TLS=rc ucx_perftest -n 300 -w 10 -t {test}"), 13337);
    }
    for endpoint in ["-p verbs -e msg", "-p verbs;ofi_rxm -e rdm"] {
        converse(&format!("fi_pingpong {endpoint} -I 20 -S 65536 -c"), 47592);
    }
    let server =
        start_cm_server(&mut checked(far, INTERFACE, files), &format!("rping -s -a {address} -V -C 20"));
    assert_no_error([run(near, &format!("rping -c -a {address} -V -C 20")).wait(LIMIT), server.wait(LIMIT)]);
}
