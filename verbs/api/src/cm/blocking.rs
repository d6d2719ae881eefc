//! Listening, accepting and connecting as with TCP sockets, for a reliable queue pair.

use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::handshake::{Connecting, PATIENCE, Request, device_removed, open};
use super::{Channel, Event, Failure, Id, PortSpace};
use crate::{ConnectOptions, Device, Error, ErrorKind, QueuePair, Result};

/// A port on which peers can connect. Dropping it refuses the requests that were not taken.
#[derive(Debug)]
pub struct Listener {
    _id: Id,
    channel: Channel,
    address: SocketAddr,
}

impl Listener {
    /// Listens on one of the device's addresses, or on all with `0.0.0.0` or `[::]`. Port 0 asks for a free one.
    #[doc(alias("rdma_listen", "rdma_bind_addr"))]
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        let (id, channel) = open(Id::new(vec![device.clone()], PortSpace::Tcp))?;
        let address = first_that_works(address, |address| id.bind(address).map(|()| address))?;
        id.listen(0)?;
        Ok(Self { address: id.local_address().unwrap_or(address), _id: id, channel })
    }

    /// Where it listens, with the port that it got.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a peer, and connects `queue_pair` to it with the default options.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, queue_pair: &QueuePair) -> Result<Connection, Failure> {
        self.next_request(None)?.accept(queue_pair, &ConnectOptions::default(), &[])
    }

    /// Waits for a peer, for up to `timeout` or without end, and leaves the answer to the caller.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self, timeout: Option<Duration>) -> Result<Request> {
        match self.channel.next_event(timeout) {
            Some(Event::Requested(id, offer)) => {
                let peer = id.peer_address().unwrap_or(self.address);
                Request::new(id, peer, offer)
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

impl Request {
    /// Connects `queue_pair`, answers with up to 196 bytes, and waits up to five seconds until the peer
    /// is ready too. The peer has chosen the route, the timeout and the retry count, so those options play no part.
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        self,
        queue_pair: &QueuePair,
        options: &ConnectOptions,
        private_data: &[u8],
    ) -> Result<Connection, Failure> {
        let accepting = self.reply(queue_pair, options, private_data)?;
        let event = accepting.channel().next_event(Some(accepting.patience()));
        accepting.conclude(event)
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
    first_that_works(address, |peer| {
        let connecting = Connecting::start(queue_pair, peer, options, private_data)?;
        let deadline = Some(Instant::now() + PATIENCE);
        loop {
            if let Some(theirs) =
                connecting.handle(connecting.channel.wait(deadline).map(|(_, event)| event))?
            {
                return connecting.establish(theirs);
            }
        }
    })
}

/// Tries each address that `name` stands for, and gives the last error if none works.
fn first_that_works<T, E: From<Error>>(
    name: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T, E>,
) -> Result<T, E> {
    let mut outcome = Err(no_address().into());
    for address in name.to_socket_addrs().map_err(unusable_name)? {
        outcome = attempt(address);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

pub(crate) fn unusable_name(cause: impl Display) -> Error {
    Error::invalid(format!("{cause}; give HOST:PORT, or [HOST]:PORT for IPv6"))
}

pub(crate) fn no_address() -> Error {
    unusable_name("the name has no address")
}
