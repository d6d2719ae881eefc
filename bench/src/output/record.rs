//! What there is to say about a run, whether as a table or as JSON.

use std::net::IpAddr;

use xroce::Device;

use crate::exchange::Peer;
use crate::measure::Findings;
use crate::plan::Tuning;
use crate::workload::Workload;

/// The path that frames really take, and the cores that move them.
#[derive(Clone, serde::Serialize)]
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
    /// This end's and the peer's.
    pub addresses: [IpAddr; 2],
}

#[derive(Clone, Copy, Default)]
pub struct Row {
    pub message_bytes: usize,
    pub findings: Findings,
}
