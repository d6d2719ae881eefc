//! When an injected fault strikes: which of its occasions it picks, and during which times.

use crate::time::Nanos;

/// Which occasions, such as packets or calls, a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// Every one.
    All,
    /// Each by chance, with this many chances in [`WHOLE`](Self::WHOLE).
    Share(u32),
    /// Only this one, counted from 1.
    Nth(u64),
}

impl Pick {
    /// The share that is 100%.
    pub const WHOLE: u32 = 1_000_000_000;
}

/// The times at which a fault is on, counted from the opening of its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// When it first comes on.
    pub after: Nanos,
    /// How long it stays on. That is less than a period, unless both are for ever.
    pub lasts: Nanos,
    /// From one start to the next. It is not zero.
    pub period: Nanos,
}

impl Schedule {
    /// From the start, and for good.
    pub const ALWAYS: Self = Self { after: Nanos(0), lasts: Nanos::FOREVER, period: Nanos::FOREVER };

    /// How long ago it last came on, if it ever has.
    fn phase(&self, at: Nanos) -> Option<Nanos> {
        Some(Nanos(at.0.checked_sub(self.after.0)? % self.period.0))
    }

    /// Whether it is on.
    pub fn covers(&self, at: Nanos) -> bool {
        self.phase(at).is_some_and(|phase| phase < self.lasts)
    }

    /// The first time beyond `at` that it comes on or goes off, or else [`Nanos::FOREVER`].
    pub fn next_edge(&self, at: Nanos) -> Nanos {
        let Some(phase) = self.phase(at) else { return self.after };
        let edge = if phase < self.lasts { self.lasts } else { self.period };
        Nanos((at.0 - phase.0).saturating_add(edge.0))
    }
}

/// Decides for one fault. Its choices depend only on its seed, and on how many it has made.
#[derive(Debug)]
pub struct Trigger {
    pick: Pick,
    schedule: Schedule,
    occasions: u64,
    random: fastrand::Rng,
}

impl Trigger {
    /// One that has seen no occasion yet.
    pub fn new(pick: Pick, schedule: Schedule, seed: u64) -> Self {
        Self { pick, schedule, occasions: 0, random: fastrand::Rng::with_seed(seed) }
    }

    /// Whether an occasion at this time would count.
    pub fn is_on(&self, at: Nanos) -> bool {
        self.schedule.covers(at)
    }

    /// Takes an occasion, and returns whether the fault strikes it.
    pub fn fires(&mut self, at: Nanos) -> bool {
        if !self.is_on(at) {
            return false;
        }
        self.occasions += 1;
        match self.pick {
            Pick::All => true,
            Pick::Share(share) => self.random.u32(..Pick::WHOLE) < share,
            Pick::Nth(nth) => self.occasions == nth,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edges(schedule: Schedule) -> Vec<(u64, bool)> {
        let next = |&at: &Nanos| Some(schedule.next_edge(at)).filter(|&edge| edge != Nanos::FOREVER);
        std::iter::successors(Some(Nanos(0)), next).take(5).map(|at| (at.0, schedule.covers(at))).collect()
    }

    #[test]
    fn a_schedule_comes_on_and_goes_off_at_its_edges() {
        let once = Schedule { after: Nanos(5), lasts: Nanos(2), ..Schedule::ALWAYS };
        assert_eq!(edges(Schedule::ALWAYS), [(0, true)]);
        assert_eq!(edges(once), [(0, false), (5, true), (7, false)]);
        assert_eq!(
            edges(Schedule { period: Nanos(10), ..once }),
            [(0, false), (5, true), (7, false), (15, true), (17, false)]
        );
    }

    #[test]
    fn a_share_is_met_within_a_tenth_whatever_the_seed() {
        for seed in 0..20 {
            let mut trigger = Trigger::new(Pick::Share(Pick::WHOLE / 50), Schedule::ALWAYS, seed);
            let struck = (0..100_000).filter(|_| trigger.fires(Nanos(0))).count();
            assert!((1800..=2200).contains(&struck), "seed {seed}: {struck}");
        }
    }

    #[test]
    fn only_occasions_while_it_is_on_are_counted() {
        let mut trigger = Trigger::new(Pick::Nth(3), Schedule { after: Nanos(5), ..Schedule::ALWAYS }, 0);
        assert_eq!((0..20).filter(|&at| trigger.fires(Nanos(at))).collect::<Vec<_>>(), [7]);
    }
}
