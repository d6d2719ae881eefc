//! Listening, accepting and connecting as with TCP sockets, for a reliable queue pair.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use xroce_datapath::netdev::NextHop;

use super::network::Detours;
use super::{Channel, Event, Failure, Id, Offer, PortSpace, Terms};
use crate::{
    Address, Attributes, ConnectOptions, Device, Error, ErrorKind, Limits, QueuePair, Result, Service, State,
};

/// How long a peer's program may leave a request unanswered.
const PATIENCE: Duration = Duration::from_secs(60);

/// A port on which peers can connect. Dropping it refuses the requests that were not taken.
#[derive(Debug)]
pub struct Listener {
    _id: Id,
    channel: Channel,
    address: SocketAddr,
}

impl Listener {
    /// Listens on one of the device's addresses, or on all with `0.0.0.0` or `[::]`. Port 0 asks for a free one.
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        let (id, channel) = open(Id::new(vec![device.clone()], PortSpace::Tcp))?;
        let address = first_that_works(address, |address| id.bind(address).map(|()| address))?;
        id.listen(0)?;
        Ok(Self { address: id.local_address().unwrap_or(address), _id: id, channel })
    }

    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a peer, and connects `queue_pair` to it with the default options.
    pub fn accept(&self, queue_pair: &QueuePair) -> Result<Connection, Failure> {
        self.next_request(None)?.accept(queue_pair, &ConnectOptions::default(), &[])
    }

    /// Waits for a peer, for up to `timeout` or without end, and leaves the answer to the caller.
    pub fn next_request(&self, timeout: Option<Duration>) -> Result<Request> {
        match self.channel.wait(deadline(timeout)) {
            Some((_, Event::Requested(id, offer))) => {
                let (id, channel) = open(id)?;
                let peer = id.peer_address().unwrap_or(self.address);
                Ok(Request { id, channel, peer, offer })
            }
            Some(_) => Err(device_removed()),
            None => {
                Err(Error::new(ErrorKind::TimedOut, format!("no peer connected to {} in time", self.address)))
            }
        }
    }
}

/// Readable while a request waits.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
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
    /// Who asks.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The 56 bytes that came with the request, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Connects `queue_pair`, answers with up to 196 bytes, and waits up to five seconds until the peer
    /// is ready too. The peer has chosen the route, the timeout and the retry count, so those options play no part.
    pub fn accept(
        self,
        queue_pair: &QueuePair,
        options: &ConnectOptions,
        private_data: &[u8],
    ) -> Result<Connection, Failure> {
        let Self { id, channel, peer, offer: theirs } = self;
        let mut ours = offer(queue_pair, options, private_data)?;
        ours.initiator_depth = ours.initiator_depth.min(theirs.responder_resources);
        start(queue_pair, &id, options)?;
        let connection = Connection::new(id, channel, queue_pair, peer, theirs);
        // If the peer has left, the event that says why is better than this error.
        let sent = connection.id.accept_in_haste(ours);
        connection.id.watch_for_first_packet(queue_pair);
        let patience = if sent.is_ok() { PATIENCE } else { Duration::ZERO };
        match connection.channel.wait(deadline(Some(patience))) {
            Some((_, Event::Established)) => Ok(connection),
            Some((_, Event::Failed(Failure::NoAnswer { outage: None, .. }))) | None => {
                sent?;
                let message = format!("{peer} asked to connect, but its program has not confirmed in time");
                Err(Error::new(ErrorKind::TimedOut, message).into())
            }
            Some((_, event)) => Err(failure(event, peer)),
        }
    }

    /// Refuses, with up to 148 bytes for the peer's program.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.id.reject(private_data)
    }
}

/// Connects `queue_pair` to a [`Listener`] with the default options. After a refusal or a timeout
/// the queue pair is as it was, and can be tried again.
pub fn connect(queue_pair: &QueuePair, address: impl ToSocketAddrs) -> Result<Connection, Failure> {
    connect_with(queue_pair, address, &ConnectOptions::default(), &[])
}

