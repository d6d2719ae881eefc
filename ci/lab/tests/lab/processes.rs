use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use xroce_lab::{LIMIT, Namespace, Process, require};

fn shell(script: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-c", script]))
}

#[test]
fn output_and_status_are_kept() {
    let output = shell("echo out; echo err >&2; exit 3").wait(LIMIT);
    assert_eq!((&*output.stdout, &*output.stderr, output.status.code()), ("out\n", "err\n", Some(3)));
}

#[test]
fn a_dropped_process_is_gone() {
    let mut process = shell("echo ready now; exec sleep 60");
    assert_eq!(process.wait_for_line("ready", LIMIT), "ready now");
    let entry = format!("/proc/{}", process.id());
    drop(process);
    assert!(!Path::new(&entry).exists());
}

#[test]
#[should_panic(expected = "no exit within")]
fn a_hang_fails_the_test() {
    shell("exec sleep 60").wait(Duration::from_millis(20));
}

#[test]
fn a_listener_is_seen_without_being_connected_to() {
    require!();
    let namespace = Namespace::new("listener");
    let listener = namespace.run(|| TcpListener::bind("127.0.0.1:18515").unwrap());
    Process::spawn(namespace.command("sleep").arg("60")).wait_for_listener(18515, LIMIT);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
