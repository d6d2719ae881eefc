//! What a fabric was found to do. These types are `fabric --json`, so fields may be added but not changed.

use serde::Serialize;

use crate::host::Host;
use crate::loss::Loss;
use crate::measure::Latency;

/// In a suspect's `from` or `to`.
pub const EVERY_HOST: &str = "*";

#[derive(Serialize)]
pub struct Survey {
    pub date: String,
    pub version: &'static str,
    pub pattern: Pattern,
    pub test: String,
    /// False if it was interrupted.
    pub complete: bool,
    pub hosts: Vec<Member>,
    pub pairs: Vec<Pair>,
    /// Jain's index of the pairs' bandwidths, if they ran at once.
    pub fairness: Option<f64>,
    pub suspects: Vec<Suspect>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// Every ordered pair, in turn. In the others all pairs run at once.
    Pairs,
    Incast,
    AllToAll,
    Ring,
}

impl Pattern {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Pairs => "each pair in turn",
            Self::Incast => "all into one at once",
            Self::AllToAll => "all pairs at once",
            Self::Ring => "each to the next at once",
        }
    }
}

#[derive(Serialize)]
pub struct Member {
    /// As the user wrote it.
    pub name: String,
    /// Why it takes no part.
    pub down: Option<String>,
    pub facts: Option<Host>,
}

/// The data goes from the one to the other, whichever of them posts the requests.
#[derive(Default, Serialize)]
pub struct Pair {
    pub from: String,
    pub to: String,
    pub error: Option<String>,
    /// When its bandwidth was first measured, in seconds from the start of the survey.
    pub started: f64,
    /// At the largest size. If that was measured again with the pair alone, the best.
    pub gbps: Option<f64>,
    pub sizes: Vec<Size>,
    pub intervals: Vec<Moment>,
    /// Half a round trip of 8-byte SENDs, with the pair alone.
    pub latency: Option<Latency>,
    /// Of the packets that go the data's way.
    pub loss: Option<Loss>,
    pub stands_out: bool,
}

#[derive(Serialize)]
pub struct Size {
    pub bytes: usize,
    pub gbps: f64,
}

#[derive(Serialize)]
pub struct Moment {
    /// From when the pair started.
    pub seconds: f64,
    pub bytes: usize,
    pub gbps: f64,
}

/// A link, all that a host sends or receives, or with one host on both sides, that host.
#[derive(Debug, PartialEq, Serialize)]
pub struct Suspect {
    pub from: String,
    pub to: String,
    pub reason: String,
}

impl Suspect {
    /// Such as "From a to every host".
    pub fn place(&self) -> String {
        match (&*self.from, &*self.to) {
            (EVERY_HOST, EVERY_HOST) => "Every link".into(),
            (EVERY_HOST, to) => format!("From every host to {to}"),
            (from, EVERY_HOST) => format!("From {from} to every host"),
            (from, to) if from == to => format!("Host {from}"),
            (from, to) => format!("From {from} to {to}"),
        }
    }
}