/// Like [`connect`], with up to 56 bytes for the listener's program. The MTU is an upper bound: two
/// xroce devices settle on the largest that both carry.
pub fn connect_with(
    queue_pair: &QueuePair,
    address: impl ToSocketAddrs,
    options: &ConnectOptions,
    private_data: &[u8],
) -> Result<Connection, Failure> {
    let (device, ours) = (queue_pair.domain().device(), offer(queue_pair, options, private_data)?);
    let source = options.source_index.map(|index| device.gid(index)).transpose()?;
    first_that_works(address, |peer| {
        let (id, channel) = open(Id::new(vec![device.clone()], PortSpace::Tcp))?;
        id.state.lock().detours = Detours::Any;
        id.configure(|it| {
            (it.traffic_class, it.service_level) = (options.traffic_class, options.service_level);
            (it.ack_timeout, it.mtu) = (Some(options.timeout), options.mtu);
        });
        id.resolve_address(source.as_ref().map(|entry| (entry.gid.ip(), 0).into()), peer, NextHop::PATIENCE)?;
        let deadline = deadline(Some(PATIENCE));
        let theirs = loop {
            match channel.wait(deadline).map(|(_, event)| event) {
                Some(Event::AddressResolved) => id.resolve_route()?,
                Some(Event::RouteResolved) => id.connect(ours.clone())?,
                Some(Event::Accepted(theirs)) => break theirs,
                Some(event) => return Err(failure(event, peer)),
                None => {
                    let message = format!("{peer} listens, but its program has not accepted in {PATIENCE:?}");
                    return Err(Error::new(ErrorKind::TimedOut, message).into());
                }
            }
        };
        start(queue_pair, &id, options)?;
        let connection = Connection::new(id, channel, queue_pair, peer, theirs);
        connection.id.establish()?;
        Ok(connection)
    })
}

/// A connected queue pair's standing with its peer. When either side ends it, as dropping this does,
/// the queue pair moves to the error state and its outstanding requests complete as flushed.
#[derive(Debug)]
#[must_use = "dropping a connection disconnects it"]
pub struct Connection {
    id: Id,
    channel: Channel,
    queue_pair: QueuePair,
    peer: SocketAddr,
    offer: Offer,
    ended: AtomicBool,
}

impl Connection {
    fn new(id: Id, channel: Channel, queue_pair: &QueuePair, peer: SocketAddr, offer: Offer) -> Self {
        let doomed = queue_pair.clone();
        id.on_end(Box::new(move || flush(&doomed)));
        Self { id, channel, queue_pair: queue_pair.clone(), peer, offer, ended: AtomicBool::new(false) }
    }

    /// The other side's address and port.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer's program sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Waits until the peer has disconnected, for up to `timeout` or without end. Returns whether it has.
    pub fn wait_for_disconnect(&self, timeout: Option<Duration>) -> bool {
        if !self.ended.load(Ordering::Relaxed) && self.channel.wait(deadline(timeout)).is_some() {
            self.ended.store(true, Ordering::Relaxed);
        }
        self.ended.load(Ordering::Relaxed)
    }

    /// Disconnects, and waits until the peer has confirmed or has been silent for five seconds.
    pub fn disconnect(self) -> Result<()> {
        flush(&self.queue_pair);
        self.id.disconnect()?;
        self.wait_for_disconnect(None);
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A queue pair whose connection is over may already be in use for another.
        if !self.queue_pair.domain().device().is_inherited()
            && !self.wait_for_disconnect(Some(Duration::ZERO))
        {
            flush(&self.queue_pair);
        }
    }
}

/// Readable once the peer has disconnected, until [`wait_for_disconnect`](Self::wait_for_disconnect) says so.
impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn open(id: Id) -> Result<(Id, Channel)> {
    let channel = Channel::new()?;
    id.report_to(&channel);
    Ok((id, channel))
}

fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

/// Tries each address that `name` stands for, and gives the last error if none works.
fn first_that_works<T, E: From<Error>>(
    name: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T, E>,
) -> Result<T, E> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("{cause}; give HOST:PORT, or [HOST]:PORT for IPv6"))
    };
    let mut outcome = Err(unusable(&"the name has no address").into());
    for address in name.to_socket_addrs().map_err(|error| unusable(&error))? {
        outcome = attempt(address);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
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
    if queue_pair.state() == State::Reset {
        queue_pair.initialize()?;
    }
    let Terms { route, .. } = terms;
    let address = Address {
        source_index: Some(gid_index),
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        service_level: route.service_level,
        ..Address::new(peer.ip())
    };
    queue_pair.modify(&Attributes {
        access: Some(options.access),
        address: Some(address),
        mtu: Some(route.mtu),
        peer: Some(terms.remote_queue_pair),
        receive_psn: Some(terms.receive_psn),
        max_peer_reads: Some(Limits::DEVICE.reads),
        min_rnr_timer: Some(options.min_rnr_timer),
        ..Attributes::to(State::ReadyToReceive)
    })?;
    queue_pair.modify(&Attributes {
        send_psn: Some(terms.send_psn),
        timeout: Some(route.ack_timeout),
        retry_count: Some(terms.retry_count),
        rnr_retry: Some(terms.rnr_retry_count),
        max_reads: Some(terms.initiator_depth.min(options.max_reads)),
        ..Attributes::to(State::ReadyToSend)
    })
}

fn flush(queue_pair: &QueuePair) {
    // Every state leads to this one, so it cannot fail.
    let _ = queue_pair.modify(&Attributes::to(State::Error));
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

fn device_removed() -> Error {
    Error::new(ErrorKind::NoDevice, "the device's interface is gone; open it again once it is back")
}
