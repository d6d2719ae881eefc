//! Counters in Prometheus's text format. A device's totals are left to `sum without (worker)`.

use std::collections::BTreeMap;
use std::fmt::Display;

use xroce::LossSigns;

use super::report::{Reading, Report};
use crate::tool::count;

/// The format wants all samples of a metric together, behind its description.
#[derive(Default)]
struct Metrics(BTreeMap<String, String>);

impl Metrics {
    fn add(&mut self, name: &str, help: &str, labels: &str, value: u64) {
        self.sample(format!("xroce_{name}_total"), "counter", help, labels, value);
    }

    fn set(&mut self, name: &str, help: &str, labels: &str, value: impl Display) {
        self.sample(format!("xroce_{name}"), "gauge", help, labels, value);
    }

    fn sample(&mut self, name: String, kind: &str, help: &str, labels: &str, value: impl Display) {
        let describe = |name: &String| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        let sample = match labels {
            "" => format!("{name} {value}\n"),
            _ => format!("{name}{{{labels}}} {value}\n"),
        };
        self.0.entry(name).or_insert_with_key(describe).push_str(&sample);
    }

    /// What holds for a device as a whole.
    fn add_health(&mut self, Reading { total, snapshot, .. }: &Reading, labels: &str) {
        let signs = LossSigns::new(|name| count(&total.counters, name));
        self.add(
            "lost_packets",
            "Gaps in the packets that a device sent and received.",
            labels,
            signs.lost_packets,
        );
        let help = "The share of a device's packets that was lost since it opened.";
        self.set("packet_loss_ratio", help, labels, signs.percent() / 100.0);
        let port = &snapshot.port;
        self.set(
            "port_up",
            "Whether the port is up, has carrier and has an owner.",
            labels,
            u8::from(port.up),
        );
        self.set("port_mtu_bytes", "The largest path MTU that the port carries.", labels, port.mtu_bytes);
        let Some(members) = &snapshot.members else { return };
        self.set("members", "How many members the owner of an interface has.", labels, members.len());
        for member in members {
            let (block, pid, uid) =
                (member.block, member.pid, member.uid.map(|uid| uid.to_string()).unwrap_or_default());
            let labels = format!(r#"{labels},block="{block}",member_pid="{pid}",member_uid="{uid}""#);
            self.set("member_info", "A member of the owner of an interface.", &labels, 1);
        }
    }
}

pub fn render(report: &Report, unreadable_devices: usize) -> String {
    let mut metrics = Metrics::default();
    metrics.set("devices", "Open devices that were read.", "", report.devices.len());
    metrics.set("unreadable_devices", "Open devices that refused or did not answer.", "", unreadable_devices);
    for reading in &report.devices {
        let holder = &reading.holder;
        let (interface, command) =
            (escape(&holder.interface), escape(holder.command.as_deref().unwrap_or_default()));
        let device = format!(
            r#"interface="{interface}",command="{command}",pid="{}",device="{}""#,
            holder.pid, holder.device
        );
        metrics.add_health(reading, &device);
        for (index, worker) in reading.snapshot.workers.iter().enumerate() {
            let labels = format!(r#"{device},worker="{index}""#);
            for (name, &count) in &worker.counters {
                metrics.add(name, &format!("A worker's {}.", name.replace('_', " ")), &labels, count);
            }
            for (reason, &count) in &worker.drops {
                let labels = format!(r#"{labels},reason="{reason}""#);
                metrics.add("dropped_frames", "Frames that had no effect, by reason.", &labels, count);
            }
        }
        for queue_pair in &reading.snapshot.queue_pairs {
            let labels = format!(r#"{device},queue_pair="{:#08x}""#, queue_pair.number);
            for (name, &count) in &queue_pair.counters {
                let help = format!("A queue pair's {}.", name.replace('_', " "));
                metrics.add(&format!("queue_pair_{name}"), &help, &labels, count);
            }
        }
    }
    metrics.0.into_values().collect()
}

/// The format has no escape for other control characters, so they are replaced.
fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace(char::is_control, "\u{fffd}")
}
