//! What the caller asks of an interface, and what it got.

use std::os::fd::OwnedFd;

pub use xroce_xdp::Mode as XdpMode;

use crate::fork::NotInherited;

/// Copies of an XDP program's descriptors. They keep it attached, for their holder to [take over](super::take_over).
pub type ProgramDescriptors = [NotInherited<OwnedFd>; xroce_xdp::DESCRIPTORS];

/// How to open an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct XskConfig {
    /// The receive queues to bind, or `None` for all. RoCE frames on any other go to the kernel.
    pub queues: Option<Vec<u32>>,
    /// The UDP destination port of RoCEv2.
    pub udp_port: u16,
    /// How many workers share the ports. Only the first port of each transmits.
    pub workers: usize,
    /// The most memory to lock for frames, over all queues, or `None` for what suits the NIC.
    pub memory_budget_bytes: Option<usize>,
    /// How many interfaces, such as the ports of a bond, share that memory and what may be locked.
    pub interfaces: usize,
    /// Chunks to lend to the application, beside the budget.
    pub pool_chunks: u32,
    /// Run the driver from the polling thread instead of from interrupts.
    pub busy_poll: Option<BusyPoll>,
    /// Use huge pages if enough are free.
    pub huge_pages: bool,
    /// Whether the NIC should use the frames' memory directly.
    pub zero_copy: ZeroCopy,
    /// Use generic XDP even where the driver would take the program.
    pub generic: bool,
}

impl Default for XskConfig {
    fn default() -> Self {
        Self {
            queues: None,
            udp_port: 4791,
            workers: 1,
            memory_budget_bytes: None,
            interfaces: 1,
            pool_chunks: 0,
            busy_poll: None,
            huge_pages: true,
            zero_copy: ZeroCopy::Prefer,
            generic: false,
        }
    }
}

/// The kernel's preferred busy polling. With it, every poll that finds nothing is a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BusyPoll {
    /// `SO_BUSY_POLL`.
    pub microseconds: u32,
    /// `SO_BUSY_POLL_BUDGET`: the most frames that one call takes from the driver.
    pub budget: u16,
}

/// Whether to ask the driver for zero-copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ZeroCopy {
    /// Use it if granted, else copy.
    #[default]
    Prefer,
    /// Fail without it.
    Require,
    /// Always copy.
    Never,
}

/// The path that frames really take.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct XskReport {
    /// Native or generic XDP, with the reason for generic.
    pub xdp_mode: XdpMode,
    /// Whether the XDP program takes frames that lie in several buffers.
    pub xdp_fragments: bool,
    /// Whether the NIC uses the UMEM directly.
    pub zero_copy: bool,
    /// Why not, in copy mode.
    pub copy_reason: Option<String>,
    /// Whether a frame may span two chunks.
    pub multi_buffer: bool,
    /// Whether all frames are on huge pages.
    pub huge_pages: bool,
    /// The NIC's NUMA node, if it has one. The UMEM is asked for there.
    pub numa_node: Option<u32>,
    /// The bound queues, in the order of the ports.
    pub queues: Vec<u32>,
    /// Whether any that the interface gains are to be bound too.
    pub takes_all_queues: bool,
    /// The longest frame that the sockets carry, Ethernet header included. The link's MTU may allow
    /// less.
    pub max_frame_bytes: usize,
    /// The locked memory that holds the frames.
    pub umem_bytes: usize,
    /// How many frames of that longest size can wait on one queue.
    pub receive_frames_per_queue: usize,
}
