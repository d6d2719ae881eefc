//! Faults as text: `FAULT[=VALUE] [after TIME] [for TIME] [every TIME]`, and `seed=N`, with commas between them.

use std::fmt;
use std::str::FromStr;

use xroce_datapath::link::PacketFault;
use xroce_datapath::time::Nanos;
use xroce_datapath::trigger::{Pick, Schedule};

use super::{Clause, Fault, Faults};
use crate::limits::Resource;
use crate::{Error, Result, parse};

const MAX_CLAUSES: usize = 32;
const MAX_DELAY: Nanos = Nanos::millis(60_000);
const MIN_PERIOD: Nanos = Nanos::millis(10);
/// How long a port stays down, unless that is said.
const USUAL_FLAP: Nanos = Nanos::millis(1000);
/// How long a fault lasts that happens at a moment.
const MOMENT: Nanos = Nanos(1);
const EXAMPLE: &str = "loss=2%,delay=5ms,blackhole after 2s for 500ms";

/// Each fault's example, which begins with its name, and its other names.
pub(super) const KINDS: [(Fault, &str, &[&str]); 20] = [
    (Fault::Packet(PacketFault::Loss), "loss=2%", &["drop", "rx-loss", "packet-loss"]),
    (Fault::Packet(PacketFault::SendLoss), "tx-loss=2%", &["send-loss"]),
    (Fault::Packet(PacketFault::Corruption), "corrupt=1%", &["corruption"]),
    (Fault::Packet(PacketFault::Duplication), "duplicate=1%", &["dup", "duplication"]),
    (Fault::Packet(PacketFault::Reordering), "reorder=1%", &["reordering"]),
    (Fault::Packet(PacketFault::Delay(Nanos(0))), "delay=5ms", &["latency"]),
    (Fault::Packet(PacketFault::Outage), "blackhole after 2s for 500ms", &[]),
    (Fault::Flap, "flap after 2s for 500ms", &["port-flap", "link-flap"]),
    (Fault::QueuePairError, "qp-error after 2s", &["qp-fatal"]),
    (Fault::ConnectRejection, "cm-reject=1st", &["reject", "cm-rejection"]),
    (Fault::ConnectTimeout, "cm-timeout=1st", &[]),
    (Fault::Creation(Resource::Domain), "alloc_pd=1st", &[]),
    (Fault::Creation(Resource::Region), "reg_mr=3rd", &[]),
    (Fault::Creation(Resource::Window), "alloc_mw=1st", &[]),
    (Fault::Creation(Resource::CompletionQueue), "create_cq=2nd", &[]),
    (Fault::Creation(Resource::QueuePair), "create_qp=2nd", &[]),
    (Fault::Creation(Resource::SharedReceiveQueue), "create_srq=1st", &[]),
    (Fault::Creation(Resource::AddressHandle), "create_ah=10%", &[]),
    (Fault::Transition, "modify_qp=2nd", &[]),
    (Fault::SilentDeath, "silent-death", &["silence", "silent"]),
];

/// Why some words cannot be read.
type Reading<T> = std::result::Result<T, String>;

fn name_in(example: &str) -> &str {
    example.split(['=', ' ']).next().unwrap_or(example)
}

/// A name without what people write in several ways.
fn bare(name: &str) -> String {
    let name = name.replace(['-', '_'], "");
    let name = name.strip_prefix("fail").unwrap_or(&name);
    name.strip_prefix("ibv").unwrap_or(name).to_owned()
}

/// The fault that the first word or two name, its example, and the words that follow.
fn find_fault(words: &[String]) -> Option<(Fault, &'static str, &[String])> {
    (1..=words.len().min(3)).rev().find_map(|count| {
        let wanted = bare(&words[..count].concat());
        let (fault, example, _) = KINDS.iter().find(|(_, example, others)| {
            others.iter().copied().chain([name_in(example)]).any(|name| bare(name) == wanted)
        })?;
        Some((*fault, *example, &words[count..]))
    })
}

fn no_such_fault(word: &str) -> String {
    let likeness = |example| strsim::normalized_damerau_levenshtein(&bare(name_in(example)), &bare(word));
    let examples = KINDS.map(|(_, example, _)| example);
    let nearest = examples.into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
    match nearest.filter(|nearest| likeness(nearest) >= 0.5) {
        Some(example) => {
            format!("{word:?} is no fault; did you mean {}, as in \"{example}\"?", name_in(example))
        }
        None => {
            let names = examples.map(name_in).join(", ");
            format!("{word:?} is no fault; write it like \"{EXAMPLE}\", with any of {names}")
        }
    }
}

