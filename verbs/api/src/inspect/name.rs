//! The names of inspection sockets.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, io};

const PREFIX: &str = "xroce/inspect/";

/// What a device says of itself. The process and the user are numbered as in its own namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub interface_index: u32,
    pub process_id: u32,
    pub serial: u32,
    pub user_id: u32,
    /// Keeps another user from taking the name first.
    salt: u32,
}

impl Name {
    /// For the next device of this process.
    pub fn new(interface_index: u32) -> Self {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        Self {
            interface_index,
            process_id: std::process::id(),
            serial: OPENED.fetch_add(1, Ordering::Relaxed),
            user_id: rustix::process::geteuid().as_raw(),
            salt: xroce_datapath::random().u32(..),
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(self.to_string())
    }

    pub fn parse(name: &str) -> Option<Self> {
        let fields: Option<Vec<u32>> =
            name.strip_prefix(PREFIX)?.split('/').map(|it| it.parse().ok()).collect();
        let [interface_index, process_id, serial, user_id, salt] = fields?.try_into().ok()?;
        Some(Self { interface_index, process_id, serial, user_id, salt })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { interface_index, process_id, serial, user_id, salt } = self;
        write!(f, "{PREFIX}{interface_index}/{process_id}/{serial}/{user_id}/{salt}")
    }
}
