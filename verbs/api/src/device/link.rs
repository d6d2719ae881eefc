//! What a device is attached to: a network interface, which other processes may have open too, or a peer in memory.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use xroce_datapath::engine::Engine;
use xroce_datapath::netdev::{Mac, NextHop};
use xroce_datapath::port::xsk::Netdev;
use xroce_datapath::port::{FramePool, LINK_HEADER_BYTES, MAX_FRAME_BYTES};
use xroce_netdev::{Flow, Interface, LinkState, LocalAddress, Route};
use xroce_share::{Group, Outage, Settings, Share, ShareHandle};

use crate::error::Explain;
use crate::events::EventQueue;
use crate::limits::{claim_memory, engine_bytes};
use crate::{Backend, Config, Error, ErrorKind, Result, diagnostics};

const MEMORY_INTERFACE: &str = "memory";
const MEMORY_MTU_BYTES: u32 = 4200;

pub(crate) enum Link {
    Network {
        interface: Interface,
        share: Share,
        /// The blocks of processes on this host that have gone.
        departures: Arc<EventQueue<u8>>,
    },
    /// Host `198.18.0.N` on a link that has no kernel behind it.
    Memory(LocalAddress),
}

fn memory_mac(ip: Ipv4Addr) -> Mac {
    let [a, b, c, d] = ip.octets();
    [0x02, 0, a, b, c, d]
}

impl Link {
    /// The link, and the engine that is attached to it.
    pub fn open(name: &str, config: &Config, serving: Option<Group>) -> Result<(Self, Arc<Engine>)> {
        let (mode, workers) = config.mode()?;
        let _engine = claim_memory("the device", engine_bytes(workers))?;
        let interface = Interface::open(name).map_err(Explain::explain)?;
        let state = interface.state();
        if let (Backend::Xdp, Some(obstacle)) = (config.backend, &state.xdp_obstacle) {
            return Err(Error::invalid(obstacle.clone()));
        }
        if state.loopback && serving.is_some() {
            return Err(Error::invalid("the loopback interface needs no server; any user can open it"));
        }
        let departures = EventQueue::new()?;
        let queue = Arc::clone(&departures);
        let on_departure = Arc::new(move |block| _ = queue.push(0, block));
        let settings = Settings {
            mode,
            workers,
            backend: config.backend,
            port: config.port(),
            udp: config.udp(),
            pulls: config.pull,
            serving,
            on_departure,
        };
        let was_up = state.up;
        let share = Share::open(state, &settings).map_err(Explain::explain)?;
        if share.handle.reach().is_some_and(|reach| reach.sockets.xdp().is_some()) {
            interface.await_link(was_up);
        }
        interface.state().check_usable().unwrap_or_else(diagnostics::say);
        let engine = Arc::clone(&share.handle.engine);
        Ok((Self::Network { interface, share, departures }, engine))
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
            is_link_scoped: false,
            egress_map: [0; _],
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
                netdevs: vec![Netdev {
                    name: address.interface.clone(),
                    ifindex: address.ifindex,
                    mtu: address.mtu,
                }],
                receive_queues: 0,
                is_hardware: false,
                is_retraining: false,
                up: true,
                exists: true,
                loopback: false,
                has_neighbours: true,
                xdp_obstacle: None,
                speed_mbps: None,
                addresses: vec![address.clone()],
                host_addresses: vec![address.ip],
            },
        }
    }

    /// Its place among the other processes on the interface.
    pub fn share(&self) -> Option<&Arc<ShareHandle>> {
        match self {
            Self::Network { share, .. } => Some(&share.handle),
            Self::Memory(_) => None,
        }
    }

    /// Whether its owner has gone. A link in memory has none to lose.
    pub fn outage(&self) -> Outage {
        self.share().map(|share| share.outage.clone()).unwrap_or_default()
    }

    /// The blocks of processes on this host that have gone. A link in memory never has any.
    pub fn departures(&self) -> Result<Arc<EventQueue<u8>>> {
        match self {
            Self::Network { departures, .. } => Ok(Arc::clone(departures)),
            Self::Memory(_) => EventQueue::new(),
        }
    }

    /// The frames that the ports can send in place, if they are this process's own sockets.
    pub fn frame_pool(&self) -> Option<Arc<FramePool>> {
        self.share()?.frame_pool()
    }

    /// The way to the network, if it has one.
    pub fn backend(&self) -> Option<Backend> {
        Some(self.share()?.reach()?.sockets.backend())
    }

    /// The largest IP packet that the ports carry, whatever the interface's MTU.
    pub fn max_packet_bytes(&self) -> u32 {
        let reach = self.share().and_then(|share| share.reach());
        (reach.map_or(MAX_FRAME_BYTES, |reach| reach.sockets.max_frame_bytes()) - LINK_HEADER_BYTES) as u32
    }

    /// As [`Interface::kernels_choice`].
    pub fn kernels_choice(&self, destination: IpAddr, flow: Flow) -> Option<u32> {
        match self {
            Self::Network { interface, .. } => interface.kernels_choice(destination, flow),
            Self::Memory(_) => None,
        }
    }

    /// The way to `destination`, from `source` or the address that the kernel would choose.
    pub fn route(&self, source: Option<&LocalAddress>, destination: IpAddr, flow: Flow) -> Result<Route> {
        match (self, destination) {
            (Self::Network { interface, .. }, _) => {
                interface.route_from(source, destination, flow).map_err(Explain::explain)
            }
            (Self::Memory(source), IpAddr::V4(ip)) => {
                let next_hop = NextHop::fixed(destination, memory_mac(ip));
                Ok(Route {
                    source: source.clone(),
                    next_hop,
                    hop_limit: 64,
                    mtu: source.mtu,
                    local: destination == source.ip,
                })
            }
            (Self::Memory(_), IpAddr::V6(_)) => Err(Error::new(
                ErrorKind::Unreachable,
                format!(
                    "the memory link has no IPv6, so {destination} is out of reach; use the peer's GID 0"
                ),
            )),
        }
    }
}
