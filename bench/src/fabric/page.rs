//! A fabric's page, from two hosts to thousands of pairs.

use std::collections::HashMap;

use maud::{Markup, html};

use super::survey::{EVERY_HOST, Pair, Survey};
use crate::html::heat::{self, Cell, Measure, Shading};
use crate::html::{self, COLOURS, Curve, Look, Plot, Stroke, TableRow, hosts, page, plots, table};
use crate::readable::{number, quantity, size};

/// A longer table starts folded.
const MOST_OPEN_ROWS: usize = 30;

type Reader<T> = fn(&Pair) -> T;

const MAPS: [(Measure, Reader<Option<f64>>); 3] = [
    (Measure { title: "Bandwidth", unit: "Gb/s", shading: Shading::Rate }, |pair| pair.gbps),
    (Measure { title: "Packets lost", unit: "%", shading: Shading::Percent }, |pair| {
        Some(pair.loss?.percent)
    }),
    (Measure { title: "Median latency", unit: "µs", shading: Shading::Delay }, |pair| {
        Some(pair.latency?.p50_us)
    }),
];

pub fn render(survey: &Survey) -> String {
    let Survey { date, version, pattern, test, .. } = survey;
    let pairs = worst_first(survey);
    let body = html! {
        (verdict(survey))
        div.maps { @for map in maps(survey) { (map) } }
        (plots(&curves(survey, &pairs)))
        details open[pairs.len() <= MOST_OPEN_ROWS] { summary { "Every pair, the worst first" } (pair_table(&pairs)) }
        details open[survey.hosts.len() <= MOST_OPEN_ROWS] {
            summary { "Hosts" }
            (hosts(survey.hosts.iter().map(|host| (host.name.as_str(), host.facts.as_ref()))))
        }
    };
    let summary = format!("{date}. xroce {version}, {test}, {}.", pattern.describe());
    page(&format!("xroce on a fabric of {} hosts", survey.hosts.len()), &summary, body)
}

fn name(pair: &Pair) -> String {
    format!("{} → {}", pair.from, pair.to)
}

fn verdict(survey: &Survey) -> Markup {
    let findings: Vec<_> = survey.suspects.iter().map(|it| (it.place(), it.reason.clone())).collect();
    let headline = match findings.len() {
        0 if !survey.complete => "Nothing stands out in what had run".into(),
        0 => "Nothing stands out".into(),
        1 => "1 suspect".into(),
        count => format!("{count} suspects"),
    };
    let rates: Vec<_> = survey.pairs.iter().filter_map(|pair| pair.gbps).collect();
    let extreme = |pick| rates.iter().copied().reduce(pick).map(number);
    let range = extreme(f64::min as fn(_, _) -> _).zip(extreme(f64::max));
    let range = range.map(|(least, most)| format!(", at {least} to {most} Gb/s")).unwrap_or_default();
    let mut notes = vec![format!("Pairs measured: {} of {}{range}.", rates.len(), survey.pairs.len())];
    notes.extend(
        survey
            .fairness
            .map(|index| format!("Fairness, as Jain's index: {index:.3}, where 1 is equal shares.")),
    );
    notes.extend((!survey.complete).then(|| "The survey was interrupted.".into()));
    html::verdict(&headline, &findings, &notes)
}

fn maps(survey: &Survey) -> impl Iterator<Item = Markup> {
    let pairs: HashMap<_, _> = survey.pairs.iter().map(|pair| ((&*pair.from, &*pair.to), pair)).collect();
    let is_down = |name: &str| survey.hosts.iter().any(|host| host.name == name && host.down.is_some());
    // An incast has one column, and no row for its target.
    let side = |end: fn(&Pair) -> &String| -> Vec<_> {
        let names = survey.hosts.iter().map(|host| host.name.as_str());
        names.filter(|name| survey.pairs.iter().any(|pair| end(pair) == name)).collect()
    };
    let (senders, receivers) = (side(|pair| &pair.from), side(|pair| &pair.to));
    MAPS.into_iter().filter_map(move |(measure, read)| {
        heat::map(&measure, [&senders, &receivers], |from, to| {
            let Some(&pair) = pairs.get(&(from, to)) else { return Cell::NotRun };
            match read(pair) {
                Some(value) => Cell::Measured { value, stands_out: pair.stands_out },
                None if is_down(from) || is_down(to) => Cell::Down,
                None if pair.error.is_some() => Cell::Failed,
                None => Cell::NotRun,
            }
        })
    })
}

/// First the slowest pair of each suspect, so that one bad host cannot take every name in a legend.
fn worst_first(survey: &Survey) -> Vec<&Pair> {
    let mut pairs: Vec<_> = survey.pairs.iter().collect();
    let rate = |pair: &Pair| pair.gbps.unwrap_or(f64::INFINITY);
    pairs.sort_by(|one, other| other.stands_out.cmp(&one.stands_out).then(rate(one).total_cmp(&rate(other))));
    let covers = |suspect: &str, host: &str| suspect == EVERY_HOST || suspect == host;
    for suspect in survey.suspects.iter().rev() {
        let is_its = |pair: &&Pair| {
            pair.gbps.is_some() && covers(&suspect.from, &pair.from) && covers(&suspect.to, &pair.to)
        };
        if let Some(index) = pairs.iter().position(is_its) {
            pairs[..=index].rotate_right(1);
        }
    }
    pairs
}

