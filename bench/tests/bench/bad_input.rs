//! Each mistake and mishap ends in one line with its cause and remedy, and a non-zero exit.

use std::io::Write;
use std::net::TcpStream;

use xroce_lab::{Host, LIMIT, Output, Process, Signal, Wire, require, veth_pair};

use crate::support::{BENCH, Network, PORT, assert_refused, bench, spawn_on};

fn run_on(host: &Host, arguments: &str) -> Output {
    spawn_on(host, arguments).wait(LIMIT)
}

#[test]
fn options_that_cannot_work_are_refused() {
    for (arguments, words) in [
        ("write-bw", &["-d IFACE", "--local"][..]),
        ("write-bandwidth", &["write-bandwidth", "--help"]),
        ("write-bw --local --verfy", &["--verify"]),
        ("write-bw --local -s 64Q", &["64Q", "64K"]),
        ("write-bw --local -s 0", &["1 byte to 2 GiB"]),
        ("write-bw --local -s 2147483649", &["1 byte to 2 GiB"]),
        ("write-bw --local -n 0", &["-n 0"]),
        ("write-bw --local -n 5 -D 5", &["--iters", "--duration"]),
        ("write-bw --local -q 1M", &["1 to 16384"]),
        ("write-bw --local -q 16385", &["1 to 16384"]),
        ("write-bw --local -n 1.000", &["1.000", "5k"]),
        ("write-bw --local -n 1000000000001", &["1 to 1000000000000"]),
        ("write-bw --local -D 2592001", &["30 days"]),
        ("write-bw --local -s 1431655766 -q 3 --verify", &["4 GiB"]),
        ("write-bw --local -t 32769", &["1 to 32768"]),
        ("write-bw --local -I 1025", &["0 to 1024"]),
        ("write-bw --local --link memory -q 16Ki -t 257", &["4194304", "lower -q"]),
        ("read-bw --local -o 17", &["1 to 16"]),
        ("read-bw --local -o 300", &["1 to 16"]),
        ("write-bw --local --zero-copy 8M", &["--zero-copy=8M"]),
        ("write-bw -d lo --busy-poll 50", &["--busy-poll", "="]),
        ("write-bw -d lo localhost:18515", &["has a port"]),
        ("write-bw --local localhost", &["leave out"]),
        ("report --rounds 100", &["99"]),
        ("write-bw --local -m 1500", &["1500", "1024"]),
        ("write-bw --local -l 200", &["raise -t"]),
        ("write-bw --local -c UD", &["UD cannot carry write-bw", "-c RC"]),
        ("write-bw --local --cpus 3-1", &["2-5,8"]),
        ("write-bw --local --cpus 1023", &["1023", "--cpus"]),
        ("write-bw --local --link memory -t 1G", &["-t"]),
        ("write-bw --local --link memory -I 1M", &["-I"]),
        ("write-bw --local --link memory -x 99", &["99"]),
        ("write-bw --link memory", &["--local"]),
        ("write-lat --local -e", &["send-lat"]),
        ("send-lat --local -b", &["-b"]),
        ("send-bw --local --link memory -c UD -m 1024 -s 1025", &["-s 1024"]),
        ("atomic-bw --local -s 16", &["8 bytes"]),
    ] {
        let output = bench(arguments);
        assert_refused(&output, words);
        assert_eq!(output.stdout, "", "{arguments}");
    }
}

#[test]
fn the_largest_counts_run_under_a_cap() {
    let _processors = xroce_lab::exclusive();
    for arguments in
        ["write-bw -q 16Ki -t 1 -n 2 -s 8", "send-bw -t 32Ki -r 32Ki -l 32Ki -n 32Ki -I 1K -s 1K"]
    {
        let mut command = std::process::Command::new("prlimit");
        command.args(["--data=536870912", "--cpu=20", BENCH]).args(arguments.split(' '));
        Process::spawn(command.args(["--local", "--link", "memory", "--cpus", "0"])).succeed(LIMIT);
    }
}

#[test]
fn an_interface_that_cannot_serve_is_refused() {
    require!();
    let [host, _peer] = veth_pair(Wire { mtu: 1500, ..Wire::default() });
    assert_refused(&run_on(&host, "write-bw -d eth9"), &["eth9"]);
    assert_refused(&run_on(&host, "write-bw -d e\x1b[2J"), &[r"e\u{1b}[2J"]);
    assert_refused(&run_on(&host, "write-bw -d eth0 -m 4096"), &["4096", "-m 1024", "ip link set"]);
    assert_refused(&run_on(&host, "write-bw -d eth0 --queues 7"), &["queue 7"]);
    host.ip("address flush dev eth0");
    assert_refused(&run_on(&host, "write-bw -d eth0"), &["address", "ip addr"]);
    host.ip("link set eth0 down");
    host.ip("address add 198.18.0.1/24 dev eth0");
    assert_refused(&run_on(&host, "write-bw -d eth0"), &["down", "ip link set"]);
}

