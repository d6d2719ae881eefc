//! The figures in the JSON that a run's program printed.

use serde_json::{Deserializer, Value};

use super::probe::{ARRIVED_GBPS, BY_PERCENTILE, BY_SECOND, BY_SIZE, LOSS_COUNTS, Sample, sample};
use crate::error::{Error, Result};

pub fn parse_ceiling(text: &str) -> Result<Sample> {
    Ok(numbers(&serde_json::from_str(text)?))
}

/// With `--interval`, the document is the last of several lines.
pub fn parse_bench(text: &str) -> Result<Sample> {
    let document: Value = Deserializer::from_str(text).into_iter().last().transpose()?.unwrap_or_default();
    let mut figures = match document["results"].as_array().map_or(&[][..], Vec::as_slice) {
        [only] => {
            let mut figures = numbers(only);
            figures.extend(series(BY_PERCENTILE, &only["distribution"], "percentile", "us"));
            figures.extend(series(BY_SECOND, &document["intervals"], "seconds", "gbps"));
            figures
        }
        _ => series(BY_SIZE, &document["results"], "bytes", "gbps").collect(),
    };
    let counter = |name: &str| document["counters"][name].as_f64();
    if let (Some(again), Some(sent)) = (counter("retransmitted_packets"), counter("sent_packets")) {
        figures.insert("retransmitted_percent".into(), 100.0 * again / sent.max(1.0));
    }
    figures.extend(loss(&document));
    // The rate of a service that does not resend is the sender's.
    if document["connection"] != "RC"
        && let [Some(gbps), Some(lost), Some(sent)] =
            ["gbps", "lost_packets", "packets"].map(|name| figures.get(name))
    {
        figures.insert(ARRIVED_GBPS.into(), gbps * (1.0 - lost / sent));
    }
    Ok(figures)
}

/// From a client's document. Only the packets that go the data's way count, or the ACKs would thin the share out.
pub fn loss(document: &Value) -> Sample {
    let mut counts = numbers(&document["loss"]);
    match document["test"].as_str() {
        Some("read-bw") => counts.extend(numbers(&document["loss"]["inbound"])),
        Some("write-bw" | "send-bw") => counts.extend(numbers(&document["loss"]["outbound"])),
        _ => {}
    }
    counts.retain(|name, _| LOSS_COUNTS.contains(&name.as_str()));
    counts
}

pub fn parse_iperf(text: &str) -> Result<Sample> {
    let document: Value = serde_json::from_str(text)?;
    let rate = document["end"]["sum_received"]["bits_per_second"].as_f64();
    let rate = rate.ok_or_else(|| Error::new(format!("iperf3 gave no rate: {}", document["error"])))?;
    Ok(sample([("gbps", rate / 1e9)]))
}

fn numbers(object: &Value) -> Sample {
    let fields = object.as_object().into_iter().flatten();
    fields.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))).collect()
}

/// The field `y` of each item, named by `prefix` and the item's field `x`.
fn series(prefix: &str, list: &Value, x: &str, y: &str) -> impl Iterator<Item = (String, f64)> {
    let point = move |item: &Value| Some((format!("{prefix}{}", item[x].as_f64()?), item[y].as_f64()?));
    list.as_array().into_iter().flatten().filter_map(point)
}
