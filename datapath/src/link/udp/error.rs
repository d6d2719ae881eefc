//! Why the sockets could not be opened.

use std::io;

use super::port_users::port_holder;

/// A failure, as one line with its cause and remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum UdpError {
    #[error("UDP port {port} is taken by {holder}; end that, or set another XROCE_UDP_PORT on both ends")]
    PortTaken { port: u16, holder: String },
    #[error("UDP port {port} needs CAP_NET_BIND_SERVICE; set an XROCE_UDP_PORT above 1023 on both ends")]
    PortReserved { port: u16 },
    #[error(transparent)]
    System(#[from] io::Error),
}

impl UdpError {
    pub(super) fn of_bind(port: u16, error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EADDRINUSE) => {
                let holder = port_holder(port).unwrap_or_else(|| "a socket that /proc does not show".into());
                Self::PortTaken { port, holder }
            }
            Some(libc::EACCES) => Self::PortReserved { port },
            _ => error.into(),
        }
    }
}
