//! Opening a device: an adapter, and the services that run on top of it.

use std::any::Any;
use std::sync::Arc;

use xroce_datapath::link::EthernetPort;
use xroce_datapath::port::shm::ShmPort;

use crate::device::{Adapter, Link};
use crate::error::Explain;
use crate::limits::{claim_memory, engine_bytes};
use crate::{Config, Device, Result, cm, inspect};

impl Device {
    /// Takes the RoCE traffic of a network interface; everything else still reaches the kernel.
    /// The first process to do so chooses the [backend](crate::Backend), and later ones share the
    /// interface with it. `lo` reaches only this host's other processes.
    #[doc(alias = "ibv_open_device")]
    pub fn open(interface: &str, config: &Config) -> Result<Self> {
        Self::start(Adapter::open(interface, config, None)?)
    }

    /// Two devices joined by rings in memory, with addresses 198.18.0.1 and 198.18.0.2. Packets are
    /// complete, with the ICRC made and checked. This needs no privileges.
    pub fn memory_pair(first: &Config, second: &Config) -> Result<[Self; 2]> {
        let _engines = claim_memory(
            "a pair of devices",
            engine_bytes(first.mode()?.1) + engine_bytes(second.mode()?.1),
        )?;
        let (mut first_ports, mut second_ports) =
            (Vec::<Box<dyn EthernetPort>>::new(), Vec::<Box<dyn EthernetPort>>::new());
        for _ in 0..first.mode()?.1.max(second.mode()?.1) {
            let (near, far) = ShmPort::pair().map_err(Explain::explain)?;
            first_ports.push(Box::new(near));
            second_ports.push(Box::new(far));
        }
        let start = |host, ports, config: &Config| {
            let (mode, workers) = config.mode()?;
            Self::start(Adapter::start(Link::memory(host), deal(ports, workers), mode, config)?)
        };
        Ok([start(1, first_ports, first)?, start(2, second_ports, second)?])
    }

    /// The connection manager always runs, so that a peer that asks for a port gets a prompt refusal.
    pub(crate) fn start(adapter: Arc<Adapter>) -> Result<Self> {
        let connection_manager = cm::Service::start(Self::handle(&adapter, Arc::default())?)?;
        let mut services: Vec<Box<dyn Any + Send + Sync>> = vec![Box::new(connection_manager)];
        if let Link::Network { .. } = adapter.link {
            services.push(Box::new(inspect::Server::start(Arc::clone(&adapter)).map_err(Explain::explain)?));
        }
        Self::handle(&adapter, services.into())
    }
}

/// Gives the ports to the workers in turn.
fn deal(ports: Vec<Box<dyn EthernetPort>>, workers: usize) -> Vec<Vec<Box<dyn EthernetPort>>> {
    let mut hands: Vec<_> = (0..workers).map(|_| Vec::new()).collect();
    ports.into_iter().enumerate().for_each(|(index, port)| hands[index % workers].push(port));
    hands
}
