//! How a device is opened.

use xroce_datapath::engine::Mode;
use xroce_datapath::limits::{MAX_FRAME_POOL_BYTES, MAX_WORKERS};
use xroce_datapath::link::udp::UdpConfig;
use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::{BusyPoll, XskConfig, ZeroCopy};

use crate::{Backend, Dcqcn, Error, Faults, Result};

/// The most frames that one busy poll takes from the driver.
const BUSY_POLL_BUDGET: u16 = 64;

/// What UDP sockets hold together by default.
const UDP_BUDGET_BYTES: usize = 64 << 20;

/// The settings of a device. Each names the variable that [`from_env`](Self::from_env) reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// `XROCE_BACKEND`: AF_XDP or UDP sockets. By default the first where it opens.
    pub backend: Backend,
    /// `XROCE_CPUS`: a worker spins on each of these cores. With none, the default, workers are inline.
    pub cores: Vec<u32>,
    /// `XROCE_WORKERS`: the number of inline workers, 1 by default. AF_XDP needs a queue for each.
    pub workers: u32,
    /// `XROCE_QUEUES`: the receive queues to take. By default all of them.
    pub queues: Option<Vec<u32>>,
    /// `XROCE_UDP_PORT`: the UDP port of RoCEv2, 4791 by default. Both ends must agree.
    pub udp_port: u16,
    /// `XROCE_UDP_TRAINS`: have the kernel or the NIC cut long buffers into packets, on the UDP backend. On by
    /// default. Off, every packet has IPv4 identification 0 and no UDP checksum, as on AF_XDP.
    pub udp_trains: bool,
    /// `XROCE_MEMORY_BUDGET`: the most memory to lock for frames, or for UDP sockets to hold. Zero, the default, is what
    /// suits the NIC's queues and rings.
    pub memory_budget_bytes: u64,
    /// `XROCE_FRAME_POOL`: further memory, to be lent as [`FrameBuffer`](crate::FrameBuffer)s. None by
    /// default. A packet takes 4 KiB of it, or 8 KiB at path MTU 4096.
    pub frame_pool_bytes: u64,
    /// `XROCE_BUSY_POLL`: run the NIC's driver from the polling thread, for this many microseconds
    /// at a time. Zero, the default, leaves it to interrupts.
    pub busy_poll_micros: u32,
    /// `XROCE_HUGE_PAGES`: put frames on huge pages if enough are free. On by default.
    pub huge_pages: bool,
    /// `XROCE_LOCK_MEMORY`: fault in and lock regions, work queues and the workers' own memory, so
    /// that no worker waits for a page. It needs CAP_IPC_LOCK or a `ulimit -l` that covers them.
    pub lock_memory: bool,
    /// `XROCE_COPY_MODE`: use AF_XDP's copy mode even where the driver has zero-copy.
    pub copy_mode: bool,
    /// `XROCE_GENERIC_XDP`: run the XDP program in the kernel's stack even where the driver would take it.
    pub generic_xdp: bool,
    /// `XROCE_TRAFFIC_CLASS`: the IP traffic class of whatever names none, with the DSCP in its upper six bits.
    pub traffic_class: u8,
    /// The same for single interfaces, which only the variable can name.
    pub(crate) interface_classes: Vec<(String, u8)>,
    /// `XROCE_PULL`: read long messages straight from the memory of peers on this host, where the kernel allows
    /// that. On by default. Turn it off under a seccomp filter that kills for `process_vm_readv`.
    pub pull: bool,
    /// `XROCE_DCQCN`: congestion control, on by default. See [`parse::dcqcn`](crate::parse::dcqcn) for the spelling.
    pub dcqcn: Option<Dcqcn>,
    /// `XROCE_INJECT`: faults to inject, for testing how a program copes. None by default.
    pub inject: Option<Faults>,
}

impl Default for Config {
    fn default() -> Self {
        let port = XskConfig::default();
        Self {
            backend: Backend::Auto,
            cores: Vec::new(),
            workers: 1,
            queues: None,
            udp_port: port.udp_port,
            udp_trains: true,
            memory_budget_bytes: 0,
            frame_pool_bytes: 0,
            busy_poll_micros: 0,
            huge_pages: true,
            lock_memory: false,
            copy_mode: false,
            generic_xdp: false,
            traffic_class: 0,
            interface_classes: Vec::new(),
            pull: true,
            dcqcn: Some(Dcqcn::default()),
            inject: None,
        }
    }
}

impl Config {
    /// Who runs the workers, and how many they are.
    pub(crate) fn mode(&self) -> Result<(Mode, usize)> {
        let (mode, workers) = match self.cores.len() {
            0 => (Mode::Inline, self.workers as usize),
            cores => (Mode::Pinned(self.cores.iter().map(|&core| core as usize).collect()), cores),
        };
        if !(1..=MAX_WORKERS).contains(&workers) {
            return Err(Error::invalid(format!(
                "a device cannot have {workers} workers; use 1 to {MAX_WORKERS}"
            )));
        }
        if self.workers != 1 && self.workers as usize != workers {
            return Err(Error::invalid(format!(
                "{} workers were asked for beside a list of cores, each of which gets one; leave out --workers (XROCE_WORKERS)",
                self.workers
            )));
        }
        if self.udp_port == 0 {
            return Err(Error::invalid("UDP port 0 cannot carry RoCE; use 1 to 65535"));
        }
        if self.frame_pool_bytes > MAX_FRAME_POOL_BYTES {
            let (bytes, limit_gib) = (self.frame_pool_bytes, MAX_FRAME_POOL_BYTES >> 30);
            return Err(Error::invalid(format!(
                "a frame pool of {bytes} bytes is too large; use {limit_gib}G or less"
            )));
        }
        Ok((mode, workers))
    }

    /// The same for the device on this interface.
    pub(crate) fn for_interface(&self, name: &str) -> Self {
        let own = self.interface_classes.iter().rfind(|(interface, _)| interface == name);
        Self { traffic_class: own.map_or(self.traffic_class, |&(_, class)| class), ..self.clone() }
    }

    pub(crate) fn pool_chunks(&self) -> u32 {
        self.frame_pool_bytes.div_ceil(FramePool::CHUNK_BYTES as u64) as u32
    }

    /// What these settings ask of UDP sockets, for `xroce doctor`.
    #[doc(hidden)]
    pub fn udp(&self) -> UdpConfig {
        let memory_budget_bytes = self.port().memory_budget_bytes.unwrap_or(UDP_BUDGET_BYTES);
        UdpConfig { udp_port: self.udp_port, memory_budget_bytes, trains: self.udp_trains }
    }

    /// What these settings ask of the AF_XDP port, for `xroce doctor`.
    #[doc(hidden)]
    pub fn port(&self) -> XskConfig {
        XskConfig {
            queues: self.queues.clone(),
            udp_port: self.udp_port,
            workers: self.cores.len().max(self.workers as usize),
            memory_budget_bytes: self.memory_budget_bytes.try_into().ok().filter(|&bytes| bytes != 0),
            generic: self.generic_xdp,
            interfaces: 1,
            pool_chunks: self.pool_chunks(),
            busy_poll: (self.busy_poll_micros != 0)
                .then_some(BusyPoll { microseconds: self.busy_poll_micros, budget: BUSY_POLL_BUDGET }),
            huge_pages: self.huge_pages,
            zero_copy: if self.copy_mode { ZeroCopy::Never } else { ZeroCopy::Prefer },
        }
    }
}
