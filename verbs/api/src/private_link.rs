//! Two hosts on one machine, for benchmarks and tests over real AF_XDP sockets.

use xroce_netdev::veth::{self, Namespace};

use crate::Result;
use crate::error::Explain;

/// Two unnamed network namespaces joined by a veth pair. They vanish with the process.
#[derive(Debug)]
pub struct PrivateLink([Namespace; 2]);

impl PrivateLink {
    /// The name of the interface on both sides.
    pub const INTERFACE: &str = veth::INTERFACE;
    /// The address of each side.
    pub const ADDRESSES: [std::net::Ipv4Addr; 2] = veth::ADDRESSES;

    /// Makes the namespaces and the link. Fails with `PermissionDenied` without CAP_SYS_ADMIN and
    /// CAP_NET_ADMIN.
    pub fn new(mtu_bytes: u32, queues: u32) -> Result<Self> {
        veth::private_pair(mtu_bytes, queues).map(Self).map_err(Explain::explain)
    }

    /// Moves the calling thread to side 0 or 1, where it can open [`INTERFACE`](Self::INTERFACE).
    ///
    /// # Panics
    /// If `side` is neither.
    pub fn enter(&self, side: usize) -> Result<()> {
        self.0[side].enter().map_err(Explain::explain)
    }
}
