//! The InfiniBand communication manager (chapter 12), with no I/O and no clock.
//!
//! Feed a [`Manager`] with the application's calls, [`handle_datagram`](Manager::handle_datagram) and
//! [`handle_timeout`](Manager::handle_timeout). After each, drain [`poll_transmit`](Manager::poll_transmit)
//! and [`poll_notice`](Manager::poll_notice), and sleep until [`next_deadline`](Manager::next_deadline).
//!
//! Whoever is given a [`CommunicationId`] owns it until [`release`](Manager::release). A peer can make
//! the manager remember only what fits in the listeners' backlogs, in grace and in timewait, all bounded.
//! No step looks at any connection but those that it concerns.

mod codec;
mod connection;
mod context;
mod ending;
mod grace;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod invariants;
mod layout;
mod listeners;
mod message;
mod receive;
mod retry;
#[cfg(test)]
mod tests;
mod timewait;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use xroce_datapath::reserve::Claim;
use xroce_datapath::wire::{Mtu, Psn, Qpn};

pub(crate) use connection::Path;
pub use connection::Terms;
use connection::{Connection, State};
use context::Context;
use ending::give_up;
pub(crate) use layout::DATAGRAM_BYTES;
pub use listeners::MAX_BACKLOG;
pub(crate) use listeners::{Binding, Scope};
pub(crate) use message::CommunicationId;
use message::{Addressing, Body, Ids, Lookup, LookupReply, Reject, Reply, Request, Subject, Timeout};
pub use message::{LookupStatus, Offer, PortSpace, RejectReason, Route};
use retry::{RESPONSE_TIMEOUT, RETRIES, Retry};

/// The most connections and lookups of one device, those that are ending included.
const MAX_CONNECTIONS: usize = 1 << 17;
/// All that one of them may come to need: its part of each table, its messages, its id and its events.
const CONNECTION_BYTES: usize = 4096;

/// The Q_Key of every queue pair in the UDP port space.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// How long a REP says that xroce may take to acknowledge: 134 ms, for a worker may be descheduled.
const ACK_DELAY: Timeout = Timeout(15);

/// A management datagram to send from queue pair 1 to the peer's.
#[derive(Clone, Debug)]
pub(crate) struct Transmit {
    pub path: Path,
    pub bytes: [u8; DATAGRAM_BYTES],
}

/// What the owner of a connection needs to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// A new connection or lookup, which the listener's owner now owns. A lookup offers only private data.
    Requested {
        listener: Binding,
        path: Path,
        remote_port: u16,
        offer: Offer,
    },
    /// The peer accepted. Ready the queue pair, then [`establish`](Manager::establish).
    Replied(Offer),
    /// The peer confirmed our acceptance.
    Established,
    Rejected {
        reason: RejectReason,
        private_data: Vec<u8>,
    },
    /// No answer came to any try.
    TimedOut,
    Disconnected,
    /// No more packets are expected for the disconnected queue pair.
    Drained,
    Found {
        queue_pair: Qpn,
        qkey: u32,
        private_data: Vec<u8>,
    },
    NotFound {
        status: LookupStatus,
        private_data: Vec<u8>,
    },
}

/// Why the manager turned a call down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    WrongState,
    PrivateDataTooLong { bytes: usize, limit: usize },
    TooManyConnections { limit: usize },
    OutOfMemory,
}

/// What a device's connection manager has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections and lookups that exist now.
    pub connections: u64,
    /// Messages sent, repetitions included.
    pub sent: u64,
    /// Messages repeated because no answer came.
    pub retransmitted: u64,
    /// Datagrams that arrived on queue pair 1.
    pub received: u64,
    /// Of those, the ones that were malformed or of a kind that xroce takes no part in.
    pub malformed: u64,
    /// Messages about no connection that exists here.
    pub unmatched: u64,
    /// Requests for a port that nothing listens on.
    pub no_listener: u64,
    /// Requests dropped for want of room in a backlog, or of memory. Their senders try again.
    pub backlog_full: u64,
    /// Connections ended because the peer used their queue pair for a new one.
    pub stale: u64,
}

/// One device's side of every connection.
#[derive(Debug)]
pub(crate) struct Manager {
    guid: u64,
    block: u8,
    largest_mtu: Mtu,
    random: fastrand::Rng,
    last_id: u32,
    connections: HashMap<CommunicationId, Connection>,
    context: Context,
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

    pub fn stop_listening(&mut self, now: Instant, binding: Binding) {
        self.context.grace.note_closed(now, binding);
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
        check_length(&offer.private_data, if space == PortSpace::Tcp { 56 } else { 180 })?;
        let sender = self.new_id()?;
        let source = SocketAddr::new(path.local, local_port);
        let addressing = Some(Addressing { space, source, destination: (path.remote, remote_port).into() });
        let queue_pair = offer.queue_pair;
        let (state, body) = match space {
            PortSpace::Udp => (
                State::LookupSent,
                Body::Lookup(Lookup { sender, addressing, private_data: offer.private_data }),
            ),
            PortSpace::Tcp => {
                let request = Request {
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
                (State::RequestSent, Body::Request(request))
            }
        };
        let ids = Ids { sender, receiver: CommunicationId::UNKNOWN };
        let mut connection =
            Connection { queue_pair, ..Connection::new(state, path, ids, self.random.u64(..)) };
        self.context.send_until_answered(now, &mut connection, body, Retry::REQUEST);
        self.connections.insert(sender, connection);
        Ok(sender)
    }

    /// Answers a request with our queue pair, which must be ready to receive.
    pub fn accept(&mut self, now: Instant, id: CommunicationId, offer: Offer) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        match (connection.state, &mut connection.terms) {
            (State::RequestReceived { peer_timeout }, Some(terms)) => {
                check_length(&offer.private_data, 196)?;
                terms.responder_resources = offer.responder_resources;
                terms.initiator_depth = offer.initiator_depth;
                connection.queue_pair = offer.queue_pair;
                connection.state = State::ReplySent;
                let (ids, psn) = (connection.ids, terms.receive_psn);
                let reply = Body::Reply(Reply { ids, guid: self.guid, offer, psn, ack_delay: ACK_DELAY });
                self.context.send_until_answered(now, connection, reply, Retry::reply(peer_timeout));
            }
            (State::LookupReceived { port }, _) => {
                check_length(&offer.private_data, 136)?;
                let reply = LookupReply {
                    receiver: connection.ids.receiver,
                    status: LookupStatus::FOUND,
                    port,
                    queue_pair: offer.queue_pair,
                    qkey: DATAGRAM_QKEY,
                    private_data: offer.private_data,
                };
                self.context.answer_and_close(connection, Body::LookupReply(reply));
            }
            _ => return Err(Refusal::WrongState),
        }
        Ok(())
    }

