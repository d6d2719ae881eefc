//! The outcome of a work request.

use std::fmt;
use std::mem::offset_of;
use std::sync::Arc;

use super::notice::Fault;
use super::time_or_fault::TimeOrFault;
use crate::time::Instant;
use crate::wire::{Qpn, Trailer};

/// How a work request ended. The values are those of libibverbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Status {
    /// It did what was asked.
    Success = 0,
    /// The message did not fit the receive, or a datagram did not fit the MTU.
    LocalLength = 1,
    /// The request does not suit its queue pair.
    LocalOperation = 2,
    /// A local key, range or right did not pass.
    LocalProtection = 4,
    /// The queue pair was in the error state before this request ran.
    Flushed = 5,
    /// A window could not be bound or invalidated.
    WindowBind = 6,
    /// The peer's response did not match the request.
    BadResponse = 7,
    /// The peer's request, which this receive was for, did not pass an access check.
    LocalAccess = 8,
    /// The peer found the request against the protocol. On a receive, this side found the peer's so.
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
            Self::LocalAccess => "local access error",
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
#[repr(u8)]
pub enum CompletionKind {
    /// A message went to one of the peer's receives.
    Send = 0,
    /// An RDMA WRITE, with or without immediate data.
    Write = 1,
    /// An RDMA READ, whose data is now in local memory.
    Read = 2,
    /// Local memory now has the word that the peer had, whether or not it was swapped.
    CompareSwap = 3,
    /// Local memory now has the word that the peer had before the addition.
    FetchAdd = 4,
    /// A window was bound.
    Bind = 5,
    /// A window was invalidated.
    Invalidate = 6,
    /// Earlier WRITEs are visible to all that reads the peer's memory.
    Flush = 8,
    /// Eight bytes were written to the peer's memory as one.
    AtomicWrite = 9,
    /// A receive took a peer's SEND.
    Receive = 128,
    /// A receive took the immediate data of a peer's WRITE.
    ReceiveWrite = 129,
}

/// What a ConnectX reports as the service level of such a datagram. UCX 1.13 takes any datagram without it
/// for IPv6, and drops it. No priority is this high, so it can stand for priority 0.
pub const SL_UDP_OVER_IPV4: u8 = 0b1010;

// The flags of `ibv_wc`.
const WITH_GRH: u32 = 1 << 0;
const WITH_IMMEDIATE: u32 = 1 << 1;
const WITH_INVALIDATE: u32 = 1 << 3;

/// An entry of a completion queue.
#[derive(Clone)]
#[doc(alias("CQE", "ibv_wc"))]
#[repr(C)]
pub struct Completion {
    /// The id that the request was posted with.
    pub id: u64,
    /// Success, or why it failed.
    pub status: Status,
    rest_of_status: [u8; 3],
    /// The operation that was posted, or for a receive, what the peer did with it.
    pub kind: CompletionKind,
    rest_of_kind_and_vendor_error: [u8; 7],
    /// The size of the message. For a datagram it includes the 40 bytes of the GRH.
    pub bytes: u32,
    /// Immediate data in network order, or a key in the host's.
    trailer: u32,
    /// The queue pair that ran it.
    pub queue_pair: Qpn,
    source: Qpn,
    flags: u32,
    partition_and_lid: u32,
    service_level: u8,
    path_bits: u8,
    over_ipv4: bool,
    /// With no hole here, the second half is cleared in two aligned stores.
    padding: u8,
    /// A send queue's serial number, and the index before which polling this frees its slots.
    pub(super) frees: (u32, u32),
    time_or_fault: TimeOrFault,
}

// It is one cache line and begins as an `ibv_wc` does, so a C program's poll is a copy.
const _: () = assert!(
    cfg!(target_endian = "little")
        && offset_of!(Completion, trailer) == 24
        && offset_of!(Completion, flags) == 36
        && offset_of!(Completion, service_level) == 44
        && offset_of!(Completion, frees) == 48
        && size_of::<Completion>() == 64
);

impl Completion {
    #[inline]
    pub(crate) fn success(id: u64, kind: CompletionKind, queue_pair: Qpn, bytes: u32) -> Self {
        Self {
            id,
            status: Status::Success,
            rest_of_status: [0; 3],
            kind,
            rest_of_kind_and_vendor_error: [0; 7],
            bytes,
            trailer: 0,
            queue_pair,
            source: Qpn::default(),
            flags: 0,
            partition_and_lid: 0,
            service_level: 0,
            path_bits: 0,
            over_ipv4: false,
            padding: 0,
            frees: (0, 0),
            time_or_fault: TimeOrFault::default(),
        }
    }

    #[inline]
    pub(crate) fn with_trailer(self, (kind, value): (Trailer, u32)) -> Self {
        let (flags, trailer) = match kind {
            Trailer::None => (0, 0),
            Trailer::Immediate => (WITH_IMMEDIATE, value.to_be()),
            Trailer::Invalidate => (WITH_INVALIDATE, value),
        };
        Self { flags, trailer, ..self }
    }

    #[inline]
    pub(crate) fn of_datagram(self, source: Qpn, priority: u8, over_ipv4: bool) -> Self {
        let service_level = if priority == 0 && over_ipv4 { SL_UDP_OVER_IPV4 } else { priority };
        Self { source, flags: self.flags | WITH_GRH, service_level, over_ipv4, ..self }
    }

    pub(crate) fn failure(
        id: u64,
        kind: CompletionKind,
        queue_pair: Qpn,
        status: Status,
        fault: Option<Arc<Fault>>,
    ) -> Self {
        Self { status, time_or_fault: TimeOrFault::of_fault(fault), ..Self::success(id, kind, queue_pair, 0) }
    }

    /// Gives a success the present time.
    pub(super) fn stamp(&mut self) {
        if self.status == Status::Success {
            self.time_or_fault = TimeOrFault::of_time(Instant::now());
        }
    }

    /// When a success was added to a queue that has timestamps, in nanoseconds of `CLOCK_MONOTONIC`.
    #[doc(hidden)]
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        self.time_or_fault.time().map(|at| at.0)
    }

    /// The immediate data that came with the message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & WITH_IMMEDIATE != 0).then_some(u32::from_be(self.trailer))
    }

    /// The window key that the message invalidated.
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.flags & WITH_INVALIDATE != 0).then_some(self.trailer)
    }

    /// The queue pair that sent a datagram, whose buffer then starts with a GRH.
    #[inline]
    pub fn source(&self) -> Option<Qpn> {
        (self.flags & WITH_GRH != 0).then_some(self.source)
    }

    /// The VLAN priority that a datagram arrived with.
    #[inline]
    pub fn service_level(&self) -> u8 {
        if self.service_level == SL_UDP_OVER_IPV4 { 0 } else { self.service_level }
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
            status => Err(WorkError { id: self.id, status, fault: self.time_or_fault.fault() }),
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, status, kind, queue_pair, bytes, .. } = self;
        let more = (self.immediate(), self.invalidated_key(), self.source(), self.time_or_fault.fault());
        write!(f, "Completion({id}: {kind:?} of {bytes} bytes on QP {queue_pair}, {status}, {more:?})")
    }
}

/// A work request that failed, with the cause. A flushed one carries what broke its queue pair.
#[derive(Clone, Debug)]
pub struct WorkError {
    /// The id that the request was posted with.
    pub id: u64,
    /// Never [`Status::Success`].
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
