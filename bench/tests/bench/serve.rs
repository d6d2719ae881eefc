//! `xroce-bench serve`.

use std::io::Write;
use std::net::TcpStream;

use xroce_lab::{LIMIT, Process, eventually, require};

use crate::support::{
    Network, PORT, all_tests, assert_refused, json, messages_in, serve_on, spawn_on, token,
};

#[test]
fn it_runs_any_test_for_clients_in_turn_and_at_once() {
    require!();
    let network = Network::new();
    let mut server = serve_on(&network.server, "");
    let start = |test: &str, flags: &str| {
        (test.to_owned(), network.start_client(&format!("{test} -n 10 --verify --json {flags}")))
    };
    let check = |(test, client): (String, Process)| {
        assert_eq!(
            json(client.wait(LIMIT))["results"][0]["verified_messages"],
            messages_in(&test, 10),
            "{test}"
        );
    };
    all_tests().map(|test| start(test, "")).for_each(check);
    // The clients share an interface, which the first of them holds for the others.
    let _holder = serve_on(&network.client, "");
    all_tests().map(|test| start(test, "-R")).collect::<Vec<_>>().into_iter().for_each(check);
    server.wait_for_line("198.18.0.1 atomic-lat with 198.18.0.1, 8 bytes", LIMIT);
}

#[test]
fn it_obeys_its_limits_and_tells_the_client_which() {
    require!();
    let network = Network::new();
    let _holder = serve_on(&network.client, "");
    let mut server = serve_on(&network.server, "--max-memory 10M --max-clients 2 --max-time 1min");
    let refused =
        |arguments, words: &[&str]| assert_refused(&network.start_client(arguments).wait(LIMIT), words);
    let stay = |size| {
        let mut client =
            network.start_client(&format!("write-bw -s {size} -D 1min -e --rate_limit 0.1 --interval 50ms"));
        client.wait_for_line("% lost", LIMIT);
        client
    };
    refused("write-bw -s 11M", &["allows 10 MiB", "--max-memory"]);
    refused("write-bw -D 61", &["1m", "--max-time"]);
    refused("write-bw --run_infinitely", &["--max-time"]);
    let first = stay("6M");
    refused("write-bw -s 6M", &["not free", "--max-memory"]);
    let _second = stay("1K");
    refused("write-bw", &["2 clients", "--max-clients"]);
    drop(first);
    server.wait_for_line("peer went away", LIMIT);
    eventually("room", || network.start_client("write-bw -s 6M -n 1").wait(LIMIT).status.success());
}

#[test]
fn it_sends_to_a_third_address_only_for_a_client_that_knows_the_secret() {
    require!("tcpdump", "tshark");
    let (network, [right, typed, wrong]) =
        (Network::new(), ["s3cret", "\u{feff}s3cret \r\n", "s3cre7"].map(token));
    let _server = serve_on(&network.server, &format!("-x 0 --token-file {}", right.path().display()));
    // The exchange comes from the IPv6 address, and names the IPv4 one.
    let run = |flags: String| {
        let line = format!("send-bw -b -c UD -n 5 -x 0 -d eth0 {flags} {}", network.server.ipv6);
        spawn_on(&network.client, &line).wait(LIMIT)
    };
    let capture = network.bridge.capture("udp port 4791");
    for flags in [String::new(), format!("--token-file {}", wrong.path().display())] {
        assert_refused(&run(flags), &["sends to 198.18.0.1 only", "--token-file"]);
    }
    assert_eq!(capture.finish().tshark(&[]), "");
    run(format!("--token-file {}", typed.path().display())).succeeded();
}

/// Resident memory in KiB, descriptors and threads.
fn footprint(server: &Process) -> [usize; 3] {
    let folder = format!("/proc/{}", server.id());
    let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
    let anonymous = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    let count = |name| std::fs::read_dir(format!("{folder}/{name}")).unwrap().count();
    [anonymous.unwrap(), count("fd"), count("task")]
}

/// Of every ten clients, one is killed as it runs and five talk nonsense.
fn outlasts(clients: usize) {
    let network = Network::new();
    let _holder = serve_on(&network.client, "");
    let secret = token("s3cret");
    let server = serve_on(&network.server, &format!("--token-file {}", secret.path().display()));
    let (tests, mut random) = (Vec::from_iter(all_tests()), fastrand::Rng::with_seed(1));
    let mut visit = |number: usize| {
        let test = tests[number / 10 % tests.len()];
        match number % 10 {
            0 => {
                _ = network
                    .start_client(&format!("{test} --run_infinitely -D 50ms"))
                    .wait_for_line("% lost", LIMIT)
            }
            kind @ 1..=4 => {
                _ = network
                    .start_client(&format!("{test} -n 5 {}", ["", "-R", "--verify", "-t 7"][kind - 1]))
                    .succeed(LIMIT)
            }
            kind => {
                let opening = [
                    &b""[..],
                    b"6.06\0xroce-2\0\0\0\0",
                    b"6.06\0xroce-2\0\0\0\0{\"Hello\":",
                    b"6.06\0\0\0\0\0\0\0\0\0\0\0\0",
                    b"xroce-fabric-1\r\n",
                ];
                let noise: Vec<_> = (0..random.usize(..20_000)).map(|_| random.u8(..)).collect();
                let mut stream =
                    network.client.run(|| TcpStream::connect((network.server.ipv4, PORT)).unwrap());
                let _ = stream.write_all(&[opening[kind - 5], &noise].concat());
            }
        }
    };
    let idle = footprint(&server);
    let settled = || {
        // Clients are admitted in turn, so after this one none is still on its way in.
        network.start_client("send-lat -n 5").succeed(LIMIT);
        eventually("the clients' threads to end", || footprint(&server)[2] == idle[2]);
        footprint(&server)
    };
    (0..80).for_each(&mut visit);
    let before = settled();
    (0..clients).for_each(&mut visit);
    let after = settled();
    println!("after 80 clients {before:?}, and after {clients} more {after:?}");
    assert!(after[0] < before[0] + 3072 && after[1] <= before[1], "{before:?} became {after:?}");
}

#[test]
fn it_is_unchanged_by_clients_that_finish_die_or_talk_nonsense() {
    require!();
    outlasts(80);
}

#[test]
#[ignore = "takes a minute"]
fn it_is_unchanged_by_a_thousand_clients() {
    require!();
    outlasts(1000);
}
