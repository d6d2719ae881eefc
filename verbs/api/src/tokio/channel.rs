//! Whole messages, from fragments.

use std::fmt;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::coop::consume_budget;

use super::connection::Connection;
use super::flow::{Flow, Kind, MAX_MESSAGE_BYTES, foreign_peer};
use super::pool::Buffer;
use crate::{Error, ErrorKind, Result};

/// Messages in order, in both directions. Both ends of a connection make one.
///
/// It has 288 KiB of receive buffers. A sender can always be 17 messages ahead of its reader, and waits when it is 32,
/// where a long one counts once for each 8 KiB. Any number of tasks may send and receive.
///
/// Dropping it [shuts it down](Self::shutdown) in the background, and then disconnects. A program that is about to
/// end must wait for `shutdown` itself.
pub struct Channel {
    flow: Flow,
    /// Held throughout a message.
    sending: Mutex<()>,
    receiving: Mutex<Option<Partial>>,
}

struct Partial {
    message: Buffer,
    filled: usize,
}

impl Channel {
    /// The longest message: 16 MiB.
    pub const MAX_MESSAGE_BYTES: usize = MAX_MESSAGE_BYTES;

    /// Takes over a connection's sends and receives.
    pub fn new(connection: Connection) -> Result<Self> {
        Ok(Self { flow: Flow::new(connection)?, sending: Default::default(), receiving: Default::default() })
    }

    /// The connection, for READs, WRITEs and atomics. A WRITE that has completed is seen by the peer no later than the
    /// next message.
    pub fn connection(&self) -> &Connection {
        self.flow.connection()
    }

    /// Sends a copy of `message`, and returns when all of that is on its way. If the future is dropped before, the peer
    /// gets nothing.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        if message.len() > MAX_MESSAGE_BYTES {
            let problem = format!(
                "a message of {} bytes is longer than 16 MiB; split it, or use a stream",
                message.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, problem));
        }
        let _turn = take_turn(&self.sending).await;
        let (mut kind, mut unsent) = (Kind::First, message);
        poll_fn(|cx| {
            let mut flow = self.flow.lock();
            while kind == Kind::First || !unsent.is_empty() {
                let sent = ready!(flow.poll_send(cx, kind, unsent.len(), unsent))?;
                (kind, unsent) = (Kind::Next, &unsent[sent..]);
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// The next message, or `None` once the peer has shut down. If the connection ends without that, as when the peer
    /// is killed, this fails after the messages that did arrive.
    pub async fn receive(&self) -> Result<Option<Buffer>> {
        let mut partial = take_turn(&self.receiving).await;
        poll_fn(|cx| self.poll_receive(cx, &mut partial)).await
    }

    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        partial: &mut Option<Partial>,
    ) -> Poll<Result<Option<Buffer>>> {
        let mut flow = self.flow.lock_to_read(cx)?;
        while let Some(fragment) = flow.fragment() {
            if let Some(bytes) = fragment.begins {
                // One that was given up goes first, so that its block can serve again.
                *partial = None;
                *partial = Some(Partial { message: self.connection().host.pool.take(bytes)?, filled: 0 });
            }
            let bytes = fragment.unread().len();
            let Some(Partial { message, filled }) =
                partial.as_mut().filter(|it| it.filled + bytes <= it.message.len())
            else {
                flow.fail(foreign_peer());
                return Poll::Ready(Err(foreign_peer()));
            };
            message[*filled..][..bytes].copy_from_slice(fragment.unread());
            *filled += bytes;
            flow.consume(bytes)?;
            if let Some(whole) = partial.take_if(|it| it.filled == it.message.len()) {
                return Poll::Ready(Ok(Some(whole.message)));
            }
        }
        flow.poll_peer_end(cx).map_ok(|()| None)
    }

    /// Tells the peer that no message follows, and waits until it has them all. This end can still receive.
    pub async fn shutdown(&self) -> Result<()> {
        let _turn = take_turn(&self.sending).await;
        poll_fn(|cx| self.flow.lock().poll_end(cx)).await
    }
}

/// Locks as fairly as `lock` does, and faster when nobody waits.
async fn take_turn<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let Ok(turn) = mutex.try_lock() else { return mutex.lock().await };
    consume_budget().await;
    turn
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.connection().peer_address()).finish()
    }
}
