//! Looking at the receive rings less often while a stream arrives.
//!
//! In copy mode the kernel may publish frames one at a time. A reader that takes each at once pulls the
//! ring's cache lines to its own core, and the kernel has to fetch them back for every frame: over veth
//! that costs the sender a sixth of its time. A short pause lets several frames share the trip.
//!
//! Only a stream is paused. A conversation, in which packets also leave or are awaited, is not.

use crate::time::{Instant, Nanos};

const PAUSE: Nanos = Nanos::micros(16);
/// A batch this large shares its lines already.
const FULL_BATCH_PACKETS: u32 = 16;
/// How far arrivals must be ahead of departures, each of which counts this many times.
const STREAM_PACKETS: u32 = 64;
const DEPARTURE_WEIGHT: u32 = 8;

#[derive(Default)]
pub(super) struct Moderation {
    lead: u32,
    paused_until: Instant,
}

impl Moderation {
    #[inline]
    pub fn is_paused(&self, now: Instant) -> bool {
        now < self.paused_until
    }

    /// Notes a batch for this worker's own queue pairs, which still await this many packets. Returns
    /// whether a pause begins.
    #[inline]
    pub fn note_arrivals(&mut self, now: Instant, packets: u32, awaited: u32) -> bool {
        self.lead = (self.lead + packets).min(STREAM_PACKETS + 4 * DEPARTURE_WEIGHT);
        let pauses = self.lead >= STREAM_PACKETS
            && (1..FULL_BATCH_PACKETS).contains(&packets)
            && !(1..STREAM_PACKETS).contains(&awaited);
        if pauses {
            self.paused_until = now + PAUSE;
        }
        pauses
    }

    #[inline]
    pub fn note_departures(&mut self, packets: u32) {
        self.lead = self.lead.saturating_sub(packets * DEPARTURE_WEIGHT);
        if self.lead < STREAM_PACKETS {
            self.end_pause();
        }
    }

    #[inline]
    pub fn end_pause(&mut self) {
        self.paused_until = Instant(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1000 single arrivals begin a pause, when one in `period` is answered.
    fn pauses(moderation: &mut Moderation, period: u64, awaited: impl Fn(u32) -> u32) -> usize {
        let pauses = |&packet: &u64| {
            let now = Instant(packet * PAUSE.0);
            assert!(!moderation.is_paused(now), "a pause outlasted its time");
            let begins = moderation.note_arrivals(now, 1, awaited(packet as u32));
            assert_eq!(moderation.is_paused(now), begins);
            moderation.note_departures((packet % period == 0).into());
            begins
        };
        let count = (0..1000).filter(pauses).count();
        moderation.end_pause();
        count
    }

    #[test]
    fn a_stream_is_paused_and_a_conversation_is_not() {
        for (period, expected) in [(1, 0..=0), (8, 0..=0), (16, 850..=900), (32, 900..=950)] {
            let count = pauses(&mut Moderation::default(), period, |_| 0);
            assert!(expected.contains(&count), "{count} pauses with one packet in {period} answered");
        }
    }

    #[test]
    fn the_end_of_a_read_is_never_kept_waiting() {
        assert_eq!(pauses(&mut Moderation::default(), 32, |packet| 32 - packet % 32), 0);
        assert!(pauses(&mut Moderation::default(), 32, |_| 256) > 900);
    }

    #[test]
    fn a_conversation_after_a_stream_is_soon_left_alone() {
        let mut moderation = Moderation::default();
        pauses(&mut moderation, 1000, |_| 0);
        assert_eq!(pauses(&mut moderation, 1, |_| 0), 5);
    }
}
