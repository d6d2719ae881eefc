//! The report in plain words, which `markdown` and `page` each dress in their own way.

use super::results::{Judged, Report, Verdict};
use super::rows::Target;
use crate::loss::Loss;
use crate::readable::{number, quantity};

pub const COLUMNS: [&str; 7] = ["Work", "Figure", "Baseline", "Ratio", "Target", "Result", "Packets lost"];

impl Report {
    pub fn place(&self) -> String {
        match self.hosts() {
            Some([(_, client), (_, server)]) => format!("from {} to {}", client.name, server.name),
            None => format!("on {}", self.host.name),
        }
    }

    pub fn summary(&self) -> String {
        let Self { version, kernel, processor, cores, rounds, seconds, .. } = self;
        let build = if self.debug_build { " (a debug build)" } else { "" };
        let place = self
            .interface
            .as_ref()
            .map_or("on one machine".into(), |name| format!("between two hosts on {name}"));
        format!(
            "xroce {version}{build}, {place}: {processor}, {cores} cores, Linux {kernel}. \
             Medians of alternating runs, {rounds} × {seconds} s."
        )
    }
}

impl Judged {
    /// One for each of [`COLUMNS`].
    pub fn cells(&self) -> [String; 7] {
        let baseline = self.baseline.zip(self.baseline_name.as_ref());
        let reason = self.reason.as_deref().unwrap_or_default();
        [
            Some(self.path.as_ref().map_or(self.work.clone(), |path| format!("{} ({path})", self.work))),
            self.figure.map(|figure| quantity(figure, self.unit)),
            baseline.map(|(value, name)| format!("{} ({name})", quantity(value, self.unit))),
            self.ratio.map(number),
            self.target.map(|target| self.bound(target)),
            match self.verdict {
                Verdict::Met => Some("met".into()),
                Verdict::Missed => Some("missed".into()),
                Verdict::Measured => None,
                Verdict::Skipped => Some(format!("skipped: {reason}")),
                Verdict::Failed => Some(format!("failed: {reason}")),
            },
            self.loss.map(|loss| self.lost(loss)),
        ]
        .map(Option::unwrap_or_default)
    }

    /// Why the row is a bad one, if it is.
    pub fn fault(&self) -> Option<String> {
        let [_, figure, baseline, ratio, target, ..] = self.cells();
        match self.verdict {
            Verdict::Failed => Some(format!("Failed: {}", self.reason.as_deref()?)),
            Verdict::Missed if baseline.is_empty() => {
                Some(format!("Missed: {figure}, and the target is {target}"))
            }
            Verdict::Missed => {
                Some(format!("Missed: {figure} is {ratio} times {baseline}, and the target is {target}"))
            }
            Verdict::Met | Verdict::Measured | Verdict::Skipped => None,
        }
    }

    /// Four zeros are spelled out only in a row that is itself about a share of the packets.
    fn lost(&self, Loss { percent, signs, .. }: Loss) -> String {
        let is_quiet = [signs.naks, signs.timeouts, signs.rnr_waits, signs.cnps] == [0; 4];
        let share = quantity(percent, "%");
        if is_quiet && self.unit != "%" { share } else { format!("{share} ({signs})") }
    }

    fn bound(&self, target: Target) -> String {
        let unit = if self.baseline_name.is_some() { "" } else { self.unit };
        let bound = match target {
            Target::AtLeast(bound) => format!("≥ {bound} {unit}"),
            Target::AtMost(bound) => format!("≤ {bound} {unit}"),
            Target::Under(bound) => format!("under {bound} {unit}"),
        };
        bound.trim_end().into()
    }
}
