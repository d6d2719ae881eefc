//! Bytes, from fragments.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Connection;
use super::flow::{FRAGMENT_BYTES, Flow, Kind};
use crate::Result;

/// A stream of bytes in both directions, as TCP's. Both ends of a connection make one.
///
/// Each write leaves at once, so flushing does nothing. For flow control a write counts as a message does on a
/// [`Channel`](super::Channel), so put a `BufWriter` before many small ones. It is shut down and dropped as a channel is,
/// and a connection that ends without a shutdown is an error and not the end of the data.
pub struct Stream(Flow);

impl Stream {
    /// Takes over a connection's sends and receives.
    pub fn new(connection: Connection) -> Result<Self> {
        Flow::new(connection).map(Self)
    }

    /// The connection, for READs, WRITEs and atomics.
    pub fn connection(&self) -> &Connection {
        self.0.connection()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut flow, filled) = (self.0.lock_to_read(cx)?, target.filled().len());
        while target.remaining() != 0 {
            let Some(fragment) = flow.fragment() else {
                return if target.filled().len() == filled {
                    flow.poll_peer_end(cx)?.map(Ok)
                } else {
                    Poll::Ready(Ok(()))
                };
            };
            let bytes = fragment.unread().len().min(target.remaining());
            target.put_slice(&fragment.unread()[..bytes]);
            flow.consume(bytes)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let (mut flow, mut written) = (self.0.lock(), 0);
        for piece in data.chunks(FRAGMENT_BYTES) {
            match flow.poll_send(cx, Kind::First, piece.len(), piece) {
                Poll::Ready(Ok(bytes)) => written += bytes,
                // The next write meets the same.
                _ if written != 0 => break,
                outcome => return outcome.map_err(Into::into),
            }
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_end(cx).map_err(Into::into)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.connection().peer_address()).finish()
    }
}
