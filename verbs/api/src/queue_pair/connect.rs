//! From reset to ready in one call, for programs that trade their endpoints by their own means.

use xroce_datapath::memory::Access;
use xroce_datapath::transport::State;
use xroce_datapath::wire::{Gid, Mtu, Psn, Qpn, Service};

use super::{Attributes, QueuePair};
use crate::{Address, Limits, Result};

/// What a peer must know to [connect](QueuePair::connect) to a queue pair without the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its host's address.
    pub gid: Gid,
    /// Its [number](QueuePair::number) on that host.
    pub number: Qpn,
    /// The PSN of its first request.
    pub psn: Psn,
}

impl Endpoint {
    /// A peer's endpoint, from what it sent of its own.
    pub fn new(gid: Gid, number: Qpn, psn: Psn) -> Self {
        Self { gid, number, psn }
    }
}

/// The choices in connecting a queue pair. See [`Attributes`] and [`Address`] for their meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The path MTU, which both ends must share. By default the largest that this end's link carries.
    pub mtu: Option<Mtu>,
    /// The GID to send from, which the peer must expect. By default the kernel's route chooses.
    pub source_index: Option<u32>,
    /// What the peer may do through the queue pair. Everything by default; each region's own rights still hold.
    pub access: Access,
    /// The ACK timeout, as 4.096 µs doubled this many times. 14 by default, which is 67 ms.
    pub timeout: u8,
    /// How many timeouts in a row are retried. 7 by default, which is the most.
    pub retry_count: u8,
    /// How often to try again while the peer has no receive posted. 7 by default, which is without end.
    pub rnr_retry: u8,
    /// How long the peer is to wait when this end has no receive posted, as a code. 12 by default, which is 0.64 ms.
    pub min_rnr_timer: u8,
    /// The READs and atomics that may be outstanding, which must be no more than the peer accepts. By default the
    /// device's limit.
    pub max_reads: u8,
    /// The IP traffic class. 0 by default, which is the device's.
    pub traffic_class: u8,
    /// The priority on a VLAN. 0 by default, which follows the traffic class.
    pub service_level: u8,
    /// The IPv6 flow label, which also chooses the UDP source port. 0 by default. The connection manager chooses its own.
    pub flow_label: u32,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            mtu: None,
            source_index: None,
            access: Access::REMOTE,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 12,
            max_reads: Limits::DEVICE.reads,
            traffic_class: 0,
            service_level: 0,
            flow_label: 0,
        }
    }
}

impl QueuePair {
    /// What to tell the peer, with the device's primary address as the GID.
    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint { gid: self.device().gid(0)?.gid, number: self.number(), psn: self.0.first_psn })
    }

    /// Goes from reset to INIT, so that receives can be posted before [`connect`](Self::connect).
    pub fn initialize(&self) -> Result<()> {
        let datagram = self.0.options.service == Service::UnreliableDatagram;
        self.modify(&Attributes {
            access: (!datagram).then_some(Access::empty()),
            queue_key: datagram.then_some(0),
            partition_index: Some(0),
            port: Some(1),
            ..Attributes::to(State::Init)
        })
    }

    /// Readies an RC or UC queue pair to talk to `peer`, which must do the same with this end's
    /// [`endpoint`](Self::endpoint). It goes from reset or INIT to RTS, and sends nothing.
    pub fn connect(&self, peer: Endpoint, options: &ConnectOptions) -> Result<()> {
        self.connect_from(self.0.first_psn, peer, options)
    }

    pub(crate) fn connect_from(&self, send_psn: Psn, peer: Endpoint, options: &ConnectOptions) -> Result<()> {
        if self.state() == State::Reset {
            self.initialize()?;
        }
        let ConnectOptions { source_index, traffic_class, service_level, flow_label, .. } = *options;
        let address =
            Address { source_index, traffic_class, service_level, flow_label, ..Address::new(peer.gid) };
        let adapter = &self.device().adapter;
        let mtu = match options.mtu {
            Some(mtu) => mtu,
            None => adapter.port.largest_mtu_by(&adapter.resolve(&address, 0)?.route),
        };
        let if_reliable = |value: u8| self.0.options.service.is_reliable().then_some(value);
        self.modify(&Attributes {
            access: Some(options.access),
            address: Some(address),
            mtu: Some(mtu),
            peer: Some(peer.number),
            receive_psn: Some(peer.psn),
            max_peer_reads: if_reliable(Limits::DEVICE.reads),
            min_rnr_timer: if_reliable(options.min_rnr_timer),
            ..Attributes::to(State::ReadyToReceive)
        })?;
        self.modify(&Attributes {
            send_psn: Some(send_psn),
            timeout: if_reliable(options.timeout),
            retry_count: if_reliable(options.retry_count),
            rnr_retry: if_reliable(options.rnr_retry),
            max_reads: if_reliable(options.max_reads),
            ..Attributes::to(State::ReadyToSend)
        })
    }

    /// Takes a UD queue pair from reset or INIT to RTS, accepting datagrams that carry `queue_key`.
    pub fn activate(&self, queue_key: u32) -> Result<()> {
        if self.state() == State::Reset {
            self.initialize()?;
        }
        self.modify(&Attributes { queue_key: Some(queue_key), ..Attributes::to(State::ReadyToReceive) })?;
        self.modify(&Attributes { send_psn: Some(self.0.first_psn), ..Attributes::to(State::ReadyToSend) })
    }
}
