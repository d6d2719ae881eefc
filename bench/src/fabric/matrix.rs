//! A survey as text: a matrix for each figure and the verdict, or CSV.

use std::collections::HashMap;

use xroce_console::plain;

use super::survey::{Pair, Pattern, Survey};
use crate::loss::Loss;
use crate::text::csv_field;

pub fn table(survey: &Survey) -> String {
    let how = survey.pattern.describe();
    let bytes =
        survey.pairs.iter().filter_map(|pair| pair.sizes.last()).map(|size| size.bytes).max().unwrap_or(0);
    let loss = Loss::total(survey.pairs.iter().filter_map(|pair| pair.loss));
    let mut parts = vec![
        format!(
            "{} between {} hosts, {how}. A row sends, a column receives, and ! stands out.",
            survey.test,
            survey.hosts.len()
        ),
        matrix(survey, &format!("Bandwidth of {bytes}-byte messages in Gb/s"), 2, |pair| pair.gbps),
        matrix(survey, "Median latency in us", 1, |pair| Some(pair.latency?.p50_us)),
        matrix(survey, "Packets lost in %", 3, |pair| Some(pair.loss?.percent)),
    ];
    // The events are counted by the requester's device, so they add up only if that served one pair at a time.
    if survey.pattern == Pattern::Pairs
        || survey.pattern == Pattern::Incast && !survey.test.starts_with("read")
    {
        parts.push(format!("Packets lost in all: {loss}."));
    }
    let total = survey.pairs.iter().filter_map(|pair| pair.gbps).sum::<f64>();
    parts.extend(
        survey
            .fairness
            .map(|index| format!("Together {total:.2} Gb/s. Jain's index of fairness is {index:.3}.")),
    );
    let lines: Vec<_> =
        survey.suspects.iter().map(|it| plain(&format!("{} {}.", it.place(), it.reason))).collect();
    parts.push(if lines.is_empty() { "Nothing stands out.".into() } else { lines.join("\n") });
    parts.join("\n\n")
}

fn matrix(survey: &Survey, title: &str, decimals: usize, figure: fn(&Pair) -> Option<f64>) -> String {
    let pairs: HashMap<_, _> = survey.pairs.iter().map(|pair| ([&pair.from, &pair.to], pair)).collect();
    let width = survey.hosts.iter().map(|host| plain(&host.name).chars().count()).max().unwrap_or(0);
    let mut text = format!("{title}\n{:1$}", "", width + 4);
    text.extend((1..=survey.hosts.len()).map(|number| format!("{number:>8} ")));
    for (number, from) in (1..).zip(&survey.hosts) {
        text = format!("{}\n{number:>3} {:width$}", text.trim_end(), plain(&from.name));
        text.extend(survey.hosts.iter().map(|to| {
            let Some(pair) = pairs.get(&[&from.name, &to.name]) else { return format!("{:>8} ", "-") };
            let cell = match figure(pair) {
                _ if from.down.is_some() || to.down.is_some() => "down".into(),
                _ if pair.error.is_some() => "failed".into(),
                Some(figure) => format!("{figure:.decimals$}"),
                None => "not run".into(),
            };
            format!("{cell:>8}{}", if pair.stands_out { '!' } else { ' ' })
        }));
    }
    text.trim_end().into()
}

pub fn csv(survey: &Survey) -> String {
    let line = |pair: &Pair| {
        let number = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.4}"));
        let mut fields = vec![csv_field(&pair.from), csv_field(&pair.to)];
        let (latency, signs) = (pair.latency, pair.loss.map(|loss| loss.signs));
        fields.extend(
            [
                pair.gbps,
                latency.map(|it| it.p50_us),
                latency.map(|it| it.p99_us),
                signs.map(|it| it.percent()),
            ]
            .map(number),
        );
        fields.extend(signs.map_or(Default::default(), |it| {
            [it.naks, it.timeouts, it.rnr_waits, it.cnps].map(|it| it.to_string())
        }));
        fields.extend([pair.stands_out.to_string(), pair.error.as_deref().map_or(String::new(), csv_field)]);
        fields.join(",")
    };
    let head = "from,to,gbps,p50_us,p99_us,lost_percent,naks,timeouts,rnr_waits,cnps,stands_out,error";
    [head.into()].into_iter().chain(survey.pairs.iter().map(line)).collect::<Vec<String>>().join("\n")
}