/// The words of a part, in lower case, and each number joined to its unit.
fn words(part: &str) -> Vec<String> {
    let part = part.to_lowercase().replace('@', " after ");
    let mut words = Vec::<String>::new();
    for word in part.split(|c: char| c.is_whitespace() || "=:\"'".contains(c)).filter(|it| !it.is_empty()) {
        let word = if word == "percent" { "%" } else { word };
        let is_unit =
            word == "%" || word.starts_with(char::is_alphabetic) && time(&format!("1{word}")).is_ok();
        match words.last_mut().filter(|last| is_unit && last.ends_with(|c: char| c.is_ascii_digit())) {
            Some(number) => number.push_str(word),
            None => words.push(word.to_owned()),
        }
    }
    words
}

/// It needs its unit, since a delay is usually in milliseconds, and the rest in seconds.
fn time(word: &str) -> Reading<Nanos> {
    let has_unit = word == "0" || word.ends_with(char::is_alphabetic);
    let nanos = parse::duration(word).ok().filter(|_| has_unit).and_then(|it| it.as_nanos().try_into().ok());
    nanos.map(Nanos).ok_or_else(|| format!("{word:?} is not a time with a unit, such as 50us, 5ms or 2s"))
}

fn pick(word: &str) -> Reading<Pick> {
    if let Some(number) = word.strip_suffix('%') {
        let percent = number.parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
        let share = percent.map(|percent| (percent, (percent * f64::from(Pick::WHOLE / 100)).round() as u32));
        return match share {
            Some((percent, 0)) if percent != 0.0 => Err(format!("{word:?} is less than 0.0000001%")),
            Some((_, share)) => Ok(Pick::Share(share)),
            None => Err(format!("{word:?} is not a share from 0% to 100%")),
        };
    }
    let number = ["st", "nd", "rd", "th"].into_iter().find_map(|ending| word.strip_suffix(ending));
    match (word, number.and_then(|number| number.parse().ok())) {
        ("all" | "always", _) => Ok(Pick::All),
        ("0", _) => Ok(Pick::Share(0)),
        ("first", _) => Ok(Pick::Nth(1)),
        ("second", _) => Ok(Pick::Nth(2)),
        ("third", _) => Ok(Pick::Nth(3)),
        (_, Some(nth @ 1..)) => Ok(Pick::Nth(nth)),
        _ => Err(format!("{word:?} is neither a share such as 2% nor an ordinal such as 3rd")),
    }
}

/// Which of `after`, `for` and `every` a word is.
fn timing(word: &str) -> Option<usize> {
    [&["after", "at", "from"][..], &["for"], &["every"]].iter().position(|names| names.contains(&word))
}

impl Clause {
    /// Takes the value and the times that follow a fault's name off `words`.
    fn read(fault: Fault, words: &mut &[String]) -> Reading<Self> {
        let is_value =
            |word: &&String| timing(word).is_none() && *word != "seed" && find_fault(words).is_none();
        let value = words.first().filter(is_value).cloned();
        *words = &words[usize::from(value.is_some())..];
        let (fault, pick) = fault.with_value(value.as_deref())?;
        let mut times = [None; 3];
        while let [keyword, rest @ ..] = *words
            && let Some(index) = timing(keyword)
        {
            let [word, rest @ ..] = rest else { return Err(format!("{keyword:?} needs a time")) };
            if times[index].replace(time(word)?).is_some() {
                return Err(format!("it has {keyword:?} twice"));
            }
            *words = rest;
        }
        Ok(Self { fault, pick, schedule: fault.schedule(times)? })
    }
}

impl Fault {
    fn with_value(self, value: Option<&str>) -> Reading<(Self, Pick)> {
        match (self, value) {
            (Self::Packet(PacketFault::Outage) | Self::Flap | Self::SilentDeath, Some(word)) => {
                Err(format!("it takes no value, and has {word:?}"))
            }
            (Self::Packet(PacketFault::Delay(_)), Some(word)) => match time(word)? {
                delay if delay > MAX_DELAY => Err(format!("the longest delay is {}", Time(MAX_DELAY))),
                delay => Ok((Self::Packet(PacketFault::Delay(delay)), Pick::All)),
            },
            (_, Some(word)) => Ok((self, pick(word)?)),
            (Self::Packet(fault), None) if fault != PacketFault::Outage => Err("it needs a value".to_owned()),
            (_, None) => Ok((self, Pick::All)),
        }
    }

