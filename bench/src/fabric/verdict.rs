//! Which pairs stand out, and the fewest hosts and links that explain them.

use super::survey::{EVERY_HOST, Member, Pair, Suspect};

/// A pair is slow below this share of the usual bandwidth.
const SLOW_SHARE: f64 = 0.6;
/// It is late with this many times the usual latency, if that is also this much more: a switch adds a microsecond or two.
const LATE_FACTOR: f64 = 3.0;
const LATE_US: f64 = 10.0;
/// A pair that runs alone should lose nothing. This much costs a go-back-N adapter a part of its bandwidth.
const LOSS_PERCENT: f64 = 0.01;
const LOST_PACKETS: u64 = 3;
/// Pairs that run at once lose packets to each other, so one must lose this many times as much as is usual.
const CROWDED_LOSS_FACTOR: f64 = 4.0;
/// A host is to blame for its pairs if this share of them stands out.
const HOST_SHARE: f64 = 0.8;

/// What the user demands of every pair.
#[derive(Clone, Copy, Default)]
pub struct Demands {
    pub gbps: Option<f64>,
    pub p99_us: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Symptom {
    Failed,
    Lossy,
    Slow,
    Late,
    BelowDemand,
    TailBeyondDemand,
}

use Symptom::*;

impl Symptom {
    const ALL: [Self; 6] = [Failed, Lossy, Slow, Late, BelowDemand, TailBeyondDemand];

    /// The figure that shows it.
    fn figure(self, pair: &Pair) -> Option<f64> {
        match self {
            Failed => None,
            Lossy => pair.loss.map(|loss| loss.percent),
            Slow | BelowDemand => pair.gbps,
            Late => pair.latency.map(|latency| latency.p50_us),
            TailBeyondDemand => pair.latency.map(|latency| latency.p99_us),
        }
    }
}

/// What is usual in this fabric.
pub struct Norms {
    gbps: Option<f64>,
    p50_us: Option<f64>,
    loss_percent: f64,
    demands: Demands,
}

impl Norms {
    pub fn of(hosts: &[Member], pairs: &[Pair], is_crowded: bool, demands: Demands) -> Self {
        // Among few hosts a bad one has most of the pairs, so the usual is the best that leaving one out gives. A slow
        // trunk has most of them too, so where each pair ran alone the usual bandwidth is what the best quarter reach.
        let usual = |symptom: Symptom, sign: f64| {
            let share = if symptom == Slow && !is_crowded { 0.75 } else { 0.5 };
            let without = |name: Option<&String>| {
                let others = pairs
                    .iter()
                    .filter(|pair| name.is_none_or(|name| pair.from != *name && pair.to != *name));
                quantile(share, others.filter_map(|pair| Some(sign * symptom.figure(pair)?)))
            };
            let names = hosts.iter().map(|host| Some(&host.name)).chain([None]);
            names.filter_map(without).reduce(f64::max).map(|best| sign * best)
        };
        let crowded =
            usual(Lossy, -1.0).filter(|_| is_crowded).map_or(0.0, |usual| CROWDED_LOSS_FACTOR * usual);
        Self {
            gbps: usual(Slow, 1.0),
            p50_us: usual(Late, -1.0),
            loss_percent: LOSS_PERCENT.max(crowded),
            demands,
        }
    }

    fn has(&self, pair: &Pair, symptom: Symptom) -> bool {
        let Some(figure) = symptom.figure(pair) else { return symptom == Failed && pair.error.is_some() };
        match symptom {
            Failed => false,
            Lossy => {
                figure >= self.loss_percent
                    && pair.loss.is_some_and(|it| it.signs.lost_packets >= LOST_PACKETS)
            }
            Slow => self.gbps.is_some_and(|usual| figure < SLOW_SHARE * usual),
            Late => self.p50_us.is_some_and(|usual| figure > (LATE_FACTOR * usual).max(usual + LATE_US)),
            BelowDemand => self.demands.gbps.is_some_and(|least| figure < least),
            TailBeyondDemand => self.demands.p99_us.is_some_and(|most| figure > most),
        }
    }

    pub fn symptoms(&self, pair: &Pair) -> Vec<Symptom> {
        Symptom::ALL.into_iter().filter(|&symptom| self.has(pair, symptom)).collect()
    }

