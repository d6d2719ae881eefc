//! What both ends must agree on: the test, and how much of it.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};
use crate::few::Few;

pub const MAX_MESSAGE_BYTES: u64 = 1 << 31;
pub const MAX_QUEUE_PAIRS: u64 = 1 << 14;
pub const MAX_THREADS: usize = 64;
pub const ATOMIC_BYTES: usize = 8;
const MAX_ITERATIONS: u64 = 1_000_000_000_000;
const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);
/// Under `--verify` every queue pair needs room for a message of its own.
const MAX_VERIFIED_BYTES: u64 = 1 << 32;
/// `-a` runs from 2 bytes to this.
const LARGEST_OF_ALL_BYTES: usize = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    Write,
    Read,
    Send,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Metric {
    Bandwidth,
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Test {
    pub verb: Verb,
    pub metric: Metric,
}

impl Test {
    /// Whether each message is answered by one from the other application.
    pub fn is_ping_pong(self) -> bool {
        self.metric == Metric::Latency && matches!(self.verb, Verb::Write | Verb::Send)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = format!("{:?}", self.verb).to_lowercase();
        write!(f, "{verb}-{}", if self.metric == Metric::Bandwidth { "bw" } else { "lat" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
#[value(rename_all = "UPPER")]
pub enum Connection {
    Rc,
    Uc,
    Ud,
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Atomic {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sizes {
    /// The test's usual size.
    Usual,
    Listed(Few),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Length {
    /// Messages on each queue pair.
    Iterations(u64),
    Timed(Duration),
    /// Until it is stopped.
    Endless,
}

impl Length {
    pub fn usual(test: Test) -> Self {
        Self::Iterations(if test == (Test { verb: Verb::Write, metric: Metric::Bandwidth }) {
            5000
        } else {
            1000
        })
    }

    /// The most messages that one queue pair will carry.
    pub fn most_messages(self) -> u64 {
        match self {
            Self::Iterations(count) => count,
            Self::Timed(_) | Self::Endless => u64::MAX,
        }
    }

    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::Iterations(_) | Self::Endless => None,
            Self::Timed(duration) => Some(duration),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    pub test: Test,
    pub connection: Connection,
    pub atomic: Atomic,
    pub sizes: Sizes,
    pub length: Length,
    /// How much of each end of a timed round is left out of its figures.
    pub margin: Option<Duration>,
    /// For each thread, which is an end of its own.
    pub queue_pairs: usize,
    pub threads: usize,
    pub bidirectional: bool,
    /// Whether the server posts the requests.
    pub reversed: bool,
    pub verify: bool,
    /// Whether the connection manager connects the queue pairs.
    pub managed: bool,
}

impl Workload {
    /// The test with no options.
    pub fn usual(test: Test) -> Self {
        Self {
            test,
            connection: Connection::Rc,
            atomic: Atomic::FetchAndAdd,
            sizes: Sizes::Usual,
            length: Length::usual(test),
            margin: None,
            queue_pairs: 1,
            threads: 1,
            bidirectional: false,
            reversed: false,
            verify: false,
            managed: false,
        }
    }

    pub fn is_reliable(&self) -> bool {
        self.connection == Connection::Rc
    }

    /// Whether the end in `role` posts requests.
    pub fn requests(&self, role: Role) -> bool {
        (role == Role::Client) != self.reversed || self.is_symmetric()
    }

    /// Whether requests arrive at the end in `role`.
    pub fn serves(&self, role: Role) -> bool {
        self.requests(role.other())
    }

    fn is_symmetric(&self) -> bool {
        self.bidirectional || self.test.is_ping_pong()
    }

    /// Refuses what cannot run. A server applies this to what its client asks for, too.
    pub fn check(&self) -> Result<()> {
        let Self { test, connection, queue_pairs, .. } = *self;
        let carried = match connection {
            Connection::Rc => true,
            Connection::Uc => matches!(test.verb, Verb::Write | Verb::Send),
            Connection::Ud => test.verb == Verb::Send,
        };
        ensure!(carried, "{connection} cannot carry {test}; use -c RC");
        ensure!(!self.managed || self.is_reliable(), "-R makes only RC connections; leave out -R or -c");
        ensure!(
            (1..=MAX_QUEUE_PAIRS).contains(&(queue_pairs as u64)),
            "-q {queue_pairs} is out of range; use 1 to {MAX_QUEUE_PAIRS} queue pairs"
        );
        let threads = self.threads;
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "--threads {threads} is out of range; use 1 to {MAX_THREADS}"
        );
        ensure!(
            self.margin.is_none_or(|margin| self.length.duration().is_some_and(|time| margin < time / 2)),
            "-f leaves that much out at both ends of a timed run; give a -D of more than twice as long"
        );
        if test.metric == Metric::Latency {
            ensure!(threads == 1, "{test} has one message in flight; leave out --threads");
            ensure!(!self.reversed, "--reversed is for bandwidth tests; start {test} on the other host");
            ensure!(
                !self.bidirectional,
                "{test} has one message in flight, so -b does not apply; leave it out"
            );
            ensure!(queue_pairs == 1, "{test} uses one queue pair; leave out -q");
        }
        self.check_sizes()?;
        // The first round trip of a latency test is not timed.
        let fewest = if test.metric == Metric::Latency { 3 } else { 1 };
        match self.length {
            Length::Iterations(count) => ensure!(
                (fewest..=MAX_ITERATIONS).contains(&count),
                "-n {count} is out of range; {test} takes {fewest} to {MAX_ITERATIONS} iterations"
            ),
            Length::Timed(time) => {
                ensure!(
                    !time.is_zero() && time <= MAX_DURATION,
                    "-D is out of range; use more than 0 s, and 30 days at most"
                );
            }
            Length::Endless => {
                ensure!(
                    !self.has_several_sizes(),
                    "--run_infinitely stays with one size; leave out -a, or give -s one"
                );
            }
        }
        Ok(())
    }

    /// Refuses what needs xroce-bench at the other end.
    pub fn check_with_perftest(&self) -> Result<()> {
        let is_list = self.sizes != Sizes::All && self.has_several_sizes();
        for (is_used, what) in
            [(self.verify, "--verify"), (self.threads > 1, "--threads"), (is_list, "a list of sizes")]
        {
            ensure!(
                !is_used,
                "{what} needs xroce-bench on both ends, and the peer is perftest; run xroce-bench there, or leave out {what}"
            );
        }
        Ok(())
    }

    pub fn has_several_sizes(&self) -> bool {
        matches!(self.sizes, Sizes::Listed(sizes) if sizes.len() > 1) || self.sizes == Sizes::All
    }

    fn check_sizes(&self) -> Result<()> {
        ensure!(
            self.test.verb != Verb::Atomic
                || [Sizes::Usual, Sizes::Listed(Few::one(ATOMIC_BYTES as u64))].contains(&self.sizes),
            "an atomic operation is always {ATOMIC_BYTES} bytes; leave out -s and -a"
        );
        let sizes = match self.sizes {
            Sizes::Usual => return Ok(()),
            Sizes::Listed(sizes) => sizes,
            Sizes::All => Few::one(LARGEST_OF_ALL_BYTES as u64),
        };
        for bytes in sizes.iter() {
            ensure!(
                (1..=MAX_MESSAGE_BYTES).contains(bytes),
                "-s {bytes} is out of range; use 1 byte to 2 GiB"
            );
            ensure!(
                !self.verify || bytes * self.queue_pairs as u64 <= MAX_VERIFIED_BYTES,
                "--verify needs a buffer for each queue pair, and allows 4 GiB in all; lower -s or -q"
            );
        }
        Ok(())
    }

    /// The message size of each round, in rising order and never empty.
    pub fn message_sizes(&self, mtu_bytes: usize) -> Result<Vec<usize>> {
        let limit = if self.connection == Connection::Ud { mtu_bytes } else { usize::MAX };
        Ok(match self.sizes {
            Sizes::All => (1..=LARGEST_OF_ALL_BYTES.min(limit).ilog2()).map(|power| 1 << power).collect(),
            Sizes::Usual if self.test.verb == Verb::Atomic => vec![ATOMIC_BYTES],
            Sizes::Usual if self.test.metric == Metric::Latency => vec![2],
            Sizes::Usual => vec![limit.min(65536)],
            Sizes::Listed(sizes) => {
                let sizes: BTreeSet<_> = sizes.iter().map(|&bytes| bytes as usize).collect();
                let bytes = sizes.last().copied().unwrap_or(0);
                ensure!(
                    bytes <= limit,
                    "a UD message is one packet, so {bytes} bytes do not fit MTU {mtu_bytes}; use -s {mtu_bytes} or less"
                );
                sizes.into_iter().collect()
            }
        })
    }
}
