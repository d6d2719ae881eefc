//! A connection's course through the connection manager, and which of its endings are right.
//!
//! Both ends draw the same plan from the connection's id, and so know each other's private data and answer.
//! The caller is the end that offered the connection. An end that leaves says so over the control socket too,
//! but that only explains the connection manager's event and never replaces it.

use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use xroce::cm::{Channel, Event, Failure, Id, Key, Offer, PortSpace, RejectReason};
use xroce::{Address, Attributes, ConnectOptions, QueuePair, State};

use crate::control::{Contact, Parting, Side};
use crate::error::Result;
use crate::tally::Count;

/// Below every node's.
const UNUSED_PORT: u16 = 1000;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plan {
    Accept,
    RejectRequest,
    RejectReply,
    CallUnusedPort,
}

/// The messages that carry private data, and how many bytes of it.
#[derive(Clone, Copy, Debug)]
enum Message {
    Request = 56,
    Reply = 196,
    Rejection = 148,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Disconnected,
    /// By the peer's program, with the private data that the plan has.
    RejectedAsPlanned,
    Rejected(RejectReason),
    RejectedHere,
    NoAnswer,
}

#[derive(Debug)]
pub struct Handshake {
    connection: u64,
    plan: Plan,
    /// Whether this end disconnects once both are done. One of them does, or both at once.
    pub closes: bool,
    id: Option<Id>,
    pub is_established: bool,
    has_disconnected: bool,
    ending: Option<Ending>,
}

/// The id of the connection that a request is for.
pub fn addressee(request: &Offer) -> Option<u64> {
    request.private_data.first_chunk().copied().map(u64::from_ne_bytes)
}

impl Handshake {
    pub fn new(connection: u64, side: Side, shared: &mut Rng) -> Self {
        let plan = match shared.u8(..8) {
            0 => Plan::RejectRequest,
            1 => Plan::RejectReply,
            2 => Plan::CallUnusedPort,
            _ => Plan::Accept,
        };
        let passive = [Some(Side::Caller), Some(Side::Callee), None][shared.usize(..3)];
        let closes = passive != Some(side);
        Self {
            connection,
            plan,
            closes,
            id: None,
            is_established: false,
            has_disconnected: false,
            ending: None,
        }
    }

