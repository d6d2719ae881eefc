//! Going away: what each connection's peer must be told, now or by whoever outlives this process.

use std::time::Instant;

use super::connection::{Connection, State};
use super::context::Context;
use super::message::{Body, CommunicationId, Detail, Reject, RejectReason, Subject};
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
            give_up(self.guid, connection, &mut self.context);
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
    let refusal = |subject| Body::Reject(Reject::new(ids, subject, RejectReason::REFUSED));
    let body = match connection.state {
        State::RequestSent => timeout(guid, connection),
        State::RequestReceived { .. } => refusal(Subject::Request),
        State::ReplyReceived => refusal(Subject::Reply),
        State::ReplySent | State::Established | State::DisconnectSent => {
            Body::Disconnect { ids, receiver_queue_pair: connection.terms?.remote_queue_pair }
        }
        State::LookupSent | State::LookupReceived { .. } | State::Draining | State::Closed => return None,
    };
    Some(Transmit { path: connection.path, bytes: connection.message(body).encode() })
}

/// Stops waiting for an answer. The peer may have heard us all along, so it is told.
pub(super) fn give_up(guid: u64, connection: &mut Connection, context: &mut Context) {
    match connection.state {
        State::LookupSent => context.close(connection),
        _ => context.answer_and_close(connection, timeout(guid, connection)),
    }
}

fn timeout(guid: u64, connection: &Connection) -> Body {
    let reject = Reject::new(connection.ids, Subject::Other, RejectReason::TIMEOUT);
    Body::Reject(Reject { detail: Detail::SenderGuid(guid), ..reject })
}
