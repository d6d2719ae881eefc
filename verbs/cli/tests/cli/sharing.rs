//! Several processes on one interface, and users without privileges.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use xroce_lab::{
    Host, INTERFACE, LIMIT, Namespace, Process, Signal, Wire, eventually, exclusive, poll, require, veth_pair,
};

use crate::endings::outlive;
use crate::support::{XROCE, assert_explains, compile, finish, lone_case, start_tcp_server, xroce_run};
use crate::users::{ALSO_IN_GROUP, GROUP, IN_GROUP, Installation, OUTSIDER, ask_device, serve};

/// Starts `rping` as a server, and returns once it listens.
fn rping_server(command: &mut Command) -> Process {
    let mut server = Process::spawn(command);
    server.wait_for_line("rdma_listen", LIMIT);
    server
}

fn run(host: &Host, program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = xroce_run(host, program);
    command.args(arguments.split(' '));
    command
}

/// Runs a client until it finds its server: `rping` says that it listens just before it does. Its
/// one request is either accepted or never seen by the server, so a try that came too early does no harm.
fn rping_client(command: &mut Command) {
    let pinged = poll(LIMIT, || Some(finish(command)).filter(|it| !it.stderr.contains("REJECTED")));
    assert!(pinged.unwrap().succeeded().stdout.contains("rdma-ping-4"));
}

#[test]
fn an_ordinary_user_runs_perftest_and_rping_on_lo() {
    require!("setpriv", "ib_write_bw", "rping");
    let (_alone, namespace, xroce) = (exclusive(), Namespace::new("lo"), Installation::new());
    let run = |program| xroce.run(&namespace, OUTSIDER, "lo", program);
    let server = start_tcp_server(&mut run("ib_write_bw -n 200"));
    assert!(finish(&mut run("ib_write_bw -n 200 127.0.0.1")).succeeded().stdout.contains(" 65536 "));
    server.succeed(LIMIT);

    let server = rping_server(&mut run("stdbuf -oL rping -s -d -a 127.0.0.1 -C 5"));
    rping_client(&mut run("rping -c -v -V -a 127.0.0.1 -C 5"));
    server.succeed(LIMIT);
}

#[test]
fn xroce_serve_admits_its_group_and_tells_others_why_not() {
    require!("setpriv", "ib_write_bw");
    let (_alone, [a, b], xroce) = (exclusive(), veth_pair(Wire::default()), Installation::new());
    let refused = finish(xroce.run(&a, IN_GROUP, INTERFACE, "ibv_devinfo").env("XROCE_BACKEND", "xdp"));
    assert_explains(&refused, &["CAP_NET_RAW", "xroce serve eth0"]);

    let _server = serve(&a);
    let remote = start_tcp_server(&mut run(&b, "ib_write_bw", "-n 200"));
    let client = finish(&mut xroce.run(&a, IN_GROUP, INTERFACE, &format!("ib_write_bw -n 200 {}", b.ipv4)));
    assert!(client.succeeded().stdout.contains(" 65536 "));
    remote.succeed(LIMIT);

    for backend in ["auto", "udp"] {
        let refused = finish(xroce.run(&a, OUTSIDER, INTERFACE, "ibv_devinfo").env("XROCE_BACKEND", backend));
        assert_explains(&refused, &["only group 61000", "user 61002", "usermod"]);
    }
    assert_explains(
        &finish(a.command(XROCE).args(["serve", INTERFACE, "--group", GROUP])),
        &["serves eth0 already"],
    );
}

#[test]
fn a_server_has_no_capabilities_on_any_thread_and_still_follows_its_interface() {
    require!("setpriv", "rping");
    let (_alone, [a, b], xroce) = (exclusive(), veth_pair(Wire::default()), Installation::new());
    // With only what its systemd unit allows.
    let mut command = a.command("setpriv");
    command.arg("--bounding-set=-all,+net_raw,+net_admin,+bpf,+ipc_lock,+chown");
    let mut server = Process::spawn(command.args([XROCE, "serve", INTERFACE, "--group", GROUP]));
    server.wait_for_line("serving group", LIMIT);
    eventually("every thread to have none", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", server.id())).unwrap();
        threads.all(|thread| {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            status.contains("CapPrm:\t0000000000000000") && status.contains("NoNewPrivs:\t1")
        })
    });

    a.ip("address add 198.18.0.9/24 dev eth0");
    let listener =
        rping_server(&mut xroce.run(&a, IN_GROUP, INTERFACE, "stdbuf -oL rping -s -d -a 198.18.0.9 -C 5"));
    rping_client(&mut run(&b, "rping", "-c -v -V -a 198.18.0.9 -C 5"));
    listener.succeed(LIMIT);
}

#[test]
fn a_rootless_container_uses_the_server_as_its_user_on_the_host() {
    require!("setpriv", "unshare", "rping");
    let (_alone, [a, _b], xroce) = (exclusive(), veth_pair(Wire::default()), Installation::new());
    let (_server, contained) =
        (serve(&a), format!("{IN_GROUP} unshare --map-user=7 --pid --fork --kill-child"));
    let serving = format!("stdbuf -oL rping -s -d -a {} -C 5", a.ipv4);
    let listener = rping_server(&mut xroce.run(&a, &contained, INTERFACE, &serving));
    rping_client(&mut xroce.run(&a, IN_GROUP, INTERFACE, &format!("rping -c -v -V -a {} -C 5", a.ipv4)));
    listener.succeed(LIMIT);
}

