//! What a manager gives back: datagrams to send, news for the application, and counts.

use xroce_datapath::wire::Qpn;
use xroce_share::mad_layout::DATAGRAM_BYTES;

use super::listeners::Binding;
use super::mad::{LookupStatus, Offer, RejectReason};
use super::path::Path;

/// A management datagram to send from queue pair 1 to the peer's.
#[derive(Clone, Debug)]
pub(crate) struct Transmit {
    pub path: Path,
    pub bytes: [u8; DATAGRAM_BYTES],
}

/// What the owner of a connection needs to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// A new connection or lookup, which the listener's owner now owns. A lookup offers only private data.
    Requested {
        listener: Binding,
        path: Path,
        remote_port: u16,
        offer: Offer,
    },
    /// The peer accepted. Ready the queue pair, then [`establish`](super::Manager::establish).
    Replied(Offer),
    /// The peer confirmed our acceptance.
    Established,
    Rejected {
        reason: RejectReason,
        private_data: Vec<u8>,
    },
    /// No answer came to any try.
    TimedOut,
    Disconnected,
    /// No more packets are expected for the disconnected queue pair.
    Drained,
    Found {
        queue_pair: Qpn,
        qkey: u32,
        private_data: Vec<u8>,
    },
    NotFound {
        status: LookupStatus,
        private_data: Vec<u8>,
    },
}

/// Why the manager turned a call down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    WrongState,
    PrivateDataTooLong { bytes: usize, limit: usize },
    TooManyConnections { limit: usize },
    OutOfMemory,
}

/// What a device's connection manager has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections and lookups that exist now.
    pub connections: u64,
    /// Messages sent, repetitions included.
    pub sent: u64,
    /// Messages repeated because no answer came.
    pub retransmitted: u64,
    /// Datagrams that arrived on queue pair 1.
    pub received: u64,
    /// Of those, the ones that were malformed or of a kind that xroce takes no part in.
    pub malformed: u64,
    /// Messages about no connection that exists here.
    pub unmatched: u64,
    /// Requests for a port that nothing listens on.
    pub no_listener: u64,
    /// Requests dropped for want of room in a backlog, or of memory. Their senders try again.
    pub backlog_full: u64,
    /// Connections ended because the peer used their queue pair for a new one.
    pub stale: u64,
}
