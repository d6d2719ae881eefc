//! The one acknowledgement that a responder owes, and when it should leave.
//!
//! A frame costs its sender microseconds, so in a conversation an ACK is kept out of the way:
//!
//! - It is *held* until the application's reply leaves.
//! - It then *lingers* for the peer's next message, so that one ACK covers several.
//!
//! Each is a guess, that a reply will come and that the peer is not waiting for the ACK. A wrong guess
//! costs its wait once, and is made more and more rarely.

use std::ops::RangeInclusive;

use crate::time::{Instant, Nanos};
use crate::wire::{Opcode, Syndrome};

/// Either wait is twice the time between the peer's last two messages, within these bounds.
const WAIT: RangeInclusive<Nanos> = Nanos::micros(25)..=Nanos::micros(200);
/// The most messages of a conversation that one ACK covers.
const MAX_MESSAGES: u8 = 8;
/// After this many wrong guesses in a row, one is made in every 2^10 chances.
const MAX_LOSSES: u8 = 10;
/// An ACK that leaves this long after it was due found nobody running the worker.
const FORGOTTEN: Nanos = Nanos::micros(200);

#[derive(Default)]
struct Backoff {
    losses: u8,
    /// Chances to pass over before the next try.
    rest: u16,
}

impl Backoff {
    #[inline]
    fn may_try(&mut self) -> bool {
        let ready = self.rest == 0;
        self.rest = self.rest.saturating_sub(1);
        ready
    }

    fn lose(&mut self, late: Nanos) {
        self.losses = if late > FORGOTTEN { MAX_LOSSES } else { (self.losses + 1).min(MAX_LOSSES) };
        self.rest = (1 << self.losses) - 2;
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Timing {
    #[default]
    Now,
    Held,
    Lingering,
    /// In a later step than this one, since frames of one system call may arrive together.
    After,
}

#[derive(Default)]
pub(super) struct Acknowledger {
    owed: Option<Syndrome>,
    timing: Timing,
    /// When a wait ends.
    until: Instant,
    heard_at: Instant,
    wait: Nanos,
    /// The messages that it has been held over.
    messages: u8,
    /// Whether this end has sent a request since the last message arrived.
    spoke: bool,
    hold: Backoff,
    linger: Backoff,
}

impl Acknowledger {
    #[inline]
    pub fn owed(&self) -> Option<Syndrome> {
        self.owed
    }

    /// Replaces what is owed with something that leaves at once.
    pub fn owe(&mut self, syndrome: Syndrome) {
        (self.owed, self.timing) = (Some(syndrome), Timing::Now);
    }

    #[inline]
    pub fn settle(&mut self) {
        (self.owed, self.timing, self.messages) = (None, Timing::Now, 0);
    }

    /// A request was carried out, so a NAK that has not yet left is out of date.
    #[inline]
    pub fn note_accepted(&mut self, now: Instant, opcode: Opcode, ack_request: bool, cannot_reply: bool) {
        let conversing = opcode.position.ends() && std::mem::take(&mut self.spoke);
        let wanted = ack_request && opcode.kind.is_acknowledged();
        let lingered = self.timing == Timing::Lingering;
        if lingered {
            self.linger.losses = 0;
        }
        if wanted || self.owed.is_some() {
            let may_hold = conversing && !cannot_reply && (lingered || self.owed.is_none());
            let hold = may_hold && opcode.kind.is_acknowledged() && self.hold.may_try();
            (self.owed, self.timing) = (Some(Syndrome::Ack), if hold { Timing::Held } else { Timing::Now });
            if conversing {
                let period = now - std::mem::replace(&mut self.heard_at, now);
                self.wait = period.times(2).clamp(*WAIT.start(), *WAIT.end());
                self.until = now + self.wait;
            }
        }
    }

    #[inline]
    pub fn note_own_request(&mut self) {
        self.spoke = true;
    }

    /// The reply that it is held for is about to leave. If that fills the send queue, this end `is_in_lockstep`
    /// with its ACKs, and so most likely is the peer.
    #[inline]
    pub fn release(&mut self, now: Instant, is_in_lockstep: bool) {
        (self.hold.losses, self.messages) = (0, self.messages + 1);
        (self.timing, self.until) = match self.messages {
            MAX_MESSAGES.. => (Timing::After, now + Nanos(1)),
            _ if !is_in_lockstep && self.linger.may_try() => (Timing::Lingering, now + self.wait),
            // The peer is waiting for it, so it shares the reply's system call.
            _ => (Timing::Now, now),
        };
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.timing == Timing::Held
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.owed.is_some() && self.timing == Timing::Now
    }

    #[inline]
    pub fn deadline(&self) -> Instant {
        if self.timing == Timing::Now { Instant::NEVER } else { self.until }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now >= self.deadline() {
            match std::mem::take(&mut self.timing) {
                Timing::Held => self.hold.lose(now - self.until),
                Timing::Lingering => self.linger.lose(now - self.until),
                Timing::After | Timing::Now => {}
            }
        }
    }
}
