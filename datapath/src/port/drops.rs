//! What a port loses, before the transport can see it or after that has sent it.

/// Frames lost below the transport, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortDrops {
    /// The receive ring was full.
    pub receive_ring_full: u64,
    /// No buffer was on the fill ring.
    pub no_receive_buffer: u64,
    /// The frame was longer than [`MAX_FRAME_BYTES`](super::MAX_FRAME_BYTES), or came in pieces that no RoCE frame has.
    pub oversize: u64,
    /// The kernel or the other end found a descriptor invalid.
    pub invalid_descriptor: u64,
    /// The driver took the frame and did not send it.
    pub transmit_failed: u64,
    /// Its source was an address of this host.
    pub forged_source: u64,
    /// Its destination was an address of this host that is not steered on its VLAN.
    pub no_gid: u64,
    /// It arrived on a queue that has no port.
    pub unbound_queue: u64,
}
