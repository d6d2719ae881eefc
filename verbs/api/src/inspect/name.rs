//! The names of inspection sockets, and finding devices by them.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "xroce/inspect/";
/// This table, unlike `/proc/net`, is of the calling thread's namespace.
const SOCKET_TABLE: &str = "/proc/thread-self/net/unix";

/// An open device of some process, as the name of its socket describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct RunningDevice {
    /// The index of its interface.
    pub interface_index: u32,
    /// Its process, by the number that it has in its own PID namespace.
    pub process_id: u32,
    /// How many devices that process had opened before it.
    pub serial: u32,
    /// The process's effective user when it opened the device.
    pub user_id: u32,
    /// Keeps another user from taking the name first.
    salt: u32,
}

impl RunningDevice {
    /// The next device of this process.
    pub(super) fn new(interface_index: u32) -> Self {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        Self {
            interface_index,
            process_id: std::process::id(),
            serial: OPENED.fetch_add(1, Ordering::Relaxed),
            user_id: rustix::process::geteuid().as_raw(),
            salt: xroce_datapath::random().u32(..),
        }
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(self.name())
    }

    pub(super) fn name(&self) -> String {
        let Self { interface_index, process_id, serial, user_id, salt } = self;
        format!("{PREFIX}{interface_index}/{process_id}/{serial}/{user_id}/{salt}")
    }

    fn parse(name: &str) -> Option<Self> {
        let fields: Option<Vec<u32>> =
            name.strip_prefix(PREFIX)?.split('/').map(|it| it.parse().ok()).collect();
        let [interface_index, process_id, serial, user_id, salt] = fields?.try_into().ok()?;
        Some(Self { interface_index, process_id, serial, user_id, salt })
    }
}

/// Every open device in the calling thread's network namespace. This needs no privileges, and disturbs
/// none of them.
pub fn running_devices() -> Result<Vec<RunningDevice>> {
    let table = std::fs::read(SOCKET_TABLE).map_err(|error| {
        Error::new(ErrorKind::System, format!("cannot read {SOCKET_TABLE}: {error}; mount /proc"))
    })?;
    let table = String::from_utf8_lossy(&table);
    let mut devices: Vec<_> =
        table.lines().filter_map(|row| RunningDevice::parse(row.split_once(" @")?.1)).collect();
    // A connection is listed under its listener's name.
    devices.sort();
    devices.dedup();
    Ok(devices)
}
