//! What `--json` prints. Scripts rely on its names, so fields may be added but not changed.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use xroce::Counters;

use super::record::{Interval, Path, Record, Row};
use super::style::Style;
use super::table;
use crate::error::Error;
use crate::host::Host;
use crate::loss::Loss;
use crate::measure::{Latency, gbps};
use crate::workload::Connection;

#[derive(Serialize)]
struct Document<'a> {
    test: String,
    date: &'a str,
    version: &'static str,
    host: &'a Host,
    peer: Option<&'a Host>,
    complete: bool,
    error: Option<String>,
    #[serde(flatten)]
    path: &'a Path,
    mtu: usize,
    connection: Connection,
    queue_pairs: usize,
    threads: usize,
    bidirectional: bool,
    verify: bool,
    rdma_cm: bool,
    results: Vec<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    intervals: Vec<Entry>,
    loss: Loss,
    counters: BTreeMap<&'static str, u64>,
    drops: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
struct Entry {
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds: Option<f64>,
    bytes: usize,
    #[serde(flatten)]
    bandwidth: Option<Bandwidth>,
    #[serde(flatten)]
    latency: Option<Latency>,
    lost_messages: u64,
    verified_messages: u64,
    loss: Loss,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_percent: Option<f64>,
}

#[derive(Serialize)]
struct Bandwidth {
    iterations: u64,
    gbps: f64,
    peak_gbps: f64,
    mpps: f64,
    /// Under `-b`, this end's and the peer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    directions_gbps: Option<[f64; 2]>,
}

/// It is one line if it follows those of intervals.
pub fn document(
    path: &Path,
    record: &Record,
    counters: &Counters,
    error: Option<&Error>,
    is_line: bool,
) -> String {
    let Record { setup, rows, intervals, date } = record;
    let document = Document {
        test: setup.workload.test.to_string(),
        date,
        version: env!("CARGO_PKG_VERSION"),
        host: &setup.host,
        peer: setup.peer_host.as_ref(),
        complete: error.is_none(),
        error: error.map(Error::to_string),
        path,
        mtu: setup.mtu_bytes,
        connection: setup.workload.connection,
        queue_pairs: setup.workload.queue_pairs,
        threads: setup.workload.threads,
        bidirectional: setup.workload.bidirectional,
        verify: setup.workload.verify,
        rdma_cm: setup.workload.managed,
        results: rows.iter().map(entry).collect(),
        intervals: intervals.iter().map(timed_entry).collect(),
        loss: record.loss(),
        counters: counters.iter().chain([("dropped_packets", counters.drops.total())]).collect(),
        drops: counters
            .drops
            .iter()
            .filter(|&(_, count)| count > 0)
            .map(|(why, count)| (why.name(), count))
            .collect(),
    };
    let write = if is_line { serde_json::to_string } else { serde_json::to_string_pretty };
    write(&document).expect("every key is a string")
}

pub fn line(interval: &Interval) -> String {
    serde_json::to_string(&timed_entry(interval)).expect("every key is a string")
}

fn timed_entry(interval: &Interval) -> Entry {
    let entry = entry(&interval.row);
    Entry {
        seconds: Some(interval.seconds),
        latency: entry.latency.map(Latency::without_distribution),
        ..entry
    }
}

fn entry(&Row { message_bytes, findings, loss, processor_percent, directions }: &Row) -> Entry {
    let gigabits = |per_second| gbps(per_second, message_bytes);
    Entry {
        seconds: None,
        bytes: message_bytes,
        bandwidth: findings.rate.map(|rate| Bandwidth {
            iterations: rate.messages,
            gbps: gigabits(rate.per_second),
            peak_gbps: gigabits(rate.peak_per_second),
            mpps: rate.per_second / 1e6,
            directions_gbps: directions.map(|both| both.map(|rate| gigabits(rate.per_second))),
        }),
        latency: findings.latency,
        lost_messages: findings.lost_messages,
        verified_messages: findings.verified_messages,
        loss,
        cpu_percent: processor_percent,
    }
}

/// The file of `--out_json`, with perftest's names. As there, it has the last size alone.
pub fn perftests(Record { setup, rows, .. }: &Record, style: &Style) -> String {
    let row = rows.last().copied().unwrap_or_default();
    let mut results = match (row.findings.rate.unwrap_or_default(), row.findings.latency) {
        (_, Some(it)) => json!({
            "n_iterations": it.iterations, "t_min": it.min_us, "t_max": it.max_us, "t_typical": it.p50_us,
            "t_avg": it.mean_us, "t_stdev": it.stdev_us, "percentile_99": it.p99_us, "percentile_99.9": it.p999_us,
        }),
        (rate, None) => json!({
            "n_iterations": rate.messages,
            "BW_peak": style.bandwidth(rate.peak_per_second, row.message_bytes),
            "BW_average": style.bandwidth(rate.per_second, row.message_bytes),
            "MsgRate": rate.per_second / 1e6,
        }),
    };
    results["MsgSize"] = row.message_bytes.into();
    results["lost_percent"] = row.loss.percent.into();
    row.processor_percent.into_iter().for_each(|percent| results["CPU_util"] = percent.into());
    let switch = |is_on: bool| if is_on { "ON" } else { "OFF" };
    let information = json!({
        "test": table::title(&setup.workload).replace(' ', "_"),
        "Device": setup.host.interface,
        "Number_of_qps": setup.workload.queue_pairs * setup.workload.threads,
        "Connection_type": setup.workload.connection,
        "Using_SRQ": switch(setup.tuning.shares_receives),
        "TX_depth": setup.tuning.send_depth,
        "RX_depth": setup.tuning.receive_depth,
        "Mtu": setup.mtu_bytes,
        "Link_type": "Ethernet",
        "Max_inline_data": setup.tuning.inline_bytes,
        "rdma_cm_QPs": switch(setup.workload.managed),
    });
    format!("{:#}\n", json!({ "test_info": information, "results": results }))
}
