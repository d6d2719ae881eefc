//! Why a connection or a lookup came to nothing.

use std::fmt;
use std::net::SocketAddr;

use super::protocol::Refusal;
use super::{LookupStatus, RejectReason};
use crate::error::Explain;
use crate::{Error, ErrorKind};

/// Why a connection or a lookup came to nothing. `?` turns it into an [`Error`] with the same text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// The peer refused the connection.
    #[non_exhaustive]
    Rejected {
        /// Who refused.
        peer: SocketAddr,
        /// Why.
        reason: RejectReason,
        /// What the peer's program added, padded with zeros.
        private_data: Vec<u8>,
        /// Whether an [injected fault](crate::Faults) did, and the peer was never asked.
        is_injected: bool,
    },
    /// The peer named no queue pair for a datagram service.
    #[non_exhaustive]
    NotFound {
        /// Who was asked.
        peer: SocketAddr,
        /// Why not.
        status: LookupStatus,
        /// What the peer's program added, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The peer's host is there, but no connection manager answered.
    #[non_exhaustive]
    NoAnswer {
        /// Who was asked.
        peer: SocketAddr,
        /// Why nothing could reach it, if the cause is on this host: the interface's owner had gone.
        outage: Option<String>,
        /// Whether an [injected fault](crate::Faults) kept the request from leaving.
        is_injected: bool,
    },
    /// Something failed on this side, or on the way to the peer's host.
    Other(Error),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected { peer, is_injected: true, .. } => {
                write!(f, "no connection with {peer}: the rejection was injected, by \"cm-reject\"")
            }
            Self::NoAnswer { peer, is_injected: true, .. } => {
                write!(f, "no connection with {peer}: the timeout was injected, by \"cm-timeout\"")
            }
            Self::Rejected { peer, reason, .. } => write!(f, "no connection with {peer}: {reason}"),
            Self::NotFound { peer, status, .. } => {
                let cause = match *status {
                    LookupStatus::NO_LISTENER => "nothing listens on that port",
                    LookupStatus::REFUSED => "the peer's program refused",
                    _ => "the peer refused",
                };
                write!(f, "no datagram service at {peer}: {cause} (status {})", status.0)
            }
            Self::NoAnswer { peer, outage: Some(outage), .. } => {
                write!(f, "cannot reach {peer}, since {outage}")
            }
            Self::NoAnswer { peer, outage: None, .. } => write!(
                f,
                "the connection manager at {peer} does not answer; check that an RDMA program is running there, \
                 and that the network passes RoCE (UDP port 4791)"
            ),
            Self::Other(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Other(error) => error,
            Failure::NoAnswer { .. } => Self::new(ErrorKind::TimedOut, failure.to_string()),
            _ => Self::new(ErrorKind::Refused, failure.to_string()),
        }
    }
}

impl Refusal {
    pub(super) fn explain(self, operation: &str) -> Error {
        match self {
            Self::WrongState => Error::invalid(format!(
                "the connection id is in no state to {operation}; a step was left out or repeated, or the peer has left"
            )),
            Self::PrivateDataTooLong { bytes, limit } => Error::invalid(format!(
                "{bytes} bytes of private data are too many to {operation} with; send at most {limit}"
            )),
            Self::TooManyConnections { limit } => Error::new(
                ErrorKind::Exhausted,
                format!("the device has its {limit} connections; end some first"),
            ),
            Self::OutOfMemory => std::io::Error::from(rustix::io::Errno::NOMEM).explain(),
        }
    }
}
