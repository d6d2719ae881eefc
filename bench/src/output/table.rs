//! perftest's table, with its headings and the order of its columns, under a head that names the path.

use super::record::{Interval, Path, Record, Row, Setup};
use super::style::{Figure, Style};
use crate::exchange::Peer;
use crate::measure::{Latency, Rate};
use crate::workload::{Metric, Verb, Workload};

const RULE: &str = "---------------------------------------------------------------------------------------";
const LATENCY_HEADINGS: &str = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
                                t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]";

pub fn title(workload: &Workload) -> String {
    let verb = match workload.test.verb {
        Verb::Write => "RDMA_Write",
        Verb::Read => "RDMA_Read",
        Verb::Send => "Send",
        Verb::Atomic => "Atomic",
    };
    let both_ways = if workload.bidirectional { " Bidirectional" } else { "" };
    format!(
        "{verb}{both_ways} {} Test",
        if workload.test.metric == Metric::Latency { "Latency" } else { "BW" }
    )
}

pub fn head(path: &Path, setup: &Setup, style: &Style) -> String {
    let headings = match setup.workload.test.metric {
        Metric::Latency => LATENCY_HEADINGS.to_owned(),
        Metric::Bandwidth => {
            let [peak, average] = ["peak", "average"].map(|kind| format!("BW {kind}[{}]", style.unit()));
            format!(" #bytes     #iterations    {peak:<19} {average:<21} MsgRate[Mpps]")
        }
    };
    let processors = if style.shows_processors { "    CPU_Util[%]" } else { "" };
    let facts: String =
        facts(path, setup).iter().map(|(name, value)| format!(" {name:<16}: {value}\n")).collect();
    format!("{RULE}\n{:20}{}\n{facts}{RULE}\n{headings}{processors}", "", title(&setup.workload))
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
    facts.extend(
        (workload.threads > 1).then(|| ("Threads", format!("{}, each with those qps", workload.threads))),
    );
    facts.extend(tuning.shares_receives.then(|| ("Using SRQ", "ON".to_owned())));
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

pub fn row(row: &Row, style: &Style) -> String {
    let bytes = row.message_bytes;
    let rates = |rate: Rate| {
        let [peak, average] =
            [rate.peak_per_second, rate.per_second].map(|rate| style.bandwidth(rate, bytes));
        format!(
            " {bytes:<10} {:<14} {peak:<19.2} {average:<21.2} {:.6}",
            rate.messages,
            rate.per_second / 1e6
        )
    };
    let mut line = match row.findings.latency {
        Some(Latency { iterations, min_us, max_us, p50_us, mean_us, stdev_us, p99_us, p999_us, .. }) => {
            format!(
                " {bytes:<7} {iterations:<13} {min_us:<14.2} {max_us:<12.2} {p50_us:<18.2} {mean_us:<14.2} \
             {stdev_us:<15.2} {p99_us:<22.2} {p999_us:.2}"
            )
        }
        None => rates(row.findings.rate.unwrap_or_default()),
    };
    line.extend(row.processor_percent.map(|percent| format!("         {percent:.2}")));
    if let Some([local, remote]) = row.directions.filter(|_| style.shows_directions) {
        line += &format!("\n{}    local\n{}    remote", rates(local), rates(remote));
    }
    line
}

pub fn interval(Interval { seconds, row: part }: &Interval, style: &Style) -> String {
    format!("{}    at {seconds:.1} s, {:.3}% lost; {}", row(part, style), part.loss.percent, part.loss.signs)
}

/// `--output`.
pub fn only(figure: Figure, row: &Row, style: &Style) -> String {
    let per_second = row.findings.rate.unwrap_or_default().per_second;
    let value = match figure {
        Figure::Bandwidth => style.bandwidth(per_second, row.message_bytes),
        Figure::MessageRate => per_second / 1e6,
        Figure::Latency => row.findings.latency.unwrap_or_default().mean_us,
    };
    format!("{value:.6}")
}

pub fn foot(record: &Record, style: &Style) -> String {
    let (rows, mut lines) = (&record.rows, vec![RULE.to_owned()]);
    lines.extend((!rows.is_empty()).then(|| format!(" Packets lost: {}.", record.loss())));
    for Row { message_bytes, findings, .. } in rows {
        let lost = findings.lost_messages;
        lines.extend((lost > 0).then(|| format!(" Lost {lost} messages of {message_bytes} bytes.")));
        for point in findings
            .latency
            .iter()
            .filter(|_| style.shows_distribution)
            .flat_map(|it| it.distribution.points())
        {
            lines.push(format!(
                " Of {message_bytes} bytes, {:8.4}% took at most {:.2} usec.",
                point.percentile, point.us
            ));
        }
    }
    if record.setup.workload.verify {
        let messages = rows.iter().map(|row| row.findings.verified_messages).fold(0, u64::saturating_add);
        lines.push(format!(" Verified every byte of {messages} messages."));
    }
    lines.join("\n")
}
