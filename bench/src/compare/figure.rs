//! One measured quantity, and how far it must move before the move is more than noise.

use serde::Serialize;

/// A share must double, and gain this many percentage points besides: near zero, any ratio is chance.
const SHARE_FLOOR_PERCENT: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// More is better.
    Rate,
    /// Less is better.
    Cost,
    /// A percentage that should be near zero, such as that of packets lost.
    Share,
    /// Shown and not judged. A latency's tail, for one, differs severalfold between runs of one build.
    Remark,
}

pub struct Figure {
    pub name: String,
    pub unit: String,
    pub kind: Kind,
    pub reading: Reading,
}

pub enum Reading {
    /// `rounds` are the single runs of which `value` is the median, if it is one.
    Measured {
        value: f64,
        rounds: Vec<f64>,
    },
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Worse,
    /// NEW tried to measure it and could not, and OLD did not fail there.
    Failed,
    Better,
    WithinNoise,
    NotJudged,
    OnlyOld,
    OnlyNew,
}

impl Verdict {
    pub fn is_regression(self) -> bool {
        matches!(self, Self::Worse | Self::Failed)
    }
}

impl Figure {
    pub fn value(&self) -> Option<f64> {
        match self.reading {
            Reading::Measured { value, .. } => Some(value),
            Reading::Failed(_) => None,
        }
    }

    pub fn failure(&self) -> Option<&str> {
        match &self.reading {
            Reading::Measured { .. } => None,
            Reading::Failed(reason) => Some(reason),
        }
    }

    pub fn judge_against(&self, old: &Self, tolerance_percent: f64) -> Verdict {
        use Reading::{Failed, Measured};
        let (before, old_rounds, after, new_rounds) = match (&old.reading, &self.reading) {
            (Measured { value: before, rounds: old }, Measured { value: after, rounds: new }) => {
                (*before, old, *after, new)
            }
            (Measured { .. }, Failed(_)) => return Verdict::Failed,
            (Failed(_), Measured { .. }) => return Verdict::Better,
            (Failed(_), Failed(_)) => return Verdict::NotJudged,
        };
        let is_large = match self.kind {
            Kind::Rate | Kind::Cost => (after - before).abs() > before * tolerance_percent / 100.0,
            Kind::Share => before.max(after) > 2.0 * before.min(after) + SHARE_FLOOR_PERCENT,
            Kind::Remark => return Verdict::NotJudged,
        };
        if !is_large || overlap(old_rounds, new_rounds) {
            Verdict::WithinNoise
        } else if (after > before) == (self.kind == Kind::Rate) {
            Verdict::Better
        } else {
            Verdict::Worse
        }
    }
}

/// Whether the ranges of two sets of rounds meet.
fn overlap(one: &[f64], other: &[f64]) -> bool {
    let reaches = |low: &[f64], high: &[f64]| low.iter().any(|low| high.iter().any(|high| low >= high));
    reaches(one, other) && reaches(other, one)
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Better, NotJudged, WithinNoise, Worse};
    use super::*;

    fn judge(kind: Kind, old: &[f64], new: &[f64]) -> Verdict {
        let [old, new] = [old, new].map(|rounds| {
            let reading = Reading::Measured { value: rounds[rounds.len() / 2], rounds: rounds.into() };
            Figure { name: String::new(), unit: String::new(), kind, reading }
        });
        new.judge_against(&old, 20.0)
    }

    #[test]
    fn each_kind_has_its_good_direction() {
        let around = |kind| [7.9, 8.1, 11.9, 12.1].map(|new| judge(kind, &[10.0], &[new]));
        assert_eq!(around(Kind::Rate), [Worse, WithinNoise, WithinNoise, Better]);
        assert_eq!(around(Kind::Cost), [Better, WithinNoise, WithinNoise, Worse]);
        assert_eq!(around(Kind::Remark), [NotJudged; 4]);
    }

    #[test]
    fn a_share_must_double_and_clear_the_floor() {
        let moves = [(0.0, 0.05), (0.0, 0.5), (1.0, 1.9), (1.0, 2.5), (0.5, 0.0)];
        let verdicts = moves.map(|(old, new)| judge(Kind::Share, &[old], &[new]));
        assert_eq!(verdicts, [WithinNoise, Worse, WithinNoise, Worse, Better]);
    }

    #[test]
    fn rounds_that_overlap_are_noise_however_far_apart_their_medians() {
        assert_eq!(judge(Kind::Rate, &[6.0, 10.0, 11.0], &[4.0, 5.0, 7.0]), WithinNoise);
        assert_eq!(judge(Kind::Rate, &[8.0, 10.0, 11.0], &[4.0, 5.0, 7.0]), Worse);
    }
}
