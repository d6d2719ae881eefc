//! Finding running devices, and choosing among them.

use serde::Serialize;
use xroce::inspect::{self, RunningDevice};
use xroce::{Backend, Config};
use xroce_datapath::link::udp::UdpSockets;
use xroce_netdev::{Interface, LinkState};

use super::error::Result;
use super::interface::InterfaceName;

/// An open device, with the names that people know it by.
#[derive(Clone, Serialize)]
pub struct Holder {
    pub interface: String,
    pub pid: u32,
    /// Tells apart the devices of one process.
    pub device: u32,
    pub uid: u32,
    pub command: Option<String>,
    #[serde(skip)]
    pub running: RunningDevice,
}

impl Holder {
    /// Every open device in this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        let links = xroce_netdev::interfaces()?;
        let holder = |running: RunningDevice| {
            let link = links.iter().find(|link| link.ifindex == running.interface_index);
            Self {
                interface: link
                    .map_or_else(|| format!("if{}", running.interface_index), |link| link.name.clone()),
                pid: running.process_id,
                device: running.serial,
                uid: running.user_id,
                command: running.command(),
                running,
            }
        };
        Ok(inspect::running_devices()?.into_iter().map(holder).collect())
    }

    /// The backend that a device on `link` has among these `holders`, or would get if this user opened one now. Also
    /// why `auto` is not AF_XDP.
    pub fn backend(holders: &[Self], link: &LinkState, config: &Config) -> (Backend, Option<String>) {
        match holders {
            _ if config.backend != Backend::Auto => (config.backend, None),
            [] => xroce_share::foresee(link, &config.port()),
            _ if UdpSockets::are_open_on(&link.holders(), config.udp_port)
                || xroce_share::program_on(link).is_none() =>
            {
                (Backend::Udp, Some("the process that holds the interface uses them".to_owned()))
            }
            _ => (Backend::Xdp, None),
        }
    }

    pub fn process(&self) -> String {
        process_name(self.command.as_deref(), self.pid)
    }
}

/// Such as `ib_write_bw[4242]`. It is not escaped.
pub fn process_name(command: Option<&str>, pid: u32) -> String {
    format!("{}[{pid}]", command.unwrap_or_default())
}

/// Which running devices a tool looks at.
#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    interface: InterfaceName,

    /// Only devices of this process
    #[arg(short, long)]
    pid: Option<u32>,
}

impl Selection {
    /// Other users' devices are left out, unless there are no others: then using one says why not.
    pub fn holders(&self) -> Result<Vec<Holder>> {
        let index = self.interface.get().map(Interface::open).transpose()?.map(|it| it.state().ifindex);
        let mut holders = Holder::all()?;
        holders.retain(|holder| {
            index.is_none_or(|index| index == holder.running.interface_index)
                && self.pid.is_none_or(|pid| pid == holder.pid)
        });
        if holders.iter().any(|holder| holder.running.is_accessible()) {
            holders.retain(|holder| holder.running.is_accessible());
        }
        Ok(holders)
    }

    /// What to say when nothing matches.
    pub fn absence(&self) -> String {
        let who = self.pid.map_or("no process has an".to_owned(), |pid| format!("process {pid} has no"));
        let place = self.interface.get().map_or(String::new(), |name| format!(" on {}", name.escape_debug()));
        format!("{who} xroce device open{place} in this network namespace; `xroce status` shows who has")
    }
}
