//! Requests for a port that was just bound, or whose listener has just closed, kept briefly in case one opens.
//!
//! qperf's server names its port before it listens. perftest's listens twice on one port, for datagrams the second
//! time in the other port space, and tells its client to connect before that. Both count on the client being the
//! slower, and fail on a rejection. Where the server is Linux, which keeps nothing, the client must wait instead: a
//! port that this side is still connected to is asked again before its rejection is believed.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::mad::{Addressing, CommunicationId, Mad};
use super::path::Path;

/// How long a request is kept before it is rejected after all.
const GRACE: Duration = Duration::from_millis(500);
/// For how long a listener is expected.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PORTS: usize = 16;
const MAX_REQUESTS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Grace {
    expected: VecDeque<(u16, Instant)>,
    kept: VecDeque<(Instant, Path, Mad)>,
    /// The latest connection that this side asked for and got, and the port that accepted it.
    pub latest_accepted: Option<(CommunicationId, SocketAddr)>,
}

impl Grace {
    pub fn expect_listener(&mut self, now: Instant, port: u16) {
        self.expected.truncate(MAX_PORTS - 1);
        self.expected.push_front((port, now + MEMORY));
    }

    pub fn expects_listener(&self, now: Instant, wanted: Addressing) -> bool {
        self.expected.iter().any(|&(port, until)| port == wanted.destination.port() && now < until)
    }

    /// Returns false if there is no room. The sender then repeats its request.
    pub fn keep(&mut self, now: Instant, path: Path, request: Mad) -> bool {
        let room = self.kept.len() < MAX_REQUESTS;
        self.kept.extend(room.then_some((now + GRACE, path, request)));
        room
    }

    /// Gives up the requests that `is_due` picks by their deadline, path and contents, oldest first.
    pub fn take(&mut self, is_due: impl Fn(Instant, Path, &Mad) -> bool) -> Vec<(Path, Mad)> {
        let (due, kept): (VecDeque<_>, _) = self.kept.drain(..).partition(|it| is_due(it.0, it.1, &it.2));
        self.kept = kept;
        due.into_iter().map(|(_, path, request)| (path, request)).collect()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.kept.front().map(|&(deadline, ..)| deadline)
    }
}
