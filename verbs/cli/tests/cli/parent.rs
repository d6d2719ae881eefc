//! `xroce run` as a parent: `--summary`, `--require-traffic`, `--capture` and `--stats`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use xroce_lab::{LIMIT, Namespace, Process, Signal, Wire, eventually, require, veth_pair};

use crate::support::{XROCE, assert_explains, compile, finish};
use crate::users::{Installation, OUTSIDER};

/// For scripts that open no device.
fn script(flags: &str, script: &str) -> Command {
    let mut command = Command::new(XROCE);
    command.args(["run", "-d", "lo"]).args(flags.split(' ')).args(["--", "sh", "-c", script]);
    command
}

/// Runs a case of `c/brief.c` in `directory`.
fn brief(namespace: &Namespace, directory: &TempDir, flags: &str, case: &str) -> Command {
    let mut command = namespace.command(XROCE);
    command
        .current_dir(directory)
        .arg("run")
        .args(flags.split(' '))
        .arg(compile("brief"))
        .args(case.split(' '));
    command
}

fn devices(file: &Path) -> Vec<Value> {
    serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap()["devices"].as_array().unwrap().clone()
}

/// The process, the direction and the opcode of each frame.
fn frames(file: &Path) -> Vec<String> {
    let fields = ["frame.interface_description", "frame.packet_flags_direction", "infiniband.bth.opcode"];
    let mut tshark = Command::new("tshark");
    tshark.args(["-T", "fields"]).args(fields.map(|it| ["-e", it]).concat()).arg("-r").arg(file);
    finish(&mut tshark).succeeded().stdout.lines().map(|line| line.replace("0x0000000", "")).collect()
}

fn state(pid: &str) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

#[test]
fn one_capture_and_one_summary_hold_a_server_and_its_client() {
    require!("setpriv", "rping", "tshark");
    let (namespace, xroce) = (Namespace::new("lo"), Installation::new());
    let mut command = xroce.command(&namespace, OUTSIDER);
    command.args("run lo --summary --require-traffic --capture frames --stats counters -- sh -c".split(' '));
    command.arg("rping -s -a 127.0.0.1 -C 5 & until rping -c -V -a 127.0.0.1 -C 5; do sleep 0.1; done");
    let output = finish(&mut command).succeeded();
    assert_explains(&output, &["frames captured, 0 missed"]);
    // The client sends two descriptors of 16 bytes for each ping, and the server reads its 64.
    assert_explains(&output, &["rping[", "xroce0", "lo", "480 B in"]);

    let (devices, frames) = (devices(&xroce.path().join("counters")), frames(&xroce.path().join("frames")));
    let talkers: Vec<_> =
        devices.iter().filter(|it| it["counters"]["sent_bytes"] != it["management"]["sent_bytes"]).collect();
    assert_eq!(talkers.len(), 2, "{output}");
    for device in talkers {
        let sent = frames.iter().filter(|it| it.starts_with(&format!("rping[{}]\t2\t", device["pid"])));
        assert!(
            device["counters"]["sent_packets"] == sent.count() && device["uid"] == 61002,
            "{device} {frames:?}"
        );
    }
    // The connection manager's request comes first, and each READ is seen leaving and then arriving.
    let reads: String = frames.iter().filter_map(|it| it.strip_suffix("\t12")?.chars().last()).collect();
    assert!(frames[0].ends_with("\t100") && reads == "21".repeat(5), "{frames:?}");
    let left = fs::read_dir(xroce.path()).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(left.filter(|it| it.to_string_lossy().starts_with("xroce-run")).count(), 0);
}

#[test]
fn counters_are_complete_after_exit_and_frames_after_a_kill_too() {
    require!("cc", "tshark");
    let (namespace, directory) = (Namespace::new("lo"), TempDir::new().unwrap());
    let flags = "-d lo --summary --require-traffic --capture frames --stats counters";
    for case in ["tidy", "abrupt"] {
        let output = finish(&mut brief(&namespace, &directory, flags, case)).succeeded();
        assert_explains(&output, &["brief[", "300 B in"]);
        let [device] = &devices(&directory.path().join("counters"))[..] else { panic!("{output}") };
        let writers =
            device["queue_pairs"].as_array().unwrap().iter().filter(|it| it["counters"]["sent_bytes"] == 300);
        assert!(device["complete"] == true && writers.count() == 1, "{device}");
    }
    let output = finish(&mut brief(&namespace, &directory, flags, "killed"));
    assert_eq!(output.status.signal(), Some(Signal::KILL.as_raw()), "{output}");
    assert_explains(&output, &["brief[", "was killed"]);
    let frames = frames(&directory.path().join("frames"));
    assert!(frames.iter().filter(|it| it.ends_with("\t2\t10")).count() >= 3, "{frames:?}");
}

#[test]
fn the_summary_names_what_went_wrong() {
    require!("cc");
    let (namespace, directory) = (Namespace::new("lo"), TempDir::new().unwrap());
    let output = finish(&mut brief(&namespace, &directory, "-d lo -q --summary", "refused")).succeeded();
    assert_explains(&output, &["on xroce0: dropped 1 access_denied"]);
    assert_explains(&output, &["on xroce0: QP", "refused a peer's request"]);
}

