//! What each arriving message does, in each state (InfiniBand 12.9.7).
//!
//! One departure: a request from a queue pair that is already connected here proves that its old
//! connection is dead. The specification ends the old one and rejects the new; xroce ends the old one
//! and admits the new, so a peer that was killed is welcome again at once.

use std::net::SocketAddr;
use std::time::Instant;

use xroce_datapath::wire::{Psn, Qpn};

use super::connection::{Connection, Origin, State, Terms};
use super::context::Context;
use super::listeners::Admission;
use super::mad::{
    Addressing, Body, CommunicationId, Detail, Ids, LookupStatus, Mad, Offer, PortSpace, Rej, RejectReason,
    Rep, Req, Route, SidrRep, SidrReq, Subject, Timeout,
};
use super::path::Path;
use super::retry::{Retry, SERVICE_TIMEOUT};
use super::timewait::Memory;
use super::{Binding, Manager, Notice};

/// Linux rejects a queue pair that it still has a connection to, and drops that connection as it does
/// so. The next repetition then succeeds, so this many such rejections are waited out. So are those of
/// a port that is expected back, which gives it two seconds.
const REJECTIONS_IGNORED: u8 = 4;

/// The circumstances of a message.
#[derive(Clone, Copy)]
struct Arrival {
    now: Instant,
    path: Path,
    transaction: u64,
}

impl Manager {
    /// Takes whatever arrived on queue pair 1. `path` leads back to its sender.
    pub fn handle_datagram(&mut self, now: Instant, path: Path, bytes: &[u8]) {
        self.context.counters.received += 1;
        let Context { listeners, grace, counters, .. } = &mut self.context;
        let Some(message) = Mad::decode(bytes) else { return counters.malformed += 1 };
        if message
            .addressing()
            .is_some_and(|it| grace.expects_listener(now, it) && !listeners.hears(path.local, it))
        {
            counters.backlog_full += u64::from(!grace.keep(now, path, message));
        } else {
            self.handle_message(now, path, message);
        }
    }

    /// Takes up the kept requests that have a listener now, or have waited long enough for one.
    pub(super) fn review_kept_requests(&mut self, now: Instant) {
        let Context { listeners, grace, .. } = &mut self.context;
        let is_due = |deadline, path: Path, request: &Mad| {
            deadline <= now || request.addressing().is_some_and(|it| listeners.hears(path.local, it))
        };
        for (path, request) in grace.take(is_due) {
            self.handle_message(now, path, request);
        }
    }

    fn handle_message(&mut self, now: Instant, path: Path, Mad { transaction, body }: Mad) {
        let arrival = Arrival { now, path, transaction };
        let ids = match body {
            Body::Req(request) => return self.handle_request(arrival, request),
            Body::SidrReq(lookup) => return self.handle_lookup(arrival, lookup),
            Body::SidrRep(SidrRep { receiver, .. }) => Ids { sender: CommunicationId::UNKNOWN, receiver },
            // A peer that gives up before it has heard from us can name only its own end.
            Body::Rej(Rej { ids, .. }) if ids.receiver == CommunicationId::UNKNOWN => {
                let known = self.context.by_remote_id.get(&(path.remote, ids.sender));
                Ids { receiver: known.copied().unwrap_or(ids.receiver), ..ids }
            }
            Body::Rej(Rej { ids, .. })
            | Body::Rep(Rep { ids, .. })
            | Body::Mra { ids, .. }
            | Body::Rtu { ids }
            | Body::Dreq { ids, .. }
            | Body::Drep { ids } => ids,
        };
        let served_by =
            self.context.grace.latest_accepted.and_then(|(id, port)| {
                (self.connections.get(&id)?.state == State::Established).then_some(port)
            });
        let connection = self.connections.get_mut(&ids.receiver).filter(|it| it.is_from_peer(path, ids));
        let Some(connection) = connection else { return self.context.handle_unmatched(arrival, &body) };
        let context = &mut self.context;
        match (body, connection.state) {
            (Body::Rep(reply), State::ReqSent) => self.handle_reply(now, reply),
            (Body::Rep(_), State::RepReceived) => context.ask_to_wait(connection, Subject::Rep),
            (Body::Rep(_), State::Established) => {
                context.send_once(connection, Body::Rtu { ids: connection.ids });
            }
            (body @ Body::Rep(_), State::Draining | State::Closed) => {
                context.handle_unmatched(arrival, &body)
            }
            (Body::Mra { subject: Subject::Req, service_timeout, .. }, State::ReqSent)
            | (Body::Mra { subject: Subject::Rep, service_timeout, .. }, State::RepSent) => {
                context.handle_wait(now, connection, service_timeout);
            }
            (Body::Rtu { .. }, _) => context.confirm(connection),
            (Body::Rej(reject), _) => context.handle_reject(now, connection, reject, served_by),
            (Body::Dreq { receiver_queue_pair, .. }, _) => {
                context.handle_disconnect(now, connection, receiver_queue_pair);
                context.answer(arrival, Body::Drep { ids: ids.reversed() });
            }
            (Body::Drep { .. }, State::DreqSent) => context.drain(now, connection),
            (Body::SidrRep(reply), State::SidrReqSent) => {
                context.handle_lookup_reply(connection, reply, served_by)
            }
            // What is left is a duplicate that a later message has overtaken.
            _ => {}
        }
        self.forget_if_over(ids.receiver);
    }

