//! The order in which pairs are measured, and measured again if they stand out.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish};

use super::options::Terms;
use super::servers::{self, Server};
use super::survey::{Member, Moment, Pair, Pattern, Size, Survey};
use super::verdict::{self, Norms, Symptom};
use crate::conductor::is_interrupted;
use crate::error::{Result, ensure};
use crate::few::Few;
use crate::host;
use crate::loss::Loss;
use crate::orders::{Done, Order};
use crate::workload::{Length, Metric, Sizes, Test, Verb, Workload};

/// A busy host can make any one run slow, so a pair stands out only if it does this many times in a row.
const ATTEMPTS: usize = 3;
const LATENCY_TIME: Duration = Duration::from_millis(100);
/// A round's timeline has about this many points, but none closer than the second.
const MOMENTS: u32 = 40;
const MOMENT: Duration = Duration::from_millis(50);

struct Surveyor<'a> {
    terms: &'a Terms,
    servers: Vec<Option<Server>>,
    /// The hosts of each of the survey's pairs.
    routes: Vec<[usize; 2]>,
    survey: Survey,
    start: Instant,
    progress: ProgressBar,
}

pub fn survey(terms: &Terms) -> Result<Survey> {
    let mut surveyor = Surveyor::new(terms)?;
    let is_crowded = terms.pattern != Pattern::Pairs;
    let all = surveyor.pairs_that(|pair| pair.error.is_none());
    surveyor.progress.set_length(2 * all.len() as u64);
    surveyor.measure_bandwidth(&all, terms.workload);
    surveyor.measure_latency(&surveyor.pairs_that(|pair| pair.error.is_none()));

    surveyor.survey.pairs.iter_mut().for_each(|pair| pair.stands_out = true);
    let mut attempts = 1..ATTEMPTS;
    let norms = loop {
        let Survey { hosts, pairs, .. } = &mut surveyor.survey;
        let norms = Norms::of(hosts, pairs, is_crowded, terms.demands);
        for pair in pairs {
            pair.stands_out = pair.error.is_some() || pair.stands_out && !norms.symptoms(pair).is_empty();
        }
        // A failure needs no second opinion, nor does the bandwidth of a pair that had the fabric to itself and lost packets.
        let doubtful = |kinds: &[Symptom], unless: Option<Symptom>| {
            surveyor.pairs_that(|pair| {
                let symptoms = norms.symptoms(pair);
                pair.stands_out
                    && !symptoms.iter().any(|&it| it == Symptom::Failed || Some(it) == unless)
                    && symptoms.iter().any(|it| kinds.contains(it))
            })
        };
        let slow = doubtful(
            &[Symptom::Lossy, Symptom::Slow, Symptom::BelowDemand],
            (!is_crowded).then_some(Symptom::Lossy),
        );
        let late = doubtful(&[Symptom::Late, Symptom::TailBeyondDemand], None);
        if slow.is_empty() && late.is_empty() || attempts.next().is_none() || is_interrupted() {
            break norms;
        }
        let slow = if is_crowded && !slow.is_empty() {
            surveyor.pairs_that(|pair| pair.error.is_none())
        } else {
            slow
        };
        surveyor.progress.inc_length((slow.len() + late.len()) as u64);
        surveyor.measure_bandwidth(&slow, if is_crowded { terms.workload } else { terms.largest_alone() });
        surveyor.measure_latency(&late);
    };
    let survey = surveyor.survey;
    let rates: Vec<_> = survey.pairs.iter().filter_map(|pair| pair.gbps).collect();
    Ok(Survey {
        complete: !is_interrupted(),
        fairness: verdict::fairness(&rates).filter(|_| is_crowded),
        suspects: norms.suspects(&survey.hosts, &survey.pairs),
        ..survey
    })
}

impl<'a> Surveyor<'a> {
    fn new(terms: &'a Terms) -> Result<Self> {
        let answers = servers::greet(&terms.hosts, terms.port, terms.interface.as_deref(), &terms.secret);
        let member = |(name, answer): (&String, &Result<Server>)| Member {
            name: name.clone(),
            down: answer.as_ref().err().map(ToString::to_string),
            facts: answer.as_ref().ok().map(|server| server.welcome.host.clone()),
        };
        let hosts: Vec<_> = terms.hosts.iter().zip(&answers).map(member).collect();
        let servers: Vec<_> = answers.into_iter().map(Result::ok).collect();
        let identity = |host: usize| servers[host].as_ref().map(|server| server.welcome.identity);
        for (first, second) in
            (0..hosts.len()).flat_map(|second| (0..second).map(move |first| (first, second)))
        {
            let names = [first, second].map(|host| &hosts[host].name);
            ensure!(
                identity(first).is_none() || identity(first) != identity(second),
                "{names:?} are one server; name it once"
            );
        }
        let routes = routes(terms.pattern, hosts.len(), terms.target);
        let pair = |route: &[usize; 2]| {
            let [from, to] = route.map(|host| &hosts[host]);
            let error = [from, to]
                .into_iter()
                .find(|host| host.down.is_some())
                .map(|it| format!("{} is down", it.name));
            Pair { from: from.name.clone(), to: to.name.clone(), error, ..Pair::default() }
        };
        let survey = Survey {
            date: host::date(),
            version: env!("CARGO_PKG_VERSION"),
            pattern: terms.pattern,
            test: terms.workload.test.to_string(),
            complete: false,
            pairs: routes.iter().map(pair).collect(),
            hosts,
            fairness: None,
            suspects: Vec::new(),
        };
        let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Ok(Self { terms, servers, routes, survey, start: Instant::now(), progress })
    }

