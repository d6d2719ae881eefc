//! The figures in each kind of document. Whatever version 0.1.0 did not write is optional here.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::figure::{Figure, Kind, Reading};
use crate::error::{Error, Result, ensure};
use crate::readable::size;
use crate::report;

pub fn is_result(value: &Value) -> bool {
    ["results", "pairs", "rows"].into_iter().any(|list| value[list].is_array())
}

/// What kind of test the document is of, and its figures.
pub fn figures(document: &Value) -> Result<(String, Vec<Figure>)> {
    let mut figures = Figures::default();
    let test = if document["pairs"].is_array() {
        Fabric::deserialize(document)?.list(&mut figures)
    } else if document["rows"].is_array() {
        Report::deserialize(document)?.list(&mut figures)
    } else {
        Test::deserialize(document)?.list(&mut figures)
    };
    let mut names = HashSet::new();
    for figure in &figures.0 {
        ensure!(names.insert(&figure.name), "it has two figures for {}", figure.name);
        ensure!(
            figure.value().is_none_or(|value| value >= 0.0),
            "its figure for {} is negative",
            figure.name
        );
    }
    Ok((test, figures.0))
}

#[derive(Default)]
struct Figures(Vec<Figure>);

impl Figures {
    fn add(&mut self, name: String, unit: &str, kind: Kind, reading: Option<Reading>) {
        self.0.extend(reading.map(|reading| Figure { name, unit: unit.into(), kind, reading }));
    }

    fn add_rate(&mut self, place: &str, reading: Option<Reading>) {
        self.add(format!("{place}: bandwidth"), "Gb/s", Kind::Rate, reading);
    }

    fn add_latency(&mut self, place: &str, median: Kind, Latency { p50_us, p99_us }: Latency) {
        self.add(format!("{place}: latency, p50"), "µs", median, p50_us.map(once));
        self.add(format!("{place}: latency, p99"), "µs", Kind::Remark, p99_us.map(once));
    }

    fn add_loss(&mut self, place: &str, loss: Option<Loss>) {
        self.add(format!("{place}: packets lost"), "%", Kind::Share, loss.map(|loss| once(loss.percent)));
    }
}

fn once(value: f64) -> Reading {
    Reading::Measured { value, rounds: vec![value] }
}

#[derive(Deserialize)]
struct Latency {
    p50_us: Option<f64>,
    p99_us: Option<f64>,
}

#[derive(Deserialize)]
struct Loss {
    percent: f64,
}

#[derive(Deserialize)]
struct Test {
    test: String,
    connection: String,
    queue_pairs: u64,
    bidirectional: bool,
    /// In 0.1.0 only its verified messages tell.
    #[serde(default)]
    verify: bool,
    error: Option<String>,
    results: Vec<Size>,
}

#[derive(Deserialize)]
struct Size {
    bytes: u64,
    gbps: Option<f64>,
    #[serde(flatten)]
    latency: Latency,
    loss: Option<Loss>,
    #[serde(default)]
    verified_messages: u64,
}

impl Test {
    fn list(self, figures: &mut Figures) -> String {
        let Self { test, connection, queue_pairs, bidirectional, verify, error, results } = self;
        let both_ways = if bidirectional { " -b" } else { "" };
        let verified =
            if verify || results.iter().any(|size| size.verified_messages > 0) { " --verify" } else { "" };
        for Size { bytes, gbps, latency, loss, .. } in results {
            let place = format!("-s {}", size(bytes));
            figures.add_rate(&place, gbps.map(once));
            figures.add_latency(&place, Kind::Cost, latency);
            figures.add_loss(&place, loss);
        }
        let failure = error.filter(|error| *error != Error::interrupted().to_string());
        figures.add("the run".into(), "", Kind::Remark, failure.map(Reading::Failed));
        format!("{test} -c {connection} -q {queue_pairs}{both_ways}{verified}")
    }
}

#[derive(Deserialize)]
struct Fabric {
    pattern: String,
    test: String,
    pairs: Vec<Pair>,
}

#[derive(Deserialize)]
struct Pair {
    from: String,
    to: String,
    error: Option<String>,
    sizes: Vec<Size>,
    latency: Option<Latency>,
    loss: Option<Loss>,
}

impl Fabric {
    fn list(self, figures: &mut Figures) -> String {
        for Pair { from, to, error, sizes, latency, loss } in self.pairs {
            let place = format!("{from} -> {to}");
            for Size { bytes, gbps, .. } in sizes {
                figures.add_rate(&format!("{place}, -s {}", size(bytes)), gbps.map(once));
            }
            if let Some(latency) = latency {
                // It is one brief look, from whichever cores the servers were on, and that can move it fivefold.
                figures.add_latency(&place, Kind::Remark, latency);
            }
            figures.add_loss(&place, loss);
            figures.add(place, "", Kind::Remark, error.map(Reading::Failed));
        }
        format!("a fabric's {} ({})", self.test, self.pattern)
    }
}

#[derive(Deserialize)]
struct Report {
    interface: Option<String>,
    rows: Vec<Row>,
    runs: BTreeMap<String, Run>,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    run: String,
    unit: String,
    figure: Option<f64>,
    verdict: String,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct Run {
    samples: Vec<BTreeMap<String, Option<f64>>>,
}

impl Report {
    fn list(self, figures: &mut Figures) -> String {
        for Row { name, run, unit, figure, verdict, reason } in self.rows {
            let key = report::figure_of(&name).unwrap_or_default();
            let samples = self.runs.get(&run).into_iter().flat_map(|run| &run.samples);
            let rounds = samples.filter_map(|sample| *sample.get(key)?).collect();
            // A row keeps its figure when only its baseline could not be measured.
            let measured = figure.map(|value| Reading::Measured { value, rounds });
            let failed = reason.filter(|_| verdict == "failed").map(Reading::Failed);
            figures.add(name, &unit, kind_of(key), measured.or(failed));
        }
        if self.interface.is_some() { "a report between two hosts" } else { "a report on one machine" }.into()
    }
}

/// By the name of a figure among those of a report's run.
fn kind_of(key: &str) -> Kind {
    match key.split('@').next().unwrap_or_default() {
        "gbps" | "mpps" | "after_gbps" => Kind::Rate,
        "p50_us" | "resent_per_lost" => Kind::Cost,
        "lost_percent" | "retransmitted_percent" | "core_percent" => Kind::Share,
        _ => Kind::Remark,
    }
}
