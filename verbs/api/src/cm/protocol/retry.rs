//! When an unanswered message is sent again.
//!
//! The specification has one interval for all tries, and Linux makes it 4.3 s. xroce starts short and
//! doubles up to that interval, so one lost packet costs little. Peers must cope with duplicates anyway.

use std::time::Duration;

use super::mad::Timeout;

/// The response time that xroce asks of peers and promises them: 1.07 s.
pub(super) const RESPONSE_TIMEOUT: Timeout = Timeout(18);
/// The most that a peer's request can stretch that to: 4.3 s.
const LONGEST_RESPONSE_TIMEOUT: Timeout = Timeout(20);
/// What an MRA asks for while the application makes up its mind: 69 s.
pub(super) const SERVICE_TIMEOUT: Timeout = Timeout(24);
/// The most that a peer's MRA is granted: 275 s.
const LONGEST_SERVICE_TIMEOUT: Timeout = Timeout(26);
/// The most that the field in a REQ can say.
pub(super) const RETRIES: u8 = 15;
/// A peer that ignores a DREQ has usually exited, so there is less to wait for.
const DISCONNECT_RETRIES: u8 = 5;
/// Five seconds' worth.
const HURRIED_RETRIES: u8 = 6;
const FIRST_INTERVAL: Duration = Timeout(15).duration();

#[derive(Clone, Copy, Debug)]
pub(super) struct Retry {
    pub interval: Duration,
    longest_interval: Duration,
    left: u8,
    /// Whether an MRA has set it. Only the first does, or a peer could keep a connection waiting for good.
    pub is_patient: bool,
}

impl Retry {
    pub const REQUEST: Self = Self {
        interval: FIRST_INTERVAL,
        longest_interval: RESPONSE_TIMEOUT.duration(),
        left: RETRIES,
        is_patient: false,
    };
    pub const DISCONNECT: Self = Self { left: DISCONNECT_RETRIES, ..Self::REQUEST };
    /// For a REP that a thread waits on. No MRA extends it.
    pub const HURRIED: Self = Self { left: HURRIED_RETRIES, is_patient: true, ..Self::REQUEST };

    /// For a REP to a peer that said how long it may take.
    pub fn reply(peer_timeout: Timeout) -> Self {
        let timeout = peer_timeout.clamp(RESPONSE_TIMEOUT, LONGEST_RESPONSE_TIMEOUT);
        Self { longest_interval: timeout.duration(), ..Self::REQUEST }
    }

    /// After an MRA. The tries are spread over the time asked for, so that a lost answer is asked for again.
    pub fn patient(service_timeout: Timeout) -> Self {
        let interval = (service_timeout.min(LONGEST_SERVICE_TIMEOUT).duration() / RETRIES.into())
            .max(RESPONSE_TIMEOUT.duration());
        Self { interval, longest_interval: interval, left: RETRIES, is_patient: true }
    }

    /// The schedule after one more try, unless they are used up.
    pub fn next(self) -> Option<Self> {
        let interval = (self.interval * 2).min(self.longest_interval);
        Some(Self { interval, left: self.left.checked_sub(1)?, ..self })
    }
}
