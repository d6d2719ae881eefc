//! From the figures of single runs to a row's medians and verdict. These types are `report.json`.

use std::collections::BTreeMap;

use procfs::{CpuInfo, Current};
use serde::Serialize;
use xroce::LossSigns;

use super::probe::{LOSS_COUNTS, LOST_PERCENT, Miss, Outcome, PULLED_SHARE, Probe, RELAYED_PACKETS, Sample};
use super::rows::{Baseline, Row, Target};
use crate::host::{self, Host};
use crate::html::Stroke;
use crate::loss::Loss;

#[derive(Default, Serialize)]
struct History {
    samples: Vec<Sample>,
    /// One miss spoils the run for good: a median of the rounds that happened to work would flatter it.
    miss: Option<Miss>,
}

/// Every run so far, by its description.
#[derive(Default, Serialize)]
pub struct Runs(BTreeMap<String, History>);

impl Runs {
    /// Whether `round`, counted from 1, has yet to make this run.
    pub fn is_due(&self, probe: &Probe, round: u32) -> bool {
        let wanted = if *probe == Probe::Clean { 1 } else { round as usize };
        self.history(probe).is_none_or(|history| history.miss.is_none() && history.samples.len() < wanted)
    }

    pub fn record(&mut self, probe: &Probe, outcome: Outcome) {
        let history = self.0.entry(probe.to_string()).or_default();
        match outcome {
            Ok(sample) => history.samples.push(sample),
            Err(miss) => history.miss = Some(miss),
        }
    }

    /// The median of the rounds, or for the share of packets lost that of them all.
    pub fn figure(&self, probe: &Probe, name: &str) -> Option<f64> {
        if name == LOST_PERCENT {
            return self.lost(probe).map(|lost| lost.percent);
        }
        median(self.samples(probe).iter().filter_map(|sample| sample.get(name).copied()).collect())
    }

    /// The figures whose names are `prefix` and a place, in the order of their places.
    pub fn series_by_round(&self, probe: &Probe, prefix: &str) -> impl Iterator<Item = Stroke> {
        self.samples(probe).iter().map(move |sample| {
            let point =
                |(name, &value): (&String, _)| Some((name.strip_prefix(prefix)?.parse().ok()?, value));
            let mut points: Stroke = sample.iter().filter_map(point).collect();
            points.sort_by(|one, other| one.0.total_cmp(&other.0));
            points
        })
    }

    /// The medians at the places that every round has. A round with fewer round trips has a shorter tail.
    pub fn series(&self, probe: &Probe, prefix: &str) -> Stroke {
        let shortest = self.series_by_round(probe, prefix).min_by_key(Vec::len).unwrap_or_default();
        let point = |(place, _)| Some((place, self.figure(probe, &format!("{prefix}{place}"))?));
        shortest.into_iter().filter_map(point).collect()
    }

    fn lost(&self, probe: &Probe) -> Option<Loss> {
        let total =
            |name| self.samples(probe).iter().filter_map(|sample| sample.get(name)).sum::<f64>() as u64;
        let [lost_packets, packets, naks, timeouts, rnr_waits, cnps] = LOSS_COUNTS.map(total);
        let signs = LossSigns { lost_packets, packets, naks, timeouts, rnr_waits, cnps };
        (packets > 0).then(|| Loss { percent: signs.percent(), signs, is_exact: true, ..Loss::default() })
    }

    pub fn judge(&self, row: &Row) -> Judged {
        let figure = self.figure(&row.probe, row.figure);
        let (baseline_name, baseline) = match &row.baseline {
            Some(Baseline::Measured(probe, figure)) => (Some(probe.to_string()), self.figure(probe, figure)),
            Some(Baseline::LinkGbps(rate)) => (Some("the link".into()), Some(*rate)),
            None => (None, None),
        };
        let ratio = figure.zip(baseline).map(|(figure, baseline)| figure / baseline);
        let judged = if row.baseline.is_some() { ratio } else { figure }.filter(|value| value.is_finite());
        let miss = row.probes().into_iter().rev().find_map(|probe| self.history(probe)?.miss.clone());
        let (verdict, reason) = match (miss, judged) {
            (Some(Miss::Skipped(reason)), _) => (Verdict::Skipped, Some(reason)),
            (Some(Miss::Failed(reason)), _) => (Verdict::Failed, Some(reason)),
            (None, None) => (Verdict::Failed, Some(format!("the runs gave no usable {}", row.figure))),
            (None, Some(value)) => (Verdict::of(value, row.target), None),
        };
        let (name, work, run) = (row.name.clone(), row.work.clone(), row.probe.to_string());
        let (unit, target, path) = (unit(row.figure), row.target, self.path(&row.probe));
        Judged {
            name,
            work,
            run,
            path,
            unit,
            figure,
            baseline_name,
            baseline,
            ratio,
            target,
            verdict,
            reason,
            loss: self.lost(&row.probe),
        }
    }