    fn handle_request(&mut self, arrival: Arrival, request: Req) {
        let Req { sender, offer, psn, route, .. } = request;
        let arrival = Arrival { path: arrival.path.marked_as(route), ..arrival };
        let fingerprint = u64::from(offer.queue_pair.get()) << 24 | u64::from(psn.get());
        let origin = Origin { peer: arrival.path.remote, id: sender, fingerprint };
        let refusal = |reason| {
            Rej::new(Ids { sender: CommunicationId::UNKNOWN, receiver: sender }, Subject::Req, reason)
        };
        if self.handle_duplicate(arrival, origin, Some(refusal(RejectReason::STALE_CONNECTION))) {
            return;
        }
        // Otherwise a request could aim this side's queue pair at a third host.
        let honest = (request.sender_gid, request.receiver_gid) == (arrival.path.remote, arrival.path.local);
        let objection = if !honest {
            Some(refusal(RejectReason::INVALID_GID))
        } else if !request.reliable {
            Some(refusal(RejectReason::INVALID_TRANSPORT))
        } else if route.mtu > self.largest_mtu {
            self.context.refused_mtu = Some((arrival.path, route.mtu, self.largest_mtu));
            Some(Rej { detail: Detail::LargestMtu(self.largest_mtu), ..refusal(RejectReason::INVALID_MTU) })
        } else {
            None
        };
        if let Some(reject) = objection {
            return self.context.answer(arrival, Body::Rej(reject));
        }
        let no_listener = Body::Rej(refusal(RejectReason::NO_LISTENER));
        let Some(admitted) = self.admit(arrival, PortSpace::Tcp, request.addressing, no_listener) else {
            return;
        };
        self.take_remote_queue_pair(arrival.now, (arrival.path, offer.queue_pair), admitted.id);
        let terms = Terms::answering(&offer, route, psn, Psn::new(self.random.u32(..)));
        let state = State::ReqReceived { peer_timeout: request.sender_timeout };
        self.open(arrival, origin, admitted, (state, Some(terms)), offer);
    }

    fn handle_lookup(&mut self, arrival: Arrival, SidrReq { sender, addressing, private_data }: SidrReq) {
        let origin = Origin { peer: arrival.path.remote, id: sender, fingerprint: arrival.transaction };
        if self.handle_duplicate(arrival, origin, None) {
            return;
        }
        let port = addressing.map_or(0, |it| it.destination.port());
        let no_listener = Body::SidrRep(SidrRep::refusal(sender, LookupStatus::NO_LISTENER, port));
        if let Some(admitted) = self.admit(arrival, PortSpace::Udp, addressing, no_listener) {
            let offer = Offer { private_data, ..Offer::new(Qpn::default()) };
            self.open(arrival, origin, admitted, (State::SidrReqReceived { port }, None), offer);
        }
    }

    /// Answers a request that has been seen before, and returns whether it had. One whose answer is
    /// forgotten gets `refusal`.
    fn handle_duplicate(&mut self, arrival: Arrival, origin: Origin, refusal: Option<Rej>) -> bool {
        if let Some(memory) = self.context.timewait.recall(origin) {
            let answer = match memory {
                Memory::Answer(answer) => Some(answer.body.clone()),
                Memory::Digest => refusal.map(Body::Rej),
            };
            answer.into_iter().for_each(|answer| self.context.answer(arrival, answer));
            return true;
        }
        let Some(&id) = self.context.by_remote_id.get(&(origin.peer, origin.id)) else { return false };
        let Some(connection) = self.connections.get(&id).filter(|it| it.origin == Some(origin)) else {
            self.end_stale(arrival.now, id);
            return false;
        };
        match (connection.state, &connection.unanswered) {
            (State::ReqReceived { .. }, _) => self.context.ask_to_wait(connection, Subject::Req),
            (State::RepSent, Some((reply, _))) => self.context.send(connection.path, reply),
            _ => {}
        }
        true
    }