    fn pairs_that(&self, test: impl Fn(&Pair) -> bool) -> Vec<usize> {
        (0..self.routes.len()).filter(|&place| test(&self.survey.pairs[place])).collect()
    }

    fn measure_bandwidth(&mut self, places: &[usize], workload: Workload) {
        let is_crowded = self.terms.pattern != Pattern::Pairs;
        let groups = if is_crowded { vec![places.to_vec()] } else { self.turns(places) };
        let largest = workload.message_sizes(usize::MAX).ok().and_then(|mut sizes| sizes.pop());
        self.measure(groups, workload, |pair, started, Done { rows, intervals, .. }| {
            // A pair that was stopped at a smaller size has no figure to set beside the others'.
            let last = rows.last().filter(|row| Some(row.message_bytes) == largest);
            let Some(gbps) = last.and_then(|row| row.gbps()) else { return };
            let one_way = |loss: Loss| {
                let share = if workload.test.verb == Verb::Read { loss.inbound } else { loss.outbound };
                share.map_or(loss, |share| loss.of(share))
            };
            let loss = Loss::total(rows.iter().map(|row| one_way(row.loss)));
            if let (Some(earlier), Some(largest), false) = (pair.loss, pair.sizes.last_mut(), is_crowded) {
                largest.gbps = largest.gbps.max(gbps);
                (pair.gbps, pair.loss) = (Some(largest.gbps), Some(earlier.plus(loss)));
                return;
            }
            (pair.started, pair.gbps, pair.loss) = (started, Some(gbps), Some(loss));
            pair.sizes = rows
                .iter()
                .filter_map(|row| Some(Size { bytes: row.message_bytes, gbps: row.gbps()? }))
                .collect();
            let moments = intervals.iter().map(|it| (it.seconds, it.row.message_bytes, it.row.gbps()));
            pair.intervals = moments
                .filter_map(|(seconds, bytes, gbps)| Some(Moment { seconds, bytes, gbps: gbps? }))
                .collect();
        });
    }

    fn measure_latency(&mut self, places: &[usize]) {
        let usual = Workload::usual(Test { verb: Verb::Send, metric: Metric::Latency });
        let workload =
            Workload { sizes: Sizes::Listed(Few::one(8)), length: Length::Timed(LATENCY_TIME), ..usual };
        self.measure(self.turns(places), workload, |pair, _, done| {
            pair.latency = done.rows.last().and_then(|row| row.findings.latency).or(pair.latency);
        });
    }

    /// Groups of up to `--parallel` pairs, in which no host is twice.
    fn turns(&self, places: &[usize]) -> Vec<Vec<usize>> {
        let (mut waiting, mut groups) = (VecDeque::from(places.to_vec()), Vec::new());
        while !waiting.is_empty() {
            let (mut group, mut is_busy) = (Vec::new(), vec![false; self.servers.len()]);
            while group.len() < self.terms.parallel
                && let Some(next) =
                    waiting.iter().position(|&it| self.routes[it].iter().all(|&host| !is_busy[host]))
                && let Some(place) = waiting.remove(next)
            {
                self.routes[place].iter().for_each(|&host| is_busy[host] = true);
                group.push(place);
            }
            groups.push(group);
        }
        groups
    }

    /// Runs each group's pairs at once, and has `keep` note what each found and when it started.
    fn measure(&mut self, groups: Vec<Vec<usize>>, workload: Workload, keep: impl Fn(&mut Pair, f64, Done)) {
        let round = workload.length.duration().unwrap_or_default();
        let time = round * workload.message_sizes(usize::MAX).map_or(1, |sizes| sizes.len() as u32);
        let interval = (workload.test.metric == Metric::Bandwidth).then(|| (time / MOMENTS).max(MOMENT));
        for group in groups.into_iter().filter(|group| !group.is_empty()).take_while(|_| !is_interrupted()) {
            let order = |&place: &usize| {
                let [from, to] =
                    self.routes[place].map(|host| self.servers[host].as_ref().expect("neither is down"));
                let (client, server) = if workload.test.verb == Verb::Read { (to, from) } else { (from, to) };
                let Terms { port, mtu_bytes, .. } = *self.terms;
                (client, Order { server: server.welcome.address, port, workload, mtu_bytes, interval })
            };
            let (start, found) =
                servers::run_together(group.iter().map(order).collect(), time, &self.terms.secret);
            for (&place, mut done) in group.iter().zip(found) {
                let pair = &mut self.survey.pairs[place];
                pair.error = pair.error.take().or(done.error.take());
                keep(pair, (start - self.start).as_secs_f64(), done);
            }
            self.progress.inc(group.len() as u64);
        }
    }
}

/// Each host to the next, and then to the one after that, so that a host's pairs are spread over the survey.
fn routes(pattern: Pattern, hosts: usize, target: Option<usize>) -> Vec<[usize; 2]> {
    let steps = if pattern == Pattern::Ring { 1..2 } else { 1..hosts };
    let all = steps.flat_map(|step| (0..hosts).map(move |from| [from, (from + step) % hosts]));
    all.filter(|[_, to]| target.is_none_or(|target| *to == target)).collect()
}
