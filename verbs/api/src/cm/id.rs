//! One end of a connection, a listener or a lookup, and its events, one of which carries a new id.
//!
//! An id knows nothing of queue pairs but their numbers: it tells its owner the [`Terms`](super::Terms) to apply.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Qpn;

use super::failure::Failure;
use super::inbox::{Inbox, Key};
use super::network::Detours;
use super::ports::Reservation;
use super::protocol::{Binding, CommunicationId, Offer, Path, PortSpace, Route};
use crate::{Device, Error, Mtu};

/// What can be set on an [`Id`] before it is bound or connects.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The IP traffic class (DSCP and ECN) of the connection, in both directions. Zero is the
    /// [device's](crate::Config::traffic_class).
    #[doc(alias = "RDMA_OPTION_ID_TOS")]
    pub traffic_class: u8,
    /// The priority on a VLAN, in both directions. Zero is what the VLAN's `egress-qos-map` gives the class.
    pub service_level: u8,
    /// The largest path MTU to ask for, if not the link's.
    pub mtu: Option<Mtu>,
    /// How long to wait for an acknowledgement: 4.096 µs doubled this many times. Unless it is set, the
    /// connecting side uses 17 and the listening side follows.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    pub ack_timeout: Option<u8>,
    /// Shares the port with other ids that set this, as long as none of them listens.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    pub reuse_address: bool,
    /// Keeps a bind to `[::]` from covering IPv4 as well.
    #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
    pub ipv6_only: bool,
}

/// An endpoint whose operations start at once and report their outcome as [`Event`]s.
///
/// To connect: [`resolve_address`](Self::resolve_address), [`resolve_route`](Self::resolve_route),
/// [`connect`](Self::connect) and [`establish`](Self::establish), each after the last one's event.
/// To serve: [`bind`](Self::bind), [`listen`](Self::listen), and [`accept`](Self::accept) on each id
/// that arrives. Dropping an id disconnects or refuses as needed, and withdraws its untaken events.
pub struct Id {
    pub(super) space: PortSpace,
    pub(super) inbox: Arc<Inbox<Event>>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The devices that the id may use. It has only one left once it is tied to an address.
    pub devices: Vec<Device>,
    pub options: Options,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// The GID index of the local address, if that is a device's.
    pub gid_index: Option<u32>,
    pub route: Option<Route>,
    /// For a listener, one on each device, in the same order.
    pub reservations: Vec<Reservation>,
    pub role: Role,
    pub detours: Detours,
    pub backlog: usize,
    /// See [`Id::outlive_devices`].
    pub on_removal: Option<fn()>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Undecided,
    Listening(Binding),
    Routed,
    Connection(CommunicationId),
}

/// Something that happened to an [`Id`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The peer, or the gateway to it, answered.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_RESOLVED")]
    AddressResolved,
    /// It did not.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_ERROR")]
    AddressFailed(Error),
    /// The id is ready to connect.
    #[doc(alias = "RDMA_CM_EVENT_ROUTE_RESOLVED")]
    RouteResolved,
    /// A peer asks this listener for a connection. The request counts against the backlog, and the new
    /// id keeps its events to itself, until it is told where to [report](Id::report_to).
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
    Requested(Id, Offer),
    /// The peer accepted. Ready the queue pair, then call [`Id::establish`].
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_RESPONSE")]
    Accepted(Offer),
    /// The peer has confirmed the connection that this side accepted.
    #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
    Established,
    /// The datagram service that was looked up.
    #[non_exhaustive]
    #[doc(alias = "SIDR")]
    Found {
        /// Where to send.
        queue_pair: Qpn,
        /// The Q_Key to send with.
        qkey: u32,
        /// What the peer's program added, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The connection or lookup came to nothing.
    #[doc(alias("RDMA_CM_EVENT_REJECTED", "RDMA_CM_EVENT_UNREACHABLE", "RDMA_CM_EVENT_CONNECT_ERROR"))]
    Failed(Failure),
    /// The connection is over. Its queue pair is as the application left it.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    Disconnected,
    /// No more packets are expected for the disconnected queue pair, so it can be used again.
    #[doc(alias = "RDMA_CM_EVENT_TIMEWAIT_EXIT")]
    TimewaitOver,
    /// Datagrams can be sent to this group, and queue pairs attached to it.
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_JOIN")]
    Joined(IpAddr),
    /// The interface of the id's address is gone, or one of those that it listens on.
    #[doc(alias = "RDMA_CM_EVENT_DEVICE_REMOVAL")]
    DeviceRemoved,
}

impl Id {
    /// An id that will use whichever of `devices` its addresses lead to.
    #[doc(alias = "rdma_create_id")]
    pub fn new(devices: Vec<Device>, space: PortSpace) -> Self {
        let state = State {
            devices,
            options: Options::default(),
            local: None,
            peer: None,
            gid_index: None,
            route: None,
            reservations: Vec::new(),
            role: Role::Undecided,
            detours: Detours::default(),
            backlog: 0,
            on_removal: None,
        };
        Self { space, inbox: Inbox::new(), state: Mutex::new(state) }
    }

    /// The id for a request that reached `listener`.
    pub(super) fn requested(
        device: &Device,
        listener: Binding,
        path: Path,
        remote_port: u16,
        connection: CommunicationId,
    ) -> Self {
        let (id, peer) = (Self::new(vec![device.clone()], listener.space), (path.remote, remote_port).into());
        let mut state = id.state.lock();
        (state.local, state.peer) = (Some((path.local, listener.port).into()), Some(peer));
        (state.gid_index, state.role) = (Some(path.gid_index), Role::Connection(connection));
        drop(state);
        id
    }

    /// The key that comes with this id's events.
    pub fn key(&self) -> Key {
        self.inbox.key
    }
}
