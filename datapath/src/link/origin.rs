//! What a link tells the transport of where a run came from.

use crate::path::Path;
use crate::wire::{Mtu, Network, OwnedNetwork, Qpn, block_of};

/// Where a run came from.
#[derive(Clone, Copy, Debug)]
pub enum Origin<'a> {
    /// An Ethernet port, behind these outer headers.
    Network(Network<'a>),
    /// A lane, with outer headers if it came as a frame.
    Process(Sender, Option<Network<'a>>),
}

/// What a lane knows of a run in place of its outer headers.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// The block of the process that sent it.
    pub block: u8,
    /// The [digest](crate::wire::flow_digest) of its addresses.
    pub flow: u32,
    /// If its one packet stands for several.
    pub span: Option<Span>,
}

/// How a packet stands for several: it has the headers of the first and the last, and all of their payload.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// What they would have been cut at, which says how many PSNs they take.
    pub mtu: Mtu,
    /// The process to pull from, if the packet has only an offer of that payload.
    pub holder: Option<u32>,
}

impl<'a> Origin<'a> {
    /// The outer headers, which a datagram always has.
    #[inline]
    pub fn network(&self) -> Option<&Network<'a>> {
        match self {
            Self::Network(network) => Some(network),
            Self::Process(_, network) => network.as_ref(),
        }
    }

    /// Whether it is the far end of a queue pair's connection.
    #[inline]
    pub fn is_peer(&self, path: &Path, peer: Qpn) -> bool {
        match self {
            Self::Network(network) => path.leads_back(network),
            Self::Process(Sender { block, flow, .. }, _) => {
                path.local && *block == block_of(peer) && *flow == path.envelope.reply_digest()
            }
        }
    }

    /// Whether a switch on the way marked the run as having met congestion.
    #[inline]
    pub fn met_congestion(&self) -> bool {
        matches!(self, Self::Network(network) if network.met_congestion())
    }

    /// If its one packet stands for several.
    #[inline]
    pub fn span(&self) -> Option<Span> {
        if let Self::Process(sender, _) = self { sender.span } else { None }
    }
}

/// An [`Origin`] that outlives its run.
pub(crate) enum OwnedOrigin {
    Network(OwnedNetwork),
    Process(Sender, Option<OwnedNetwork>),
}

impl OwnedOrigin {
    pub fn new(origin: Origin<'_>) -> Self {
        match origin {
            Origin::Network(network) => Self::Network(OwnedNetwork::new(network)),
            Origin::Process(sender, network) => Self::Process(sender, network.map(OwnedNetwork::new)),
        }
    }

    pub fn get(&self) -> Origin<'_> {
        match self {
            Self::Network(network) => Origin::Network(network.get()),
            Self::Process(sender, network) => {
                Origin::Process(*sender, network.as_ref().map(OwnedNetwork::get))
            }
        }
    }
}
