//! A comparison, for a terminal.

use xroce_console::plain;

use super::figure::Verdict;
use super::judge::{Change, Comparison};
use super::saved::Origin;
use crate::readable::quantity;

/// A longer table would bury the changes, so it keeps only those.
const MOST_LINES: usize = 50;

pub fn render(comparison: &Comparison) -> String {
    let Comparison { test, old, new, tolerance_percent, regressions, setup, figures } = comparison;
    let origin = |side: &str, Origin { file, date, complete }: &Origin| {
        let cut_short = if *complete { "" } else { "(cut short)" };
        [side.into(), file.clone(), date.clone().unwrap_or_default(), cut_short.into()]
    };
    let mut parts = vec![format!("{}\n{}", plain(test), columns([origin("OLD", old), origin("NEW", new)]))];

    let differences: Vec<_> =
        setup.iter().filter_map(|it| Some([it.name.clone(), it.old.clone()?, it.new.clone()?])).collect();
    let one_sided = setup.len() - differences.len();
    if !differences.is_empty() {
        parts.push(columns(
            [["The set-up differs", "OLD", "NEW"].map(Into::into)].into_iter().chain(differences),
        ));
    }
    if one_sided > 0 {
        parts
            .push(format!("Facts of the set-up that only one file records: {one_sided}; --json lists them."));
    }

    let has_moved = |change: &Change| change.verdict.is_regression() || change.verdict == Verdict::Better;
    let shown: Vec<_> = figures.iter().filter(|it| figures.len() <= MOST_LINES || has_moved(it)).collect();
    if !shown.is_empty() {
        let head = ["Figure", "OLD", "NEW", "Change", ""].map(Into::into);
        parts.push(columns([head].into_iter().chain(shown.into_iter().map(cells))));
    }

    let count = |verdict| figures.iter().filter(|change| change.verdict == verdict).count();
    let mut summary = format!(
        "{regressions} worse, {} better, {} within noise at a tolerance of {tolerance_percent}%",
        count(Verdict::Better),
        count(Verdict::WithinNoise)
    );
    for verdict in [Verdict::NotJudged, Verdict::OnlyOld, Verdict::OnlyNew] {
        if count(verdict) > 0 {
            summary += &format!(", {} {}", count(verdict), word(verdict));
        }
    }
    parts.push(summary);
    parts.join("\n\n")
}

fn cells(change: &Change) -> [String; 5] {
    let [old, new] =
        [change.old, change.new].map(|value| value.map_or("-".into(), |it| quantity(it, &change.unit)));
    let remark = match (&change.reason, change.verdict) {
        (Some(reason), Verdict::Failed) => format!("FAILED: {reason}"),
        (Some(reason), Verdict::NotJudged) => format!("failed in both: {reason}"),
        (Some(reason), _) => format!("OLD failed: {reason}"),
        (None, verdict) => word(verdict).into(),
    };
    let percent = change.change_percent.map(|percent| format!("{percent:+.1}%")).unwrap_or_default();
    [change.name.clone(), old, new, percent, remark]
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Worse => "WORSE",
        Verdict::Failed => "FAILED",
        Verdict::Better => "better",
        Verdict::WithinNoise => "",
        Verdict::NotJudged => "not judged",
        Verdict::OnlyOld => "only in OLD",
        Verdict::OnlyNew => "only in NEW",
    }
}

fn columns<const N: usize>(lines: impl IntoIterator<Item = [String; N]>) -> String {
    let escape = |line: [String; N]| line.iter().map(|cell| plain(cell)).collect();
    xroce_console::columns(lines.into_iter().map(escape)).trim_end().to_owned()
}
