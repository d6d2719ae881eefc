//! A queue pair's state and attributes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use crate::memory::Access;
use crate::path::Path;
use crate::time::Nanos;
use crate::wire::{Mtu, Psn, Qpn};

/// The states of a queue pair (IBA 10.3.1). The values are those of libibverbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// As created: nothing may be posted.
    #[default]
    Reset = 0,
    /// Receives may be posted, but no packet is taken.
    Init = 1,
    /// RTR: it responds, and sends nothing of its own.
    ReadyToReceive = 2,
    /// RTS: it does everything.
    ReadyToSend = 3,
    /// SQD: it finishes the requests under way, and starts no more.
    SendQueueDrained = 4,
    /// SQE: a send failed on an unreliable queue pair, which still receives.
    SendQueueError = 5,
    /// Every request is flushed.
    Error = 6,
}

impl State {
    const ALL: [Self; 7] = [
        Self::Reset,
        Self::Init,
        Self::ReadyToReceive,
        Self::ReadyToSend,
        Self::SendQueueDrained,
        Self::SendQueueError,
        Self::Error,
    ];

    /// From the value that libibverbs uses.
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    pub(super) fn takes_packets(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// A copy of a queue pair's state that posting threads can read.
#[derive(Debug, Default)]
pub struct SharedState {
    state: AtomicU8,
    heard: AtomicBool,
}

impl SharedState {
    /// The state a moment ago.
    #[inline]
    pub fn get(&self) -> State {
        State::from_code(self.state.load(Ordering::SeqCst).into()).unwrap_or(State::Error)
    }

    /// Whether it was RTS a moment ago.
    #[inline]
    pub fn is_ready_to_send(&self) -> bool {
        self.state.load(Ordering::SeqCst) == State::ReadyToSend as u8
    }

    pub(super) fn set(&self, state: State) {
        self.state.store(state as u8, Ordering::SeqCst);
    }

    /// Whether a packet has arrived from the peer since the last reset.
    pub fn has_heard(&self) -> bool {
        self.heard.load(Ordering::Relaxed)
    }

    pub(super) fn set_heard(&self, heard: bool) {
        self.heard.store(heard, Ordering::Relaxed);
    }
}

/// The attributes that transitions set. The caller has checked their ranges.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether a datagram queue pair goes without its own copy of what it sends to a group.
    pub blocks_own_multicast: bool,
    /// Whether it neither sends nor heeds congestion notifications.
    pub forgoes_dcqcn: bool,
    /// What peers may do.
    pub access: Access,
    /// The key that datagrams must carry.
    pub queue_key: u32,
    /// The way to the peer of a connected queue pair.
    pub path: Option<Arc<Path>>,
    /// The peer's queue pair.
    pub peer: Qpn,
    /// The path MTU, or for datagrams the port's.
    pub mtu: Mtu,
    /// The first PSN to expect; it takes effect on entering RTR.
    pub receive_psn: Psn,
    /// The first PSN to send; it takes effect on going from RTR to RTS.
    pub send_psn: Psn,
    /// The ACK timeout is 4.096 µs times two to this power, or to 14 if that is more; zero is none.
    pub timeout: u8,
    /// Timeouts in a row that are retried.
    pub retry_count: u8,
    /// RNR NAKs in a row that are retried; seven is without end.
    pub rnr_retry: u8,
    /// The wait that our RNR NAKs ask for.
    pub min_rnr_timer: u8,
    /// READs and atomics that we may have outstanding.
    pub max_reads: u8,
    /// READs and atomics that the peer may have outstanding. Any number but zero allows the most.
    pub max_peer_reads: u8,
    /// Whether draining the send queue ends with an event.
    pub notify_drained: bool,
    /// The most that it sends, in kb/s of whole frames; zero is no limit.
    pub rate_limit_kbps: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            blocks_own_multicast: false,
            forgoes_dcqcn: false,
            access: Access::empty(),
            queue_key: 0,
            path: None,
            peer: Qpn::default(),
            mtu: Mtu::Bytes256,
            receive_psn: Psn::default(),
            send_psn: Psn::default(),
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            max_reads: 0,
            max_peer_reads: 0,
            notify_drained: false,
            rate_limit_kbps: 0,
        }
    }
}

/// The floor under the ACK timeout, 67 ms. A peer's thread can nap or lose its core for several
/// milliseconds, and even a connection without retries must outlast that.
const MIN_TIMEOUT: u8 = 14;

impl Settings {
    pub(super) fn ack_timeout(&self) -> Nanos {
        if self.timeout == 0 { Nanos::FOREVER } else { Nanos(4096 << self.timeout.max(MIN_TIMEOUT)) }
    }
}

/// The wait that an RNR NAK's five bits stand for (IBA 9.7.5.2.8): from 10 µs, doubling every
/// second code, with zero as the longest.
pub(super) fn rnr_delay(code: u8) -> Nanos {
    let tens_of_micros = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Nanos::micros(10 * tens_of_micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_match_the_specification() {
        for (code, micros) in
            [(0, 655_360), (1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (26, 81_920), (31, 491_520)]
        {
            assert_eq!(rnr_delay(code), Nanos::micros(micros), "code {code}");
        }
    }
}
