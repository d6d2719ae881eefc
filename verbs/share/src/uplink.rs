//! An owner's way to the network: AF_XDP sockets behind an XDP program, or UDP sockets.

use std::sync::Arc;

use xroce_datapath::link::udp::{Table, UdpSockets};
use xroce_datapath::port::FramePool;

use crate::backend::Sockets;
use crate::error::{Error, Result};
use crate::local::Local;
use crate::socket::Descriptor;
use crate::xdp::{Steered, XdpUplink};

pub(crate) enum Uplink {
    Xdp(XdpUplink),
    Udp(UdpSockets),
}

impl Uplink {
    pub fn udp(local: &Local, reason: Option<String>) -> Result<Self> {
        let mut sockets = UdpSockets::open(&local.udp, local.engine.workers())?;
        sockets.report.reason = reason;
        sockets.bind(&local.link.holders())?;
        Ok(Self::Udp(sockets))
    }

    /// Gives the workers their ports.
    pub fn connect(&mut self, local: &Local) -> Result<()> {
        match self {
            Self::Xdp(xdp) => xdp.connect(local),
            Self::Udp(sockets) => {
                for (number, port) in (0..).zip(sockets.ports()?) {
                    local.switch.add_port(number, Box::new(port));
                }
            }
        }
        Ok(())
    }

    pub fn report(&self) -> Sockets {
        match self {
            Self::Xdp(xdp) => Sockets::Xdp(xdp.report()),
            Self::Udp(sockets) => Sockets::Udp(sockets.report.clone()),
        }
    }

    /// The frames that it can send in place, if there are any.
    pub fn frame_pool(&self) -> Option<&Arc<FramePool>> {
        if let Self::Xdp(xdp) = self { xdp.frame_pool() } else { None }
    }

    /// What a successor needs to take over without restarting the NIC.
    pub fn share(&self, local: &Local) -> std::io::Result<Vec<Descriptor>> {
        if let Self::Xdp(xdp) = self { xdp.share(local) } else { Ok(Vec::new()) }
    }

    /// Follows a change of the interface, or of the host's addresses.
    pub fn follow_link(&mut self, local: &Local) -> Result<()> {
        let link = &local.link;
        let sockets = match self {
            Self::Xdp(xdp) => return xdp.follow_link(local),
            Self::Udp(sockets) => sockets,
        };
        sockets.set_table(Table {
            own: link.addresses.iter().map(|it| ((it.ip.into(), it.vlan), it.ifindex)).collect(),
            host: link.host_addresses.iter().map(|&ip| ip.into()).collect(),
        });
        let holders = link.holders();
        if sockets.covers(&holders) {
            return Ok(());
        }
        let bound = sockets.bind(&holders);
        local.switch.remove_ports();
        self.connect(local).and(bound.map_err(Error::from))
    }

    /// Has just these come to the ports. UDP sockets get every group that the host has joined.
    pub fn steer(&mut self, wanted: &[Steered]) -> Result<()> {
        if let Self::Xdp(xdp) = self { xdp.steer(wanted) } else { Ok(()) }
    }
}
