//! Counters in Prometheus's text format. A device's totals are left to `sum without (worker)`.

use std::collections::BTreeMap;

use super::report::Report;

/// The format wants all samples of a metric together, behind its description.
#[derive(Default)]
struct Metrics(BTreeMap<String, String>);

impl Metrics {
    fn add(&mut self, name: &str, help: &str, labels: &str, value: u64) {
        let name = format!("xroce_{name}_total");
        let describe = |name: &String| format!("# HELP {name} {help}\n# TYPE {name} counter\n");
        let sample = format!("{name}{{{labels}}} {value}\n");
        self.0.entry(name).or_insert_with_key(describe).push_str(&sample);
    }
}

pub fn render(report: &Report) -> String {
    let mut metrics = Metrics::default();
    for reading in &report.devices {
        let holder = &reading.holder;
        let (interface, command) =
            (escape(&holder.interface), escape(holder.command.as_deref().unwrap_or_default()));
        let device = format!(
            r#"interface="{interface}",command="{command}",pid="{}",device="{}""#,
            holder.pid, holder.device
        );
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
