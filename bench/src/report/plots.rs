//! The report's plots. Each draws whichever of its runs were made, and all but the timeline their medians.

use super::probe::{ARRIVED_GBPS, BY_PERCENTILE, BY_SECOND, BY_SIZE, Probe, TcpPath};
use super::results::{Report, Runs};
use super::rows::{
    datagram_latency, latency_test, raw_latency, raw_stream, remote_bulk, sweep_test, unacknowledged_writes,
};
use crate::html::{Curve, Look, Plot, Scale, Stroke};

const LOSSES_PER_MILLION: [u32; 3] = [0, 1000, 10_000];

pub struct Plots<'a> {
    pub report: &'a Report,
    pub runs: &'a Runs,
}

impl Plots<'_> {
    pub fn all(&self) -> [Plot; 4] {
        [self.timeline(), self.bandwidth(), self.latency(), self.loss()]
    }

    /// The name and text of each SVG file that has something to show.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, String)> {
        [("bandwidth.svg", self.bandwidth()), ("latency.svg", self.latency()), ("loss.svg", self.loss())]
            .into_iter()
            .filter_map(|(name, plot)| Some((name, plot.file()?)))
    }

    fn subject(&self, work: &str) -> String {
        format!("{work}, {}", self.report.place())
    }

    /// A test over veth, or between the two hosts.
    fn on_link(&self, test: String) -> Probe {
        if self.report.interface.is_some() { Probe::Remote(test) } else { Probe::Veth(test) }
    }

    fn timeline(&self) -> Plot {
        let mut plot = Plot::timeline(self.subject("64 KiB messages, with the rounds end to end"));
        let remote = ["write", "send", "read"].map(remote_bulk);
        let lossy = LOSSES_PER_MILLION.map(|per_million| Probe::Loss { per_million });
        for probe in remote.into_iter().chain(lossy).chain([Probe::Clean]) {
            let (mut strokes, mut start) = (Vec::new(), 0.0);
            for round in self.runs.series_by_round(&probe, BY_SECOND) {
                let stroke: Stroke = round.into_iter().map(|(second, gbps)| (start + second, gbps)).collect();
                start = stroke.last().map_or(start, |&(end, _)| end);
                strokes.push(stroke);
            }
            plot.curves.push(Curve { name: probe.to_string(), look: Look::Solid, strokes });
        }
        plot
    }

    fn bandwidth(&self) -> Plot {
        let mut plot = Plot::sizes(self.subject("One queue pair"));
        plot.curves.extend(["write", "read"].map(|verb| {
            let strokes = vec![self.runs.series(&self.on_link(sweep_test(verb)), BY_SIZE)];
            Curve { name: format!("xroce {verb}"), look: Look::Solid, strokes }
        }));
        let levels = [
            (raw_stream(4096), "gbps"),
            (unacknowledged_writes(), ARRIVED_GBPS),
            (Probe::Tcp(TcpPath::Offload), "gbps"),
            (Probe::Tcp(TcpPath::NoOffload), "gbps"),
            (Probe::RemoteTcp, "gbps"),
        ];
        let level =
            |(probe, figure): (Probe, _)| Some((probe.to_string(), self.runs.figure(&probe, figure)?));
        plot.levels.extend(levels.into_iter().filter_map(level));
        plot
    }

    fn latency(&self) -> Plot {
        let mut plot = Plot::latency(self.subject("8-byte messages"));
        plot.curves.extend([("send", "half a"), ("write", "half a"), ("read", "a whole")].map(
            |(verb, span)| {
                let strokes = vec![self.runs.series(&self.on_link(latency_test(verb)), BY_PERCENTILE)];
                Curve { name: format!("xroce {verb}, {span} round trip"), look: Look::Solid, strokes }
            },
        ));
        let raw = [(50.0, "p50_us"), (99.0, "p99_us")]
            .into_iter()
            .filter_map(|(percentile, figure)| Some((percentile, self.runs.figure(&raw_latency(), figure)?)));
        let datagrams = self.runs.series(&datagram_latency(), BY_PERCENTILE);
        plot.curves.extend([(raw_latency(), raw.collect()), (datagram_latency(), datagrams)].map(
            |(probe, stroke)| Curve { name: probe.to_string(), look: Look::Baseline, strokes: vec![stroke] },
        ));
        plot
    }

    fn loss(&self) -> Plot {
        let mut plot = Plot::rates(
            "Goodput by loss",
            self.subject("64 KiB writes through a bridge"),
            "Frames lost at random, in each direction",
            Scale::Steps(&["none", "0.1%", "1%"]),
        );
        let point = |(step, per_million)| {
            Some((f64::from(step), self.runs.figure(&Probe::Loss { per_million }, "gbps")?))
        };
        let strokes = vec![(0_u8..).zip(LOSSES_PER_MILLION).filter_map(point).collect()];
        plot.curves.push(Curve { name: "xroce write".into(), look: Look::Solid, strokes });
        plot
    }
}
