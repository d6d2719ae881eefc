//! The manager's state, and what the application's calls and the passing of time do to it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use xroce_datapath::reserve::Claim;
use xroce_datapath::wire::{Mtu, Psn};

use super::connection::{Connection, State, Terms};
use super::context::Context;
use super::listeners::Binding;
use super::mad::{
    Addressing, Body, CommunicationId, Ids, LookupStatus, Offer, PortSpace, Rej, RejectReason, Rep, Req,
    Route, SidrRep, SidrReq, Subject, Timeout,
};
use super::output::{Counters, Notice, Refusal, Transmit};
use super::path::Path;
use super::retry::{RESPONSE_TIMEOUT, RETRIES, Retry};

/// The most connections and lookups of one device, those that are ending included.
pub(super) const MAX_CONNECTIONS: usize = 1 << 17;
/// All that one of them may come to need: its part of each table, its messages, its id and its events.
const CONNECTION_BYTES: usize = 4096;

// The private data that each message has room for.
const REQ_DATA_BYTES: usize = 56;
const REP_DATA_BYTES: usize = 196;
const REJ_DATA_BYTES: usize = 148;
const SIDR_REQ_DATA_BYTES: usize = 180;
const SIDR_REP_DATA_BYTES: usize = 136;

/// The Q_Key of every queue pair in the UDP port space.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// How long a REP says that xroce may take to acknowledge: 134 ms, for a worker may be descheduled.
const ACK_DELAY: Timeout = Timeout(15);

/// How a request is made to fail on purpose.
#[derive(Clone, Copy)]
pub(crate) enum Injected {
    /// At once.
    Rejection,
    /// After one response time.
    Timeout,
}

/// One device's side of every connection.
#[derive(Debug)]
pub(crate) struct Manager {
    pub(super) guid: u64,
    block: u8,
    pub(super) largest_mtu: Mtu,
    pub(super) random: fastrand::Rng,
    pub(super) last_id: u32,
    pub(super) connections: HashMap<CommunicationId, Connection>,
    pub(super) context: Context,
    memory: Claim,
}

impl Manager {
    /// `block` is the top byte of the device's queue pair numbers. `seed` must differ between runs.
    pub fn new(guid: u64, block: u8, largest_mtu: Mtu, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let last_id = random.u32(..);
        let (connections, context, memory) = Default::default();
        Self { guid, block, largest_mtu, random, last_id, connections, context, memory }
    }

    /// Follows the link's MTU, which bounds the requests that are admitted.
    pub fn set_largest_mtu(&mut self, mtu: Mtu) {
        self.largest_mtu = mtu;
    }

    /// Admits requests for `binding`, of which up to `backlog` may be unclaimed.
    pub fn listen(&mut self, now: Instant, binding: Binding, backlog: usize) {
        self.context.listeners.insert(binding, backlog);
        self.review_kept_requests(now);
    }

    /// Has the listener that is about to take `binding` admit only requests from the address that they are for.
    pub fn keep_to_this_host(&mut self, binding: Binding) {
        self.context.listeners.keep_to_this_host(binding);
    }

    /// Has requests for a port wait a moment, before they are rejected.
    pub fn expect_listener(&mut self, now: Instant, port: u16) {
        self.context.grace.expect_listener(now, port);
    }

    pub fn stop_listening(&mut self, now: Instant, binding: Binding) {
        self.expect_listener(now, binding.port);
        self.context.listeners.remove(binding);
    }

    /// The application has seen this request, so it no longer counts against the backlog.
    pub fn claim(&mut self, id: CommunicationId) {
        if let Some(binding) = self.connections.get_mut(&id).and_then(|it| it.waiting_at.take()) {
            self.context.listeners.make_room(binding);
        }
    }

    /// Asks the service at `ports.1` for a connection from `ports.0`, or in the UDP space for its queue pair.
    pub fn connect(
        &mut self,
        now: Instant,
        space: PortSpace,
        path: Path,
        (local_port, remote_port): (u16, u16),
        route: Route,
        offer: Offer,
    ) -> Result<CommunicationId, Refusal> {
        check_length(
            &offer.private_data,
            if space == PortSpace::Tcp { REQ_DATA_BYTES } else { SIDR_REQ_DATA_BYTES },
        )?;
        let sender = self.new_id()?;
        let source = SocketAddr::new(path.local, local_port);
        let addressing = Some(Addressing { space, source, destination: (path.remote, remote_port).into() });
        let queue_pair = offer.queue_pair;
        let (state, body) = match space {
            PortSpace::Udp => (
                State::SidrReqSent,
                Body::SidrReq(SidrReq { sender, addressing, private_data: offer.private_data }),
            ),
            PortSpace::Tcp => {
                let request = Req {
                    sender,
                    addressing,
                    guid: self.guid,
                    reliable: true,
                    offer,
                    psn: Psn::new(self.random.u32(..)),
                    sender_gid: path.local,
                    receiver_gid: path.remote,
                    route,
                    receiver_timeout: RESPONSE_TIMEOUT,
                    sender_timeout: RESPONSE_TIMEOUT,
                    retries: RETRIES,
                };
                (State::ReqSent, Body::Req(request))
            }
        };
        let ids = Ids { sender, receiver: CommunicationId::UNKNOWN };
        let mut connection = Connection {
            queue_pair,
            ..Connection::new(state, path.marked_as(route), ids, self.random.u64(..))
        };
        self.context.send_until_answered(now, &mut connection, body, Retry::REQUEST);
        self.connections.insert(sender, connection);
        Ok(sender)
    }

