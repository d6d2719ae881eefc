//! What must be true of a manager between any two calls, for the tests and the fuzzer to check.

use super::Manager;
use super::connection::State;

impl Manager {
    /// Panics unless every timer and index entry belongs to a connection that needs it, and the reverse.
    pub fn assert_consistent(&self) {
        let Self { connections, context, .. } = self;
        for (&id, it) in connections {
            let awaits_answer =
                matches!(it.state, State::ReqSent | State::RepSent | State::DreqSent | State::SidrReqSent);
            assert_eq!(it.id(), id);
            assert_eq!(it.unanswered.is_some(), awaits_answer, "{it:?}");
            assert_eq!(it.deadline.is_some(), awaits_answer || it.state == State::Draining, "{it:?}");
            assert!(it.deadline.is_none_or(|at| context.deadlines.contains(&(at, id))), "{it:?}");
            assert!(!it.released || it.state == State::DreqSent, "{it:?}");
            if let Some(origin) = it.origin {
                assert_eq!(context.by_remote_id.get(&(origin.peer, origin.id)), Some(&id), "{it:?}");
            }
        }
        assert_eq!(context.deadlines.len(), connections.values().filter_map(|it| it.deadline).count());
        assert_eq!(context.by_remote_id.len(), connections.values().filter_map(|it| it.origin).count());
        for (&key, id) in &context.by_remote_queue_pair {
            let it = &connections[id];
            assert!(!matches!(it.state, State::Draining | State::Closed), "{it:?}");
            assert_eq!(it.terms.map(|terms| (it.path.remote, terms.remote_queue_pair)), Some(key));
        }
    }

    /// The host at the other end.
    #[cfg(fuzzing)]
    pub fn peer(&self, id: super::CommunicationId) -> Option<std::net::IpAddr> {
        Some(self.connections.get(&id)?.path.remote)
    }
}