    /// Finds a request its listener and an id. With no room it is dropped, and its sender tries again.
    fn admit(
        &mut self,
        arrival: Arrival,
        space: PortSpace,
        addressing: Option<Addressing>,
        no_listener: Body,
    ) -> Option<Admitted> {
        let addressing = addressing.filter(|it| it.space == space);
        let id = self.new_id().ok().filter(|_| self.context.timewait.make_room(arrival.now));
        let admission = match (addressing, id) {
            (None, _) => Admission::NoListener,
            (_, None) => Admission::BacklogFull,
            (Some(it), _) => self.context.listeners.admit(space, arrival.path, it.destination.port()),
        };
        match admission {
            Admission::Queued(listener) => {
                return Some(Admitted { id: id?, listener, remote_port: addressing?.source.port() });
            }
            Admission::BacklogFull => self.context.counters.backlog_full += 1,
            Admission::NoListener => {
                self.context.counters.no_listener += 1;
                self.context.answer(arrival, no_listener);
            }
        }
        None
    }

    fn open(
        &mut self,
        Arrival { path, transaction, .. }: Arrival,
        origin: Origin,
        Admitted { id, listener, remote_port }: Admitted,
        (state, terms): (State, Option<Terms>),
        offer: Offer,
    ) {
        let connection = Connection {
            terms,
            origin: Some(origin),
            waiting_at: Some(listener),
            ..Connection::new(state, path, Ids { sender: id, receiver: origin.id }, transaction)
        };
        self.context.by_remote_id.insert((origin.peer, origin.id), id);
        self.context.notify(&connection, Notice::Requested { listener, path, remote_port, offer });
        self.context.changed.insert(id);
        self.connections.insert(id, connection);
    }

    fn handle_reply(&mut self, now: Instant, Rep { ids, offer, psn, ack_delay, .. }: Rep) {
        let Some(connection) = self.connections.get_mut(&ids.receiver) else { return };
        let Some((Mad { body: Body::Req(request), .. }, _)) = &connection.unanswered else { return };
        self.context.grace.latest_accepted = request.addressing.map(|it| (ids.receiver, it.destination));
        let route =
            Route { ack_timeout: with_ack_delay(request.route.ack_timeout, ack_delay), ..request.route };
        let terms = Terms::answering(&offer, route, psn, request.psn);
        connection.terms = Some(Terms {
            retry_count: request.offer.retry_count.min(7),
            // The peer may ask for less than was offered, but cannot grant itself more.
            responder_resources: terms.responder_resources.min(request.offer.responder_resources),
            ..terms
        });
        connection.ids = ids.reversed();
        self.context.settle(connection, State::RepReceived);
        let remote = (connection.path, offer.queue_pair);
        self.take_remote_queue_pair(now, remote, ids.receiver);
        self.context.notices.push_back((ids.receiver, Notice::Replied(offer)));
    }

    /// Records that the peer's queue pair is now in connection `id`, and so in no other.
    fn take_remote_queue_pair(&mut self, now: Instant, (path, qpn): (Path, Qpn), id: CommunicationId) {
        if let Some(old) = self.context.by_remote_queue_pair.insert((path.remote, qpn), id) {
            // Should the peer still believe in the old connection, this puts it right.
            if let Some(old) = self.connections.get(&old).filter(|it| it.state == State::Established) {
                self.context.send_once(old, Body::Dreq { ids: old.ids, receiver_queue_pair: qpn });
            }
            self.end_stale(now, old);
        }
    }

    /// Ends the connections to the process on this host that had `block`, as its DREQs would have.
    pub fn handle_departure(&mut self, now: Instant, block: u8, is_local: impl Fn(std::net::IpAddr) -> bool) {
        let is_its =
            |it: &Connection| it.ids.receiver.0 >> 24 == u32::from(block) && is_local(it.path.remote);
        let orphans: Vec<_> = self.connections.values().filter(|it| is_its(it)).map(Connection::id).collect();
        for id in orphans {
            if let Some(connection) = self.connections.get_mut(&id) {
                self.context.abort(now, connection, RejectReason::TIMEOUT, Vec::new());
            }
            self.forget_if_over(id);
        }
    }

    fn end_stale(&mut self, now: Instant, id: CommunicationId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        self.context.counters.stale += 1;
        self.context.abort(now, connection, RejectReason::STALE_CONNECTION, Vec::new());
        self.forget_if_over(id);
    }
}