#[test]
fn users_whom_the_kernel_cannot_map_are_not_taken_for_each_other() {
    require!("setpriv", "unshare", "rping", "/usr/bin/python3");
    let (_alone, namespace, xroce) = (exclusive(), Namespace::new("lo"), Installation::new());
    let user = |uid: u32| format!("--reuid {uid} --regid {uid} --clear-groups");
    let as_nobody = |uid| format!("{} unshare --map-user=65534", user(uid));
    let run = |user: &str, program| xroce.run(&namespace, user, "lo", program);
    let (serving, pinging) = ("stdbuf -oL rping -s -d -a 127.0.0.1 -C 5", "rping -c -v -V -a 127.0.0.1 -C 5");
    let stats = |user: &str| finish(xroce.command(&namespace, user).arg("stats"));

    let listener = rping_server(&mut run(&as_nobody(61001), serving));
    let mut stranger = Process::spawn(&mut run(&as_nobody(61002), pinging));
    stranger.wait_for_line("a user from outside this user namespace", LIMIT);
    stranger.kill();
    assert_explains(&stats(&as_nobody(61002)), &["a user from outside this user namespace"]);
    // The device itself refuses too.
    assert!(ask_device(&namespace, &user(61002)).contains("other_user"));

    // Nor is a stranger's directory of links to the library taken for one's own.
    let planted = xroce.path().join("xroce-links-61003");
    fs::create_dir(&planted).and_then(|()| std::os::unix::fs::chown(&planted, Some(61002), None)).unwrap();
    assert_explains(&finish(&mut run(&as_nobody(61003), "true")), &["only you can write to"]);

    // Its own user gets through, and so does the real nobody to itself.
    stats(&as_nobody(61001)).succeeded();
    rping_client(&mut run(&as_nobody(61001), pinging));
    listener.succeed(LIMIT);
    // The two cannot see each other's PIDs.
    let nobody = format!("--reuid 0 unshare --pid --fork --kill-child setpriv {}", user(65534));
    let listener = rping_server(&mut run(&nobody, serving));
    stats(&nobody).succeeded();
    rping_client(&mut run(&nobody, pinging));
    listener.succeed(LIMIT);
}

#[test]
fn survivors_keep_their_bytes_while_owners_and_members_are_killed() {
    require!();
    let (_alone, [a, b], program) = (exclusive(), veth_pair(Wire::default()), compile("sharing"));
    let rounds = |client: &Process| client.stdout().len();
    let (mut servers, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..8 {
        servers.push(start_tcp_server(&mut run(&b, &program, "verify")));
        let mut client = Process::spawn(&mut run(&a, &program, &format!("verify {}", b.ipv4)));
        client.wait_for_line("right", LIMIT);
        clients.push(client);
    }
    let xdp_program = || a.ip("link show eth0").split_once("prog/xdp id ").unwrap().1[..8].to_owned();
    let first_program = xdp_program();
    let has_queues =
        |it: &Process| fs::read_to_string(format!("/proc/{}/maps", it.id())).unwrap().contains("socket:");
    for kill_owner in [true, false, true, true, false, true] {
        clients.remove(clients.iter().position(|it| has_queues(it) == kill_owner).unwrap()).kill();
        for client in &mut clients {
            // Three lines, since the first may be of a round that was already over.
            let wanted = rounds(client) + 3 * "right\n".len();
            eventually("more rounds", || !client.is_running() || rounds(client) >= wanted);
            assert!(client.is_running(), "{client}");
        }
    }
    assert_eq!(xdp_program(), first_program, "the program was attached anew");
    for mut process in clients.into_iter().chain(servers) {
        process.signal(Signal::TERM);
        process.succeed(LIMIT);
    }
    assert!(!a.ip("link show eth0").contains("xdp"));
}

#[test]
fn a_killed_process_frees_its_port_and_its_local_peers_hear_at_once() {
    require!("rping");
    let (_alone, [a, _b], program) = (exclusive(), veth_pair(Wire::default()), compile("sharing"));
    let server = start_tcp_server(&mut run(&a, &program, "outlive"));
    let mut client = Process::spawn(&mut run(&a, &program, &format!("outlive {}", a.ipv4)));
    client.wait_for_line("connected", LIMIT);
    client.kill();
    assert_explains(&server.succeed(LIMIT), &["has died"]);

    let listen = || run(&a, "stdbuf", "-oL rping -s -d -a 0.0.0.0 -C 5");
    let mut holder = rping_server(&mut listen());
    assert!(finish(&mut listen()).stderr.contains("Address already in use"));
    holder.kill();
    let server = rping_server(&mut listen());
    rping_client(&mut run(&a, "rping", &format!("-c -v -V -a {} -C 5", a.ipv4)));
    server.succeed(LIMIT);
}

#[test]
fn a_forked_child_shares_the_interface_with_its_parent() {
    require!();
    lone_case("sharing", "child_joins_its_parent");
}

#[test]
fn the_peers_of_a_served_user_that_is_killed_get_their_acks_and_disconnections() {
    require!("cc", "setpriv");
    let (_alone, [a, b], xroce) = (exclusive(), veth_pair(Wire::default()), Installation::new());
    let (_server, program) = (serve(&a), xroce.add(compile("endings")));
    let served = |user| xroce.run(&a, user, INTERFACE, program.to_str().unwrap());
    for case in ["last_message", "undelivered_message"] {
        outlive(xroce_run(&b, &program), b.ipv4, &mut served(IN_GROUP), case, "kill");
        for peer in [IN_GROUP, ALSO_IN_GROUP] {
            outlive(served(peer), a.ipv4, &mut served(IN_GROUP), case, "kill");
        }
    }
}