    fn schedule(self, times @ [after, lasts, period]: [Option<Nanos>; 3]) -> Reading<Schedule> {
        let usual = match self {
            Self::SilentDeath if times != [None; 3] => return Err("it takes no times".to_owned()),
            Self::QueuePairError if lasts.is_some() || after.or(period).is_none() => {
                return Err(
                    "it happens at a moment, so it needs \"after\" or \"every\", and no \"for\"".to_owned()
                );
            }
            Self::QueuePairError => MOMENT,
            Self::Flap => USUAL_FLAP,
            _ => Nanos::FOREVER,
        };
        match (lasts.unwrap_or(usual), period) {
            (Nanos(0), _) => Err("it would last no time".to_owned()),
            (_, Some(period)) if period < MIN_PERIOD => {
                Err(format!("it can come at most every {}", Time(MIN_PERIOD)))
            }
            (lasts, Some(period)) if lasts >= period => Err("\"every\" needs a shorter \"for\"".to_owned()),
            (lasts, period) => Ok(Schedule {
                after: after.unwrap_or_default(),
                lasts,
                period: period.unwrap_or(Nanos::FOREVER),
            }),
        }
    }

    fn name(self) -> &'static str {
        let kind = match self {
            Self::Packet(PacketFault::Delay(_)) => Self::Packet(PacketFault::Delay(Nanos(0))),
            fault => fault,
        };
        name_in(KINDS.iter().find(|(fault, ..)| *fault == kind).expect("every fault was read by its name").1)
    }
}

impl Faults {
    /// Adds what stands between two commas. That may be several faults, with only spaces between them.
    fn read_part(&mut self, mut words: &[String]) -> Reading<()> {
        while let [word, rest @ ..] = words {
            if word == "seed" {
                let seed = rest.first().and_then(|seed| seed.parse().ok()).filter(|_| !self.is_seed_given);
                self.seed =
                    seed.ok_or("there can be one seed, which is a whole number; write it like \"seed=7\"")?;
                (self.is_seed_given, words) = (true, &rest[1..]);
            } else if let Some((fault, example, rest)) = find_fault(words) {
                words = rest;
                let clause = Clause::read(fault, &mut words);
                self.clauses.push(clause.map_err(|why| format!("{why}; write it like \"{example}\""))?);
            } else if timing(word).is_some() {
                return Err(format!(
                    "{word:?} must follow its fault with no comma; write it like \"{EXAMPLE}\""
                ));
            } else {
                return Err(no_such_fault(rest.first().filter(|_| word == "fail").unwrap_or(word)));
            }
        }
        Ok(())
    }
}

impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let seed = xroce_datapath::random().u32(..).into();
        let mut faults = Self { clauses: Vec::new(), seed, is_seed_given: false };
        for part in text.split([',', ';', '\n']).map(str::trim) {
            faults.read_part(&words(part)).map_err(|why| Error::invalid(format!("in {part:?}, {why}")))?;
        }
        match faults.clauses.len() {
            0 => Err(Error::invalid(format!("{text:?} names no fault; write it like \"{EXAMPLE}\""))),
            1..=MAX_CLAUSES => Ok(faults),
            count => Err(Error::invalid(format!("{count} faults are too many; name at most {MAX_CLAUSES}"))),
        }
    }
}

/// In the largest unit that it is a whole number of.
struct Time(Nanos);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.0 / 1000 {
            micros if micros.is_multiple_of(1_000_000) => write!(f, "{}s", micros / 1_000_000),
            micros if micros.is_multiple_of(1000) => write!(f, "{}ms", micros / 1000),
            micros => write!(f, "{micros}us"),
        }
    }
}

impl fmt::Display for Clause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.fault.name())?;
        match (self.fault, self.pick) {
            (Fault::Packet(PacketFault::Delay(delay)), _) => write!(f, "={}", Time(delay))?,
            (Fault::Packet(fault), Pick::All) if fault != PacketFault::Outage => f.write_str("=all")?,
            (_, Pick::All) => {}
            (_, Pick::Share(share)) => write!(f, "={}%", f64::from(share) / f64::from(Pick::WHOLE / 100))?,
            (_, Pick::Nth(nth)) => {
                let last = if nth % 100 / 10 == 1 { 0 } else { nth % 10 };
                write!(f, "={nth}{}", ["th", "st", "nd", "rd"].get(last as usize).unwrap_or(&"th"))?;
            }
        }
        let Schedule { after, lasts, period } = self.schedule;
        let times = [
            ("after", after, after != Nanos(0) || lasts == MOMENT),
            ("for", lasts, lasts != Nanos::FOREVER && lasts != MOMENT),
            ("every", period, period != Nanos::FOREVER),
        ];
        let mut given = times.into_iter().filter(|&(.., is_given)| is_given);
        given.try_for_each(|(keyword, time, _)| write!(f, " {keyword} {}", Time(time)))
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.clauses.iter().try_for_each(|clause| write!(f, "{clause},"))?;
        write!(f, "seed={}", self.seed)
    }
}
