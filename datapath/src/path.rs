//! The way to one peer: the headers that go around every packet, and the neighbour to hand them to.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::netdev::{NextHop, mac_text};
use crate::wire::{Envelope, Network, Vlan};

/// A resolved route. It is immutable, but for the next hop, which follows the kernel's tables, and its
/// audience.
pub struct Path {
    /// Ethernet, IP and UDP, laid out once for all its packets.
    pub envelope: Envelope,
    /// The peer, or the gateway to it.
    pub next_hop: Arc<NextHop>,
    /// Whether the destination is one of this host's addresses, so that frames stay off the wire.
    pub local: bool,
    /// The most that is sent along it, in kb/s of whole frames; zero is no limit.
    pub static_rate_kbps: u32,
    /// The interface, for messages.
    pub interface: String,
    /// For a datagram whose queue pair number names no process.
    pub audience: Audience,
}

/// The processes on this host that get a copy. Whoever posts looks them up, so that no worker has to.
#[derive(Debug, Default)]
pub struct Audience {
    /// A bit for each block. None means this device.
    pub blocks: [AtomicU64; 4],
    /// The time until which that is believed.
    pub until: AtomicU64,
}

impl Path {
    /// Whether a packet came the other way along it. Several VLANs can have the same two addresses, as
    /// they do the link-local ones. Within a host, each end tags for its own.
    #[inline]
    pub fn leads_back(&self, network: &Network<'_>) -> bool {
        let flow = self.envelope.addressing();
        let id = |vlan: Option<Vlan>| vlan.map_or(0, |vlan| vlan.id);
        network.answers(flow) && (id(network.vlan()) == id(flow.vlan) || self.local)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addressing = self.envelope.addressing();
        write!(f, "{} (on {}", addressing.destination, self.interface.escape_debug())?;
        if let Some(vlan) = addressing.vlan {
            write!(f, ", VLAN {}", vlan.id)?;
        }
        match self.next_hop.mac() {
            _ if self.local => write!(f, ", this host)"),
            Some(mac) => write!(f, ", next hop {} at {})", self.next_hop.ip(), mac_text(mac)),
            None => write!(f, ", next hop {} unresolved)", self.next_hop.ip()),
        }
    }
}

impl fmt::Debug for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
