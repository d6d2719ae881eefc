//! What there is to say about a run, whether as a table or as JSON.

use std::collections::VecDeque;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xroce::Device;

use crate::exchange::Peer;
use crate::host::{self, Host};
use crate::loss::Loss;
use crate::measure::{Findings, Rate, gbps};
use crate::tuning::Tuning;
use crate::workload::Workload;

/// The path that frames really take, and the cores that move them.
#[derive(Clone, Serialize)]
pub struct Path {
    /// `veth`, `memory`, or the interface's name.
    pub link: String,
    /// `xdp` or `udp`, on a network.
    pub backend: Option<&'static str>,
    /// `native` or `generic`. Without XDP there is none of what goes with it.
    pub xdp_mode: Option<&'static str>,
    pub zero_copy: Option<bool>,
    /// Why the mode is not the best one.
    pub notes: Vec<String>,
    pub queues: Vec<u32>,
    /// Where the ends may run.
    pub cpus: Vec<u32>,
    /// At each end.
    pub workers: usize,
    /// Empty when the ends drive their workers themselves.
    pub worker_cpus: Vec<u32>,
}

impl Path {
    /// `devices` are the one or two of this process, which are set up alike.
    pub fn new(link: &str, devices: &[&Device], cpus: Vec<u32>) -> Self {
        let report = devices[0].path_report();
        Self {
            link: link.to_owned(),
            backend: report.backend.map(xroce::Backend::name),
            xdp_mode: report.xdp_mode,
            zero_copy: report.xdp_mode.map(|_| report.zero_copy),
            notes: [report.udp_reason, report.generic_reason, report.copy_reason]
                .into_iter()
                .flatten()
                .collect(),
            queues: report.queues,
            cpus,
            workers: report.workers,
            worker_cpus: devices.iter().flat_map(|device| device.path_report().cores).collect(),
        }
    }
}

/// What two ends agreed on.
pub struct Setup {
    pub workload: Workload,
    pub tuning: Tuning,
    pub mtu_bytes: usize,
    pub outstanding_reads: u8,
    pub peer: Peer,
    pub host: Host,
    /// perftest does not say.
    pub peer_host: Option<Host>,
    /// This end's and the peer's.
    pub addresses: [IpAddr; 2],
}

/// The figures of one round, or of a part of one.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Row {
    pub message_bytes: usize,
    pub findings: Findings,
    pub loss: Loss,
    /// How busy the machine was.
    pub processor_percent: Option<f64>,
    /// This end's rate and the peer's, if both have one.
    pub directions: Option<[Rate; 2]>,
}

impl Row {
    pub fn with_peers(self, peers: Findings) -> Self {
        let directions = self.findings.rate.zip(peers.rate).map(Into::into);
        Self { findings: self.findings.merge(peers), directions, ..self }
    }

    /// The sum of two threads'.
    pub fn beside(self, other: Self) -> Self {
        let rate = [self, other].into_iter().filter_map(|row| row.findings.rate).reduce(Rate::beside);
        Self {
            findings: Findings { rate, ..self.findings.merge(other.findings) },
            loss: self.loss.plus(other.loss),
            directions: self
                .directions
                .zip(other.directions)
                .map(|(a, b)| [0, 1].map(|way| a[way].beside(b[way]))),
            ..self
        }
    }

    pub fn gbps(&self) -> Option<f64> {
        self.findings.rate.map(|rate| gbps(rate.per_second, self.message_bytes))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Interval {
    /// From the start of the run to this interval's end.
    pub seconds: f64,
    pub row: Row,
}

/// All that a run has measured.
pub struct Record {
    pub date: String,
    pub setup: Setup,
    pub rows: Vec<Row>,
    pub intervals: VecDeque<Interval>,
}

impl Record {
    pub fn new(setup: Setup) -> Self {
        Self { date: host::date(), setup, rows: Vec::new(), intervals: VecDeque::new() }
    }

    pub fn loss(&self) -> Loss {
        Loss::total(self.rows.iter().map(|row| row.loss))
    }
}
