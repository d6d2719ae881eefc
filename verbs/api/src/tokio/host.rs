//! Listening and connecting.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use super::connection::Connection;
use super::pool::Buffer;
use super::readable::Readable;
use super::shared::Shared;
use crate::cm::blocking::{no_address, unusable_name};
use crate::cm::handshake::{Connecting, PATIENCE};
use crate::{Access, Config, ConnectOptions, Device, ErrorKind, MemoryRegion, Result, cm};

/// The most peers that a listener has answered and not yet handed out. Others wait in its backlog.
const MAX_HANDSHAKES: usize = 128;

/// A device on a tokio runtime, with a pool of registered buffers. Clones are the same host.
///
/// It is one protection domain: any of its peers that knows the key of a [region](Self::register) can reach it. Make
/// several hosts on a device to keep peers apart.
#[derive(Clone)]
pub struct Host(pub(super) Arc<Shared>);

impl Host {
    /// Opens an interface with the settings of the [environment](Config::from_env). `"lo"` reaches this machine's other
    /// processes. Neither that nor any other needs privileges.
    pub fn open(interface: &str) -> Result<Self> {
        Self::new(&Device::open(interface, &Config::from_env()?)?)
    }

    /// Starts a host on the current runtime.
    pub fn new(device: &Device) -> Result<Self> {
        Shared::start(device).map(Self)
    }

    /// Sets how long it goes on polling after a completion, 200 µs by default. A message that comes later must wake
    /// two threads. Zero saves the most processor time.
    pub fn set_spin(&self, spin: Duration) {
        self.0.reactor.set_spin(spin);
    }

    /// A buffer of zeros, of up to 2 GiB. One of up to 16 MiB comes from the pool, which keeps what it has once lent. A
    /// larger one is registered now, which is slow.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.0.pool.take(bytes)?;
        buffer.fill(0);
        Ok(buffer)
    }

    /// Registers memory for peers to read, write or run atomics on. Tell them [where it is](MemoryRegion::remote).
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&self, memory: Vec<u8>, access: Access) -> Result<MemoryRegion> {
        self.0.domain.register(memory, access)
    }

    /// Listens on one of the device's addresses, or on all with `0.0.0.0` or `[::]`. Port 0 asks for a free one.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, address: impl std::net::ToSocketAddrs) -> Result<Listener> {
        let _runtime = self.0.runtime.enter();
        let listener = cm::Listener::bind(self.0.domain.device(), address)?;
        let (address, handshakes) = (listener.local_address(), Default::default());
        Ok(Listener { requests: Readable::new(listener)?, handshakes, address, host: self.clone() })
    }

    /// Connects to the first of a name's addresses that accepts. Dropping the future withdraws the request.
    #[doc(alias = "rdma_connect")]
    pub async fn connect(&self, address: impl tokio::net::ToSocketAddrs) -> Result<Connection> {
        let mut outcome = Err(no_address());
        for peer in tokio::net::lookup_host(address).await.map_err(unusable_name)? {
            outcome = self.connect_to(peer).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn connect_to(&self, peer: SocketAddr) -> Result<Connection> {
        // Eight tries of half a second, so that a connection outlasts a busy peer or a short outage.
        let options = ConnectOptions { timeout: 17, ..ConnectOptions::default() };
        let (registered, queue_pair) = self.0.reactor.add(&self.0.domain)?;
        let connecting = Connecting::start(&queue_pair, peer, &options, &[])?;
        let events = Readable::new(connecting.channel.clone())?;
        loop {
            if let Some(theirs) = connecting.handle(next_event(&events, PATIENCE).await?)? {
                return Ok(Connection::new(Arc::clone(&self.0), registered, connecting.establish(theirs)?));
            }
        }
    }

    /// Answers a request. The future gives nothing if the peer has left, asked for what cannot be had, or does not
    /// confirm, none of which is the listener's fault.
    fn answer(&self, request: cm::Request) -> Result<impl Future<Output = Option<Connection>> + use<>> {
        let (host, (registered, queue_pair)) = (Arc::clone(&self.0), self.0.reactor.add(&self.0.domain)?);
        Ok(async move {
            // This waits for the next hop, which may never answer.
            let reply = move || request.reply(&queue_pair, &ConnectOptions::default(), &[]);
            let accepting = spawn_blocking(reply).await.ok()?.ok()?;
            let events = Readable::new(accepting.channel().clone()).ok()?;
            let event = next_event(&events, accepting.patience()).await.ok()?;
            Some(Connection::new(host, registered, accepting.conclude(event).ok()?))
        })
    }
}

async fn next_event(events: &Readable<cm::Channel>, patience: Duration) -> Result<Option<cm::Event>> {
    timeout(patience, events.take(|channel| channel.take().map(|(_, event)| event))).await.ok().transpose()
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(self.0.domain.device()).finish()
    }
}

/// A port on which peers can connect. Dropping it refuses those that were not accepted.
#[derive(Debug)]
pub struct Listener {
    requests: Readable<cm::Listener>,
    /// They outlast a call of `accept`, so that dropping one loses nobody, and a silent peer holds up no other.
    handshakes: tokio::sync::Mutex<JoinSet<Option<Connection>>>,
    address: SocketAddr,
    host: Host,
}

impl Listener {
    /// Where it listens, with the port that it got.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next peer. It fails if the interface is removed, or with [`ErrorKind::Exhausted`] for a peer that
    /// there was no room for, after which it can be called again.
    #[doc(alias = "rdma_accept")]
    pub async fn accept(&self) -> Result<Connection> {
        let mut handshakes = self.handshakes.lock().await;
        poll_fn(|cx| self.poll_accept(&mut handshakes, cx)).await
    }

    fn poll_accept(
        &self,
        handshakes: &mut JoinSet<Option<Connection>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Connection>> {
        let take = |listener: &cm::Listener| match listener.next_request(Some(Duration::ZERO)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            outcome => Some(outcome),
        };
        loop {
            while let Poll::Ready(Some(handshake)) = handshakes.poll_join_next(cx) {
                if let Ok(Some(connection)) = handshake {
                    return Poll::Ready(Ok(connection));
                }
            }
            if handshakes.len() == MAX_HANDSHAKES {
                return Poll::Pending;
            }
            let request = ready!(self.requests.poll_take(cx, take))??;
            handshakes.spawn(self.host.answer(request)?);
        }
    }
}
