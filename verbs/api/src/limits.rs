//! What a device supports, and the memory that its objects take.

use xroce_datapath::limits;
use xroce_datapath::memory::Slice;
use xroce_datapath::queue::Wqe;
use xroce_datapath::reserve::Claim;

use crate::{Error, ErrorKind, Result};

/// The sizes that a device supports. Each works at its value and is refused beyond it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest message.
    #[doc(alias = "max_msg_sz")]
    pub message_bytes: u32,
    /// Queue pairs that exist at once. The other kinds of object are counted the same way.
    #[doc(alias = "max_qp")]
    pub queue_pairs: u32,
    /// Work requests in one send, receive or shared receive queue.
    #[doc(alias("max_qp_wr", "max_srq_wr"))]
    pub work_requests: u32,
    /// The [`Slice`]s in one work request.
    #[doc(alias = "max_sge")]
    pub pieces: u32,
    /// Inline data of one work request.
    pub inline_bytes: u32,
    /// READs and atomics outstanding on one queue pair, in either role.
    #[doc(alias = "max_qp_rd_atom")]
    pub reads: u8,
    /// Completion queues that exist at once.
    #[doc(alias = "max_cq")]
    pub completion_queues: u32,
    /// Entries of one completion queue.
    #[doc(alias = "max_cqe")]
    pub completions: u32,
    /// Protection domains that exist at once.
    #[doc(alias = "max_pd")]
    pub domains: u32,
    /// Regions that are registered at once.
    #[doc(alias = "max_mr")]
    pub regions: u32,
    /// Memory windows of both types together, bound or not.
    #[doc(alias = "max_mw")]
    pub windows: u32,
    /// Address handles that exist at once.
    #[doc(alias = "max_ah")]
    pub address_handles: u32,
    /// Shared receive queues, with those of XRC domains.
    #[doc(alias = "max_srq")]
    pub shared_receive_queues: u32,
    /// Multicast groups that have a queue pair attached.
    #[doc(alias = "max_mcast_grp")]
    pub multicast_groups: u32,
    /// Queue pairs attached to one group.
    #[doc(alias = "max_mcast_qp_attach")]
    pub multicast_members: u32,
    /// The length of the GID table.
    #[doc(alias = "gid_tbl_len")]
    pub gid_entries: u32,
}

impl Limits {
    /// Those of every device, for checking settings before one is opened.
    pub const DEVICE: Self = Self {
        message_bytes: limits::MAX_MESSAGE_BYTES,
        queue_pairs: limits::MAX_QUEUE_PAIRS,
        work_requests: limits::MAX_WORK_REQUESTS,
        pieces: limits::MAX_PIECES,
        inline_bytes: limits::MAX_INLINE_BYTES,
        reads: limits::MAX_READS,
        completion_queues: 1 << 17,
        completions: limits::MAX_COMPLETIONS,
        domains: 1 << 16,
        regions: 1 << 18,
        windows: 1 << 16,
        address_handles: 1 << 16,
        shared_receive_queues: 1 << 16,
        multicast_groups: 128,
        multicast_members: 64,
        gid_entries: 128,
    };
}

/// The memory that a call is about to allocate for `what`, or the error to refuse it with.
pub(crate) fn claim_memory(what: &str, bytes: usize) -> Result<Claim> {
    Claim::new(bytes).map_err(|_| {
        let kib = bytes.div_ceil(1024);
        let message =
            format!("out of memory: {what} needs {kib} KiB; free some, or raise `ulimit -v` and `-d`");
        Error::new(ErrorKind::Exhausted, message)
    })
}

/// No less than the tables and rings of an engine.
pub(crate) fn engine_bytes(workers: usize) -> usize {
    (4 + 7 * workers) << 20
}

/// No less than a work queue takes.
pub(crate) fn work_queue_bytes(depth: u32, pieces: u32, inline_bytes: u32) -> usize {
    let spare_bytes = (pieces as usize * size_of::<Slice>()).max(inline_bytes as usize).next_multiple_of(8);
    depth.next_power_of_two() as usize * (size_of::<Wqe>() + spare_bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Domain,
    Region,
    Window,
    CompletionQueue,
    QueuePair,
    SharedReceiveQueue,
    AddressHandle,
    /// The device's own objects, which count against nothing.
    Internal,
}

impl Resource {
    /// What one may need once it exists: its part of each table that doubles, a worker's table of keys
    /// among them, and for a queue pair its replies to READs, its fault and its events.
    pub fn later_bytes(self, workers: usize) -> usize {
        match self {
            Self::QueuePair => 2048,
            Self::Region | Self::Window => 256 + 64 * workers,
            _ => 256,
        }
    }

    /// How many a device may have, and what messages call them.
    pub fn limit(self) -> (u32, &'static str) {
        let limits = Limits::DEVICE;
        match self {
            Self::Domain => (limits.domains, "protection domains"),
            Self::Region => (limits.regions, "memory regions"),
            Self::Window => (limits.windows, "memory windows"),
            Self::CompletionQueue => (limits.completion_queues, "completion queues"),
            Self::QueuePair => (limits.queue_pairs, "queue pairs"),
            Self::SharedReceiveQueue => (limits.shared_receive_queues, "shared receive queues"),
            Self::AddressHandle => (limits.address_handles, "address handles"),
            Self::Internal => (u32::MAX, "objects"),
        }
    }
}