    /// Explains the pairs that stand out: by hosts that are down, then by whole hosts, by directions, and link by link.
    pub fn suspects(&self, hosts: &[Member], pairs: &[Pair]) -> Vec<Suspect> {
        let suspect = |from: &str, to: &str, reason| Suspect { from: from.into(), to: to.into(), reason };
        let down = |host: &Member| {
            Some(suspect(&host.name, &host.name, format!("is down: {}", host.down.as_ref()?)))
        };
        let mut suspects: Vec<_> = hosts.iter().filter_map(down).collect();
        let is_up = |pair: &&Pair| suspects.iter().all(|down| down.from != pair.from && down.from != pair.to);
        let measured: Vec<_> =
            pairs.iter().filter(is_up).filter(|it| it.gbps.is_some() || it.error.is_some()).collect();
        let having =
            |symptom| measured.iter().copied().filter(move |it| it.stands_out && self.has(it, symptom));
        let mut unexplained = Symptom::ALL.map(|symptom| (symptom, having(symptom).collect::<Vec<_>>()));

        let names = || hosts.iter().map(|host| &*host.name);
        let places = [(EVERY_HOST, EVERY_HOST)].into_iter().chain(names().map(|name| (name, name)));
        let mut blamed = Vec::new();
        for place in places.chain(names().flat_map(|name| [(name, EVERY_HOST), (EVERY_HOST, name)])) {
            let within = |pair: &&Pair| covers(place, pair);
            let all = measured.iter().copied().filter(within).count() as f64;
            let least = if place == (EVERY_HOST, EVERY_HOST) { all } else { HOST_SHARE * all };
            let mut reasons = Vec::new();
            for (symptom, pairs) in &mut unexplained {
                let explained: Vec<_> = pairs.iter().copied().filter(within).collect();
                if explained.len() >= 2 && having(*symptom).filter(within).count() as f64 >= least {
                    reasons.extend(self.reason(*symptom, &explained));
                    pairs.retain(|pair| !within(pair));
                }
            }
            if !reasons.is_empty() {
                suspects.push(suspect(place.0, place.1, reasons.join(", and ")));
                blamed.push(place);
            }
        }
        for &pair in &measured {
            // A bad host's links are often slow or late as well, and that is no news.
            let is_news =
                |symptom| matches!(symptom, Failed | Lossy) || !blamed.iter().any(|&it| covers(it, pair));
            let left = unexplained.iter().filter(|(symptom, pairs)| {
                is_news(*symptom) && pairs.iter().any(|it| std::ptr::eq(*it, pair))
            });
            let reasons: Vec<_> = left.filter_map(|(symptom, _)| self.reason(*symptom, &[pair])).collect();
            suspects
                .extend((!reasons.is_empty()).then(|| suspect(&pair.from, &pair.to, reasons.join(", and "))));
        }
        suspects
    }