#[test]
fn missing_privileges_are_named() {
    require!("setpriv", "prlimit");
    let [host, _peer] = veth_pair(Wire::default());
    let run = |wrapper: &str| {
        let mut command = host.command("env");
        Process::spawn(command.args(wrapper.split(' ')).args([
            BENCH,
            "write-bw",
            "-d",
            "eth0",
            "--backend=xdp",
        ]))
        .wait(LIMIT)
    };
    assert_refused(&run("setpriv --bounding-set=-all"), &["CAP_"]);
    assert_refused(&run("setpriv --bounding-set=-net_raw"), &["CAP_NET_RAW"]);
    assert_refused(
        &run("prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock"),
        &["cannot lock", "ulimit -l"],
    );
}

#[test]
fn a_queue_or_port_in_use_is_refused() {
    require!();
    let [host, _peer] = veth_pair(Wire::default());
    let listener = host.run(|| std::net::TcpListener::bind((host.ipv4, PORT)).unwrap());
    assert_refused(&run_on(&host, "write-bw -d eth0"), &["port 18515", "-p"]);
    drop(listener);

    let mut first = spawn_on(&host, "write-bw -d eth0");
    first.wait_for_listener(PORT, LIMIT);
    // On another UDP port it cannot share the first one's hold on the interface.
    assert_refused(&run_on(&host, "write-bw -d eth0 -p 18516 --udp-port 4800"), &["eth0"]);
    assert!(first.is_running());
}

#[test]
fn an_absent_server_is_reported() {
    require!();
    let [host, peer] = veth_pair(Wire::default());
    assert_refused(
        &run_on(&host, &format!("write-bw -d eth0 {}", peer.ipv4)),
        &["no server", "start the same test"],
    );
    assert_refused(&run_on(&host, "write-bw -d eth0 198.19.0.1"), &["no server", "route"]);
}

#[test]
fn a_peer_that_runs_something_else_is_reported() {
    require!();
    let network = Network::new();
    let server = network.start_server("read-bw");
    for end in [network.start_client("write-bw"), server] {
        assert_refused(&end.wait(LIMIT), &["read-bw", "write-bw", "same test"]);
    }
}

#[test]
fn a_server_outlasts_strangers_and_then_serves_its_client() {
    require!();
    let network = Network::new();
    for arguments in ["write-bw -n 5 -e", "write-bw -n 5 -e -R"] {
        let mut server = network.start_server(arguments);
        let say = |words: &[u8]| {
            let mut stream = network.client.run(|| TcpStream::connect((network.server.ipv4, PORT)).unwrap());
            stream.write_all(words).map(|()| stream).unwrap()
        };
        // A port scan, and then more who stay than the server has room for.
        drop(say(b""));
        server.wait_for_line("closed a connection from 198.18.0.1", LIMIT);
        let words = [&b"GET / HTTP/1.1\r\n\r\n"[..], b"", b"6.06", &[0; 64], &[0xff; 4096]];
        let _strangers: Vec<_> = words.into_iter().cycle().take(200).map(say).collect();

        network.start_client(arguments).succeed(LIMIT);
        let output = server.succeed(LIMIT);
        assert_eq!(output.stderr.lines().count(), 10, "{output}");
    }
}

#[test]
fn a_server_refuses_a_workload_beyond_its_memory_and_both_ends_say_so() {
    require!();
    let network = Network::new();
    for (server, client, words) in [
        ("write-bw", "write-bw -s 2G", ["allows 1024 MiB", "--max-memory 2049M"]),
        ("read-bw", "read-bw -s 600M -b", ["needs 1201 MiB", "--max-memory"]),
        ("write-bw", "write-bw -s 64M -q 32 --verify", ["needs 2049 MiB", "--max-memory"]),
        ("send-bw -r 32Ki", "send-bw -s 8 -q 512", ["allows 1024 MiB", "-q"]),
        ("write-bw --max-memory 2M", "write-bw -s 2M", ["allows 2 MiB", "--max-memory 3M"]),
    ] {
        let server = network.start_server(server);
        for end in [network.start_client(client), server] {
            assert_refused(&end.wait(LIMIT), &words);
        }
    }
    network.run("write-bw -s 2M -n 2 -e --max-memory 3M");
}

#[test]
fn either_end_outlives_a_peer_that_is_killed() {
    require!();
    let network = Network::new();
    for arguments in ["write-bw", "write-lat", "send-bw -e", "send-bw -c UD"] {
        for victim in 0..2 {
            let mut ends = Vec::from(network.start(&format!("{arguments} -D 600")));
            network.wait_for_traffic();
            ends.remove(victim).kill();
            assert_refused(&ends.remove(0).wait(LIMIT), &["peer"]);
        }
    }
}

#[test]
fn a_passive_server_gives_up_on_a_frozen_client() {
    require!();
    let network = Network::new();
    // With -e the server sleeps through its wait, so other tests can have the processors.
    let [mut client, server] = network.start("write-bw -D 600 -e");
    network.wait_for_traffic();
    client.signal(Signal::STOP);
    let _still_there = network.share_processors();
    assert_refused(&server.wait(LIMIT), &["silent"]);
}

#[test]
fn deleting_the_interface_ends_the_run() {
    require!();
    let network = Network::new();
    let [client, _server] = network.start("write-bw -D 600");
    network.wait_for_traffic();
    network.client.ip("link delete eth0");
    assert_refused(&client.wait(LIMIT), &[]);
}
