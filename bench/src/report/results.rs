//! From the figures of single runs to a row's medians and verdict. These types are `report.json`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::probe::{Miss, Outcome, PULLED_SHARE, Probe, RELAYED_PACKETS, Sample};
use super::rows::{Baseline, Row, Target};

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

    pub fn median(&self, probe: &Probe, figure: &str) -> Option<f64> {
        let history = self.history(probe).filter(|history| history.miss.is_none())?;
        median(history.samples.iter().filter_map(|sample| sample.get(figure).copied()).collect())
    }

    pub fn judge(&self, row: &Row) -> Judged {
        let figure = self.median(&row.probe, row.figure);
        let (baseline_name, baseline) = match &row.baseline {
            Some(Baseline::Measured(probe, figure)) => (Some(probe.to_string()), self.median(probe, figure)),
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
        }
    }

    fn path(&self, probe: &Probe) -> Option<String> {
        match (self.median(probe, PULLED_SHARE), self.median(probe, RELAYED_PACKETS)) {
            (Some(0.0), _) => Some("on the shared ring".into()),
            (Some(share), _) => Some(format!("{:.0}% pulled", 100.0 * share)),
            (None, Some(0.0)) => Some("not through the server".into()),
            (None, Some(_)) => Some("relayed by the server".into()),
            (None, None) => None,
        }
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
}

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub debug_build: bool,
    pub kernel: String,
    pub processor: String,
    pub cores: usize,
    /// `None` when both ends are on this machine.
    pub interface: Option<String>,
    pub rounds: u32,
    pub seconds: f64,
    pub rows: Vec<Judged>,
}

impl Report {
    pub fn new(interface: Option<&str>, rounds: u32, seconds: f64) -> Self {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let system = rustix::system::uname();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            debug_build: cfg!(debug_assertions),
            kernel: system.release().to_string_lossy().into(),
            processor: model.map_or(std::env::consts::ARCH, |(_, name)| name).into(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            interface: interface.map(Into::into),
            rounds,
            seconds,
            rows: Vec::new(),
        }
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
    use crate::report::probe::sample;
    use crate::report::rows::row;
    use crate::report::{markdown, plots};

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
            ["Lossy", "8.00 Gb/s", "10.0 Gb/s (bridge with 0% loss)", "0.800", "≥ 0.9", "**missed**"]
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
        let drawn = plots::render(&runs(&[8.0], &[10.0])).unwrap();
        let [("loss.svg", svg)] = &drawn[..] else { panic!("{drawn:?}") };
        assert!(svg.contains("Goodput by loss") && svg.contains("0.1%"), "{svg}");
        assert_eq!(svg.matches("<circle").count(), 2);
    }
}
