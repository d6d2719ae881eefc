//! What a device says of the path that its frames take.

use std::fmt;

use xroce_datapath::engine::{Engine, Mode};
use xroce_datapath::port::xsk::XdpMode;

use super::Link;
use crate::Backend;

/// The path that a device's frames really take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathReport {
    /// The interface, or `memory`.
    pub interface: String,
    /// [`Xdp`](Backend::Xdp) or [`Udp`](Backend::Udp); none on the loopback interface and the memory link.
    pub backend: Option<Backend>,
    /// Why it is UDP, unless that was asked for.
    pub udp_reason: Option<String>,
    /// `native` or `generic`; none if no XDP program is involved.
    pub xdp_mode: Option<&'static str>,
    /// Why the mode is generic.
    pub generic_reason: Option<String>,
    /// Whether the NIC reads and writes the frames' memory directly.
    pub zero_copy: bool,
    /// Why it does not.
    pub copy_reason: Option<String>,
    /// Whether a frame may span two buffers, as RoCE MTU 4096 needs.
    pub multi_buffer: bool,
    /// Whether the frames are on huge pages.
    pub huge_pages: bool,
    /// The receive queues that are bound.
    pub queues: Vec<u32>,
    /// The memory that is locked for frames.
    pub locked_bytes: u64,
    /// The process that owns the interface and passes the frames on, if it is another.
    pub owner_process: Option<u32>,
    /// The number of workers.
    pub workers: usize,
    /// Their cores, or none if they are inline.
    pub cores: Vec<u32>,
}

impl fmt::Display for PathReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let because =
            |reason: &Option<String>| reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
        write!(f, "{}", self.interface.escape_debug())?;
        if self.backend == Some(Backend::Udp) {
            write!(f, ", UDP sockets{}", because(&self.udp_reason))?;
        }
        if let Some(mode) = self.xdp_mode {
            let copying = if self.zero_copy { "zero-copy" } else { "copy mode" };
            write!(
                f,
                ", {mode} XDP{}, {copying}{}",
                because(&self.generic_reason),
                because(&self.copy_reason)
            )?;
            write!(f, ", queues {:?}", self.queues)?;
        }
        if let Some(owner) = self.owner_process {
            write!(f, ", through process {owner}")?;
        }
        match (self.workers, &self.cores[..]) {
            (1, []) => write!(f, ", inline worker"),
            (workers, []) => write!(f, ", {workers} inline workers"),
            (_, cores) => write!(f, ", workers pinned to cores {cores:?}"),
        }
    }
}

impl Link {
    pub fn report(&self, engine: &Engine) -> PathReport {
        let cores = match engine.mode() {
            Mode::Pinned(cores) => cores.iter().map(|&core| core as u32).collect(),
            Mode::Inline | Mode::Manual => Vec::new(),
        };
        let reach = self.share().and_then(|share| share.reach());
        let (sockets, owner_process) =
            (reach.as_ref().and_then(|it| it.sockets.xdp()), reach.as_ref().and_then(|it| it.owner));
        let (xdp_mode, generic_reason) = match sockets.map(|sockets| &sockets.xdp_mode) {
            Some(XdpMode::Native) => (Some("native"), None),
            Some(XdpMode::Generic { reason }) => (Some("generic"), Some(reason.clone())),
            None => (None, None),
        };
        PathReport {
            interface: self.state().name,
            backend: reach.as_ref().map(|it| it.sockets.backend()),
            udp_reason: reach.as_ref().and_then(|it| it.sockets.fallback_reason()).map(str::to_owned),
            xdp_mode,
            generic_reason,
            zero_copy: sockets.is_some_and(|sockets| sockets.zero_copy),
            copy_reason: sockets.and_then(|sockets| sockets.copy_reason.clone()),
            multi_buffer: sockets.is_some_and(|sockets| sockets.multi_buffer),
            huge_pages: sockets.is_some_and(|sockets| sockets.huge_pages),
            queues: sockets.map(|sockets| sockets.queues.clone()).unwrap_or_default(),
            locked_bytes: sockets
                .filter(|_| owner_process.is_none())
                .map_or(0, |sockets| sockets.umem_bytes as u64),
            owner_process,
            workers: engine.workers(),
            cores,
        }
    }
}