    /// A symptom of some pairs, with their median figure.
    fn reason(&self, symptom: Symptom, pairs: &[&Pair]) -> Option<String> {
        let figure = quantile(0.5, pairs.iter().filter_map(|pair| symptom.figure(pair))).unwrap_or_default();
        Some(match symptom {
            Failed => format!("fails: {}", pairs.first()?.error.as_ref()?),
            Lossy => format!("loses {figure:.3}% of its packets"),
            Slow => format!("is slow, at {figure:.2} Gb/s where {:.2} is usual", self.gbps?),
            Late => format!("has a latency of {figure:.1} us where {:.1} is usual", self.p50_us?),
            BelowDemand => format!("carries {figure:.2} Gb/s, below --limit_bw {}", self.demands.gbps?),
            TailBeyondDemand => {
                format!("has a 99th percentile of {figure:.1} us, above --max-p99 {}us", self.demands.p99_us?)
            }
        })
    }
}

fn covers((from, to): (&str, &str), pair: &Pair) -> bool {
    (from, to) == (EVERY_HOST, EVERY_HOST) || pair.from == from || pair.to == to
}

/// The least value that more than `share` of them do not exceed.
fn quantile(share: f64, values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((share * values.len() as f64) as usize).copied()
}

/// Jain's index: 1 if all get the same, and 1/n if one gets all.
pub fn fairness(rates: &[f64]) -> Option<f64> {
    let (sum, squares) = (rates.iter().sum::<f64>(), rates.iter().map(|rate| rate * rate).sum::<f64>());
    (squares > 0.0).then(|| sum * sum / (rates.len() as f64 * squares))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loss::{Loss, Share};

    /// Hosts are letters, and each pair carries 10 Gb/s within a tenth, unless `spoil` changes that.
    fn verdict(names: &str, spoil: impl Fn(char, char, &mut Pair)) -> Vec<String> {
        let hosts: Vec<_> =
            names.chars().map(|it| Member { name: it.into(), down: None, facts: None }).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let mut pairs = Vec::new();
        for (from, to) in
            names.chars().flat_map(|from| names.chars().map(move |to| (from, to))).filter(|(a, b)| a != b)
        {
            let gbps = Some(9.0 + 2.0 * random.f64());
            pairs.push(Pair { from: from.into(), to: to.into(), gbps, loss: lose(0), ..Pair::default() });
            spoil(from, to, pairs.last_mut().unwrap());
        }
        let norms = Norms::of(&hosts, &pairs, false, Demands::default());
        pairs.iter_mut().for_each(|pair| pair.stands_out = !norms.symptoms(pair).is_empty());
        let suspects = norms.suspects(&hosts, &pairs);
        suspects
            .iter()
            .map(|it| format!("{}>{} {}", it.from, it.to, it.reason.split(" where").next().unwrap()))
            .collect()
    }

    fn lose(lost_packets: u64) -> Option<Loss> {
        Some(Loss::default().of(Share { lost_packets, packets: 100_000 }))
    }

    #[test]
    fn a_healthy_fabric_has_no_suspect_even_with_a_stray_loss() {
        assert_eq!(verdict("abcdef", |from, _, pair| pair.loss = lose((from == 'a').into())), [""; 0]);
    }

    #[test]
    fn two_faults_that_share_a_pair_are_each_named_for_what_they_are() {
        let found = verdict("abcdef", |from, to, pair| {
            pair.loss = lose(if from == 'b' { 500 } else { 0 });
            pair.gbps = pair.gbps.filter(|_| to != 'e').or(Some(1.0));
        });
        assert_eq!(found, ["b>* loses 0.500% of its packets", "*>e is slow, at 1.00 Gb/s"]);
    }

    #[test]
    fn a_link_is_named_with_its_direction_and_no_host_for_it() {
        for names in ["ab", "abc", "abcdef"] {
            let found = verdict(names, |from, to, pair| {
                pair.gbps = pair.gbps.filter(|_| (from, to) != ('b', 'a')).or(Some(2.0))
            });
            assert_eq!(found, ["b>a is slow, at 2.00 Gb/s"], "{names}");
        }
    }

    #[test]
    fn a_host_that_has_most_of_the_pairs_does_not_become_the_norm() {
        let found = verdict("abc", |from, to, pair| {
            pair.gbps = pair.gbps.filter(|_| from != 'c' && to != 'c').or(Some(1.0))
        });
        assert_eq!(found, ["c>c is slow, at 1.00 Gb/s"]);
    }

    #[test]
    fn a_slow_trunk_between_two_racks_does_not_become_the_norm() {
        let found = verdict("abcxyz", |from, to, pair| {
            pair.gbps = pair.gbps.filter(|_| (from < 'x') == (to < 'x')).or(Some(1.0))
        });
        assert_eq!((found.len(), &*found[0]), (18, "a>x is slow, at 1.00 Gb/s"));
    }

    #[test]
    fn a_slow_host_hides_no_loss_on_one_of_its_links() {
        let found = verdict("abcdef", |from, to, pair| {
            pair.loss = lose(if (from, to) == ('b', 'e') { 500 } else { 0 });
            pair.gbps = pair.gbps.filter(|_| to != 'e').or(Some(1.0));
        });
        assert_eq!(found, ["*>e is slow, at 1.00 Gb/s", "b>e loses 0.500% of its packets"]);
    }

    #[test]
    fn links_with_different_faults_do_not_add_up_to_a_host() {
        let found = verdict("abc", |from, to, pair| {
            pair.loss = lose(if from == 'b' { 500 } else { 0 });
            pair.gbps = pair.gbps.filter(|_| (from, to) != ('c', 'a')).or(Some(1.0));
        });
        assert_eq!(found, ["b>* loses 0.500% of its packets", "c>a is slow, at 1.00 Gb/s"]);
    }

    #[test]
    fn loss_everywhere_is_still_loss() {
        assert_eq!(verdict("abcd", |_, _, pair| pair.loss = lose(100)), ["*>* loses 0.100% of its packets"]);
    }

    #[test]
    fn jains_index_runs_from_one_nth_to_one() {
        assert_eq!(
            [&[3.0, 3.0][..], &[5.0, 0.0, 0.0, 0.0], &[]].map(fairness),
            [Some(1.0), Some(0.25), None]
        );
    }
}