    /// Keeps the request that was just made from leaving, and has it fail.
    pub fn inject(&mut self, now: Instant, id: CommunicationId, failure: Injected) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        self.context.transmits.pop_back();
        match failure {
            Injected::Rejection => {
                self.context.abort(now, connection, RejectReason::REFUSED, vec![0; REJ_DATA_BYTES]);
            }
            Injected::Timeout => {
                connection.unanswered = None;
                self.context.set_deadline(connection, Some(now + RESPONSE_TIMEOUT.duration()));
            }
        }
    }

    /// Answers a request with our queue pair, which must be ready to receive.
    pub fn accept(&mut self, now: Instant, id: CommunicationId, offer: Offer) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        match (connection.state, &mut connection.terms) {
            (State::ReqReceived { peer_timeout }, Some(terms)) => {
                check_length(&offer.private_data, REP_DATA_BYTES)?;
                terms.responder_resources = offer.responder_resources;
                terms.initiator_depth = offer.initiator_depth;
                connection.queue_pair = offer.queue_pair;
                connection.state = State::RepSent;
                let (ids, psn) = (connection.ids, terms.receive_psn);
                let reply = Body::Rep(Rep { ids, guid: self.guid, offer, psn, ack_delay: ACK_DELAY });
                self.context.send_until_answered(now, connection, reply, Retry::reply(peer_timeout));
            }
            (State::SidrReqReceived { port }, _) => {
                check_length(&offer.private_data, SIDR_REP_DATA_BYTES)?;
                let reply = SidrRep {
                    receiver: connection.ids.receiver,
                    status: LookupStatus::FOUND,
                    port,
                    queue_pair: offer.queue_pair,
                    qkey: DATAGRAM_QKEY,
                    private_data: offer.private_data,
                };
                self.context.answer_and_close(connection, Body::SidrRep(reply));
            }
            _ => return Err(Refusal::WrongState),
        }
        Ok(())
    }

    /// Gives the peer five seconds from now to confirm our acceptance, whatever time it asks for.
    pub fn hurry(&mut self, now: Instant, id: CommunicationId) {
        if let Some(connection) = self.connections.get_mut(&id).filter(|it| it.state == State::RepSent)
            && let Some((_, retry)) = &mut connection.unanswered
        {
            *retry = Retry::HURRIED;
            self.context.set_deadline(connection, Some(now + Retry::HURRIED.interval));
        }
    }

    /// Refuses a request, or the reply to ours.
    pub fn reject(&mut self, id: CommunicationId, private_data: &[u8]) -> Result<(), Refusal> {
        self.reject_for(id, RejectReason::REFUSED, private_data)
    }

    pub fn reject_for(
        &mut self,
        id: CommunicationId,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        let reject = |subject| {
            check_length(private_data, REJ_DATA_BYTES)?;
            let reject = Rej::new(connection.ids, subject, reason);
            Ok(Body::Rej(Rej { private_data: private_data.to_vec(), ..reject }))
        };
        let last_word = match connection.state {
            State::ReqReceived { .. } => reject(Subject::Req)?,
            State::RepReceived => reject(Subject::Rep)?,
            State::SidrReqReceived { port } => {
                check_length(private_data, SIDR_REP_DATA_BYTES)?;
                let reply = SidrRep::refusal(connection.ids.receiver, LookupStatus::REFUSED, port);
                Body::SidrRep(SidrRep { private_data: private_data.to_vec(), ..reply })
            }
            _ => return Err(Refusal::WrongState),
        };
        self.context.answer_and_close(connection, last_word);
        Ok(())
    }

    /// Tells the peer that our queue pair is ready, after [`Notice::Replied`].
    pub fn establish(&mut self, id: CommunicationId) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        match connection.state {
            State::RepReceived => {
                self.context.settle(connection, State::Established);
                self.context.send_once(connection, Body::Rtu { ids: connection.ids });
                Ok(())
            }
            // The peer has come and gone already, and a notice that says so is on its way.
            State::Draining | State::Closed if connection.terms.is_some() => Ok(()),
            _ => Err(Refusal::WrongState),
        }
    }

    /// A packet reached the accepted queue pair, which proves as much as an RTU. Returns whether that was news.
    pub fn handle_first_packet(&mut self, id: CommunicationId) -> bool {
        let awaited = self.connections.get_mut(&id).filter(|it| it.state == State::RepSent);
        awaited.map(|connection| self.context.confirm(connection)).is_some()
    }

    /// Starts to disconnect. It is no error if either side has done so already.
    pub fn disconnect(&mut self, now: Instant, id: CommunicationId) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        match (connection.state, connection.terms) {
            (State::RepSent | State::Established, Some(terms)) => {
                connection.state = State::DreqSent;
                let body = Body::Dreq { ids: connection.ids, receiver_queue_pair: terms.remote_queue_pair };
                self.context.send_until_answered(now, connection, body, Retry::DISCONNECT);
                Ok(())
            }
            (State::DreqSent | State::Draining | State::Closed, _) => Ok(()),
            _ => Err(Refusal::WrongState),
        }
    }

    /// Gives up `id` in any state, and tells the peer whatever that takes.
    pub fn release(&mut self, now: Instant, id: CommunicationId) {
        self.claim(id);
        self.hang_up(now, id);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.released = true;
            if connection.state != State::DreqSent {
                self.context.close(connection);
            }
            self.forget_if_over(id);
        }
    }

    /// Repeats or gives up whatever is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.context.grace.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.review_kept_requests(now);
        }
        while let Some(&(deadline, id)) = self.context.deadlines.first()
            && deadline <= now
        {
            self.context.deadlines.pop_first();
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            let again =
                connection.unanswered.take().and_then(|(sent, retry)| Some((sent.body, retry.next()?)));
            match (again, connection.state) {
                (Some((body, retry)), _) => {
                    self.context.counters.retransmitted += 1;
                    self.context.send_until_answered(now, connection, body, retry);
                }
                (None, State::DreqSent) => {
                    connection.has_disconnect_timed_out = true;
                    self.context.drain(now, connection);
                }
                (None, State::Draining) => {
                    self.context.settle(connection, State::Closed);
                    self.context.notify(connection, Notice::Drained);
                }
                (None, _) => {
                    self.context.give_up(self.guid, connection);
                    self.context.notify(connection, Notice::TimedOut);
                }
            }
            self.forget_if_over(id);
        }
    }

    /// Whether our acceptance has yet to be confirmed.
    pub fn is_unconfirmed(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_some_and(|it| it.state == State::RepSent)
    }

    pub fn has_disconnect_timed_out(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_some_and(|it| it.has_disconnect_timed_out)
    }

    pub fn is_over(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_none_or(|it| matches!(it.state, State::Draining | State::Closed))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let retry = self.context.deadlines.first().map(|&(deadline, _)| deadline);
        retry.into_iter().chain(self.context.grace.next_deadline()).min()
    }

    /// The way of a request that was just refused for its MTU, what it asked for, and the largest that fits.
    pub fn poll_refused_mtu(&mut self) -> Option<(Path, Mtu, Mtu)> {
        self.context.refused_mtu.take()
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.context.transmits.pop_front()
    }

    pub fn poll_notice(&mut self) -> Option<(CommunicationId, Notice)> {
        self.context.notices.pop_front()
    }

    /// Known from the moment that the peer's request or reply arrives.
    pub fn terms(&self, id: CommunicationId) -> Option<Terms> {
        self.connections.get(&id)?.terms
    }

    pub fn counters(&self) -> Counters {
        Counters { connections: self.connections.len() as u64, ..self.context.counters }
    }

    /// Counts upward, so that an id rests for as long as possible before it is used again.
    pub(super) fn new_id(&mut self) -> Result<CommunicationId, Refusal> {
        let memory = self.memory.resize((self.connections.len() + 1) * CONNECTION_BYTES);
        memory.and_then(|()| Claim::check()).map_err(|_| Refusal::OutOfMemory)?;
        while self.connections.len() < MAX_CONNECTIONS {
            self.last_id = self.last_id.wrapping_add(1);
            let id = CommunicationId(u32::from(self.block) << 24 | self.last_id & 0xff_ffff);
            if id != CommunicationId::UNKNOWN && !self.connections.contains_key(&id) {
                return Ok(id);
            }
        }
        Err(Refusal::TooManyConnections { limit: MAX_CONNECTIONS })
    }

    pub(super) fn forget_if_over(&mut self, id: CommunicationId) {
        if self.connections.get(&id).is_some_and(|it| it.released && it.state == State::Closed) {
            self.connections.remove(&id);
        }
    }
}

fn check_length(private_data: &[u8], limit: usize) -> Result<(), Refusal> {
    let bytes = private_data.len();
    if bytes > limit { Err(Refusal::PrivateDataTooLong { bytes, limit }) } else { Ok(()) }
}
