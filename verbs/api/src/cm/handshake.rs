//! The steps that connect a reliable queue pair, on either side. Nothing here waits: the caller does, and brings each
//! event, or `None` once its patience has run out.

use std::net::SocketAddr;
use std::time::Duration;

use xroce_datapath::netdev::NextHop;

use super::connection::Connection;
use super::network::Detours;
use super::{Channel, Event, Failure, Id, Offer, PortSpace, Terms};
use crate::{ConnectOptions, Endpoint, Error, ErrorKind, Limits, QueuePair, Result, Service, State};

/// How long a peer's program may leave a request unanswered.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The active side, from resolving the address to the peer's REP.
pub(crate) struct Connecting<'a> {
    id: Id,
    pub channel: Channel,
    queue_pair: &'a QueuePair,
    options: &'a ConnectOptions,
    peer: SocketAddr,
    ours: Offer,
}

impl<'a> Connecting<'a> {
    pub fn start(
        queue_pair: &'a QueuePair,
        peer: SocketAddr,
        options: &'a ConnectOptions,
        private_data: &[u8],
    ) -> Result<Self> {
        let (device, ours) = (queue_pair.domain().device(), offer(queue_pair, options, private_data)?);
        let source = options.source_index.map(|index| device.gid(index)).transpose()?;
        let (id, channel) = open(Id::new(vec![device.clone()], PortSpace::Tcp))?;
        id.state.lock().detours = Detours::Any;
        id.configure(|it| {
            (it.traffic_class, it.service_level) = (options.traffic_class, options.service_level);
            (it.ack_timeout, it.mtu) = (Some(options.timeout), options.mtu);
        });
        id.resolve_address(source.map(|entry| (entry.gid.ip(), 0).into()), peer, NextHop::PATIENCE)?;
        Ok(Self { id, channel, queue_pair, options, peer, ours })
    }

    /// Takes the next step. Returns the peer's offer once it has accepted.
    pub fn handle(&self, event: Option<Event>) -> Result<Option<Offer>, Failure> {
        let peer = self.peer;
        match event {
            Some(Event::AddressResolved) => self.id.resolve_route()?,
            Some(Event::RouteResolved) => self.id.connect(self.ours.clone())?,
            Some(Event::Accepted(theirs)) => return Ok(Some(theirs)),
            Some(event) => return Err(failure(event, peer)),
            None => {
                let message = format!("{peer} listens, but its program has not accepted in {PATIENCE:?}");
                return Err(Error::new(ErrorKind::TimedOut, message).into());
            }
        }
        Ok(None)
    }

    pub fn establish(self, theirs: Offer) -> Result<Connection, Failure> {
        start(self.queue_pair, &self.id, self.options)?;
        let connection = Connection::new(self.id, self.channel, self.queue_pair, self.peer, theirs);
        connection.id.establish()?;
        Ok(connection)
    }
}

/// A peer that waits for an answer. Dropping it refuses.
#[derive(Debug)]
pub struct Request {
    id: Id,
    channel: Channel,
    peer: SocketAddr,
    offer: Offer,
}

impl Request {
    pub(super) fn new(id: Id, peer: SocketAddr, offer: Offer) -> Result<Self> {
        let (id, channel) = open(id)?;
        Ok(Self { id, channel, peer, offer })
    }

    /// The address and port that the peer connects from.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The 56 bytes that came with the request, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Refuses, with up to 148 bytes for the peer's program.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.id.reject(private_data)
    }

    pub(crate) fn reply(
        self,
        queue_pair: &QueuePair,
        options: &ConnectOptions,
        private_data: &[u8],
    ) -> Result<Accepting> {
        let Self { id, channel, peer, offer: theirs } = self;
        let mut ours = offer(queue_pair, options, private_data)?;
        ours.initiator_depth = ours.initiator_depth.min(theirs.responder_resources);
        start(queue_pair, &id, options)?;
        let connection = Connection::new(id, channel, queue_pair, peer, theirs);
        let sent = connection.id.accept_in_haste(ours);
        connection.id.watch_for_first_packet(queue_pair);
        Ok(Accepting { connection, sent })
    }
}

