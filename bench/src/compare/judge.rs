//! Two saved results side by side. These types are `compare --json`.

use std::collections::HashMap;

use serde::Serialize;

use super::figure::{Figure, Verdict};
use super::saved::{Origin, Saved};
use crate::error::{Result, ensure};

#[derive(Serialize)]
pub struct Comparison {
    pub test: String,
    pub old: Origin,
    pub new: Origin,
    pub tolerance_percent: f64,
    pub regressions: usize,
    pub setup: Vec<Difference>,
    pub figures: Vec<Change>,
}

/// A fact of the set-up. It is `None` in a document that does not record it.
#[derive(Serialize)]
pub struct Difference {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Serialize)]
pub struct Change {
    pub name: String,
    pub unit: String,
    pub old: Option<f64>,
    pub new: Option<f64>,
    pub change_percent: Option<f64>,
    pub verdict: Verdict,
    /// Why NEW, or else OLD, could not measure it.
    pub reason: Option<String>,
}

impl Comparison {
    pub fn new(old: Saved, new: Saved, tolerance_percent: f64) -> Result<Self> {
        let (old_file, new_file) = (&old.origin.file, &new.origin.file);
        ensure!(
            old.test == new.test,
            "{old_file} holds {} and {new_file} holds {}; compare two runs of the same test",
            old.test,
            new.test
        );
        let figures: Vec<_> = pair_up(&old.figures, &new.figures, |figure| &figure.name)
            .map(|(name, old, new)| Change::new(name, old, new, tolerance_percent))
            .collect();
        let regressions = figures.iter().filter(|change| change.verdict.is_regression()).count();
        ensure!(
            regressions > 0 || figures.iter().any(|change| change.old.and(change.new).is_some()),
            "{old_file} and {new_file} have no figure in common; compare runs with the same sizes, rows or hosts"
        );
        let setup = pair_up(&old.setup, &new.setup, |(name, _)| name)
            .filter(|(_, old, new)| old != new)
            .map(|(name, old, new)| {
                let [old, new] = [old, new].map(|fact| fact.map(|(_, value)| value.clone()));
                Difference { name: name.into(), old, new }
            })
            .collect();
        Ok(Self {
            test: new.test,
            old: old.origin,
            new: new.origin,
            tolerance_percent,
            regressions,
            setup,
            figures,
        })
    }

    pub fn check_for_regressions(&self) -> Result<()> {
        let Self { regressions, new, .. } = self;
        let plural = if *regressions == 1 { "" } else { "s" };
        ensure!(*regressions == 0, "{regressions} regression{plural} in {}", new.file);
        Ok(())
    }
}

impl Change {
    fn new(name: &str, old: Option<&Figure>, new: Option<&Figure>, tolerance_percent: f64) -> Self {
        let verdict = match (old, new) {
            (Some(old), Some(new)) => new.judge_against(old, tolerance_percent),
            (None, Some(new)) if new.failure().is_some() => Verdict::Failed,
            (None, _) => Verdict::OnlyNew,
            (_, None) => Verdict::OnlyOld,
        };
        let unit = new.or(old).map(|figure| figure.unit.clone()).unwrap_or_default();
        let reason = new.into_iter().chain(old).find_map(Figure::failure).map(Into::into);
        let [old, new] = [old, new].map(|figure| figure?.value());
        let change_percent =
            old.zip(new).map(|(old, new)| 100.0 * (new / old - 1.0)).filter(|change| change.is_finite());
        Self { name: name.into(), unit, old, new, change_percent, verdict, reason }
    }
}

/// Matches items by name: NEW's in their order, and then those that only OLD has.
fn pair_up<'a, T>(
    old: &'a [T],
    new: &'a [T],
    name: fn(&T) -> &String,
) -> impl Iterator<Item = (&'a String, Option<&'a T>, Option<&'a T>)> {
    let mut unmatched: HashMap<_, _> = old.iter().map(|item| (name(item), item)).collect();
    let matched: Vec<_> =
        new.iter().map(|item| (name(item), unmatched.remove(name(item)), Some(item))).collect();
    let left = old.iter().filter(move |item| unmatched.contains_key(name(item)));
    matched.into_iter().chain(left.map(move |item| (name(item), Some(item), None)))
}
