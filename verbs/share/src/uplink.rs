//! An owner's way to the network: AF_XDP sockets behind an XDP program, or UDP sockets.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xroce_datapath::link::udp::{Table, UdpReport, UdpSockets};
use xroce_datapath::port::xsk::XskReport;
use xroce_datapath::port::{FramePool, MAX_FRAME_BYTES};

use crate::error::{Error, Result};
use crate::local::Local;
use crate::socket::Descriptor;
use crate::xdp::{Steered, XdpUplink};

/// How packets reach the network. Both ways speak standard RoCEv2, so the two ends need not agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// AF_XDP where that opens or a server admits the process, and otherwise UDP.
    #[default]
    Auto,
    /// AF_XDP: the lowest latency, and zero-copy where the driver has it. It needs privileges or `xroce serve`.
    Xdp,
    /// The kernel's UDP sockets, which need no privileges and work on any interface.
    Udp,
}

impl Backend {
    /// As `XROCE_BACKEND` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
        }
    }
}

/// What an owner was granted.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Sockets {
    Xdp(XskReport),
    Udp(UdpReport),
}

impl Sockets {
    /// Which they are.
    pub fn backend(&self) -> Backend {
        if self.xdp().is_some() { Backend::Xdp } else { Backend::Udp }
    }

    /// The report, if they are AF_XDP's.
    pub fn xdp(&self) -> Option<&XskReport> {
        if let Self::Xdp(report) = self { Some(report) } else { None }
    }

    /// Why they are UDP's, if `auto` chose them.
    pub fn fallback_reason(&self) -> Option<&str> {
        if let Self::Udp(report) = self { report.reason.as_deref() } else { None }
    }

    /// The longest frame that they carry. The link's MTU may allow less.
    pub fn max_frame_bytes(&self) -> usize {
        self.xdp().map_or(MAX_FRAME_BYTES, |report| report.max_frame_bytes)
    }
}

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
                (0..).zip(sockets.ports()?).for_each(|(n, it)| local.switch.add_port(n, Box::new(it)))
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
