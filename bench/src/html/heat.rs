//! A heat map: a row for each sender and a column for each receiver. Darker is always worse.

use maud::{Markup, html};

use crate::readable::{number, quantity};

/// With more columns a cell has room only for its colour, and shows its figure when pointed at.
const MOST_WITH_FIGURES: usize = 16;
/// The style sheet has a class for each, from `s0`.
const SHADES: usize = 7;

pub enum Cell {
    NotRun,
    Down,
    Failed,
    Measured { value: f64, stands_out: bool },
}

/// What a map shows.
pub struct Measure {
    pub title: &'static str,
    pub unit: &'static str,
    pub shading: Shading,
}

/// Shades go by fixed steps and not by the range of the figures, so that an even fabric looks even.
#[derive(Clone, Copy)]
pub enum Shading {
    /// By the share of the highest figure.
    Rate,
    /// By the multiple of the lowest.
    Delay,
    Percent,
}

impl Shading {
    /// The values beyond which each darker shade begins.
    fn bounds(self, values: impl Iterator<Item = f64>) -> Option<[f64; SHADES - 1]> {
        Some(match self {
            Self::Rate => {
                values.reduce(f64::max).map(|best| [0.9, 0.8, 0.65, 0.5, 0.3, 0.1].map(|it| it * best))?
            }
            Self::Delay => {
                values.reduce(f64::min).map(|best| [1.5, 2.0, 3.0, 5.0, 10.0, 100.0].map(|it| it * best))?
            }
            Self::Percent => values.last().map(|_| [0.0, 0.001, 0.01, 0.1, 1.0, 10.0])?,
        })
    }

    fn is_beyond(self, value: f64, bound: f64) -> bool {
        if matches!(self, Self::Rate) { value < bound } else { value > bound }
    }
}

/// A map with no figure at all is left out.
pub fn map(
    measure: &Measure,
    [senders, receivers]: [&[&str]; 2],
    cell: impl Fn(&str, &str) -> Cell,
) -> Option<Markup> {
    let &Measure { title, unit, shading } = measure;
    let rows: Vec<Vec<_>> =
        senders.iter().map(|from| receivers.iter().map(|to| cell(from, to)).collect()).collect();
    let bounds = shading.bounds(rows.iter().flatten().filter_map(|cell| match cell {
        Cell::Measured { value, .. } => Some(*value),
        _ => None,
    }))?;
    let has_figures = receivers.len() <= MOST_WITH_FIGURES;
    let draw = |from: &str, to: &str, cell: &Cell| {
        let (class, short, long) = match *cell {
            Cell::NotRun => return html! { td {} },
            Cell::Down => ("gone".into(), "down".into(), "a host is down".into()),
            Cell::Failed => ("gone out".into(), "failed".into(), "failed".into()),
            Cell::Measured { value, stands_out } => {
                let shade = bounds.iter().filter(|&&bound| shading.is_beyond(value, bound)).count();
                // A pair is marked only on the maps that show what is wrong with it.
                let mark = if stands_out && shade > 0 { " out" } else { "" };
                (format!("s{shade}{mark}"), number(value), quantity(value, unit))
            }
        };
        html! { td class=(class) title={ (from) " → " (to) ": " (long) } { @if has_figures { (short) } } }
    };
    let (within, beyond) = if matches!(shading, Shading::Rate) { ("≥", "<") } else { ("≤", ">") };
    Some(html! {
        figure.map {
            figcaption { h2 { (title) ", " (unit) } p { "From the row's host to the column's." } }
            div.scroll {
                table.heat.dense[!has_figures] {
                    tr { td {} @for host in receivers { th scope="col" { span { (host) } } } }
                    @for (from, row) in senders.iter().zip(&rows) {
                        tr {
                            th scope="row" { span { (from) } }
                            @for (to, cell) in receivers.iter().zip(row) { (draw(from, to, cell)) }
                        }
                    }
                }
            }
            ul.legend {
                li { i.s0 {} (within) " " (trimmed(bounds[0])) }
                @for (index, bound) in bounds.iter().enumerate() {
                    li { i class={ "s" (index + 1) } {} (beyond) " " (trimmed(*bound)) }
                }
                li { i.out {} "stands out" }
                li { i.gone {} "down or failed" }
            }
        }
    })
}

fn trimmed(bound: f64) -> f64 {
    number(bound).parse().unwrap_or(bound)
}
