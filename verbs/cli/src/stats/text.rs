//! Counters as tables for people.

use std::cmp::Reverse;

use xroce::inspect::{Counts, QueuePairSnapshot, WorkerSnapshot};

use super::report::{Reading, Report};
use crate::tool::{cells, count, or_dash, table};

/// Without `--all`, only this many of the busiest are listed.
const SHOWN_QUEUE_PAIRS: usize = 16;

/// Devices that are in the `earlier` report too get rates.
pub fn render(report: &Report, earlier: &Report, all: bool) -> String {
    let device = |reading: &Reading| {
        let Reading { holder, snapshot, .. } = reading;
        let earlier = earlier.devices.iter().find(|earlier| earlier.holder.running == holder.running);
        let title = format!("{} on {}", holder.process(), holder.interface);
        let (counters, queue_pairs) =
            (counters(reading, earlier, all), queue_pairs(&snapshot.queue_pairs, all));
        format!("{}\n\n{counters}\n{queue_pairs}", title.escape_debug())
    };
    report.devices.iter().map(device).collect()
}

fn counters(reading: &Reading, earlier: Option<&Reading>, all: bool) -> String {
    type Group = fn(&WorkerSnapshot) -> &Counts;
    let workers = if reading.snapshot.workers.len() > 1 { &reading.snapshot.workers[..] } else { &[] };
    let mut head = cells(["COUNTER", "TOTAL"]);
    head.extend(earlier.map(|_| "PER SECOND".to_owned()));
    head.extend((0..workers.len()).map(|worker| format!("WORKER {worker}")));

    let mut rows = vec![head];
    let groups: [(&str, Group); 2] = [("", |it| &it.counters), ("dropped: ", |it| &it.drops)];
    for (prefix, group) in groups {
        for (name, &total) in group(&reading.total).iter().filter(|&(_, &total)| all || total != 0) {
            let mut row = vec![format!("{prefix}{name}"), total.to_string()];
            row.extend(earlier.map(|earlier| {
                let gain = total.saturating_sub(count(group(&earlier.total), name));
                format!("{:.0}", gain as f64 / (reading.taken - earlier.taken).as_secs_f64())
            }));
            row.extend(workers.iter().map(|worker| count(group(worker), name).to_string()));
            rows.push(row);
        }
    }
    if rows.len() == 1 { "Nothing has been sent or received.\n".to_owned() } else { table(rows) }
}

fn queue_pairs(queue_pairs: &[QueuePairSnapshot], all: bool) -> String {
    const COLUMNS: [&str; 4] =
        ["sent_packets", "received_packets", "retransmitted_packets", "dropped_packets"];
    if queue_pairs.is_empty() {
        return String::new();
    }
    let mut shown: Vec<_> = queue_pairs.iter().collect();
    shown.sort_by_key(|it| Reverse(COLUMNS.map(|name| count(&it.counters, name)).into_iter().max()));
    shown.truncate(if all { usize::MAX } else { SHOWN_QUEUE_PAIRS });
    shown.sort_by_key(|it| it.number);

    let number = |number: u32| format!("{number:#08x}");
    let head =
        cells(["QP", "TYPE", "STATE", "WORKER", "PEER", "PEER QP", "SENT", "RECEIVED", "RESENT", "DROPPED"]);
    let rows = shown.iter().map(|it| {
        let (peer, peer_number) = (or_dash(it.peer.as_ref()), or_dash(it.peer_number.map(number)));
        let mut row =
            cells([&number(it.number), &it.service, &it.state, &it.worker.to_string(), &peer, &peer_number]);
        row.extend(COLUMNS.map(|name| count(&it.counters, name).to_string()));
        row
    });
    let rest = match queue_pairs.len() - shown.len() {
        0 => String::new(),
        hidden => format!("and {hidden} more; --all lists them\n"),
    };
    format!("{}{rest}\n", table([head].into_iter().chain(rows)))
}
