//! The report as `report.html`.

use maud::{Markup, html};

use super::plots::Plots;
use super::results::{Judged, Report, Runs, Verdict};
use super::wording::COLUMNS;
use crate::html::{self, TableRow};

pub fn render(report: &Report, runs: &Runs) -> String {
    let row = |row: &Judged| TableRow { cells: row.cells(), is_bad: row.fault().is_some() };
    let body = html! {
        (verdict(report))
        (html::plots(&Plots { report, runs }.all()))
        h2 { "Every row" }
        (html::table(COLUMNS, report.rows.iter().map(row)))
        @if let Some(hosts) = report.hosts() {
            h2 { "Hosts" }
            (html::hosts(hosts.into_iter().map(|(role, host)| (role, Some(host)))))
        }
    };
    let summary = format!("{}. {}", report.date, report.summary());
    html::page(&format!("xroce {}", report.place()), &summary, body)
}

fn verdict(report: &Report) -> Markup {
    let count = |verdict| report.rows.iter().filter(|row| row.verdict == verdict).count();
    let (met, missed, failed) = (count(Verdict::Met), count(Verdict::Missed), count(Verdict::Failed));
    let mut headline = match met + missed {
        0 => "No target was judged".into(),
        targets => format!("Targets met: {met} of {targets}"),
    };
    if failed > 0 {
        headline += &format!(". Rows that failed: {failed}");
    }
    let findings: Vec<_> =
        report.rows.iter().filter_map(|row| Some((format!("{}.", row.work), row.fault()?))).collect();
    let skipped = count(Verdict::Skipped);
    let notes = [
        (!report.complete).then(|| "The report had not made all its runs when this was written.".into()),
        (skipped > 0).then(|| format!("Rows skipped: {skipped}. The table says why.")),
    ];
    html::verdict(&headline, &findings, &notes.into_iter().flatten().collect::<Vec<_>>())
}
