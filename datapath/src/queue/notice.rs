//! What the transport tells the application outside completions: events, and why something failed.

use std::sync::Arc;

use crate::memory::AccessError;
use crate::path::Path;
use crate::wire::{Mtu, Qpn};

/// Hears an object's notices. It runs on a worker, so it must not wait for one.
pub type Observer = Arc<dyn Fn(Notice) + Send + Sync>;

/// Something that an object's owner should know.
#[derive(Clone, Debug)]
pub enum Notice {
    /// An armed completion queue got an entry.
    Completion,
    /// A moderated one got an entry, and holds the notice back until it has more or is told to release it.
    Held,
    /// What `ibv_get_async_event` would give.
    Event(Event),
    /// A work request or a peer's request failed.
    Fault(Arc<Fault>),
}

/// An asynchronous event (IBA 11.6.3). The values are those of libibverbs, where it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A completion queue was full and lost an entry.
    CompletionOverrun = 0,
    /// A queue pair failed because it could not report a completion.
    QueuePairFatal = 1,
    /// A peer's request was against the protocol, and the queue pair failed.
    InvalidRequest = 2,
    /// A peer's request did not pass an access check, and the queue pair failed.
    AccessViolation = 3,
    /// The first packet reached a queue pair that is ready to receive but not to send.
    Established = 4,
    /// The requests under way when the send queue was told to drain have completed.
    SendQueueDrained = 5,
    /// The interface is gone.
    DeviceFatal = 8,
    /// The link came up.
    PortActive = 9,
    /// The link went down.
    PortDown = 10,
    /// A shared receive queue fell below its limit.
    SharedReceiveLimit = 15,
    /// A failed queue pair will take nothing more from its shared receive queue.
    LastReceiveReached = 16,
    /// The GID table changed.
    GidChange = 18,
    /// Too many events were unread, and later ones were lost: the device's, or those of a completion
    /// queue's channel.
    EventOverrun = 255,
}

/// A failure on one queue pair, as one line for a person.
#[derive(Debug, thiserror::Error)]
#[error("QP {queue_pair}: {cause}")]
pub struct Fault {
    /// The one of this device, even if the peer is at fault.
    pub queue_pair: Qpn,
    /// It names the remedy too.
    pub cause: Cause,
}

/// What went wrong, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Cause {
    #[error("a work request's local memory was refused: {0}")]
    Local(AccessError),
    #[error("refused a peer's request: {0}")]
    Denied(AccessError),
    #[error(
        "refused a peer's request: the queue pair's access flags lack {0}; set it in the transition to INIT"
    )]
    NotEnabled(crate::memory::Access),
    #[error("refused a peer's request: {0}")]
    Invalid(&'static str),
    #[error(
        "refused a peer's request: SRQ {number:#08x} is not in the queue pair's XRC domain; name one that this process has created there"
    )]
    UnknownSrq { number: u32 },
    #[error(
        "the peer sent {bytes} bytes in a packet that does not fit path MTU {mtu}; give both ends the same path MTU"
    )]
    UnequalMtu { bytes: usize, mtu: Mtu },
    #[error(
        "a message of at least {bytes} bytes does not fit the posted receive of {capacity}; post larger receives"
    )]
    ReceiveTooSmall { bytes: u64, capacity: u64 },
    #[error("a datagram of {bytes} bytes does not fit MTU {mtu}; send less, or use a connected queue pair")]
    DatagramTooLong { bytes: u32, mtu: Mtu },
    #[error("no answer from QP {peer} at {path} after {attempts} attempts; {}", match heard {
        true => "it was heard from before, so its process or queue pair has gone, or the path has broken",
        false => "nothing was ever heard from it, so check its GID, QP number and PSN, that it is in RTR, and that both ends share a VLAN and UDP port that the network passes",
    })]
    NoAnswer { peer: Qpn, path: Arc<Path>, attempts: u8, heard: bool },
    #[error(
        "QP {peer} at {path} had no receive posted in {attempts} attempts; post receives there first, or raise rnr_retry"
    )]
    NeverReady { peer: Qpn, path: Arc<Path>, attempts: u8 },
    #[error("QP {peer} at {path} refused the request; {advice}")]
    Refused { peer: Qpn, path: Arc<Path>, advice: &'static str },
    #[error(
        "a frame buffer was lent for another path MTU, IP version or VLAN tagging than the connection has; lend one from this queue pair"
    )]
    FramesMisfit,
    #[error(
        "a datagram's address handle belongs to another protection domain; create it in the queue pair's own"
    )]
    ForeignAddressHandle,
    #[error("the peer's response does not match the request that it answers")]
    BadResponse,
    #[error("its completion queue overran; poll more often, signal fewer requests or make the queue larger")]
    Overrun,
    #[error("the process on this host that had its peer, QP {peer}, has died")]
    PeerDied { peer: Qpn },
    #[error("its interface is gone")]
    InterfaceGone,
    #[error("its failure was injected, by \"qp-error\"")]
    Injected,
}
