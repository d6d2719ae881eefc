//! The packets that a run lost, and what the transport did about it.

use std::fmt;

use serde::{Deserialize, Serialize};
use xroce::{Counters, LossSigns};

/// The packets that one end sent to the other.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Share {
    pub lost_packets: u64,
    pub packets: u64,
}

impl Share {
    fn plus(self, other: Self) -> Self {
        Self {
            lost_packets: self.lost_packets.saturating_add(other.lost_packets),
            packets: self.packets.saturating_add(other.packets),
        }
    }

    /// What is new in a count that has run since the queue pairs were made.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            lost_packets: self.lost_packets.saturating_sub(earlier.lost_packets),
            packets: self.packets.saturating_sub(earlier.packets),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Loss {
    pub percent: f64,
    #[serde(flatten)]
    pub signs: LossSigns,
    /// Whether each end's count of what it sent was set against the other's of what came. If not, gaps were counted.
    pub is_exact: bool,
    pub outbound: Option<Share>,
    pub inbound: Option<Share>,
}

impl Loss {
    /// What this end's device alone can tell of the time between two readings.
    pub fn between(earlier: &Counters, later: &Counters) -> Self {
        let count =
            |counters: &Counters, name: &str| counters.iter().find(|it| it.0 == name).map_or(0, |it| it.1);
        let signs = LossSigns::new(|name| count(later, name).saturating_sub(count(earlier, name)));
        Self { percent: signs.percent(), signs, ..Self::default() }
    }

    /// The same events, with the packets as both ends counted them.
    pub fn counted(self, [outbound, inbound]: [Share; 2]) -> Self {
        Self { outbound: Some(outbound), inbound: Some(inbound), ..self.of(outbound.plus(inbound)) }
    }

    /// The same events, with the packets of one direction.
    pub fn of(self, Share { lost_packets, packets }: Share) -> Self {
        let signs = LossSigns { lost_packets, packets, ..self.signs };
        Self { percent: signs.percent(), signs, is_exact: true, outbound: None, inbound: None }
    }

    pub fn plus(self, other: Self) -> Self {
        let sum = |field: fn(&LossSigns) -> u64| field(&self.signs).saturating_add(field(&other.signs));
        let signs = LossSigns {
            lost_packets: sum(|it| it.lost_packets),
            packets: sum(|it| it.packets),
            naks: sum(|it| it.naks),
            timeouts: sum(|it| it.timeouts),
            rnr_waits: sum(|it| it.rnr_waits),
            cnps: sum(|it| it.cnps),
        };
        let both = |one: Option<Share>, other| Some(one?.plus(other?));
        Self {
            percent: signs.percent(),
            signs,
            is_exact: self.is_exact && other.is_exact,
            outbound: both(self.outbound, other.outbound),
            inbound: both(self.inbound, other.inbound),
        }
    }

    pub fn total(all: impl Iterator<Item = Self>) -> Self {
        all.reduce(Self::plus).unwrap_or_default()
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outbound.zip(self.inbound) {
            Some((outbound, inbound)) => {
                let [to, from] = [outbound, inbound].map(|share| {
                    format!("{:.3}% ({} of {})", self.of(share).percent, share.lost_packets, share.packets)
                });
                write!(f, "{to} to the peer, {from} from it")
            }
            None if self.is_exact => write!(f, "{:.3}% of {}", self.percent, self.signs.packets),
            None => write!(f, "about {:.3}% of {}, by the gaps seen here", self.percent, self.signs.packets),
        }?;
        write!(f, "; {}", self.signs)
    }
}
