//! What a device is attached to: a network interface, which other processes may have open too, or a peer in memory.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use xroce_datapath::engine::{Engine, Mode};
use xroce_datapath::netdev::{Interface, LinkState, LocalAddress, Mac, NextHop, Route};
use xroce_datapath::port::xsk::XdpMode;
use xroce_datapath::port::{FramePool, MAX_FRAME_BYTES, Port};

use crate::error::Explain;
use crate::share::{Group, Seat, Share};
use crate::{Config, Error, ErrorKind, Result};

const MEMORY_INTERFACE: &str = "memory";
const MEMORY_MTU_BYTES: u32 = 4200;
/// An Ethernet header with a VLAN tag.
const LINK_HEADER_BYTES: usize = 18;

pub(crate) enum Link {
    Network {
        interface: Interface,
        share: Share,
    },
    /// Host `198.18.0.N` on a link that has no kernel behind it.
    Memory(LocalAddress),
}

/// The path that a device's frames really take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathReport {
    /// The interface, or `memory`.
    pub interface: String,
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

/// Shares ports among workers like cards.
pub(super) fn deal(ports: Vec<Box<dyn Port>>, workers: usize) -> Vec<Vec<Box<dyn Port>>> {
    let mut hands: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
    ports.into_iter().enumerate().for_each(|(index, port)| hands[index % workers].push(port));
    hands
}

fn memory_mac(ip: Ipv4Addr) -> Mac {
    let [a, b, c, d] = ip.octets();
    [0x02, 0, a, b, c, d]
}

impl Link {
    /// The link, and the engine that is attached to it.
    pub fn open(name: &str, config: &Config, serving: Option<Group>) -> Result<(Self, Arc<Engine>)> {
        config.mode()?;
        let interface = Interface::open(name).map_err(Explain::explain)?;
        let state = interface.state();
        state.check_usable().map_err(Explain::explain)?;
        if state.loopback && serving.is_some() {
            return Err(Error::invalid("the loopback interface needs no server; any user can open it"));
        }
        let share = Share::open(state, config, serving)?;
        let engine = Arc::clone(&share.seat.engine);
        Ok((Self::Network { interface, share }, engine))
    }

    pub fn memory(host: u8) -> Self {
        let ip = Ipv4Addr::new(198, 18, 0, host);
        let (mac, interface) = (memory_mac(ip), MEMORY_INTERFACE.to_owned());
        Self::Memory(LocalAddress {
            ip: ip.into(),
            vlan: None,
            ifindex: 0,
            mac,
            interface,
            mtu: MEMORY_MTU_BYTES,
        })
    }

    pub fn state(&self) -> LinkState {
        match self {
            Self::Network { interface, .. } => interface.state(),
            Self::Memory(address) => LinkState {
                name: address.interface.clone(),
                ifindex: address.ifindex,
                mac: address.mac,
                mtu: address.mtu,
                up: true,
                exists: true,
                loopback: false,
                speed_mbps: None,
                addresses: vec![address.clone()],
            },
        }
    }

    /// Its place among the other processes on the interface.
    pub fn seat(&self) -> Option<&Arc<Seat>> {
        match self {
            Self::Network { share, .. } => Some(&share.seat),
            Self::Memory(_) => None,
        }
    }

    /// The frames that the ports can send in place, if they are this process's own sockets.
    pub fn frame_pool(&self) -> Option<Arc<FramePool>> {
        self.seat()?.frame_pool()
    }

    /// The largest IP packet that the ports carry, whatever the interface's MTU.
    pub fn max_packet_bytes(&self) -> u32 {
        let reach = self.seat().and_then(|seat| seat.reach());
        (reach.map_or(MAX_FRAME_BYTES, |reach| reach.sockets.max_frame_bytes) - LINK_HEADER_BYTES) as u32
    }

    /// The way to `destination`, from `source` or the address that the kernel would choose.
    pub fn route(&self, source: Option<&LocalAddress>, destination: IpAddr) -> Result<Route> {
        match (self, source, destination) {
            (Self::Network { interface, .. }, Some(source), _) => {
                interface.route_from(source, destination).map_err(Explain::explain)
            }
            (Self::Network { interface, .. }, None, _) => {
                interface.route(None, destination).map_err(Explain::explain)
            }
            (Self::Memory(source), _, IpAddr::V4(ip)) => {
                let next_hop = NextHop::fixed(destination, memory_mac(ip));
                Ok(Route { source: source.clone(), next_hop, hop_limit: 64, local: destination == source.ip })
            }
            (Self::Memory(_), _, IpAddr::V6(_)) => Err(Error::new(
                ErrorKind::Unreachable,
                format!(
                    "the memory link has no IPv6, so {destination} is out of reach; use the peer's GID 0"
                ),
            )),
        }
    }

    pub fn report(&self, engine: &Engine) -> PathReport {
        let cores = match engine.mode() {
            Mode::Pinned(cores) => cores.iter().map(|&core| core as u32).collect(),
            Mode::Inline | Mode::Manual => Vec::new(),
        };
        let reach = self.seat().and_then(|seat| seat.reach());
        let (sockets, owner_process) =
            (reach.as_ref().map(|it| &it.sockets), reach.as_ref().and_then(|it| it.owner));
        let (xdp_mode, generic_reason) = match sockets.map(|sockets| &sockets.xdp_mode) {
            Some(XdpMode::Native) => (Some("native"), None),
            Some(XdpMode::Generic { reason }) => (Some("generic"), Some(reason.clone())),
            None => (None, None),
        };
        PathReport {
            interface: self.state().name,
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
