//! The document that `--json` prints. Scripts rely on its names, so fields may be added but not changed.

use std::collections::BTreeMap;

use serde::Serialize;
use xroce::Counters;

use super::{Path, Row, Setup};
use crate::measure::Latency;
use crate::workload::Connection;

#[derive(Serialize)]
struct Document<'a> {
    test: String,
    #[serde(flatten)]
    path: &'a Path,
    mtu: usize,
    connection: Connection,
    queue_pairs: usize,
    bidirectional: bool,
    rdma_cm: bool,
    results: Vec<Entry>,
    counters: BTreeMap<&'static str, u64>,
    drops: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
struct Entry {
    bytes: usize,
    #[serde(flatten)]
    bandwidth: Option<Bandwidth>,
    #[serde(flatten)]
    latency: Option<Latency>,
    lost_messages: u64,
    verified_messages: u64,
}

#[derive(Serialize)]
struct Bandwidth {
    iterations: u64,
    gbps: f64,
    peak_gbps: f64,
    mpps: f64,
}

pub fn document(path: &Path, setup: &Setup, rows: &[Row], counters: &Counters) -> String {
    let document = Document {
        test: setup.workload.test.to_string(),
        path,
        mtu: setup.mtu_bytes,
        connection: setup.workload.connection,
        queue_pairs: setup.workload.queue_pairs,
        bidirectional: setup.workload.bidirectional,
        rdma_cm: setup.workload.managed,
        results: rows.iter().map(entry).collect(),
        counters: counters.iter().chain([("dropped_packets", counters.drops.total())]).collect(),
        drops: counters
            .drops
            .iter()
            .filter(|&(_, count)| count > 0)
            .map(|(why, count)| (why.name(), count))
            .collect(),
    };
    serde_json::to_string_pretty(&document).expect("every key is a string")
}

fn entry(&Row { message_bytes, findings }: &Row) -> Entry {
    let gigabits = |per_second: f64| per_second * message_bytes as f64 * 8.0 / 1e9;
    Entry {
        bytes: message_bytes,
        bandwidth: findings.rate.map(|rate| Bandwidth {
            iterations: rate.messages,
            gbps: gigabits(rate.per_second),
            peak_gbps: gigabits(rate.peak_per_second),
            mpps: rate.per_second / 1e6,
        }),
        latency: findings.latency,
        lost_messages: findings.lost_messages,
        verified_messages: findings.verified_messages,
    }
}
