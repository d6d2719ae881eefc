//! The connection manager's messages as values. [`codec`](super::codec) turns them into bytes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use xroce_datapath::wire::{Mtu, Psn, Qpn};

/// One side's name for a connection or a lookup. Ours carry the device's block of queue pair numbers
/// in their top byte, so that an answer can be steered to its process without knowing anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CommunicationId(pub u32);

impl CommunicationId {
    /// Stands for the id of a side that has not given one.
    pub(super) const UNKNOWN: Self = Self(0);
}

/// The two ids that open most messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ids {
    pub sender: CommunicationId,
    pub receiver: CommunicationId,
}

impl Ids {
    pub fn reversed(self) -> Self {
        Self { sender: self.receiver, receiver: self.sender }
    }
}

/// Which kind of service a port number belongs to. These ports are apart from the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PortSpace {
    /// Reliable connections.
    #[doc(alias = "RDMA_PS_TCP")]
    Tcp,
    /// Unreliable datagrams, where connecting only looks up the peer's queue pair.
    #[doc(alias = "RDMA_PS_UDP")]
    Udp,
}

/// Who asks for which service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Addressing {
    pub space: PortSpace,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// A time as InfiniBand writes it: 4.096 µs, doubled this many times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Timeout(pub u8);

impl Timeout {
    pub(super) const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << (self.0 & 31))
    }
}

/// What one side tells the other about its queue pair when it connects or accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The number of this side's queue pair.
    pub queue_pair: Qpn,
    /// How many reads and atomics this side serves at once.
    pub responder_resources: u8,
    /// How many reads and atomics this side has outstanding at most.
    pub initiator_depth: u8,
    /// Whether this side's acknowledgements carry credits.
    pub flow_control: bool,
    /// How often both sides resend after a timeout, up to 7. Only the connecting side has a say.
    pub retry_count: u8,
    /// How often the *other* side resends to a receiver that is not ready; 7 means for ever.
    pub rnr_retry_count: u8,
    /// Whether the queue pair receives from a shared queue.
    pub shared_receive_queue: bool,
    /// Bytes for the other program. They arrive padded with zeros to the most that fit.
    pub private_data: Vec<u8>,
    #[doc(hidden)]
    pub ece: Ece,
}

/// A vendor's options for enhanced connection establishment, which xroce only carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Ece {
    /// 24 bits.
    pub vendor: u32,
    pub options: u32,
}

impl Offer {
    /// An offer of `queue_pair` with the most retries, and no reads, atomics or private data.
    pub fn new(queue_pair: Qpn) -> Self {
        Self {
            queue_pair,
            responder_resources: 0,
            initiator_depth: 0,
            flow_control: false,
            retry_count: 7,
            rnr_retry_count: 7,
            shared_receive_queue: false,
            private_data: Vec::new(),
            ece: Ece::default(),
        }
    }
}

/// How a connection's packets travel. The connecting side chooses for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The most payload in one packet.
    pub mtu: Mtu,
    /// Decides the UDP source port, and so the path through the network and the receive queue.
    pub flow_label: u32,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The IP hop limit.
    pub hop_limit: u8,
    /// The priority on a VLAN.
    pub service_level: u8,
    /// How long to wait for an acknowledgement: 4.096 µs, doubled this many times.
    pub ack_timeout: u8,
}

/// Why a connection was refused, as InfiniBand numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The peer gave up waiting.
    pub const TIMEOUT: Self = Self(4);
    /// The peer does not know the connection.
    pub const UNKNOWN_CONNECTION: Self = Self(6);
    /// Nothing listens on the port.
    pub const NO_LISTENER: Self = Self(8);
    /// The request was not for a reliable connection.
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The peer has another connection to this queue pair.
    pub const STALE_CONNECTION: Self = Self(10);
    /// The request named other addresses than it travelled between.
    pub const INVALID_GID: Self = Self(12);
    /// The peer's link cannot carry packets of the requested size.
    pub const INVALID_MTU: Self = Self(26);
    /// The program refused.
    pub const REFUSED: Self = Self(28);
    /// The program refused the vendor's options.
    pub const VENDOR_OPTION: Self = Self(35);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match *self {
            Self::TIMEOUT => "the peer gave up waiting",
            Self::UNKNOWN_CONNECTION => "the peer has forgotten the connection",
            Self::NO_LISTENER => "nothing listens on that port",
            Self::INVALID_TRANSPORT => "the peer does not offer that transport",
            Self::STALE_CONNECTION => "the peer has an older connection to this queue pair",
            Self::INVALID_GID => "the peer does not accept the addresses; RoCE cannot cross NAT",
            Self::INVALID_MTU => "the peer's MTU is smaller; set the same on both interfaces",
            Self::REFUSED | Self::VENDOR_OPTION => "the peer's program refused",
            _ => "the peer refused",
        };
        write!(f, "{text} (reject reason {})", self.0)
    }
}

