//! Why a device cannot have an interface, or something on it.

use std::io;

use xroce_datapath::link::udp::UdpError;
use xroce_datapath::port::xsk::XskError;

/// The result of anything here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each is one line with its cause and remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant is")]
pub enum Error {
    #[error("another process has the port; use another")]
    PortInUse,
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Exhausted(String),
    #[error("{0}")]
    TimedOut(String),
    #[error("{0}")]
    NoServer(String),
    #[error("{0}")]
    Incompatible(String),
    /// The interface has changed in a way that only a new server can follow.
    #[error("{0}")]
    Outgrown(String),
    #[error(transparent)]
    Queues(#[from] XskError),
    #[error(transparent)]
    Udp(#[from] UdpError),
    #[error("{}", describe(.0))]
    System(#[from] io::Error),
}

/// The remedy for a system call that failed for want of descriptors or memory, if it did.
pub fn shortage(cause: &io::Error) -> Option<&'static str> {
    match cause.raw_os_error()? {
        libc::EMFILE => Some("out of file descriptors; raise `ulimit -n`"),
        libc::ENFILE => Some("the host is out of file descriptors; raise fs.file-max"),
        libc::ENOMEM => Some("out of memory; free some, or raise `ulimit -v` and `-d`"),
        _ => None,
    }
}

fn describe(cause: &io::Error) -> String {
    shortage(cause).map_or_else(|| cause.to_string(), str::to_owned)
}
