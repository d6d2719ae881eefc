//! What a requester remembers while it recovers from a loss; see [`super::probes`].

use crate::transport::reorder::{Connection, Place};

/// The one packet that is sent again after a loss, before any other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// The first after a loss. It goes ahead of other queue pairs, while what followed is still kept.
    Urgent,
    /// Any other. Those of stalled connections go on and on, so they wait their turn.
    Patient,
}

/// What is known of the packets beyond `acknowledged`.
#[derive(Default)]
pub(super) struct Gaps {
    connection: Connection,
    /// The responder has answered every request before this packet.
    pub answered_until: u64,
    /// The request that a sequence NAK said is missing.
    pub nak_sequence: Option<u64>,
    /// The end of the last probe after which the rest was taken to be on its way.
    pub resumed_from: Option<u64>,
    /// The end of those that a silence had written off, and that then proved to be slow. They stay out of
    /// the window, which has given their room to others.
    pub lapsed_until: u64,
    /// The packets at the end of those sent that asked for no ACK.
    pub unrequested: u32,
}

impl Gaps {
    pub fn place(&self, sequence: u64) -> Place {
        Place { connection: self.connection, sequence }
    }
}
