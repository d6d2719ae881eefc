//! Looking at the receive ring less often while a stream arrives.
//!
//! In copy mode the kernel may publish frames one at a time. A reader that takes each at once pulls the
//! ring's cache lines to its own core, and the kernel has to fetch them back for every frame: over veth
//! that costs the sender a sixth of its time. A short pause lets several frames share the trip.
//!
//! Only a stream is paused. A conversation, in which frames also leave, is not.

use crate::time::{Instant, Nanos};

const PAUSE: Nanos = Nanos::micros(16);
/// A batch this large shares its lines already.
const FULL_BATCH_FRAMES: usize = 16;
/// How far arrivals must be ahead of departures, each of which counts this many times.
const STREAM_FRAMES: usize = 64;
const DEPARTURE_WEIGHT: usize = 8;

#[derive(Default)]
pub(super) struct Moderation {
    lead: usize,
    paused_until: Option<Instant>,
}

impl Moderation {
    /// Whether the ring should be left alone. The clock is read only during a pause.
    #[inline]
    pub fn is_paused(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.paused_until.take_if(|until| now() >= *until);
        self.paused_until.is_some()
    }

    #[inline]
    pub fn note_arrivals(&mut self, frames: usize, now: impl FnOnce() -> Instant) {
        self.lead = (self.lead + frames).min(STREAM_FRAMES + 4 * DEPARTURE_WEIGHT);
        if self.lead >= STREAM_FRAMES && (1..FULL_BATCH_FRAMES).contains(&frames) {
            self.paused_until = Some(now() + PAUSE);
        }
    }

    #[inline]
    pub fn note_departures(&mut self, frames: usize) {
        self.lead = self.lead.saturating_sub(frames * DEPARTURE_WEIGHT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1000 single arrivals are followed by a pause, when one in `period` is answered.
    fn pauses(moderation: &mut Moderation, period: u64) -> usize {
        let paused = |&frame: &u64| {
            let now = Instant(frame * PAUSE.0);
            assert!(!moderation.is_paused(|| now), "a pause outlasted its time");
            moderation.note_arrivals(1, || now);
            moderation.note_departures(usize::from(frame % period == 0));
            moderation.is_paused(|| now)
        };
        let count = (0..1000).filter(paused).count();
        moderation.is_paused(|| Instant::NEVER);
        count
    }

    #[test]
    fn a_stream_is_paused_and_a_conversation_is_not() {
        for (period, expected) in [(1, 0..=0), (8, 0..=0), (16, 850..=900), (32, 900..=950)] {
            let count = pauses(&mut Moderation::default(), period);
            assert!(expected.contains(&count), "{count} pauses with one frame in {period} answered");
        }
    }

    #[test]
    fn a_conversation_after_a_stream_is_soon_left_alone() {
        let mut moderation = Moderation::default();
        pauses(&mut moderation, 1000);
        assert_eq!(pauses(&mut moderation, 1), 5);
    }
}
