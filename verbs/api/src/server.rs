//! An owner of an interface that has no application.

use xroce_share::{Group, privileges};

use crate::device::Adapter;
use crate::error::Explain;
use crate::{Config, Device, Error, ErrorKind, Event, PathReport, Result};

/// Owns an interface on behalf of a group of users, whose processes then [open](Device::open) it with no
/// privileges. It keeps different users' frames apart, and lets them send nothing but their own RoCE.
#[derive(Debug)]
pub struct Server(Device);

impl Server {
    /// Serves `interface` to the group with this name or number, until dropped. The caller must be root,
    /// since that is how other users' processes know to trust it. If an application of root's owns the
    /// interface, it gives way and carries on as a member.
    ///
    /// The server keeps its members' claims under `/run/xroce`. Its threads have no capabilities, but for
    /// CAP_IPC_LOCK if it locks its memory. The calling thread keeps its own.
    pub fn start(interface: &str, group: &str, config: &Config) -> Result<Self> {
        let group = Group::find(group).map_err(Explain::explain)?;
        if !rustix::process::geteuid().is_root() {
            return Err(Error::new(
                ErrorKind::PermissionDenied,
                "other users' processes trust only a server of root's; run it with sudo",
            ));
        }
        let start = || Device::start(Adapter::open(interface, config, Some(group))?);
        privileges::confine_new_threads(config.lock_memory, start).map(Self)
    }

    /// The path that its members' frames take.
    pub fn path_report(&self) -> PathReport {
        self.0.path_report()
    }

    /// Its counters. `relayed_packets` are its members' frames.
    pub fn counters(&self) -> crate::Counters {
        self.0.counters()
    }

    /// Waits until the interface is gone, or has gained queues or ports that only a new server can bind, and says so.
    pub fn wait(&self) -> Error {
        while self.0.next_event(None).is_none_or(|event| event.event != Event::DeviceFatal) {}
        let name = self.0.port().interface;
        let gone = || format!("{} is gone; serve it again when it is back", name.escape_debug());
        Error::new(ErrorKind::NoDevice, self.0.adapter.port.outgrown().unwrap_or_else(gone))
    }
}
