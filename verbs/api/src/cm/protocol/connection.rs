//! The record of one connection or lookup.

use std::net::IpAddr;
use std::time::Instant;

use xroce_datapath::wire::{Psn, Qpn};

use super::listeners::Binding;
use super::mad::{Body, CommunicationId, Ids, Mad, Offer, Route, Timeout};
use super::path::Path;
use super::retry::Retry;

/// What tells a request from every other, and matches its duplicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Origin {
    pub peer: IpAddr,
    pub id: CommunicationId,
    /// A restarted peer may hand out an id again, but hardly with the same random numbers.
    pub fingerprint: u64,
}

/// What the two sides agreed, from this side's point of view: all that its queue pair needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    /// How packets travel.
    pub route: Route,
    /// The peer's queue pair.
    pub remote_queue_pair: Qpn,
    /// The PSN of this side's first request.
    pub send_psn: Psn,
    /// The PSN of the peer's first request.
    pub receive_psn: Psn,
    /// How many of the peer's reads and atomics to serve at once.
    pub responder_resources: u8,
    /// How many reads and atomics may be outstanding at the peer.
    pub initiator_depth: u8,
    /// How often to resend after a timeout.
    pub retry_count: u8,
    /// How often to resend to a receiver that is not ready; 7 means for ever.
    pub rnr_retry_count: u8,
}

impl Terms {
    /// Mirrors what the peer offered.
    pub(super) fn answering(offer: &Offer, route: Route, send_psn: Psn, receive_psn: Psn) -> Self {
        Self {
            route,
            remote_queue_pair: offer.queue_pair,
            send_psn,
            receive_psn,
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    ReqSent,
    RepReceived,
    ReqReceived {
        peer_timeout: Timeout,
    },
    RepSent,
    Established,
    DreqSent,
    /// Disconnected, while packets for the queue pair may still be on their way.
    Draining,
    SidrReqSent,
    SidrReqReceived {
        port: u16,
    },
    /// Over, and kept only until the owner releases it.
    Closed,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub state: State,
    pub path: Path,
    pub ids: Ids,
    pub transaction: u64,
    pub queue_pair: Qpn,
    /// Known once the peer's REQ or REP has arrived.
    pub terms: Option<Terms>,
    /// The request that made this, on the listening side.
    pub origin: Option<Origin>,
    /// Whether the sender of that request is known to have had our REP.
    pub confirmed: bool,
    /// The backlog that this takes a place in.
    pub waiting_at: Option<Binding>,
    pub unanswered: Option<(Mad, Retry)>,
    pub deadline: Option<Instant>,
    pub rejections_ignored: u8,
    pub has_disconnect_timed_out: bool,
    /// Whether the owner has let go, so that only a DREQ keeps the record alive.
    pub released: bool,
}

impl Connection {
    pub fn new(state: State, path: Path, ids: Ids, transaction: u64) -> Self {
        Self {
            state,
            path,
            ids,
            transaction,
            queue_pair: Qpn::default(),
            terms: None,
            origin: None,
            confirmed: false,
            waiting_at: None,
            unanswered: None,
            deadline: None,
            rejections_ignored: 0,
            has_disconnect_timed_out: false,
            released: false,
        }
    }

    /// The local id. [`Self::ids`] is as this side writes it.
    pub fn id(&self) -> CommunicationId {
        self.ids.sender
    }

    pub fn message(&self, body: Body) -> Mad {
        Mad { transaction: self.transaction, body }
    }

    /// Whether a message with these ids, along this path, comes from this connection's peer.
    pub fn is_from_peer(&self, path: Path, ids: Ids) -> bool {
        let unnamed = matches!(self.state, State::ReqSent | State::SidrReqSent);
        path.remote == self.path.remote && (unnamed || ids.sender == self.ids.receiver)
    }
}