/// The timeout that is nearest to the path's own and the time that the peer may take to acknowledge (IBA 12.7.34).
pub(super) fn with_ack_delay(timeout: u8, Timeout(delay): Timeout) -> u8 {
    // Zero is no timeout at all.
    if timeout == 0 { 0 } else { (timeout.max(delay) + u8::from(timeout.abs_diff(delay) <= 1)).min(31) }
}

/// A request that has a place in a backlog.
struct Admitted {
    id: CommunicationId,
    listener: Binding,
    remote_port: u16,
}

impl Connection {
    /// Whether it asks for the port that this side is `served_by` already, and has patience left.
    fn may_ask_again(&self, served_by: Option<SocketAddr>) -> bool {
        let wanted = self.unanswered.as_ref().and_then(|(request, _)| request.addressing());
        self.rejections_ignored < REJECTIONS_IGNORED
            && wanted.is_some_and(|it| Some(it.destination) == served_by)
    }
}

impl Context {
    fn answer(&mut self, arrival: Arrival, body: Body) {
        self.send(arrival.path, &Mad { transaction: arrival.transaction, body });
    }

    /// Spares the sender its retries when it waits for an answer about a connection that is gone.
    fn handle_unmatched(&mut self, arrival: Arrival, body: &Body) {
        self.counters.unmatched += 1;
        match *body {
            Body::Dreq { ids, .. } => self.answer(arrival, Body::Drep { ids: ids.reversed() }),
            Body::Rep(Rep { ids, .. }) => {
                let reject = Rej::new(ids.reversed(), Subject::Rep, RejectReason::UNKNOWN_CONNECTION);
                self.answer(arrival, Body::Rej(reject));
            }
            _ => {}
        }
    }

    fn ask_to_wait(&mut self, connection: &Connection, subject: Subject) {
        self.send_once(
            connection,
            Body::Mra { ids: connection.ids, subject, service_timeout: SERVICE_TIMEOUT },
        );
    }

    fn handle_wait(&mut self, now: Instant, connection: &mut Connection, service_timeout: Timeout) {
        let patient = Retry::patient(service_timeout);
        if let Some((_, retry)) = &mut connection.unanswered
            && !retry.is_patient
        {
            *retry = patient;
            self.set_deadline(connection, Some(now + patient.interval));
        }
    }

    /// `served_by` is the port that accepted this side's latest connection, if that still stands.
    fn handle_reject(
        &mut self,
        now: Instant,
        connection: &mut Connection,
        reject: Rej,
        served_by: Option<SocketAddr>,
    ) {
        let (patient, is_expected_back) =
            (connection.rejections_ignored < REJECTIONS_IGNORED, connection.may_ask_again(served_by));
        let unanswered = connection.unanswered.as_mut().map(|(message, _)| &mut message.body);
        match (reject.reason, reject.detail, unanswered) {
            (_, Detail::LargestMtu(mtu), Some(Body::Req(request))) => {
                // No queue pair has been told the MTU yet, so the request can simply ask for less.
                if mtu < request.route.mtu {
                    request.route.mtu = mtu;
                    self.set_deadline(connection, Some(now));
                }
            }
            (RejectReason::STALE_CONNECTION, ..) if patient => connection.rejections_ignored += 1,
            (RejectReason::NO_LISTENER, ..) if is_expected_back => connection.rejections_ignored += 1,
            (_, _, Some(Body::SidrReq(_))) => {}
            _ => self.abort(now, connection, reject.reason, reject.private_data),
        }
    }

    fn handle_disconnect(&mut self, now: Instant, connection: &mut Connection, queue_pair: Qpn) {
        match connection.state {
            _ if queue_pair != connection.queue_pair => self.counters.unmatched += 1,
            // The peer accepted and left again, and its REP was lost.
            State::ReqSent => self.abort(now, connection, RejectReason::REFUSED, Vec::new()),
            State::RepSent | State::RepReceived | State::Established | State::DreqSent => {
                // A DREQ proves that the REP arrived, even if the RTU did not.
                self.confirm(connection);
                self.drain(now, connection);
            }
            _ => {}
        }
    }

    fn handle_lookup_reply(
        &mut self,
        connection: &mut Connection,
        reply: SidrRep,
        served_by: Option<SocketAddr>,
    ) {
        let SidrRep { status, queue_pair, qkey, private_data, .. } = reply;
        if status == LookupStatus::NO_LISTENER && connection.may_ask_again(served_by) {
            return connection.rejections_ignored += 1;
        }
        self.close(connection);
        let notice = match status {
            LookupStatus::FOUND => Notice::Found { queue_pair, qkey, private_data },
            _ => Notice::NotFound { status, private_data },
        };
        self.notify(connection, notice);
    }
}