    fn path(&self, probe: &Probe) -> Option<String> {
        match (self.figure(probe, PULLED_SHARE), self.figure(probe, RELAYED_PACKETS)) {
            (Some(0.0), _) => Some("on the shared ring".into()),
            (Some(share), _) => Some(format!("{:.0}% pulled", 100.0 * share)),
            (None, Some(0.0)) => Some("not through the server".into()),
            (None, Some(_)) => Some("relayed by the server".into()),
            (None, None) => None,
        }
    }

    fn samples(&self, probe: &Probe) -> &[Sample] {
        self.history(probe).filter(|history| history.miss.is_none()).map_or(&[], |history| &history.samples)
    }

    fn history(&self, probe: &Probe) -> Option<&History> {
        self.0.get(&probe.to_string())
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

fn unit(figure: &str) -> &'static str {
    let units = [("gbps", "Gb/s"), ("mpps", "M/s"), ("_us", "µs"), ("percent", "%")];
    units.into_iter().find(|(mark, _)| figure.contains(mark)).map_or("", |(_, unit)| unit)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// The row has no target.
    Measured,
    Skipped,
    Failed,
}

impl Verdict {
    fn of(value: f64, target: Option<Target>) -> Self {
        let met = match target {
            Some(Target::AtLeast(bound)) => value >= bound,
            Some(Target::AtMost(bound)) => value <= bound,
            Some(Target::Under(bound)) => value < bound,
            None => return Self::Measured,
        };
        if met { Self::Met } else { Self::Missed }
    }
}

#[derive(Serialize)]
pub struct Judged {
    pub name: String,
    pub work: String,
    pub run: String,
    /// What the devices' counters say of traffic within one host, or through a server.
    pub path: Option<String>,
    pub unit: &'static str,
    pub figure: Option<f64>,
    pub baseline_name: Option<String>,
    pub baseline: Option<f64>,
    pub ratio: Option<f64>,
    pub target: Option<Target>,
    pub verdict: Verdict,
    pub reason: Option<String>,
    /// Of all rounds together. `None` where the run does not count it.
    pub loss: Option<Loss>,
}

#[derive(Serialize)]
pub struct Report {
    pub date: String,
    pub version: &'static str,
    pub debug_build: bool,
    pub kernel: String,
    pub processor: String,
    pub cores: usize,
    /// `None` when both ends are on this machine.
    pub interface: Option<String>,
    pub host: Host,
    pub peer: Option<Host>,
    /// Requests go from the client to the server.
    pub is_server: bool,
    /// Whether every round has been made.
    pub complete: bool,
    pub rounds: u32,
    pub seconds: f64,
    pub rows: Vec<Judged>,
}

impl Report {
    pub fn new(interface: Option<&str>, rounds: u32, seconds: f64) -> Self {
        let processors = CpuInfo::current().ok();
        let model = processors.as_ref().and_then(|it| it.model_name(0));
        let host = Host::this(interface);
        Self {
            date: host::date(),
            version: env!("CARGO_PKG_VERSION"),
            debug_build: cfg!(debug_assertions),
            kernel: host.kernel.clone(),
            processor: model.unwrap_or(std::env::consts::ARCH).into(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            interface: interface.map(Into::into),
            host,
            peer: None,
            is_server: false,
            complete: false,
            rounds,
            seconds,
            rows: Vec::new(),
        }
    }

    /// The client and the server, once two hosts have met.
    pub fn hosts(&self) -> Option<[(&'static str, &Host); 2]> {
        let (host, peer) = (&self.host, self.peer.as_ref()?);
        let (client, server) = if self.is_server { (peer, host) } else { (host, peer) };
        Some([("client", client), ("server", server)])
    }

    /// Replaces the row of an earlier round, or adds the next.
    pub fn set(&mut self, index: usize, row: Judged) {
        match self.rows.get_mut(index) {
            Some(earlier) => *earlier = row,
            None => self.rows.push(row),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::plots::Plots;
    use crate::report::probe::sample;
    use crate::report::rows::row;
    use crate::report::{markdown, page};

    const LOSSY: Probe = Probe::Loss { per_million: 1000 };
    const LOSSLESS: Probe = Probe::Loss { per_million: 0 };

    fn runs(lossy: &[f64], lossless: &[f64]) -> Runs {
        let mut runs = Runs::default();
        for (probe, rates) in [(LOSSY, lossy), (LOSSLESS, lossless)] {
            rates.iter().for_each(|&gbps| runs.record(&probe, Ok(sample([("gbps", gbps)]))));
        }
        runs
    }

    fn judge(runs: &Runs) -> Judged {
        runs.judge(&row("loss", "Lossy", LOSSY, "gbps").against(LOSSLESS).target(Target::AtLeast(0.9)))
    }

    #[test]
    fn a_median_ignores_order_and_outliers() {
        let medians = [vec![], vec![4.0], vec![900.0, 1.0, 2.0], vec![4.0, 1.0, 900.0, 2.0]].map(median);
        assert_eq!(medians, [None, Some(4.0), Some(2.0), Some(3.0)]);
    }

    #[test]
    fn each_kind_of_target_has_its_side_of_the_bound() {
        use Verdict::{Met, Missed};
        let around = |target| [0.9, 1.0, 1.1].map(|value| Verdict::of(value, Some(target)));
        assert_eq!(around(Target::AtLeast(1.0)), [Missed, Met, Met]);
        assert_eq!(around(Target::AtMost(1.0)), [Met, Met, Missed]);
        assert_eq!(around(Target::Under(1.0)), [Met, Missed, Missed]);
    }

    #[test]
    fn a_row_shows_the_ratio_of_its_medians() {
        let cells = markdown::cells(&judge(&runs(&[8.0, 1.0, 9.0], &[10.0, 30.0, 9.0])));
        assert_eq!(
            cells,
            ["Lossy", "8.00 Gb/s", "10.0 Gb/s (bridge with 0% loss)", "0.800", "≥ 0.9", "**missed**", ""]
        );
    }

    #[test]
    fn a_baseline_of_zero_meets_no_target() {
        assert_eq!(judge(&runs(&[8.0], &[0.0])).verdict, Verdict::Failed);
    }

    #[test]
    fn one_failed_round_fails_the_row_and_its_reason_stays_text() {
        let mut runs = runs(&[10.0], &[10.0]);
        assert!(!runs.is_due(&LOSSY, 1) && runs.is_due(&LOSSY, 2));
        runs.record(&LOSSY, Err(Miss::Failed("a|b\n<c>".into())));
        assert!(!runs.is_due(&LOSSY, 3));
        let cells = markdown::cells(&judge(&runs));
        assert_eq!([&cells[1], &cells[5]], ["", r"**failed**: a\|b \<c\>"]);
    }

    #[test]
    fn only_plots_with_figures_are_drawn() {
        let drawn: Vec<_> =
            Plots { report: &Report::new(None, 1, 1.0), runs: &runs(&[8.0], &[10.0]) }.files().collect();
        let [("loss.svg", svg)] = &drawn[..] else { panic!("{drawn:?}") };
        assert!(svg.contains("Goodput by loss") && svg.contains("M0 0 500 200h0"), "{svg}");
    }

    #[test]
    fn a_loss_in_one_round_of_three_shows() {
        let mut runs = Runs::default();
        for lost in [0.0, 30.0, 0.0] {
            runs.record(
                &LOSSY,
                Ok(sample([("lost_packets", lost), ("packets", 1000.0), ("naks", lost / 2.0)])),
            );
        }
        let cells = runs.judge(&row("loss", "Lost", LOSSY, LOST_PERCENT)).cells();
        assert_eq!([&cells[1], &cells[6]], ["1.00 %", "1.00 % (15 NAKs, 0 timeouts, 0 RNR waits, 0 CNPs)"]);
    }

    #[test]
    fn what_the_other_host_says_stays_text() {
        let (mut report, mut runs) = (Report::new(None, 1, 1.0), runs(&[8.0], &[10.0]));
        report.peer = Some(Host { name: "<img src=x>|\n".into(), ..report.host.clone() });
        runs.record(&LOSSY, Err(Miss::Failed("<img src=y>".into())));
        report.set(0, judge(&runs));
        let page = page::render(&report, &runs);
        assert!(
            !page.contains("<img") && page.contains("&lt;img src=x") && page.contains("&lt;img src=y"),
            "{page}"
        );
        assert!(markdown::render(&report).contains(r"| server | \<img src=x\>\|  |"));
    }
}
