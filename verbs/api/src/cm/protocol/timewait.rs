//! Last words to requests that are over, so that a late duplicate gets the same answer and never
//! looks like a new request. It needs no timer, and under a flood it forgets the oldest early.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::connection::Origin;
use super::message::Message;

/// Long enough for two repetitions by Linux.
const DURATION: Duration = Duration::from_secs(10);
pub(super) const CAPACITY: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Timewait {
    answers: BTreeMap<Origin, (Instant, Message)>,
    oldest_first: VecDeque<Origin>,
}

impl Timewait {
    pub fn insert(&mut self, now: Instant, origin: Origin, answer: Message) {
        if self.answers.insert(origin, (now + DURATION, answer)).is_some() {
            return;
        }
        if self.oldest_first.len() == CAPACITY
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.answers.remove(&oldest);
        }
        self.oldest_first.push_back(origin);
    }

    pub fn answer(&self, now: Instant, origin: &Origin) -> Option<&Message> {
        self.answers.get(origin).filter(|(expiry, _)| now < *expiry).map(|(_, answer)| answer)
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.answers.len()
    }
}
