//! The one acknowledgement that a responder owes, and when it should leave.
//!
//! In a conversation the application answers each message at once, and a frame costs its sender
//! microseconds, so the ACK is held for a moment and follows the answer. Holding relies on somebody
//! driving the worker again soon. When nobody did, it is not tried again for a while.

use crate::time::{Instant, Nanos};
use crate::wire::{Header, Syndrome};

const HOLD: Nanos = Nanos::micros(3);
/// A held ACK that leaves this long after it was due was forgotten.
const FORGOTTEN: Nanos = Nanos::micros(200);
/// The messages that are acknowledged at once after that.
const PENALTY_MESSAGES: u16 = 256;

#[derive(Default)]
pub(super) struct Acknowledger {
    owed: Option<Syndrome>,
    held_until: Option<Instant>,
    /// Whether this end has sent a request since the last message arrived.
    spoke: bool,
    penalty: u16,
}

impl Acknowledger {
    #[inline]
    pub fn owed(&self) -> Option<Syndrome> {
        self.owed
    }

    /// Replaces what is owed with something that leaves at once.
    pub fn owe(&mut self, syndrome: Syndrome) {
        (self.owed, self.held_until) = (Some(syndrome), None);
    }

    #[inline]
    pub fn settle(&mut self) {
        (self.owed, self.held_until) = (None, None);
    }

    /// A request was carried out, so a NAK that has not yet left is out of date.
    #[inline]
    pub fn note_accepted(&mut self, now: Instant, header: &Header, awaited: bool) {
        let conversing = header.opcode.position.ends() && std::mem::take(&mut self.spoke);
        if self.owed.is_some() {
            self.owed = Some(Syndrome::Ack);
        } else if header.ack_request && header.opcode.kind.is_acknowledged() {
            self.penalty = self.penalty.saturating_sub(1);
            self.owed = Some(Syndrome::Ack);
            self.held_until = (conversing && !awaited && self.penalty == 0).then(|| now + HOLD);
        }
    }

    /// The answer has left, and the ACK may follow.
    #[inline]
    pub fn note_own_request(&mut self) {
        (self.spoke, self.held_until) = (true, None);
    }

    #[inline]
    pub fn is_due(&mut self, now: Instant) -> bool {
        let Some(due) = self.held_until else { return true };
        if now - due > FORGOTTEN {
            self.penalty = PENALTY_MESSAGES;
        }
        now >= due
    }
}
