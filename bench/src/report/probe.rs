//! The kinds of run, and what comes of one.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::network::CLIENT;
use crate::error::Error;

/// The clean run is this many times longer than the others, and is made once.
pub const CLEAN_RUN_FACTOR: f64 = 60.0;
/// The work of a core that moves bulk data over the memory link.
pub const ONE_CORE_WRITES: &str = "write-bw -s 64K -m 4096 --cpus 0";

/// Figures that say which path a run's traffic took.
pub const PULLED_SHARE: &str = "pulled_share";
pub const RELAYED_PACKETS: &str = "relayed_packets";

/// The rate of the packets that arrived, in a run that resends none.
pub const ARRIVED_GBPS: &str = "arrived_gbps";
/// The counts of a test's `loss`.
pub const LOSS_COUNTS: [&str; 6] = ["lost_packets", "packets", "naks", "timeouts", "rnr_waits", "cnps"];
/// No single run has this figure: it comes from the counts of all rounds, since a median would hide a burst.
pub const LOST_PERCENT: &str = "lost_percent";

/// A figure of a series is named by one of these and its place, as in `gbps@4096`.
pub const BY_SIZE: &str = "gbps@";
pub const BY_SECOND: &str = "interval_gbps@";
pub const BY_PERCENTILE: &str = "us@";

/// A run. Rows that name equal ones share them.
#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    /// xroce-bench with these arguments, over each kind of link.
    Veth(String),
    Memory(String),
    Remote(String),
    /// xroce-bench between two hosts, on a service with no ACKs.
    RemoteBaseline {
        name: &'static str,
        arguments: String,
    },
    /// The baselines, with their arguments.
    LinkCeiling(String),
    MemoryCeiling(String),
    Tcp(TcpPath),
    RemoteTcp,
    TwoMemoryPairs,
    Loss {
        per_million: u32,
    },
    /// What both ends resend over a bridge that loses frames, for a test with its options.
    Resends {
        test: &'static str,
        per_million: u32,
    },
    Queue {
        test: &'static str,
        message_bytes: u64,
        queue_pairs: u64,
    },
    Clean,
    Marking,
    Idle,
    /// One of perftest's programs, under `xroce run`.
    Stock {
        program: &'static str,
        bytes: u32,
        options: &'static str,
        route: Route,
    },
    /// One of `ucx_perftest`'s tests, on UCX's own shared memory.
    Ucx {
        test: &'static str,
        bytes: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpPath {
    Offload,
    NoOffload,
    Loopback,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Direct,
    SameHost {
        may_pull: bool,
    },
    /// `xroce serve` owns the interface of this end.
    Served(usize),
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Veth(arguments) => write!(f, "veth: {arguments}"),
            Self::Memory(arguments) => write!(f, "memory link: {arguments}"),
            Self::Remote(arguments) => f.write_str(arguments),
            Self::RemoteBaseline { name, .. } => f.write_str(name),
            Self::LinkCeiling(arguments) => write!(f, "link-ceiling {arguments}"),
            Self::MemoryCeiling(arguments) => write!(f, "memory-ceiling {arguments}"),
            Self::Tcp(TcpPath::Offload) => f.write_str("kernel TCP with segmentation offload"),
            Self::Tcp(TcpPath::NoOffload) => f.write_str("kernel TCP without segmentation offload"),
            Self::Tcp(TcpPath::Loopback) => f.write_str("kernel TCP on loopback"),
            Self::RemoteTcp => f.write_str("kernel TCP"),
            Self::TwoMemoryPairs => f.write_str("two memory links at once"),
            Self::Loss { per_million } => write!(f, "bridge with {}% loss", f64::from(*per_million) / 1e4),
            Self::Resends { test, per_million } => {
                write!(f, "{}: {test}", Self::Loss { per_million: *per_million })
            }
            Self::Queue { test, message_bytes, queue_pairs } => {
                write!(f, "1 Gb/s queue: {test} -s {message_bytes}")?;
                if *queue_pairs == 1 { Ok(()) } else { write!(f, " -q {queue_pairs}") }
            }
            Self::Clean => f.write_str("long run on veth"),
            Self::Marking => f.write_str("bridge that marks CE"),
            Self::Idle => f.write_str("idle device"),
            Self::Ucx { test, bytes } => write!(f, "ucx_perftest -t {test} -s {bytes}, posix and cma"),
            Self::Stock { program, bytes, options, route } => {
                let route = match route {
                    Route::Direct => "direct",
                    Route::SameHost { may_pull: true } => "on one host",
                    Route::SameHost { may_pull: false } => "on one host, XROCE_PULL=off",
                    Route::Served(CLIENT) => "client served",
                    Route::Served(_) => "server served",
                };
                write!(f, "{}, {route}", format!("{program} -s {bytes} {options}").trim_end())
            }
        }
    }
}

/// The figures of one run, by name.
pub type Sample = BTreeMap<String, f64>;
pub type Outcome = Result<Sample, Miss>;

pub fn sample<const N: usize>(figures: [(&str, f64); N]) -> Sample {
    figures.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// Why a run gave no figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    Skipped(String),
    Failed(String),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}
