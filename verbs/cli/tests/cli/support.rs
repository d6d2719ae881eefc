//! Starts programs under `xroce run`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;
use xroce_lab::{Host, INTERFACE, LIMIT, Output, Process, Wire, veth_pair};

pub const XROCE: &str = env!("CARGO_BIN_EXE_xroce");

/// The drop-in library of this build.
pub fn library() -> PathBuf {
    xroce_lab::binary("libxroce_dropin.so")
}

/// `xroce run -d eth0 -- PROGRAM` on `host`.
pub fn xroce_run(host: &Host, program: impl AsRef<OsStr>) -> Command {
    let mut command = host.command(XROCE);
    command.args(["run", "-d", INTERFACE, "--"]).arg(program);
    command
}

/// Runs a command to its end, however that is.
#[track_caller]
pub fn finish(command: &mut Command) -> Output {
    Process::spawn(command).wait(LIMIT)
}

/// The TCP port on which the pingpongs, perftest and the programs in `c/` meet.
pub const MEETING_PORT: u16 = 18515;

/// Returns once it listens on [`MEETING_PORT`].
#[track_caller]
pub fn start_tcp_server(command: &mut Command) -> Process {
    let mut server = Process::spawn(command);
    server.wait_for_listener(MEETING_PORT, LIMIT);
    server
}

/// A process that has the interface open, and does nothing.
#[track_caller]
pub fn bystander(host: &Host) -> Process {
    let mut process = Process::spawn(xroce_run(host, "stdbuf").args(["-oL", "ibv_asyncwatch"]));
    process.wait_for_line("async event FD", LIMIT);
    process
}

/// What a command has printed, which must have succeeded.
#[track_caller]
pub fn json(output: Output) -> Value {
    serde_json::from_str(&output.succeeded().stdout).unwrap()
}

/// Runs `program` as a server on the second host and then, with that host's address as its last argument,
/// as a client on the first. Both must succeed. Returns the client's output and the server's.
#[track_caller]
pub fn converse(hosts: &[Host; 2], program: impl AsRef<OsStr>, arguments: &str, port: u16) -> [Output; 2] {
    let command = |host| {
        let mut command = xroce_run(host, &program);
        command.args(arguments.split_whitespace());
        command
    };
    let mut server = Process::spawn(&mut command(&hosts[1]));
    server.wait_for_listener(port, LIMIT);
    let client = finish(command(&hosts[0]).arg(hosts[1].ipv4.to_string())).succeeded();
    [client, server.succeed(LIMIT)]
}

/// Has `run`, an `xroce run` that lacks only its program, start `line`, and returns once that listens through
/// the connection manager. Trying a client until it gets through would not do: one that makes several
/// requests may have only some accepted, and by withdrawing those it ends the server.
#[track_caller]
pub fn start_cm_server(run: &mut Command, line: &str) -> Process {
    run.args(["sh", "-c", r#"LD_PRELOAD="$0:$LD_PRELOAD" exec "$@""#]);
    run.arg(compile_listening());
    let mut server = Process::spawn(run.args(line.split_whitespace()));
    server.wait_for_line("rdma_listen has returned", LIMIT);
    server
}

/// The library by which such a server says that it listens.
pub fn compile_listening() -> PathBuf {
    compile_with("listening", &["-shared", "-fPIC"])
}

/// Runs a case of `c/PROGRAM.c` that has two ends. Returns the client's output and the server's.
#[track_caller]
pub fn two_ended_case(program: &str, case: &str) -> [Output; 2] {
    converse(&veth_pair(Wire::default()), compile(program), case, MEETING_PORT)
}

/// Runs a case of `c/PROGRAM.c` that needs no second process.
#[track_caller]
pub fn lone_case(program: &str, case: &str) -> Output {
    let [host, _peer] = &veth_pair(Wire::default());
    finish(xroce_run(host, compile(program)).arg(case)).succeeded()
}

/// Compiles `c/NAME.c` against the system's libraries, once, and returns the program.
#[track_caller]
pub fn compile(name: &str) -> PathBuf {
    compile_with(name, &["-libverbs", "-lrdmacm"])
}

#[track_caller]
pub fn compile_with(name: &str, flags: &[&str]) -> PathBuf {
    compile_as(name, name, flags)
}

/// For a source that is compiled in several ways.
#[track_caller]
pub fn compile_as(program: &str, name: &str, flags: &[&str]) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(program);
    if !built.contains(&program) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cli/c/{name}.c"));
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-pthread", "-o"]).arg(&program).arg(source);
        finish(cc.args(flags)).succeeded();
        built.push(program.clone());
    }
    program
}

/// Panics unless standard error has a line from xroce with all of `words`.
#[track_caller]
pub fn assert_explains(output: &Output, words: &[&str]) {
    let explains = |line: &str| line.starts_with("xroce") && words.iter().all(|word| line.contains(word));
    assert!(output.stderr.lines().any(explains), "no line has {words:?}: {output}");
}