/// The passive side, from its REP to the peer's RTU.
pub(crate) struct Accepting {
    connection: Connection,
    /// If the peer has left, the event that says why is better than this error.
    sent: Result<()>,
}

impl Accepting {
    pub fn channel(&self) -> &Channel {
        &self.connection.channel
    }

    pub fn patience(&self) -> Duration {
        if self.sent.is_ok() { PATIENCE } else { Duration::ZERO }
    }

    pub fn conclude(self, event: Option<Event>) -> Result<Connection, Failure> {
        let peer = self.connection.peer_address();
        match event {
            Some(Event::Established) => Ok(self.connection),
            Some(Event::Failed(Failure::NoAnswer { outage: None, .. })) | None => {
                self.sent?;
                let message = format!("{peer} asked to connect, but its program has not confirmed in time");
                Err(Error::new(ErrorKind::TimedOut, message).into())
            }
            Some(event) => Err(failure(event, peer)),
        }
    }
}

/// Gives an id a channel of its own.
pub(super) fn open(id: Id) -> Result<(Id, Channel)> {
    let channel = Channel::new()?;
    id.report_to(&channel);
    Ok((id, channel))
}

fn offer(queue_pair: &QueuePair, options: &ConnectOptions, private_data: &[u8]) -> Result<Offer> {
    if queue_pair.options().service != Service::ReliableConnected
        || !matches!(queue_pair.state(), State::Reset | State::Init)
    {
        return Err(Error::invalid(format!(
            "{queue_pair:?} cannot be connected; use a reliable one in RESET or INIT"
        )));
    }
    Ok(Offer {
        responder_resources: Limits::DEVICE.reads,
        initiator_depth: options.max_reads,
        retry_count: options.retry_count,
        rnr_retry_count: options.rnr_retry,
        shared_receive_queue: queue_pair.options().shared_receives.is_some(),
        private_data: private_data.to_vec(),
        ..Offer::new(queue_pair.number())
    })
}

/// Takes the queue pair to RTS on the id's terms.
fn start(queue_pair: &QueuePair, id: &Id, options: &ConnectOptions) -> Result<()> {
    let ((device, gid_index), peer, terms) = match (id.device(), id.peer_address(), id.terms()) {
        (Some(device), Some(peer), Some(terms)) => (device, peer, terms),
        _ => return Err(super::protocol::Refusal::WrongState.explain("connect a queue pair")),
    };
    if device != *queue_pair.domain().device() {
        return Err(Error::invalid("the queue pair belongs to another device; create it on the listener's"));
    }
    let Terms { route, .. } = terms;
    let options = ConnectOptions {
        mtu: Some(route.mtu),
        source_index: Some(gid_index),
        timeout: route.ack_timeout,
        retry_count: terms.retry_count,
        rnr_retry: terms.rnr_retry_count,
        max_reads: terms.initiator_depth.min(options.max_reads),
        traffic_class: route.traffic_class,
        service_level: route.service_level,
        flow_label: route.flow_label,
        ..*options
    };
    let peer = Endpoint::new(peer.ip().into(), terms.remote_queue_pair, terms.receive_psn);
    queue_pair.connect_from(terms.send_psn, peer, &options)
}

/// The reason to give when `event` came instead of the next step.
fn failure(event: Event, peer: SocketAddr) -> Failure {
    match event {
        Event::Failed(failure) => failure,
        Event::AddressFailed(error) => error.into(),
        Event::DeviceRemoved => device_removed().into(),
        _ => {
            Error::new(ErrorKind::Refused, format!("{peer} disconnected before the connection was complete"))
                .into()
        }
    }
}

pub(super) fn device_removed() -> Error {
    Error::new(ErrorKind::NoDevice, "the device's interface is gone; open it again once it is back")
}
