//! Waiting for a queue of events whose descriptor is readable while it has any.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Result;
use crate::error::Explain;

#[derive(Debug)]
struct Descriptor<Q>(Q);

impl<Q: AsFd> AsRawFd for Descriptor<Q> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

#[derive(Debug)]
pub(super) struct Readable<Q: AsFd>(AsyncFd<Descriptor<Q>>);

impl<Q: AsFd> Readable<Q> {
    pub fn new(queue: Q) -> Result<Self> {
        // SAFETY: `AsFd` vouches for the descriptor while the queue lives, and xroce's queues never change theirs.
        let registered = unsafe { AsyncFd::register_with_interest(Descriptor(queue), Interest::READABLE) };
        registered.map(Self).map_err(|error| io::Error::from(error).explain())
    }

    /// Waits until `take` gives something.
    pub fn poll_take<T>(&self, cx: &mut Context<'_>, take: impl Fn(&Q) -> Option<T>) -> Poll<Result<T>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(cx)).map_err(Explain::explain)?;
            match take(&self.0.get_ref().0) {
                Some(event) => return Poll::Ready(Ok(event)),
                None => readiness.clear_ready(),
            }
        }
    }

    pub async fn take<T>(&self, take: impl Fn(&Q) -> Option<T>) -> Result<T> {
        poll_fn(|cx| self.poll_take(cx, &take)).await
    }
}
