//! What workers and queue pairs count. Each set belongs to one thread, so counting is a plain add.

use std::ops::AddAssign;

use crate::port::PortDrops;
use crate::wire::Malformed;

macro_rules! drop_reasons {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal,)+) => {
        /// Why a frame had no effect.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum DropReason {
            $($(#[doc = $doc])+ $variant,)+
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name in reports.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

drop_reasons! {
    /// Another protocol, an IP fragment, or IP with options.
    NotRoce = "not_roce",
    /// Shorter than its headers say.
    Truncated = "truncated",
    /// An unknown transport header version.
    UnknownVersion = "unknown_version",
    /// A partition key other than the default.
    WrongPartition = "wrong_partition",
    /// Damaged on the way.
    BadIcrc = "bad_icrc",
    /// For a queue pair that does not exist, or a multicast group with none attached.
    UnknownQueuePair = "unknown_queue_pair",
    /// For a queue pair in a state that takes no packets.
    WrongState = "wrong_state",
    /// Of another transport service than its queue pair.
    WrongService = "wrong_service",
    /// For a connected queue pair, from an address other than its peer's.
    WrongPeer = "wrong_peer",
    /// A datagram with the wrong Q_Key.
    WrongQueueKey = "wrong_queue_key",
    /// No receive was posted.
    NoReceive = "no_receive",
    /// Ahead of a packet that is missing.
    OutOfSequence = "out_of_sequence",
    /// A response to nothing that is outstanding, or a repeated request that cannot be replayed.
    Stale = "stale",
    /// A READ or atomic beyond the number that the responder can hold.
    TooManyReads = "too_many_reads",
    /// Against the protocol: its opcode, order or length.
    Invalid = "invalid",
    /// Its key, range or rights did not pass.
    AccessDenied = "access_denied",
    /// The worker that it had to be handed to was too far behind.
    HandOverFull = "hand_over_full",
    /// The process on this host that it was for was too far behind.
    ProcessBehind = "process_behind",
    /// Another process had no right to send it through this one.
    Forbidden = "forbidden",
    /// To be sent while the link was down.
    LinkDown = "link_down",
    /// The kernel found the receive ring full, or a UDP socket's buffer. There a train counts as one.
    ReceiveRingFull = "receive_ring_full",
    /// The kernel found no buffer on the fill ring.
    NoReceiveBuffer = "no_receive_buffer",
    /// Longer than any RoCE frame.
    Oversize = "oversize",
    /// A ring held an invalid descriptor.
    InvalidDescriptor = "invalid_descriptor",
    /// The driver did not send it.
    TransmitFailed = "transmit_failed",
    /// From the wire, with an address of this host as its source.
    ForgedSource = "forged_source",
    /// Left to the kernel: for an address of this host that has no GID here, or none on the frame's VLAN.
    NoGid = "no_gid",
    /// Left to the kernel: it arrived on a queue that is not bound.
    UnboundQueue = "unbound_queue",
    /// Its payload could not be read from the memory of the process that sent it, which sends it again.
    NotPulled = "not_pulled",
    /// Lost on purpose, by an injected `loss` or `tx-loss`.
    InjectedLoss = "injected_loss",
    /// Sent or received during an injected `blackhole` or `flap`.
    InjectedOutage = "injected_outage",
    /// To be delayed or reordered on purpose, when too many others were.
    InjectedQueueFull = "injected_queue_full",
}

#[doc(hidden)]
impl From<Malformed> for DropReason {
    fn from(malformed: Malformed) -> Self {
        match malformed {
            Malformed::NotRoce => Self::NotRoce,
            Malformed::Truncated => Self::Truncated,
            Malformed::UnknownVersion => Self::UnknownVersion,
            Malformed::WrongPartition => Self::WrongPartition,
        }
    }
}

/// Dropped frames, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops([u64; DropReason::ALL.len()]);

impl Drops {
    /// How many were dropped for this reason.
    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// Every reason with its count.
    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.iter().copied().zip(self.0)
    }

    /// How many were dropped in all.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    #[doc(hidden)]
    pub fn count(&mut self, reason: DropReason) {
        self.add(reason, 1);
    }

    pub(crate) fn add(&mut self, reason: DropReason, frames: u64) {
        self.0[reason as usize] += frames;
    }

    #[doc(hidden)]
    pub fn include(&mut self, port: PortDrops) {
        self.0[DropReason::ReceiveRingFull as usize] += port.receive_ring_full;
        self.0[DropReason::NoReceiveBuffer as usize] += port.no_receive_buffer;
        self.0[DropReason::Oversize as usize] += port.oversize;
        self.0[DropReason::InvalidDescriptor as usize] += port.invalid_descriptor;
        self.0[DropReason::TransmitFailed as usize] += port.transmit_failed;
        self.0[DropReason::ForgedSource as usize] += port.forged_source;
        self.0[DropReason::NoGid as usize] += port.no_gid;
        self.0[DropReason::UnboundQueue as usize] += port.unbound_queue;
    }
}

macro_rules! counters {
    ($(#[doc = $about:literal])+ $set:ident { $($(#[doc = $doc:literal])+ $field:ident,)+ } $($drops:ident)?) => {
        $(#[doc = $about])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $set {
            $($(#[doc = $doc])+ pub $field: u64,)+
            $(
                /// Frames that had no effect.
                pub $drops: Drops,
            )?
        }

        impl $set {
            /// Each plain counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field)),+].into_iter()
            }
        }

        impl AddAssign for $set {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)+
                $(self.$drops.0.iter_mut().zip(other.$drops.0).for_each(|(sum, count)| *sum += count);)?
            }
        }
    };
}

counters! {
    /// The counters of a worker, or the sum over a device's workers.
    Counters {
        /// Packets sent, acknowledgements and retransmissions included.
        sent_packets,
        /// The payload of those packets.
        sent_bytes,
        /// The part of that payload that was copied into its frame: all but what lay in lent frames or was pulled.
        copied_bytes,
        /// Intact packets that reached a queue pair.
        received_packets,
        /// The payload of those packets.
        received_bytes,
        /// Requests and READ responses sent again.
        retransmitted_packets,
        /// Requests that arrived again.
        duplicate_packets,
        /// Requests and responses that arrived after a gap and were kept until it filled.
        kept_packets,
        /// Gaps in the responses to READs and atomics, for which there is no NAK.
        response_gaps,
        /// Expiries of a queue pair's ACK timeout.
        timeouts,
        /// Retransmissions started by the measured round trip, ahead of the timeout.
        early_retransmissions,
        /// NAKs sent, other than RNR.
        sent_naks,
        /// NAKs received, other than RNR.
        received_naks,
        /// Times that a message found no receive posted here.
        sent_rnr_naks,
        /// Times that a message found no receive posted at the peer.
        received_rnr_naks,
        /// Packets that arrived with ECN's mark of congestion.
        marked_packets,
        /// Congestion notifications sent, for marked packets or a filling ring.
        sent_cnps,
        /// Congestion notifications received.
        received_cnps,
        /// Times that a worker left a ring alone for a moment, since the workers that it hands packets to were behind.
        receive_pauses,
        /// Frames that arrived at one worker for a queue pair of another.
        handed_over_packets,
        /// Frames passed on for other processes, by the owner of their interface.
        relayed_packets,
        /// Queue pairs that moved to the worker where their packets arrive.
        moved_queue_pairs,
        /// The part of the received payload that was read straight from another process on this host.
        pulled_bytes,
        /// Packets that were delayed on purpose.
        injected_delays,
        /// Packets that were held back on purpose, for others to pass.
        injected_reorders,
        /// Packets that were received twice on purpose.
        injected_duplicates,
        /// Packets that were sent with a wrong ICRC on purpose.
        injected_corruptions,
        /// Times that the port was taken down on purpose.
        injected_flaps,
        /// Calls, connection requests and queue pairs that were failed on purpose.
        injected_failures,
    }
    drops
}

counters! {
    /// The counters of one queue pair.
    QueuePairCounters {
        /// Packets sent, acknowledgements and retransmissions included.
        sent_packets,
        /// The payload of those packets.
        sent_bytes,
        /// Intact packets that reached it.
        received_packets,
        /// The payload of those packets.
        received_bytes,
        /// Requests and READ responses sent again.
        retransmitted_packets,
        /// Packets that reached it and had no effect.
        dropped_packets,
    }
}
