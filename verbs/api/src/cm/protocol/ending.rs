//! Going away: what each connection's peer must be told, now or by whoever outlives this process.

use std::time::Instant;

use super::connection::{Connection, State};
use super::mad::{Body, CommunicationId, Rej, RejectReason, Subject};
use super::{Manager, Transmit};

impl Manager {
    /// Admits no more requests, and returns every connection, for [`hang_up`](Self::hang_up).
    pub fn shut(&mut self) -> Vec<CommunicationId> {
        self.context.listeners = Default::default();
        self.connections.keys().copied().collect()
    }

    /// Tells a peer that this side is going away, whatever the connection's state.
    pub fn hang_up(&mut self, now: Instant, id: CommunicationId) {
        if self.reject(id, &[]).is_err()
            && self.disconnect(now, id).is_err()
            && let Some(connection) = self.connections.get_mut(&id)
        {
            self.context.give_up(self.guid, connection);
        }
    }

    /// Whether a message of this connection is still being repeated.
    pub fn awaits_answer(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_some_and(|it| it.unanswered.is_some())
    }

    /// A connection that has changed, and what its peer must hear if this process were to end now.
    pub fn poll_last_word(&mut self) -> Option<(CommunicationId, Option<Transmit>)> {
        let id = self.context.changed.pop_first()?;
        Some((id, self.connections.get(&id).and_then(|connection| last_word(self.guid, connection))))
    }
}

fn last_word(guid: u64, connection: &Connection) -> Option<Transmit> {
    let ids = connection.ids;
    let refusal = |subject| Body::Rej(Rej::new(ids, subject, RejectReason::REFUSED));
    let body = match connection.state {
        State::ReqSent => Body::Rej(Rej::timeout(ids, guid)),
        State::ReqReceived { .. } => refusal(Subject::Req),
        State::RepReceived => refusal(Subject::Rep),
        State::RepSent | State::Established | State::DreqSent => {
            Body::Dreq { ids, receiver_queue_pair: connection.terms?.remote_queue_pair }
        }
        State::SidrReqSent | State::SidrReqReceived { .. } | State::Draining | State::Closed => return None,
    };
    Some(Transmit { path: connection.path, bytes: connection.message(body).encode() })
}
