//! The outcome of a work request.

use std::fmt;
use std::sync::Arc;

use super::Fault;
use crate::wire::{Qpn, Trailer};

/// How a work request ended. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It did what was asked.
    Success = 0,
    /// The message did not fit the receive, or a datagram did not fit the MTU.
    LocalLength = 1,
    /// A window could not be invalidated.
    LocalOperation = 2,
    /// A local key, range or right did not pass.
    LocalProtection = 4,
    /// The queue pair was in the error state before this request ran.
    Flushed = 5,
    /// A window could not be bound.
    WindowBind = 6,
    /// The peer's response did not match the request.
    BadResponse = 7,
    /// The peer found the request against the protocol.
    RemoteInvalidRequest = 9,
    /// The peer refused the key, range or right.
    RemoteAccess = 10,
    /// The peer could not carry the request out.
    RemoteOperation = 11,
    /// The peer never answered.
    RetryExceeded = 12,
    /// The peer never had a receive posted.
    RnrRetryExceeded = 13,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::LocalLength => "local length error",
            Self::LocalOperation => "local operation error",
            Self::LocalProtection => "local protection error",
            Self::Flushed => "flushed",
            Self::WindowBind => "window bind error",
            Self::BadResponse => "bad response",
            Self::RemoteInvalidRequest => "remote invalid request error",
            Self::RemoteAccess => "remote access error",
            Self::RemoteOperation => "remote operation error",
            Self::RetryExceeded => "retries exceeded",
            Self::RnrRetryExceeded => "RNR retries exceeded",
        })
    }
}

/// The operation that completed. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionKind {
    /// A SEND.
    Send = 0,
    /// A WRITE.
    Write = 1,
    /// A READ.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A window was bound.
    Bind = 5,
    /// A window was invalidated.
    Invalidate = 6,
    /// An ATOMIC WRITE.
    AtomicWrite = 9,
    /// A receive took a peer's SEND.
    Receive = 128,
    /// A receive took the immediate data of a peer's WRITE.
    ReceiveWrite = 129,
}

/// An entry of a completion queue.
#[derive(Clone, Debug)]
pub struct Completion {
    /// The id that the request was posted with.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub kind: CompletionKind,
    /// The queue pair that ran it.
    pub queue_pair: Qpn,
    /// The size of the message. For a datagram it includes the 40 bytes of the GRH.
    pub bytes: u32,
    pub(crate) trailer: (Trailer, u32),
    pub(crate) source: Option<Qpn>,
    pub(crate) service_level: u8,
    pub(crate) over_ipv4: bool,
    pub(crate) fault: Option<Arc<Fault>>,
}

impl Completion {
    #[inline]
    pub(crate) fn success(id: u64, kind: CompletionKind, queue_pair: Qpn, bytes: u32) -> Self {
        let trailer = (Trailer::None, 0);
        Self {
            id,
            status: Status::Success,
            kind,
            queue_pair,
            bytes,
            trailer,
            source: None,
            service_level: 0,
            over_ipv4: false,
            fault: None,
        }
    }

    pub(crate) fn failure(
        id: u64,
        kind: CompletionKind,
        queue_pair: Qpn,
        status: Status,
        fault: Option<Arc<Fault>>,
    ) -> Self {
        Self { status, fault, ..Self::success(id, kind, queue_pair, 0) }
    }

    /// The immediate data that came with the message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.trailer.0 == Trailer::Immediate).then_some(self.trailer.1)
    }

    /// The window key that the message invalidated.
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.trailer.0 == Trailer::Invalidate).then_some(self.trailer.1)
    }

    /// The queue pair that sent a datagram, whose buffer then starts with a GRH.
    #[inline]
    pub fn source(&self) -> Option<Qpn> {
        self.source
    }

    /// The VLAN priority that a datagram arrived with.
    #[inline]
    pub fn service_level(&self) -> u8 {
        self.service_level
    }

    /// Whether it is a datagram whose GRH ends in an IPv4 header.
    #[inline]
    pub fn is_over_ipv4(&self) -> bool {
        self.over_ipv4
    }

    /// The completion if it is a success, and otherwise an error that says why not.
    #[inline]
    pub fn ok(self) -> Result<Self, WorkError> {
        match self.status {
            Status::Success => Ok(self),
            status => Err(WorkError { id: self.id, status, fault: self.fault }),
        }
    }
}

/// A work request that failed, with the cause. A flushed one carries what broke its queue pair.
#[derive(Clone, Debug)]
pub struct WorkError {
    /// The id that the request was posted with.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    fault: Option<Arc<Fault>>,
}

impl fmt::Display for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fault {
            Some(fault) => write!(f, "{}: {fault}", self.status),
            None => write!(f, "{}: the queue pair was disconnected or moved to the error state", self.status),
        }
    }
}

impl std::error::Error for WorkError {}
