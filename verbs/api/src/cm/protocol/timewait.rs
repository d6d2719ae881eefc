//! Requests that are over, so that a late duplicate never looks like a new request. It needs no timer.
//!
//! The latest few keep their last word, and a duplicate gets that again. All of them keep a digest. Nothing
//! is forgotten to make room while its sender may still repeat it: new requests wait instead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::connection::Origin;
use super::mad::Mad;

/// How long a request is remembered after it was last seen. Linux and xroce repeat one for 69 s at most,
/// or after an MRA, at intervals of no more than that.
pub(super) const MEMORY: Duration = Duration::from_secs(150);
/// How long a datagram is taken to last in the network. Once its sender has confirmed the connection,
/// that is the only place that a duplicate can come from.
const PACKET_LIFETIME: Duration = Duration::from_secs(10);
pub(super) const MAX_ANSWERS: usize = 1024;
/// The digests that a generation takes before it is full. They take about 16 MiB.
pub(super) const GENERATION: usize = 1 << 20;

/// What is remembered of a request.
pub(super) enum Memory<'a> {
    Answer(&'a Mad),
    Digest,
}

#[derive(Debug, Default)]
pub(super) struct Timewait {
    answers: BTreeMap<Origin, Mad>,
    oldest_first: VecDeque<Origin>,
    /// Secret, so that nobody can choose a request that passes for another's.
    key: RandomState,
    confirmed: Digests,
    unconfirmed: Digests,
}

/// Two generations, of which the old one is dropped whole.
#[derive(Debug, Default)]
struct Digests {
    young: BTreeSet<u64>,
    old: BTreeSet<u64>,
    /// When the young one was begun, which is after every digest in the old one was entered.
    since: Option<Instant>,
}

impl Digests {
    /// Begins a new generation if one is due, as it is after `least` already for one that is full.
    /// Returns whether there is room.
    fn age(&mut self, now: Instant, least: Duration) -> bool {
        let age = now - *self.since.get_or_insert(now);
        if age >= if self.young.len() < GENERATION { MEMORY } else { least } {
            (self.old, self.since) = (std::mem::take(&mut self.young), Some(now));
        }
        self.young.len() < GENERATION
    }

    /// Returns whether `digest` is known. If so, its time starts again.
    fn refresh(&mut self, digest: u64) -> bool {
        if self.old.remove(&digest) {
            self.young.insert(digest);
        }
        self.young.contains(&digest)
    }
}

impl Timewait {
    /// Whether one more request may be admitted, which will have to be remembered in its turn.
    pub fn make_room(&mut self, now: Instant) -> bool {
        self.confirmed.age(now, PACKET_LIFETIME) & self.unconfirmed.age(now, MEMORY)
    }

    /// `confirmed` says that the sender is known to have had our answer.
    pub fn insert(&mut self, origin: Origin, answer: Mad, confirmed: bool) {
        let digests = if confirmed { &mut self.confirmed } else { &mut self.unconfirmed };
        digests.young.insert(self.key.hash_one(origin));
        if self.answers.insert(origin, answer).is_some() {
            return;
        }
        if self.oldest_first.len() == MAX_ANSWERS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.answers.remove(&oldest);
        }
        self.oldest_first.push_back(origin);
    }

    /// `None` for a request that is new.
    pub fn recall(&mut self, origin: Origin) -> Option<Memory<'_>> {
        let digest = self.key.hash_one(origin);
        (self.confirmed.refresh(digest) || self.unconfirmed.refresh(digest))
            .then(|| self.answers.get(&origin).map_or(Memory::Digest, Memory::Answer))
    }

    #[cfg(test)]
    pub fn answers(&self) -> usize {
        self.answers.len()
    }

    /// As if a flood had filled a generation.
    #[cfg(test)]
    pub fn flood(&mut self, confirmed: bool) {
        let digests = if confirmed { &mut self.confirmed } else { &mut self.unconfirmed };
        digests.young.extend(0..GENERATION as u64);
    }
}