fn curves(survey: &Survey, pairs: &[&Pair]) -> [Plot; 3] {
    let test = &survey.test;
    let largest = pairs.iter().filter_map(|pair| pair.sizes.last()).map(|size| size.bytes).max().unwrap_or(0);
    let readers: [(Plot, Reader<Stroke>); 3] = [
        (Plot::timeline(format!("{test} -s {}, from the common start", size(largest as u64))), |pair| {
            let largest = pair.sizes.last().map(|size| size.bytes);
            let moments = pair.intervals.iter().filter(|moment| Some(moment.bytes) == largest);
            moments.map(|moment| (pair.started + moment.seconds, moment.gbps)).collect()
        }),
        (Plot::sizes(test.clone()), |pair| {
            pair.sizes.iter().map(|size| (size.bytes as f64, size.gbps)).collect()
        }),
        (Plot::latency("Half a round trip of 8-byte sends, with each pair alone".into()), |pair| {
            let points = pair.latency.iter().flat_map(|latency| latency.distribution.points());
            points.map(|point| (point.percentile, point.us.into())).collect()
        }),
    ];
    let measured: Vec<_> =
        pairs.iter().copied().filter(|pair| pair.gbps.is_some() || pair.latency.is_some()).collect();
    let standing_out = measured.iter().filter(|pair| pair.stands_out).count();
    // Where not every pair can have a colour, an even fabric names only its slowest.
    let named =
        if measured.len() <= COLOURS.len() { measured.len() } else { standing_out.clamp(1, COLOURS.len()) };
    let (named, rest) = measured.split_at(named);
    readers.map(|(mut plot, read)| {
        let curve = |pair: &&Pair| Curve { name: name(pair), look: Look::Solid, strokes: vec![read(pair)] };
        plot.curves.extend(named.iter().map(curve));
        for (stands_out, name, colour) in
            [(true, "Others that stand out", "#555"), (false, "Other pairs", "#bbb")]
        {
            let strokes: Vec<_> =
                rest.iter().filter(|pair| pair.stands_out == stands_out).map(|pair| read(pair)).collect();
            plot.curves.push(Curve {
                name: format!("{name} ({})", strokes.len()),
                look: Look::Crowd(colour),
                strokes,
            });
        }
        plot
    })
}

fn pair_table(pairs: &[&Pair]) -> Markup {
    let rows = pairs.iter().map(|pair| {
        let (latency, loss) = (pair.latency, pair.loss.map(|loss| loss.signs));
        let cells = [
            Some(name(pair)),
            pair.gbps.map(|gbps| quantity(gbps, "Gb/s")),
            latency.map(|it| quantity(it.p50_us, "µs")),
            latency.map(|it| quantity(it.p99_us, "µs")),
            loss.map(|it| quantity(it.percent(), "%")),
            loss.map(|it| it.naks.to_string()),
            loss.map(|it| it.timeouts.to_string()),
            loss.map(|it| it.rnr_waits.to_string()),
            loss.map(|it| it.cnps.to_string()),
            pair.error.clone(),
        ];
        TableRow {
            cells: cells.map(Option::unwrap_or_default),
            is_bad: pair.stands_out || pair.error.is_some(),
        }
    });
    table(["Pair", "Bandwidth", "p50", "p99", "Lost", "NAKs", "Timeouts", "RNR waits", "CNPs", "Error"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::survey::{Member, Pattern, Size, Suspect};
    use crate::host::Host;

    /// All that goes to the first host is slow, and the link from it to the second a little less so.
    fn survey(names: &[String]) -> Survey {
        let member = |name: &String| {
            let facts = Host { name: name.clone(), driver: Some(name.clone()), ..Host::default() };
            Member { name: name.clone(), down: None, facts: Some(facts) }
        };
        let pair = |(from, to): (usize, usize)| {
            let gbps = if to == 0 {
                2.0
            } else if (from, to) == (0, 1) {
                5.0
            } else {
                10.0
            };
            let (from, to, sizes) =
                (names[from].clone(), names[to].clone(), vec![Size { bytes: 4096, gbps }]);
            Pair { from, to, gbps: Some(gbps), sizes, stands_out: gbps < 10.0, ..Pair::default() }
        };
        let routes = (0..names.len()).flat_map(|from| (0..names.len()).map(move |to| (from, to)));
        let suspect = |from: &str, to: &str| Suspect { from: from.into(), to: to.into(), reason: to.into() };
        Survey {
            date: String::new(),
            version: "",
            pattern: Pattern::Pairs,
            test: "write-bw".into(),
            complete: true,
            hosts: names.iter().map(member).collect(),
            pairs: routes.filter(|(from, to)| from != to).map(pair).collect(),
            fairness: None,
            suspects: vec![suspect(EVERY_HOST, &names[0]), suspect(&names[0], &names[1])],
        }
    }

    #[test]
    fn a_hosts_name_stays_text_in_elements_and_attributes() {
        let mut survey = survey(&["\"><script>".into(), "</title><img src=x>\u{1b}".into()]);
        survey.pairs[0].error = Some("<iframe>".into());
        let page = render(&survey);
        assert!(
            ["<script", "<img", "<iframe", "\u{1b}"].iter().all(|markup| !page.contains(markup)),
            "{page}"
        );
        assert!(page.contains(r#"title="&quot;&gt;&lt;script&gt; → &lt;/title&gt;"#), "{page}");
    }

    #[test]
    fn a_large_fabric_has_every_cell_and_a_named_curve_for_each_suspect() {
        let page = render(&survey(&(0..64).map(|number| format!("n{number}")).collect::<Vec<_>>()));
        assert_eq!(page.matches(" Gb/s\"></td>").count(), 64 * 63);
        assert_eq!(page.matches(" out\" title=").count(), 64);
        for legend in ["n1 → n0", "n0 → n1", "Others that stand out (58)", "Other pairs (3968)"] {
            assert!(page.contains(&format!("<span>{legend}</span>")), "{legend}");
        }
    }
}
