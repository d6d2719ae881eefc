//! The entries of a send queue.

use std::sync::Arc;

use zerocopy::FromBytes;

use super::CompletionKind;
use super::ring::{Consumer, Producer, ring};
use crate::memory::{Bind, PostedFrames, Slice};
use crate::path::Path;
use crate::wire::{Qpn, Remote, Service};

/// What a work request on the send queue does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operation {
    Send { immediate: Option<u32> },
    SendInvalidate { key: u32 },
    Write { remote: Remote, immediate: Option<u32> },
    Read { remote: Remote },
    CompareSwap { remote: Remote, compare: u64, swap: u64 },
    FetchAdd { remote: Remote, add: u64 },
    AtomicWrite { remote: Remote },
    Invalidate { key: u32 },
    Bind(Bind),
}

impl Default for Operation {
    fn default() -> Self {
        Self::Send { immediate: None }
    }
}

impl Operation {
    /// Whether the service has this operation.
    #[inline]
    pub fn suits(&self, service: Service) -> bool {
        match service {
            Service::ReliableConnected => true,
            Service::UnreliableConnected => {
                matches!(self, Self::Send { .. } | Self::Write { .. }) || self.is_local()
            }
            Service::UnreliableDatagram => matches!(self, Self::Send { .. }),
        }
    }

    /// Whether it sends no packet.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Invalidate { .. } | Self::Bind(_))
    }

    /// Whether it brings data back.
    #[inline]
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::CompareSwap { .. } | Self::FetchAdd { .. })
    }

    /// Whether only its own response completes it, and no later ACK.
    #[inline]
    pub fn needs_response(&self) -> bool {
        self.fetches() || matches!(self, Self::AtomicWrite { .. })
    }

    /// How its completion names it.
    #[inline]
    pub fn kind(&self) -> CompletionKind {
        match self {
            Self::Send { .. } | Self::SendInvalidate { .. } => CompletionKind::Send,
            Self::Write { .. } => CompletionKind::Write,
            Self::Read { .. } => CompletionKind::Read,
            Self::CompareSwap { .. } => CompletionKind::CompareSwap,
            Self::FetchAdd { .. } => CompletionKind::FetchAdd,
            Self::AtomicWrite { .. } => CompletionKind::AtomicWrite,
            Self::Invalidate { .. } => CompletionKind::Invalidate,
            Self::Bind(_) => CompletionKind::Bind,
        }
    }
}

/// Where a datagram goes.
#[derive(Clone, Debug)]
pub struct Destination {
    /// The way to its host.
    pub path: Arc<Path>,
    /// The queue pair there.
    pub queue_pair: Qpn,
    /// The key that it expects. With the top bit set, the sender's own is used (IBA 10.2.5).
    pub queue_key: u32,
}

/// One work request. Its SGEs or inline data lie in the slot's spare bytes.
#[derive(Debug, Default)]
pub struct Wqe {
    /// The application's name for it.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// For datagrams.
    pub destination: Option<Destination>,
    /// The lent frames that hold the message, in place of any SGEs.
    pub frames: Option<PostedFrames>,
    /// The size of the message.
    pub bytes: u32,
    /// How many SGEs it has, or `None` for inline data.
    pub sges: Option<u8>,
    /// Whether success yields a completion.
    pub signaled: bool,
    /// Whether the receiver gets a solicited event.
    pub solicited: bool,
    /// Whether it waits for earlier READs and atomics.
    pub fenced: bool,
}

/// Where a message's bytes are.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// In registered memory.
    Sges(&'a [Slice]),
    /// Copied when the request was posted.
    Inline(&'a [u8]),
}

impl Wqe {
    /// Reads the slot's spare bytes as the entry describes them.
    #[inline]
    pub fn payload<'a>(&self, spare: &'a [u8]) -> Payload<'a> {
        match self.sges {
            Some(count) => Payload::Sges(sges(spare, count)),
            None => Payload::Inline(&spare[..self.bytes as usize]),
        }
    }
}

#[inline]
pub(super) fn sges(spare: &[u8], count: u8) -> &[Slice] {
    <[Slice]>::ref_from_prefix_with_elems(spare, count.into())
        .expect("slots are aligned and sized for their SGEs")
        .0
}

/// A send queue. Every slot has room for the eight inline bytes of an ATOMIC WRITE.
pub fn send_queue(depth: u32, max_sges: u32, max_inline_bytes: u32) -> (Producer<Wqe>, Consumer<Wqe>) {
    ring(depth, (max_sges as usize * size_of::<Slice>()).max(max_inline_bytes as usize).max(size_of::<u64>()))
}
