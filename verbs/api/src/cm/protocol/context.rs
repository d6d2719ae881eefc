//! What connections share (timers, indexes and output), and the steps that change a connection
//! together with them. Every timer and index entry of a connection is gone once it has finished.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use xroce_datapath::wire::{Mtu, Qpn};

use super::connection::{Connection, State};
use super::grace::Grace;
use super::listeners::Listeners;
use super::mad::{Body, CommunicationId, Mad, Rej, RejectReason, Subject};
use super::path::Path;
use super::retry::Retry;
use super::timewait::Timewait;
use super::{Counters, Notice, Transmit};

/// How long packets for a disconnected queue pair are taken to be on their way.
const DRAIN_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Context {
    pub listeners: Listeners,
    pub grace: Grace,
    pub timewait: Timewait,
    /// Live connections of the listening side, by the peer's name for them.
    pub by_remote_id: HashMap<(IpAddr, CommunicationId), CommunicationId>,
    /// Live connections by the peer's queue pair, which can be in only one.
    pub by_remote_queue_pair: HashMap<(IpAddr, Qpn), CommunicationId>,
    pub deadlines: BTreeSet<(Instant, CommunicationId)>,
    pub transmits: VecDeque<Transmit>,
    pub notices: VecDeque<(CommunicationId, Notice)>,
    /// The connections whose last word may have changed.
    pub changed: BTreeSet<CommunicationId>,
    pub refused_mtu: Option<(Path, Mtu, Mtu)>,
    pub counters: Counters,
}

impl Context {
    pub fn send(&mut self, path: Path, message: &Mad) {
        self.counters.sent += 1;
        self.transmits.push_back(Transmit { path, bytes: message.encode() });
    }

    pub fn send_once(&mut self, connection: &Connection, body: Body) {
        self.send(connection.path, &connection.message(body));
    }

    pub fn send_until_answered(
        &mut self,
        now: Instant,
        connection: &mut Connection,
        body: Body,
        retry: Retry,
    ) {
        let message = connection.message(body);
        self.send(connection.path, &message);
        connection.unanswered = Some((message, retry));
        self.changed.insert(connection.id());
        self.set_deadline(connection, Some(now + retry.interval));
    }

    pub fn set_deadline(&mut self, connection: &mut Connection, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut connection.deadline, deadline) {
            self.deadlines.remove(&(old, connection.id()));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, connection.id())));
    }

    /// Moves to a state in which nothing is awaited.
    pub fn settle(&mut self, connection: &mut Connection, state: State) {
        connection.state = state;
        connection.unanswered = None;
        self.changed.insert(connection.id());
        self.set_deadline(connection, None);
    }

    pub fn notify(&mut self, connection: &Connection, notice: Notice) {
        if !connection.released {
            self.notices.push_back((connection.id(), notice));
        }
    }

    /// The listening side has learnt that its REP arrived.
    pub fn confirm(&mut self, connection: &mut Connection) {
        if connection.state == State::RepSent {
            connection.confirmed = true;
            self.settle(connection, State::Established);
            self.notify(connection, Notice::Established);
        }
    }

    /// Ends the connection. Duplicates of the request that made it get `last_word`.
    pub fn close_with(&mut self, connection: &mut Connection, last_word: Body) {
        self.settle(connection, State::Closed);
        if let Some(origin) = connection.origin.take() {
            self.by_remote_id.remove(&(origin.peer, origin.id));
            self.timewait.insert(origin, connection.message(last_word), connection.confirmed);
        }
        if let Some(terms) = connection.terms {
            let key = (connection.path.remote, terms.remote_queue_pair);
            if self.by_remote_queue_pair.get(&key) == Some(&connection.id()) {
                self.by_remote_queue_pair.remove(&key);
            }
        }
    }

    pub fn close(&mut self, connection: &mut Connection) {
        let reject = Rej::new(connection.ids, Subject::Req, RejectReason::STALE_CONNECTION);
        self.close_with(connection, Body::Rej(reject));
    }

    /// Sends `last_word`, and ends the connection.
    pub fn answer_and_close(&mut self, connection: &mut Connection, last_word: Body) {
        self.send_once(connection, last_word.clone());
        self.close_with(connection, last_word);
    }

    /// Stops waiting for an answer. The peer may have heard us all along, so it is told.
    pub fn give_up(&mut self, guid: u64, connection: &mut Connection) {
        match connection.state {
            State::SidrReqSent => self.close(connection),
            _ => self.answer_and_close(connection, Body::Rej(Rej::timeout(connection.ids, guid))),
        }
    }

    /// Ends a connection whose queue pairs may have carried traffic.
    pub fn drain(&mut self, now: Instant, connection: &mut Connection) {
        self.close(connection);
        self.notify(connection, Notice::Disconnected);
        if !connection.released {
            connection.state = State::Draining;
            self.set_deadline(connection, Some(now + DRAIN_TIME));
        }
    }

    /// Ends a connection in any state, because the peer is done with it.
    pub fn abort(&mut self, now: Instant, connection: &mut Connection, reason: RejectReason, data: Vec<u8>) {
        match connection.state {
            State::Established | State::DreqSent => self.drain(now, connection),
            State::Draining | State::Closed => {}
            _ => {
                self.close(connection);
                self.notify(connection, Notice::Rejected { reason, private_data: data });
            }
        }
    }
}
