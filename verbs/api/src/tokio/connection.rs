//! The verbs of a reliable connection, as futures.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use tokio::sync::Semaphore;
use tokio::task::unconstrained;
use xroce_datapath::sync::MutexGuard;

use super::pool::Buffer;
use super::queues::{Direction, Queues, RECEIVE_DEPTH, TICKETED_DEPTH, Ticket};
use super::reactor::Registered;
use super::shared::Shared;
use crate::{Error, ErrorKind, Remote, Result, SendRequest, Slice, cm};

const WORD_BYTES: usize = size_of::<u64>();

/// A reliable connection to any RoCE program.
///
/// Any number of tasks may use it. Requests take place in the order in which their futures were first polled. Up to 64 of
/// them and 64 receives are outstanding, and the rest wait their turn. A request that fails ends the connection, and every
/// later one fails with the same error.
///
/// Dropping it disconnects at once. Only a stopped peer on this host that is copying a long message can hold that up,
/// for a second at most.
pub struct Connection {
    link: cm::Connection,
    registered: Registered,
    /// The line of requests that are not yet posted.
    posting: tokio::sync::Mutex<()>,
    send_places: Arc<Semaphore>,
    receive_places: Semaphore,
    /// Held by the one task that waits for a message.
    receiving: tokio::sync::Mutex<()>,
    /// Whether a channel or a stream has its messages.
    pub(super) is_framed: bool,
    pub(super) host: Arc<Shared>,
}

impl Connection {
    pub(super) fn new(host: Arc<Shared>, registered: Registered, link: cm::Connection) -> Self {
        Self {
            link,
            registered,
            posting: Default::default(),
            send_places: Arc::new(Semaphore::new(TICKETED_DEPTH)),
            receive_places: Semaphore::new(RECEIVE_DEPTH),
            receiving: Default::default(),
            is_framed: false,
            host,
        }
    }

    pub(super) fn queues(&self) -> MutexGuard<'_, Queues> {
        self.registered.queues.lock()
    }

    /// The other side's address and port.
    pub fn peer_address(&self) -> SocketAddr {
        self.link.peer_address()
    }

    /// Sends a message into the peer's next receive, and gives the buffer back once the peer has it. While the peer has
    /// no receive posted this tries again and again, which a [`Channel`](super::Channel) avoids.
    #[doc(alias = "IBV_WR_SEND")]
    pub async fn send(&self, message: Buffer) -> Result<Buffer> {
        self.check_unframed()?;
        self.run(message, SendRequest::send).await
    }

    /// The peer's next message, or `None` once it has disconnected or died. A message of more than `max_bytes` ends
    /// the connection. A receive that was dropped stays posted, so the next call takes its place and has its `max_bytes`.
    #[doc(alias = "ibv_post_recv")]
    pub async fn receive(&self, max_bytes: usize) -> Result<Option<Buffer>> {
        self.check_unframed()?;
        let _place = self.receive_places.acquire().await;
        {
            let mut queues = self.queues();
            if queues.untaken_receives() < RECEIVE_DEPTH - self.receive_places.available_permits() {
                queues.post_receive(self.host.pool.take(max_bytes)?)?;
            }
        }
        let _turn = self.receiving.lock().await;
        poll_fn(|cx| {
            let mut queues = self.queues();
            if let Some(mut arrival) = queues.take_arrival() {
                arrival.buffer.truncate(arrival.bytes);
                return Poll::Ready(Ok(Some(arrival.buffer)));
            }
            match queues.check() {
                Ok(()) => queues.wait(Direction::Receiving, cx),
                Err(error) if error.kind() == ErrorKind::Disconnected => Poll::Ready(Ok(None)),
                Err(error) => Poll::Ready(Err(error)),
            }
        })
        .await
    }

    /// Writes into the peer's memory, and gives the buffer back once that is done. The peer is not told.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    pub async fn write(&self, remote: Remote, source: Buffer) -> Result<Buffer> {
        self.run(source, |source| SendRequest::write(source, remote)).await
    }

    /// Reads the peer's memory. The peer's program has no part in it.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    pub async fn read(&self, remote: Remote, bytes: usize) -> Result<Buffer> {
        self.run(self.host.pool.take(bytes)?, |target| SendRequest::read(target, remote)).await
    }

    /// Adds to the peer's aligned word, and returns its former value.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    pub async fn fetch_add(&self, remote: Remote, add: u64) -> Result<u64> {
        self.atomic(|target| SendRequest::fetch_add(target, remote, add)).await
    }

    /// Sets the peer's aligned word to `swap` if it is `compare`, and returns its former value.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    pub async fn compare_swap(&self, remote: Remote, compare: u64, swap: u64) -> Result<u64> {
        self.atomic(|target| SendRequest::compare_swap(target, remote, compare, swap)).await
    }

    async fn atomic(&self, request: impl FnOnce(Slice) -> SendRequest<'static>) -> Result<u64> {
        let former = self.run(self.host.pool.take(WORD_BYTES)?, request).await?;
        Ok(u64::from_ne_bytes(std::array::from_fn(|index| former[index])))
    }

    async fn run(
        &self,
        buffer: Buffer,
        request: impl FnOnce(Slice) -> SendRequest<'static>,
    ) -> Result<Buffer> {
        if !buffer.is_from(&self.host.pool) {
            return Err(Error::invalid("the buffer is another host's; take it from this connection's"));
        }
        let post = async {
            let _turn = self.posting.lock().await;
            let place = Arc::clone(&self.send_places).acquire_owned().await.expect("it is never closed");
            let mut queues = self.queues();
            queues.check()?;
            queues.post_ticketed(request(buffer.slice()), buffer, place)
        };
        // A task that has used up its budget would otherwise not join the line.
        let ticket = unconstrained(post).await?;
        self.host.reactor.note_post();
        let unredeemed = Unredeemed(self, ticket);
        let outcome = poll_fn(|cx| self.queues().poll_redeem(ticket, cx)).await;
        std::mem::forget(unredeemed);
        outcome
    }

    fn check_unframed(&self) -> Result<()> {
        match self.is_framed {
            true => {
                Err(Error::invalid("a channel has this connection's messages; send and receive with that"))
            }
            false => Ok(()),
        }
    }
}

/// Forfeits the ticket of a future that is dropped.
struct Unredeemed<'a>(&'a Connection, Ticket);

impl Drop for Unredeemed<'_> {
    fn drop(&mut self) {
        self.0.queues().forfeit(self.1);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer_address()).finish()
    }
}
