//! What peers are told when a process ends. The checks are in the cases in `c/endings.c`.

use std::fs;
use std::process::Command;

use xroce_lab::{Host, LIMIT, Namespace, Process, Wire, eventually, exclusive, require, veth_pair};

use crate::support::{XROCE, bystander, compile, finish, start_tcp_server, xroce_run};

const ENDINGS: [&str; 6] = ["exit", "_exit", "exec", "crash", "interrupt", "kill"];

fn on(host: &Host) -> Command {
    xroce_run(host, compile("endings"))
}

fn on_lo(namespace: &Namespace) -> Command {
    let mut command = namespace.command(XROCE);
    command.args(["run", "-d", "lo", "--"]).arg(compile("endings"));
    command
}

/// The first process of a PID namespace has no closer, and must see to it all itself.
fn without_closer(host: &Host) -> Command {
    let mut first = host.command("unshare");
    first.args(["--pid", "--fork", "--kill-child", XROCE, "run", "-d", "eth0", "--"]).arg(compile("endings"));
    first
}

fn start_server(mut server: Command, case: &str) -> Process {
    start_tcp_server(server.arg(case))
}

/// Runs a case whose client ends in this way, and whose server at `address` must succeed.
#[track_caller]
pub fn outlive(server: Command, address: impl ToString, client: &mut Command, case: &str, ending: &str) {
    let server = start_server(server, case);
    let client = finish(client.env("ENDING", ending).args([case, &address.to_string()]));
    assert_ne!(client.status.code(), Some(1), "{client}");
    server.succeed(LIMIT);
}

#[test]
fn another_host_gets_its_ack_and_a_disconnection_however_a_process_ends() {
    require!("cc");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    for ending in ENDINGS {
        outlive(on(&b), b.ipv4, &mut on(&a), "last_message", ending);
    }
    for address in [b.ipv6.to_string(), format!("{}%eth0", b.link_local)] {
        outlive(on(&b), b.ipv4, on(&a).env("RDMA_ADDRESS", address), "last_message", "kill");
    }
}

#[test]
fn another_host_is_told_of_a_program_under_valgrind() {
    require!("cc", "valgrind");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let mut client = xroce_run(&a, "valgrind");
    client.args(["--tool=none", "--fair-sched=yes"]).arg(compile("endings"));
    outlive(on(&b), b.ipv4, &mut client, "last_message", "_exit");
}

#[test]
fn another_host_is_told_of_an_owner_a_member_and_both_at_once() {
    require!("cc", "ibv_asyncwatch");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let owner = bystander(&a);
    outlive(on(&b), b.ipv4, &mut on(&a), "last_message", "kill");
    outlive(on(&b), b.ipv4, on(&a).env("OWNER", owner.id().to_string()), "last_message", "kill_owner_too");
    owner.wait(LIMIT);

    let server = start_server(on(&b), "unseen");
    let mut owner = Process::spawn(on(&a).args(["unseen", &b.ipv4.to_string()]));
    owner.wait_for_line("connected", LIMIT);
    let _member = bystander(&a);
    owner.kill();
    server.succeed(LIMIT);
}

#[test]
fn a_peer_on_this_host_gets_its_ack_and_a_disconnection_however_a_process_ends() {
    require!("cc");
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    for ending in ENDINGS {
        outlive(on_lo(&a), "127.0.0.1", &mut on_lo(&a), "last_message", ending);
    }
    outlive(on(&a), a.ipv4, &mut on(&a), "last_message", "kill");
}

#[test]
fn a_message_that_was_not_delivered_does_not_succeed() {
    require!("cc");
    let [a, b] = &veth_pair(Wire::default());
    outlive(on(b), b.ipv4, &mut on(a), "undelivered_message", "kill");
    outlive(on_lo(a), "127.0.0.1", &mut on_lo(a), "undelivered_message", "kill");
}

#[test]
fn thousands_of_connections_are_all_disconnected() {
    require!("cc");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    outlive(on(&b), b.ipv4, &mut on(&a), "many_connections", "kill");
    outlive(on(&b), b.ipv4, &mut without_closer(&a), "many_connections", "exit");
}

#[test]
fn exit_disconnects_although_what_was_posted_cannot_all_leave() {
    require!("cc");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    outlive(on(&b), b.ipv4, &mut without_closer(&a), "flood", "exit");
}

#[test]
fn requests_that_are_under_way_are_rejected() {
    require!("cc");
    let [a, b] = &veth_pair(Wire::default());
    outlive(on(b), b.ipv4, &mut on(a), "half_open", "kill");
}

#[test]
fn the_closer_is_unseen_holds_nothing_of_the_programs_and_ends() {
    require!("cc");
    let [a, b] = &veth_pair(Wire::default());
    let server = start_server(on(b), "unseen");
    let mut client = Process::spawn(on(a).args(["unseen", &b.ipv4.to_string()]));
    client.wait_for_line("connected", LIMIT);
    let processes = || finish(Command::new("ip").args(["netns", "pids", a.name()])).succeeded().stdout;
    let listed = processes();
    let others: Vec<_> = listed.lines().filter(|id| *id != client.id().to_string()).collect();
    let [closer] = others[..] else { panic!("{others:?} run beside the client") };

    let status = || fs::read_to_string(format!("/proc/{closer}/status")).unwrap();
    eventually("the closer's name", || status().starts_with("Name:\txroce-closer"));
    let status = status();
    let field = |name| status.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap();
    assert!(field("VmRSS:").parse::<u32>().unwrap() < 8 << 10, "{status}");
    assert_eq!((field("CapPrm:"), field("NSsid:")), ("0000000000000000", closer));
    for descriptor in fs::read_dir(format!("/proc/{closer}/fd")).unwrap() {
        let target = fs::read_link(descriptor.unwrap().path()).unwrap().display().to_string();
        assert!(target.starts_with("pipe:") || target.starts_with("/memfd:xroce-"), "{target}");
    }
    client.kill();
    server.succeed(LIMIT);
    eventually("the closer's end", || processes().is_empty());
}

#[test]
fn what_was_posted_before_a_queue_pair_is_destroyed_arrives() {
    require!("cc");
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    for case in ["datagrams_then_destroy", "sends_then_destroy", "writes_then_destroy", "reads_then_destroy"]
    {
        outlive(on(&b), b.ipv4, &mut on(&a), case, "_exit");
        outlive(on_lo(&a), "127.0.0.1", &mut on_lo(&a), case, "_exit");
    }
}
