//! An established connection of a reliable queue pair.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{Channel, Id, Offer};
use crate::{Attributes, QueuePair, Result, State};

/// What ties a queue pair to its peer. When either side ends it, as dropping this does,
/// the queue pair moves to the error state and its outstanding requests complete as flushed.
#[derive(Debug)]
#[must_use = "dropping a connection disconnects it"]
pub struct Connection {
    pub(super) id: Id,
    pub(super) channel: Channel,
    queue_pair: QueuePair,
    peer: SocketAddr,
    offer: Offer,
    ended: AtomicBool,
}

impl Connection {
    pub(super) fn new(
        id: Id,
        channel: Channel,
        queue_pair: &QueuePair,
        peer: SocketAddr,
        offer: Offer,
    ) -> Self {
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
        if !self.ended.load(Ordering::Relaxed) && self.channel.next_event(timeout).is_some() {
            self.ended.store(true, Ordering::Relaxed);
        }
        self.ended.load(Ordering::Relaxed)
    }

    /// Disconnects, and waits until the peer has confirmed or has been silent for five seconds.
    #[doc(alias = "rdma_disconnect")]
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

/// Moves a queue pair to the error state, where its requests complete as flushed.
pub(crate) fn flush(queue_pair: &QueuePair) {
    // Every state leads to this one, so it cannot fail.
    let _ = queue_pair.modify(&Attributes::to(State::Error));
}
