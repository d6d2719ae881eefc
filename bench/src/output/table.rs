//! perftest's table, with its headings and the order of its columns, under a head that names the path.

use super::{Path, Row, Setup};
use crate::exchange::Peer;
use crate::measure::Latency;
use crate::plan::Style;
use crate::workload::{Metric, Verb, Workload};

const RULE: &str = "---------------------------------------------------------------------------------------";
const LATENCY_HEADINGS: &str = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
                                t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]";

pub fn head(path: &Path, setup: &Setup, style: Style) -> String {
    let Workload { test, bidirectional, .. } = setup.workload;
    let verb = match test.verb {
        Verb::Write => "RDMA_Write",
        Verb::Read => "RDMA_Read",
        Verb::Send => "Send",
        Verb::Atomic => "Atomic",
    };
    let unit = if style.gigabits { "Gb/sec" } else { "MiB/sec" };
    let (metric, headings) = match test.metric {
        Metric::Latency => ("Latency", LATENCY_HEADINGS.to_owned()),
        Metric::Bandwidth => {
            let [peak, average] = ["peak", "average"].map(|kind| format!("BW {kind}[{unit}]"));
            ("BW", format!(" #bytes     #iterations    {peak:<19} {average:<21} MsgRate[Mpps]"))
        }
    };
    let both_ways = if bidirectional { " Bidirectional" } else { "" };
    let facts: String =
        facts(path, setup).iter().map(|(name, value)| format!(" {name:<16}: {value}\n")).collect();
    format!("{RULE}\n{:20}{verb}{both_ways} {metric} Test\n{facts}{RULE}\n{headings}", "")
}

fn facts(path: &Path, setup: &Setup) -> Vec<(&'static str, String)> {
    let Setup { workload, tuning, addresses: [own, peers], .. } = setup;
    let list = |numbers: &[u32]| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let mut facts = vec![("Link", path.link.escape_debug().to_string())];
    if let Some(mode) = &path.xdp_mode {
        let copying = if path.zero_copy == Some(true) { "zero-copy" } else { "copy" };
        facts.push(("Path", format!("{mode} XDP, {copying} mode, queues {}", list(&path.queues))));
    }
    if path.backend == Some("udp") {
        facts.push(("Path", "UDP sockets".to_owned()));
    }
    facts.extend(path.notes.iter().map(|note| ("", note.clone())));
    let workers = match &path.worker_cpus[..] {
        [] => format!("{}, inline", path.workers),
        cpus => format!("{}, pinned to cores {}", path.workers, list(cpus)),
    };
    let program = if setup.peer == Peer::Xroce { "xroce-bench" } else { "perftest" };
    facts.extend([
        ("Cores", list(&path.cpus)),
        ("Workers", workers),
        ("Addresses", format!("{own} here, {program} at {peers}")),
        ("Mtu", format!("{}[B]", setup.mtu_bytes)),
        ("Connection type", workload.connection.to_string()),
        ("Number of qps", workload.queue_pairs.to_string()),
    ]);
    facts.extend(workload.managed.then(|| ("rdma_cm QPs", "ON".to_owned())));
    if workload.test.metric == Metric::Bandwidth {
        facts.extend([("TX depth", tuning.send_depth.to_string()), ("Post list", tuning.batch.to_string())]);
    }
    facts.push(match workload.test.verb {
        Verb::Read | Verb::Atomic => ("Outstand reads", setup.outstanding_reads.to_string()),
        Verb::Write | Verb::Send => ("Max inline data", format!("{}[B]", tuning.inline_bytes)),
    });
    facts
}

pub fn row(&Row { message_bytes: bytes, findings }: &Row, style: Style) -> String {
    if let Some(Latency { iterations, min_us, max_us, p50_us, mean_us, stdev_us, p99_us, p999_us }) =
        findings.latency
    {
        return format!(
            " {bytes:<7} {iterations:<13} {min_us:<14.2} {max_us:<12.2} {p50_us:<18.2} {mean_us:<14.2} \
             {stdev_us:<15.2} {p99_us:<22.2} {p999_us:.2}"
        );
    }
    let rate = findings.rate.unwrap_or_default();
    let [peak, average] =
        [rate.peak_per_second, rate.per_second].map(|rate| rate * bytes as f64 / style.unit_bytes());
    format!(" {bytes:<10} {:<14} {peak:<19.2} {average:<21.2} {:.6}", rate.messages, rate.per_second / 1e6)
}

pub fn foot(workload: &Workload, rows: &[Row]) -> String {
    let mut lines = vec![RULE.to_owned()];
    for Row { message_bytes, findings } in rows.iter().filter(|row| row.findings.lost_messages > 0) {
        lines.push(format!(" Lost {} messages of {message_bytes} bytes.", findings.lost_messages));
    }
    if workload.verify {
        let messages = rows.iter().map(|row| row.findings.verified_messages).fold(0, u64::saturating_add);
        lines.push(format!(" Verified every byte of {messages} messages."));
    }
    lines.join("\n")
}