#[test]
fn a_run_that_moved_no_data_fails() {
    let output = finish(&mut script("--require-traffic", "true"));
    assert_eq!(output.status.code(), Some(1));
    assert_explains(&output, &["--require-traffic", "no process of the run opened"]);
    assert_eq!(finish(&mut script("--require-traffic", "exit 42")).status.code(), Some(42));

    require!("cc", "rping");
    let ([host, peer], directory) = (&veth_pair(Wire::default()), TempDir::new().unwrap());
    let refused = format!("rping -c -a {} -C 1; true", host.ipv4);
    let output = finish(host.command(XROCE).args(["run", "eth0", "--require-traffic", "sh", "-c", &refused]));
    assert_eq!(output.status.code(), Some(1), "the connection manager's messages are no data: {output}");
    assert_explains(&output, &["--require-traffic", "no queue pair"]);

    let output = finish(&mut brief(host, &directory, "-d lo --require-traffic", "only_refused"));
    assert_eq!(output.status.code(), Some(1), "{output}");

    let case = format!("unanswered {}", peer.ipv4);
    let mut run = Process::spawn(&mut brief(host, &directory, "-d eth0 --require-traffic", &case));
    run.wait_for_line("connected", LIMIT);
    run.signal(Signal::USR1);
    let output = run.wait(LIMIT);
    assert_eq!(output.status.code(), Some(1));
    assert_explains(&output, &["--require-traffic", "nothing that was sent was answered"]);
}

#[test]
fn any_process_can_fail_the_run_and_each_run_around_it() {
    let inner = format!(
        r#"{XROCE:?} run --summary -- sh -c 'trap "exit 0" USR1; echo $$ ${}; while sleep 0.05; do :; done'; echo inner $?"#,
        xroce::settings::PARENTS
    );
    let mut run = Process::spawn(&mut script("--summary", &inner));
    let line = run.wait_for_line("xroce-run", LIMIT);
    let (pid, sockets) = line.split_once(' ').unwrap();
    assert!(sockets.split(':').all(|socket| xroce::inspect::report_failure(socket.as_ref(), "a\nreason")));
    finish(Command::new("sh").args(["-c", "kill -USR1 $0", pid])).succeeded();
    let output = run.wait(LIMIT);
    assert!(output.status.code() == Some(1) && output.stdout.contains("inner 1"), "{output}");
    assert_explains(&output, &["the run has failed in", ": a reason"]);
}

#[test]
fn signals_reach_the_program_and_its_end_is_the_parents() {
    for signal in [Signal::TERM, Signal::INT, Signal::PIPE, Signal::KILL] {
        let scratch = TempDir::new().unwrap();
        let mut command = script("--summary", "echo pid $$; exec sleep 60");
        let mut run = Process::spawn(command.env("TMPDIR", scratch.path()));
        let pid = run.wait_for_line("pid", LIMIT).split_off("pid ".len());
        run.signal(Signal::STOP);
        run.signal(Signal::CONT);
        run.signal(signal);
        let output = run.wait(LIMIT);
        assert_eq!(output.status.signal(), Some(signal.as_raw()), "{output}");
        assert_eq!(output.stderr.contains("no process of the run"), signal != Signal::KILL, "{output}");
        eventually("the program to end", || matches!(state(&pid), None | Some('Z')));
    }
    let masks =
        |flags| finish(&mut script(flags, "exec grep '^Sig[BI]' /proc/self/status")).succeeded().stdout;
    assert_eq!(masks("--summary"), masks("--quiet"));
}

#[test]
fn a_terminal_serves_the_program_as_if_it_were_alone() {
    require!("/usr/bin/python3", "bash");
    // Python would run no handler for a signal that came just before it blocked in `input`.
    let program = r#"
import signal
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", flush=True)
print("got", input(), *["interrupted" for _ in signal.sigpending()], flush=True)
exit(7)"#;
    let user = r#"
import os, pty, sys
pid, terminal = pty.fork()
if not pid:
    os.execvp("bash", ["bash", "--norc", "-i"])
def say(keys, answer, heard=b""):
    os.write(terminal, keys)
    while answer not in heard:
        heard += os.read(terminal, 4096)
    print(heard.decode(), flush=True)
say(b'"$COMMAND" run lo --summary -- /usr/bin/python3 -c "$PROGRAM"\n', b"ready")
say(b"\x03", b"interrupted")
say(b"\x1a", b"Stopped")
say(b"fg; echo status=$?\nwords\n", b"status=7")"#;
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-c", user]).envs([
        ("COMMAND", XROCE),
        ("PROGRAM", program),
        ("LC_ALL", "C"),
        ("HISTFILE", ""),
    ]);
    let output = finish(&mut python).succeeded();
    assert!(
        output.stdout.matches("interrupted").count() == 1 && output.stdout.contains("got words"),
        "{output}"
    );
}

#[test]
fn a_file_that_cannot_be_made_stops_the_run_before_the_program() {
    let directory = TempDir::new().unwrap();
    for (flags, words) in [
        ("--capture missing/file", "cannot create \"missing/file\""),
        ("--stats .", "name another file"),
        ("--capture one --stats ./one", "the same file"),
    ] {
        let output = finish(script(flags, "echo ran").current_dir(&directory));
        assert_eq!((output.status.code(), &*output.stdout), (Some(125), ""), "{output}");
        assert_explains(&output, &[words]);
    }
    for flags in ["--capture /dev/full", "--stats /dev/full"] {
        let output = finish(&mut script(flags, "true"));
        assert_eq!(output.status.code(), Some(125), "{output}");
        assert_explains(&output, &["cannot write \"/dev/full\""]);
    }
    let output = finish(Command::new(XROCE).args(["run", "lo", "--summary", "--", "no-such-program"]));
    assert_eq!(output.status.code(), Some(127), "{output}");
}