/// The answer to a lookup of a datagram service, as InfiniBand numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupStatus(pub u8);

impl LookupStatus {
    pub(super) const FOUND: Self = Self(0);
    /// Nothing listens on the port.
    pub const NO_LISTENER: Self = Self(1);
    /// The program refused.
    pub const REFUSED: Self = Self(2);
}

/// The message that an MRA or a REJ is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    Req = 0,
    Rep = 1,
    Other = 2,
}

/// What a REJ adds to its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Detail {
    None,
    /// Lets the receiver find a connection whose id the sender never learnt.
    SenderGuid(u64),
    LargestMtu(Mtu),
}

/// A management datagram of the CM class.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mad {
    /// Chosen by whoever opens an exchange, and echoed throughout it.
    pub transaction: u64,
    pub body: Body,
}

impl Mad {
    /// The service that a REQ or a SIDR_REQ asks for.
    pub fn addressing(&self) -> Option<Addressing> {
        match self.body {
            Body::Req(Req { addressing, .. }) | Body::SidrReq(SidrReq { addressing, .. }) => addressing,
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Req(Req),
    /// The message arrived, and its answer may take this long.
    Mra {
        ids: Ids,
        subject: Subject,
        service_timeout: Timeout,
    },
    Rej(Rej),
    Rep(Rep),
    Rtu {
        ids: Ids,
    },
    Dreq {
        ids: Ids,
        receiver_queue_pair: Qpn,
    },
    Drep {
        ids: Ids,
    },
    SidrReq(SidrReq),
    SidrRep(SidrRep),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Req {
    pub sender: CommunicationId,
    /// `None` for a service that is not addressed by IP and port.
    pub addressing: Option<Addressing>,
    pub guid: u64,
    pub reliable: bool,
    pub offer: Offer,
    /// The first PSN that the sender expects to receive.
    pub psn: Psn,
    pub sender_gid: IpAddr,
    pub receiver_gid: IpAddr,
    pub route: Route,
    /// How long the sender waits for an answer before it repeats itself.
    pub receiver_timeout: Timeout,
    /// How long the sender may take to answer.
    pub sender_timeout: Timeout,
    pub retries: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rep {
    pub ids: Ids,
    pub guid: u64,
    pub offer: Offer,
    /// The first PSN that the sender expects to receive.
    pub psn: Psn,
    /// How long the sender may sit on a packet before it acknowledges.
    pub ack_delay: Timeout,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rej {
    pub ids: Ids,
    pub subject: Subject,
    pub reason: RejectReason,
    pub detail: Detail,
    pub private_data: Vec<u8>,
}

impl Rej {
    pub fn new(ids: Ids, subject: Subject, reason: RejectReason) -> Self {
        Self { ids, subject, reason, detail: Detail::None, private_data: Vec::new() }
    }

    /// From the device with this GUID, which has stopped waiting.
    pub fn timeout(ids: Ids, guid: u64) -> Self {
        Self { detail: Detail::SenderGuid(guid), ..Self::new(ids, Subject::Other, RejectReason::TIMEOUT) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SidrReq {
    pub sender: CommunicationId,
    /// `None` for a service that is not addressed by IP and port.
    pub addressing: Option<Addressing>,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SidrRep {
    pub receiver: CommunicationId,
    pub status: LookupStatus,
    pub port: u16,
    pub queue_pair: Qpn,
    pub qkey: u32,
    pub private_data: Vec<u8>,
}

impl SidrRep {
    pub fn refusal(receiver: CommunicationId, status: LookupStatus, port: u16) -> Self {
        Self { receiver, status, port, queue_pair: Qpn::default(), qkey: 0, private_data: Vec::new() }
    }
}
