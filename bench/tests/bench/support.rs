//! Starting the benchmark, and reading what it printed.

use std::process::Command;

use serde_json::Value;
use xroce_lab::{Bridge, Exclusive, Host, INTERFACE, LIMIT, Output, Process, Wire, exclusive};

pub const BENCH: &str = env!("CARGO_BIN_EXE_xroce-bench");
pub const PORT: u16 = 18515;
pub const SIZED_TESTS: [&str; 6] = ["write-bw", "write-lat", "read-bw", "read-lat", "send-bw", "send-lat"];
pub const ATOMIC_TESTS: [&str; 2] = ["atomic-bw", "atomic-lat"];

pub fn all_tests() -> impl Iterator<Item = &'static str> {
    SIZED_TESTS.into_iter().chain(ATOMIC_TESTS)
}

/// Runs the benchmark where the test itself runs.
pub fn bench(arguments: &str) -> Output {
    Process::spawn(Command::new(BENCH).args(arguments.split_whitespace())).wait(LIMIT)
}

pub fn spawn_on(host: &Host, arguments: &str) -> Process {
    Process::spawn(host.command(BENCH).args(arguments.split_whitespace()))
}

/// The one document of a successful `--json` run.
#[track_caller]
pub fn json(output: Output) -> Value {
    let output = output.succeeded();
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output}"))
}

/// Asserts a failure that is no crash, with one line that holds all of `words`.
#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) {
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output}");
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
    for word in words {
        assert!(output.stderr.contains(word), "no {word:?} in {output}");
    }
}

/// How many messages `--verify` checks in a run of `iterations`.
pub fn messages_in(test: &str, iterations: u64) -> u64 {
    if ["write-lat", "send-lat"].contains(&test) { 2 * iterations } else { iterations }
}

/// Has the bridge drop one in `one_in` of the RoCE frames that come from host `number`, at even steps.
pub fn lose_from(bridge: &Bridge, number: usize, one_in: u32) {
    let rule =
        format!("iifname port{number} udp dport 4791 numgen inc mod {one_in} == {} counter drop", one_in / 2);
    bridge.sh(&format!(
        "nft 'table bridge lab {{ chain loss {{ type filter hook forward priority 0; {rule}; }}; }}'"
    ));
}

/// A file with a secret, which lasts as long as the value.
pub fn token(secret: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, secret).unwrap();
    file
}

pub fn serve_on(host: &Host, arguments: &str) -> Process {
    let mut server = spawn_on(host, &format!("serve -d {INTERFACE} {arguments}"));
    server.wait_for_line("Serving on", LIMIT);
    server
}

/// A client and a server on a bridge, with the processors to themselves.
pub struct Network {
    pub bridge: Bridge,
    pub client: Host,
    pub server: Host,
    _processors: Exclusive,
}

impl Network {
    pub fn new() -> Self {
        let (bridge, [client, server]) = Bridge::with_hosts(Wire::default());
        Self { bridge, client, server, _processors: exclusive() }
    }

    /// Keeps the network, and lets other tests run.
    pub fn share_processors(self) -> (Bridge, [Host; 2]) {
        (self.bridge, [self.client, self.server])
    }

    pub fn start_server(&self, arguments: &str) -> Process {
        let mut server = spawn_on(&self.server, &format!("{arguments} -d {INTERFACE}"));
        server.wait_for_listener(PORT, LIMIT);
        server
    }

    pub fn start_client(&self, arguments: &str) -> Process {
        spawn_on(&self.client, &format!("{arguments} -d {INTERFACE} {}", self.server.ipv4))
    }

    /// The client and the server, with the same arguments.
    pub fn start(&self, arguments: &str) -> [Process; 2] {
        let server = self.start_server(arguments);
        [self.start_client(arguments), server]
    }

    /// The client's document, from a run in which both ends succeed.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Value {
        let [client, server] = self.start(&format!("{arguments} --json"));
        let document = json(client.wait(LIMIT));
        let servers = json(server.wait(LIMIT));
        for count in ["bytes", "iterations", "lost_messages", "verified_messages"] {
            assert_eq!(document["results"][0][count], servers["results"][0][count], "{count} of {arguments}");
        }
        document
    }

    /// Waits until RoCE frames cross the bridge in numbers that no set-up accounts for.
    pub fn wait_for_traffic(&self) {
        let frames = || {
            self.bridge.sh("cat /sys/class/net/port1/statistics/rx_packets").trim().parse::<u64>().unwrap()
        };
        let before = frames();
        xroce_lab::eventually("traffic", || frames() > before + 200);
    }
}