    /// Gives the peer five seconds from now to confirm our acceptance, whatever time it asks for.
    pub fn hurry(&mut self, now: Instant, id: CommunicationId) {
        if let Some(connection) = self.connections.get_mut(&id).filter(|it| it.state == State::ReplySent)
            && let Some((_, retry)) = &mut connection.unanswered
        {
            *retry = Retry::HURRIED;
            self.context.set_deadline(connection, Some(now + Retry::HURRIED.interval));
        }
    }

    /// Refuses a request, or the reply to ours.
    pub fn reject(&mut self, id: CommunicationId, private_data: &[u8]) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        let reject = |subject| {
            check_length(private_data, 148)?;
            let reject = Reject::new(connection.ids, subject, RejectReason::REFUSED);
            Ok(Body::Reject(Reject { private_data: private_data.to_vec(), ..reject }))
        };
        let last_word = match connection.state {
            State::RequestReceived { .. } => reject(Subject::Request)?,
            State::ReplyReceived => reject(Subject::Reply)?,
            State::LookupReceived { port } => {
                check_length(private_data, 136)?;
                let reply = LookupReply::refusal(connection.ids.receiver, LookupStatus::REFUSED, port);
                Body::LookupReply(LookupReply { private_data: private_data.to_vec(), ..reply })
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
            State::ReplyReceived => {
                self.context.settle(connection, State::Established);
                self.context.send_once(connection, Body::Ready { ids: connection.ids });
                Ok(())
            }
            // The peer has come and gone already, and a notice that says so is on its way.
            State::Draining | State::Closed if connection.terms.is_some() => Ok(()),
            _ => Err(Refusal::WrongState),
        }
    }

    /// A packet reached the accepted queue pair, which proves as much as an RTU. Returns whether that was news.
    pub fn handle_first_packet(&mut self, id: CommunicationId) -> bool {
        let awaited = self.connections.get_mut(&id).filter(|it| it.state == State::ReplySent);
        awaited.map(|connection| self.context.confirm(connection)).is_some()
    }

    /// Starts to disconnect. It is no error if either side has done so already.
    pub fn disconnect(&mut self, now: Instant, id: CommunicationId) -> Result<(), Refusal> {
        let connection = self.connections.get_mut(&id).ok_or(Refusal::WrongState)?;
        match (connection.state, connection.terms) {
            (State::ReplySent | State::Established, Some(terms)) => {
                connection.state = State::DisconnectSent;
                let body =
                    Body::Disconnect { ids: connection.ids, receiver_queue_pair: terms.remote_queue_pair };
                self.context.send_until_answered(now, connection, body, Retry::DISCONNECT);
                Ok(())
            }
            (State::DisconnectSent | State::Draining | State::Closed, _) => Ok(()),
            _ => Err(Refusal::WrongState),
        }
    }

    /// Gives up `id` in any state, and tells the peer whatever that takes.
    pub fn release(&mut self, now: Instant, id: CommunicationId) {
        self.claim(id);
        self.hang_up(now, id);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.released = true;
            if connection.state != State::DisconnectSent {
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
                (None, State::DisconnectSent) => self.context.drain(now, connection),
                (None, State::Draining) => {
                    self.context.settle(connection, State::Closed);
                    self.context.notify(connection, Notice::Drained);
                }
                (None, _) => {
                    give_up(self.guid, connection, &mut self.context);
                    self.context.notify(connection, Notice::TimedOut);
                }
            }
            self.forget_if_over(id);
        }
    }

    /// Whether our acceptance has yet to be confirmed.
    pub fn is_unconfirmed(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_some_and(|it| it.state == State::ReplySent)
    }

    pub fn is_over(&self, id: CommunicationId) -> bool {
        self.connections.get(&id).is_none_or(|it| matches!(it.state, State::Draining | State::Closed))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let retry = self.context.deadlines.first().map(|&(deadline, _)| deadline);
        retry.into_iter().chain(self.context.grace.next_deadline()).min()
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
    fn new_id(&mut self) -> Result<CommunicationId, Refusal> {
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

    fn forget_if_over(&mut self, id: CommunicationId) {
        if self.connections.get(&id).is_some_and(|it| it.released && it.state == State::Closed) {
            self.connections.remove(&id);
        }
    }
}

fn check_length(private_data: &[u8], limit: usize) -> Result<(), Refusal> {
    let bytes = private_data.len();
    if bytes > limit { Err(Refusal::PrivateDataTooLong { bytes, limit }) } else { Ok(()) }
}
