//! The report as a Markdown table.

use super::results::{Judged, Report, Verdict};
use super::rows::Target;

pub fn render(report: &Report) -> String {
    let Report { version, kernel, processor, cores, rounds, seconds, .. } = report;
    let build = if report.debug_build { " (a debug build)" } else { "" };
    let place = report
        .interface
        .as_ref()
        .map_or("on one machine".into(), |name| format!("between two hosts on {name}"));
    let head = escape(&format!(
        "xroce {version}{build}, {place}: {processor}, {cores} cores, Linux {kernel}. \
         Medians of alternating runs, {rounds} × {seconds} s."
    ));
    let rows: String = report.rows.iter().map(|row| format!("| {} |\n", cells(row).join(" | "))).collect();
    format!(
        "{head}\n\n| Work | Figure | Baseline | Ratio | Target | Result |\n|---|--:|---|--:|---|---|\n{rows}"
    )
}

pub fn cells(row: &Judged) -> [String; 6] {
    let with_unit = |value: String| format!("{value} {}", row.unit).trim_end().to_owned();
    let baseline = row.baseline.zip(row.baseline_name.as_ref());
    let target = row.target.map(|target| match target {
        Target::AtLeast(bound) => format!("≥ {bound}"),
        Target::AtMost(bound) => format!("≤ {bound}"),
        Target::Under(bound) => format!("under {bound}"),
    });
    let reason = escape(row.reason.as_deref().unwrap_or_default());
    [
        Some(row.path.as_ref().map_or(row.work.clone(), |path| format!("{} ({path})", row.work))),
        row.figure.map(number).map(with_unit),
        baseline.map(|(value, name)| format!("{} ({name})", with_unit(number(value)))),
        row.ratio.map(number),
        if row.baseline_name.is_some() { target } else { target.map(with_unit) },
        match row.verdict {
            Verdict::Met => Some("met".into()),
            Verdict::Missed => Some("**missed**".into()),
            Verdict::Measured => None,
            Verdict::Skipped => Some(format!("skipped: {reason}")),
            Verdict::Failed => Some(format!("**failed**: {reason}")),
        },
    ]
    .map(Option::unwrap_or_default)
}

/// Three significant digits, or all those before the point.
fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0 } else { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize };
    format!("{value:.decimals$}")
}

/// What other programs printed must stay text, and in its cell.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if r"\`*_[]<>|&~".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    escaped
}
