//! The congestion window of a path: how many packets its queue pairs may have in flight together.
//!
//! Nothing on an AF_XDP path pushes back on a sender, so the window is what keeps the peer's ring
//! and the queues on the way from overflowing. It counts requests, resends and the responses that
//! READs have asked for. It grows with progress, and shrinks once for each flight that loses something.
//!
//! More senders may share a queue than it holds packets. So the window can shrink to a fraction of a
//! packet, which is one packet with a rest after each answer.

use super::reorder::REACH_PACKETS;
use crate::time::{Instant, Nanos};

/// The most that a queue pair sends before the next one's turn.
pub const TURN_PACKETS: u32 = 16;
/// The same when no other is ready. A run has a word with a bit for each packet.
pub const LONE_TURN_PACKETS: u32 = u32::BITS;
/// The most that one queue pair has in flight, which is how far a responder keeps packets beyond a gap.
pub(super) const MAX_FLIGHT_PACKETS: u32 = REACH_PACKETS as u32;

const INITIAL_PACKETS: f32 = 32.0;
const MIN_PACKETS: f32 = 1.0 / 16.0;
/// Half of the longest frames that a default receive ring holds.
const MAX_PACKETS: f32 = 512.0;
/// The most that one packet's answer adds, as a share of the window. A small window that grew by a
/// packet in each round trip would lose most of what it sent; this holds it to about one in nine.
const MAX_GROWTH: f32 = 1.0 / 32.0;
/// Up to this size it rests after each answer, by chance for up to this much of a round trip.
const SMALL_PACKETS: u32 = 8;
const MAX_JITTER: f32 = 0.25;
const MAX_ACK_INTERVAL: u32 = 32;

/// Where a queue pair stands among those that wait for its path's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// No other waits.
    Alone,
    /// Others wait behind it.
    First,
    /// Another is ahead of it.
    Behind,
}

/// What a queue pair may have in flight by the end of one turn.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// At this many packets it waits for its own to be answered.
    pub share: u32,
    /// At this many it waits in line.
    pub ceiling: u32,
    /// The fewest responses that are worth a READ request of their own.
    pub piece: u32,
}

impl Allowance {
    #[inline]
    pub fn limit(self) -> u32 {
        self.share.min(self.ceiling)
    }
}

/// How far a queue pair had sent when it first saw the window at its present epoch. Packets before
/// that went out under a larger window, and their loss has been answered.
#[derive(Clone, Copy, Default)]
pub(super) struct Epoch {
    number: u64,
    first: u64,
}

/// One path's window.
pub struct Window {
    /// What its queue pairs had in flight after their last turns. During a turn, only the others.
    pub in_flight: u32,
    size: f32,
    /// The size in whole packets, and at least one.
    packets: u32,
    opens_at: Instant,
    /// How often it has shrunk. Until the first time it doubles in each round trip.
    epoch: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            in_flight: 0,
            size: INITIAL_PACKETS,
            packets: INITIAL_PACKETS as u32,
            opens_at: Instant(0),
            epoch: 0,
        }
    }
}

impl Window {
    /// For a path within one host, whose rings make a sender wait and so need not be probed.
    pub fn open_wide(&mut self) {
        self.resize(MAX_PACKETS);
    }

    /// Whether there is enough room to be worth a turn.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight + self.least_turn() <= self.packets
    }

    /// The end of its rest.
    #[inline]
    pub fn opens_at(&self) -> Instant {
        self.opens_at
    }

    /// Room is given out in no smaller pieces than this, since each costs an ACK or a READ request.
    #[inline]
    pub(super) fn least_turn(&self) -> u32 {
        self.ack_interval().min(TURN_PACKETS)
    }

    /// The most packets between requests for an ACK, so that the window never runs dry.
    #[inline]
    pub(super) fn ack_interval(&self) -> u32 {
        (self.packets / 4).clamp(1, MAX_ACK_INTERVAL)
    }

    /// For the turn of a queue pair that has `flying` packets in flight.
    #[inline]
    pub(super) fn allowance(&self, now: Instant, flying: u32, standing: Standing) -> Allowance {
        let room = match (self.packets.saturating_sub(self.in_flight + flying), standing) {
            (room, _) if room < self.least_turn() || now < self.opens_at => 0,
            (room, Standing::Alone) => room,
            (room, Standing::First) => room.min(TURN_PACKETS),
            (_, Standing::Behind) => 0,
        };
        // One whose peer is slow or dead would gather the whole window, turn by turn.
        let is_shared = self.in_flight != 0 || standing != Standing::Alone;
        Allowance {
            share: if is_shared { self.packets.div_ceil(2) } else { MAX_FLIGHT_PACKETS },
            ceiling: flying + room,
            piece: self.least_turn().max(if is_shared { 0 } else { self.packets / 8 }),
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self, now: Instant, rtt: Nanos, packets: u32) {
        // A window that is mostly unused has not been shown to fit the path.
        if 2 * self.in_flight >= self.packets && self.size < MAX_PACKETS {
            self.resize(if self.epoch == 0 {
                self.size + packets as f32
            } else {
                self.size + packets as f32 * self.size.recip().min(self.size * MAX_GROWTH)
            });
        }
        if self.packets <= SMALL_PACKETS {
            self.rest(now, rtt);
        }
    }

    /// A packet that an answer releases at once takes the very place in the queue that came free. Those
    /// who have a place would keep it for good, so a little is added by chance.
    #[cold]
    fn rest(&mut self, now: Instant, rtt: Nanos) {
        let round_trips =
            (self.size.recip() - 1.0).max(0.0) + fastrand::Rng::with_seed(now.0).f32() * MAX_JITTER;
        self.opens_at = now + Nanos((rtt.0 as f32 * round_trips) as u64);
    }

    #[inline]
    fn resize(&mut self, size: f32) {
        self.size = size.clamp(MIN_PACKETS, MAX_PACKETS);
        self.packets = (self.size as u32).max(1);
    }

    /// A queue pair is about to send from packet `next` on, as much as the window allows.
    #[inline]
    pub(super) fn note_turn(&self, epoch: &mut Epoch, next: u64) {
        if epoch.number != self.epoch {
            *epoch = Epoch { number: self.epoch, first: next };
        }
    }

    /// A queue pair's packet `missing` is lost. If that `may_be_chance`, a small window stays as it is,
    /// since a link that loses at random gains nothing from a slower sender.
    #[cold]
    pub(super) fn note_loss(&mut self, epoch: Epoch, missing: u64, may_be_chance: bool) {
        let is_news = epoch.number == self.epoch && missing >= epoch.first;
        if is_news && !(may_be_chance && self.packets <= SMALL_PACKETS) {
            // The first loss ends a growth that doubled every round trip, so it overshot by more.
            self.resize(self.size * if self.epoch == 0 { 0.5 } else { 0.75 });
            self.epoch += 1;
        }
    }
}