    /// There is one once the connection manager knows of the connection.
    pub fn key(&self) -> Option<Key> {
        self.id.as_ref().map(Id::key)
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    pub fn call(
        &mut self,
        queue_pair: &QueuePair,
        options: &ConnectOptions,
        channel: &Channel,
        source: IpAddr,
        peer: &Contact,
    ) -> Result {
        let id = self.id.insert(Id::new(vec![queue_pair.domain().device().clone()], PortSpace::Tcp));
        id.report_to(channel);
        id.configure(|it| (it.mtu, it.ack_timeout) = (options.mtu, Some(options.timeout)));
        let port = if self.plan == Plan::CallUnusedPort { UNUSED_PORT } else { peer.port };
        Ok(id.resolve_address(Some((source, 0).into()), (peer.ip, port).into(), RESOLVE_TIMEOUT)?)
    }

    /// A call that fails gives an [`xroce::Error`], which may have an excuse. Any other error is a fault.
    pub fn handle(
        &mut self,
        event: Event,
        queue_pair: &QueuePair,
        options: &ConnectOptions,
        channel: &Channel,
        peer: &Contact,
    ) -> Result {
        let is_open = self.ending.is_none();
        let is_opening = is_open && !self.is_established;
        match (event, &self.id) {
            (Event::AddressResolved, Some(id)) => id.resolve_route()?,
            (Event::AddressFailed(error), _) => return Err(error.into()),
            (Event::RouteResolved, Some(id)) => {
                id.connect(self.offer(Message::Request, queue_pair, options))?
            }
            (Event::Requested(id, request), None) if self.plan != Plan::CallUnusedPort => {
                id.report_to(channel);
                self.check_offer(&id, Message::Request, &request, options, peer)?;
                if self.plan == Plan::RejectRequest {
                    self.reject(&id)?;
                    self.ending = Some(Ending::RejectedHere);
                } else {
                    start(queue_pair, &id, options, peer)?;
                    id.accept(self.offer(Message::Reply, queue_pair, options))?;
                    id.watch_for_first_packet(queue_pair);
                }
                self.id = Some(id);
            }
            (Event::Accepted(reply), Some(id))
                if is_opening && matches!(self.plan, Plan::Accept | Plan::RejectReply) =>
            {
                self.check_offer(id, Message::Reply, &reply, options, peer)?;
                if self.plan == Plan::RejectReply {
                    self.reject(id)?;
                    self.ending = Some(Ending::RejectedHere);
                } else {
                    start(queue_pair, id, options, peer)?;
                    id.establish()?;
                    self.is_established = true;
                }
            }
            (Event::Established, _) if is_opening && self.plan == Plan::Accept => self.is_established = true,
            (Event::Disconnected, _) if is_open => self.ending = Some(Ending::Disconnected),
            (Event::Failed(Failure::NoAnswer { .. }), _) if is_opening => {
                self.ending = Some(Ending::NoAnswer)
            }
            // Establishing succeeds even if the peer has left meanwhile, so this can still follow it.
            (Event::Failed(Failure::Rejected { reason, private_data, .. }), _) if is_open => {
                let is_bare = private_data.iter().all(|&byte| byte == 0);
                if reason == RejectReason::REFUSED && !is_bare {
                    self.check_private_data(Message::Rejection, &private_data)?;
                    self.ending = Some(Ending::RejectedAsPlanned);
                } else {
                    self.ending = Some(Ending::Rejected(reason));
                }
            }
            (Event::TimewaitOver, _) if !is_open => {}
            (event, _) => return Err(format!("an event out of turn: {event:?}").into()),
        }
        Ok(())
    }

    pub fn disconnect(&mut self) -> Result {
        self.has_disconnected = true;
        Ok(self.id.as_ref().map_or(Ok(()), Id::disconnect)?)
    }

    /// What the ending counts as, if there is one and it is right, given how the peer is known to have left.
    pub fn outcome(&self, parting: Option<Parting>, is_lossy: impl Fn() -> bool) -> Option<Count> {
        use {Ending::*, Parting::*, Plan::*};
        Some(match (self.ending?, self.plan, parting) {
            (Disconnected, Accept, _) if self.has_disconnected || parting == Some(Cut) => Count::Disconnected,
            (RejectedHere | RejectedAsPlanned, RejectRequest | RejectReply, _) => Count::Rejected,
            (Rejected(RejectReason::NO_LISTENER), CallUnusedPort, _) => Count::NoListener,
            // The REJ, or the RTU and every DREQ, were lost. The peer had forgotten all when the REP came again.
            (Rejected(RejectReason::UNKNOWN_CONNECTION), RejectReply, _)
            | (Rejected(RejectReason::UNKNOWN_CONNECTION), Accept, Some(Cut))
                if is_lossy() =>
            {
                Count::Unheard
            }
            (Rejected(_), _, Some(GaveUp)) => Count::NoRoute,
            (NoAnswer, _, Some(Killed)) => Count::Unheard,
            (_, _, Some(Killed)) => Count::PeerKilled,
            _ => return None,
        })
    }

    fn reject(&self, id: &Id) -> xroce::Result<()> {
        id.reject(&self.private_data(Message::Rejection))
    }

    fn offer(&self, message: Message, queue_pair: &QueuePair, options: &ConnectOptions) -> Offer {
        let mut offer = Offer::new(queue_pair.number());
        (offer.responder_resources, offer.initiator_depth) = (options.max_reads, options.max_reads);
        offer.private_data = self.private_data(message);
        offer
    }

    fn check_offer(
        &self,
        id: &Id,
        message: Message,
        offer: &Offer,
        options: &ConnectOptions,
        peer: &Contact,
    ) -> Result {
        let (ip, mtu) = (id.peer_address().map(|it| it.ip()), id.route().map(|it| it.mtu));
        if (ip, offer.queue_pair.get(), mtu) != (Some(peer.ip), peer.qpn, options.mtu)
            || [offer.responder_resources, offer.initiator_depth] != [options.max_reads; 2]
        {
            return Err(format!("a wrong {message:?} from {ip:?}, with MTU {mtu:?}: {offer:?}").into());
        }
        self.check_private_data(message, &offer.private_data)
    }

    /// The connection's id, and then random bytes that half the time fill the message.
    fn private_data(&self, message: Message) -> Vec<u8> {
        let (mut random, room) = (Rng::with_seed(self.connection ^ message as u64), message as usize);
        let bytes = if random.bool() { room } else { random.usize(size_of::<u64>()..room) };
        let filling = std::iter::repeat_with(|| random.u8(..));
        self.connection.to_ne_bytes().into_iter().chain(filling).take(bytes).collect()
    }

    fn check_private_data(&self, message: Message, found: &[u8]) -> Result {
        let mut expected = self.private_data(message);
        expected.resize(message as usize, 0);
        if found != expected {
            return Err(
                format!("wrong private data in a {message:?}: {found:02x?} for {expected:02x?}").into()
            );
        }
        Ok(())
    }
}

/// Takes the queue pair to RTS on the terms that the two connection managers have agreed.
fn start(queue_pair: &QueuePair, id: &Id, options: &ConnectOptions, peer: &Contact) -> Result {
    let (terms, (_, gid_index)) = id.terms().zip(id.device()).ok_or("the id has no terms")?;
    let mut address = Address::new(peer.ip);
    (address.source_index, address.flow_label) = (Some(gid_index), terms.route.flow_label);

    let mut receiving = Attributes::to(State::ReadyToReceive);
    receiving.access = Some(options.access);
    receiving.address = Some(address);
    receiving.mtu = Some(terms.route.mtu);
    receiving.peer = Some(terms.remote_queue_pair);
    receiving.receive_psn = Some(terms.receive_psn);
    receiving.max_peer_reads = Some(terms.responder_resources);
    receiving.min_rnr_timer = Some(options.min_rnr_timer);
    queue_pair.modify(&receiving)?;

    let mut sending = Attributes::to(State::ReadyToSend);
    sending.send_psn = Some(terms.send_psn);
    sending.timeout = Some(terms.route.ack_timeout);
    sending.retry_count = Some(terms.retry_count);
    sending.rnr_retry = Some(terms.rnr_retry_count);
    sending.max_reads = Some(terms.initiator_depth);
    Ok(queue_pair.modify(&sending)?)
}
