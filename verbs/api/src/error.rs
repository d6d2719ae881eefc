//! The one error type: a kind for programs, and a line with cause and remedy for people.

use std::borrow::Cow;
use std::{fmt, io};

use xroce_datapath::link::udp::UdpError;
use xroce_datapath::netdev::NoNeighbour;
use xroce_datapath::pages::LockError;
use xroce_datapath::port::xsk::XskError;
use xroce_datapath::queue::WorkError;
use xroce_netdev::NetdevError;

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or wrong for the object's state.
    InvalidInput,
    /// A size is beyond the device's [`Limits`](crate::Limits). Programs find limits this way.
    TooLarge,
    /// The work queue has no room until something completes.
    QueueFull,
    /// The device has as many objects of this kind as it supports, or memory, descriptors or threads ran out.
    Exhausted,
    /// A privilege is missing.
    PermissionDenied,
    /// The interface does not exist, or no longer does.
    NoDevice,
    /// The link is down or has no address.
    LinkDown,
    /// Something else is using it.
    Busy,
    /// There is no route to the peer.
    Unreachable,
    /// The port is already bound.
    AddressInUse,
    /// The address is not the device's, or no port is free.
    AddressNotAvailable,
    /// The peer refused the connection.
    Refused,
    /// The connection is over, or this end has closed it.
    Disconnected,
    /// Nothing answered in time.
    TimedOut,
    /// Memory is not mapped, or not with the protection needed.
    BadMemory,
    /// A work request completed with an error, or a completion queue overran.
    WorkFailed,
    /// xroce or this kernel cannot do that.
    Unsupported,
    /// A system call failed.
    System,
}

/// Why a call failed. It displays as one line with the cause and the remedy; programs go by its [kind](Self::kind).
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
    /// Where the kind does not decide it.
    errno: Option<i32>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), errno: None }
    }

    /// The error for a system call that failed for want of descriptors or memory, if it did.
    fn exhaustion(cause: &io::Error) -> Option<Self> {
        let message = xroce_share::shortage(cause)?;
        Some(Self { errno: cause.raw_os_error(), ..Self::new(ErrorKind::Exhausted, message) })
    }

    /// With the code that Linux has for this case, where its kind has another.
    pub(crate) fn with_errno(self, errno: i32) -> Self {
        Self { errno: Some(errno), ..self }
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Refuses `wanted` of `what` if it is more than `limit`.
    pub(crate) fn check_limit(what: &str, wanted: u32, limit: u32) -> Result<()> {
        if wanted <= limit {
            return Ok(());
        }
        Err(Self::new(
            ErrorKind::TooLarge,
            format!("{wanted} {what} are more than the limit of {limit}; ask for fewer"),
        ))
    }

    /// What to match on. Unlike the text, it stays the same between releases.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The code that libibverbs gives for the same failure.
    pub fn errno(&self) -> i32 {
        self.errno.unwrap_or(match self.kind {
            ErrorKind::InvalidInput | ErrorKind::TooLarge => libc::EINVAL,
            ErrorKind::QueueFull | ErrorKind::Exhausted => libc::ENOMEM,
            ErrorKind::PermissionDenied => libc::EPERM,
            ErrorKind::NoDevice => libc::ENODEV,
            ErrorKind::LinkDown => libc::ENETDOWN,
            ErrorKind::Busy => libc::EBUSY,
            ErrorKind::Unreachable => libc::ENETUNREACH,
            ErrorKind::AddressInUse => libc::EADDRINUSE,
            ErrorKind::AddressNotAvailable => libc::EADDRNOTAVAIL,
            ErrorKind::Refused => libc::ECONNREFUSED,
            ErrorKind::Disconnected => libc::ECONNRESET,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::BadMemory => libc::EFAULT,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            ErrorKind::WorkFailed | ErrorKind::System => libc::EIO,
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, since this is what `main` prints when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

impl From<WorkError> for Error {
    fn from(error: WorkError) -> Self {
        Self::new(ErrorKind::WorkFailed, error.to_string())
    }
}

/// Turns the errors of the layers below into ours, without making them part of the interface.
pub(crate) trait Explain {
    fn explain(self) -> Error;
}

impl Explain for io::Error {
    fn explain(self) -> Error {
        let kind = match self.kind() {
            io::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            io::ErrorKind::OutOfMemory => ErrorKind::Exhausted,
            _ => ErrorKind::System,
        };
        Error::exhaustion(&self).unwrap_or_else(|| Error::new(kind, self.to_string()))
    }
}

impl Explain for xroce_share::Error {
    fn explain(self) -> Error {
        let kind = match self {
            Self::Queues(error) => return error.explain(),
            Self::System(error) | Self::Udp(UdpError::System(error)) => return error.explain(),
            Self::Udp(UdpError::PortTaken { .. }) => ErrorKind::Busy,
            Self::Udp(UdpError::PortReserved { .. }) => ErrorKind::PermissionDenied,
            Self::PortInUse => ErrorKind::AddressInUse,
            Self::Invalid(_) => ErrorKind::InvalidInput,
            Self::Denied(_) => ErrorKind::PermissionDenied,
            Self::Busy(_) => ErrorKind::Busy,
            Self::Exhausted(_) => ErrorKind::Exhausted,
            Self::TimedOut(_) => ErrorKind::TimedOut,
            Self::NoServer(_) | Self::Outgrown(_) => ErrorKind::LinkDown,
            Self::Incompatible(_) => ErrorKind::Unsupported,
        };
        Error::new(kind, self.to_string())
    }
}

impl Explain for LockError {
    fn explain(self) -> Error {
        Error::new(ErrorKind::Exhausted, self.to_string())
    }
}

impl Explain for NoNeighbour {
    fn explain(self) -> Error {
        Error::new(ErrorKind::TimedOut, self.to_string())
    }
}

impl Explain for NetdevError {
    fn explain(self) -> Error {
        if let Self::System { error, .. } = &self
            && let Some(error) = Error::exhaustion(error)
        {
            return error;
        }
        let kind = match self {
            Self::NoSuchInterface { .. } | Self::Removed { .. } => ErrorKind::NoDevice,
            Self::LinkDown { .. } | Self::NoAddress { .. } => ErrorKind::LinkDown,
            Self::NoAddressOfFamily { .. }
            | Self::NoRoute { .. }
            | Self::OtherInterface { .. }
            | Self::OtherLocalAddress { .. } => ErrorKind::Unreachable,
            Self::NotPermitted { .. } => ErrorKind::PermissionDenied,
            Self::System { ref error, .. } if error.kind() == io::ErrorKind::OutOfMemory => {
                ErrorKind::Exhausted
            }
            Self::System { .. } => ErrorKind::System,
            _ => ErrorKind::InvalidInput,
        };
        Error::new(kind, self.to_string())
    }
}

impl Explain for XskError {
    fn explain(self) -> Error {
        if let Self::System { cause, .. } = &self
            && let Some(error) = Error::exhaustion(cause)
        {
            return Error { message: self.to_string().into(), ..error };
        }
        let kind = match self {
            Self::MissingCapability { .. } => ErrorKind::PermissionDenied,
            Self::LockedMemoryLimit { .. } => ErrorKind::Exhausted,
            Self::NoSuchInterface { .. } => ErrorKind::NoDevice,
            Self::InterfaceHeld { .. } | Self::QueueInUse { .. } => ErrorKind::Busy,
            Self::Unsupported | Self::NotBuilt | Self::ZeroCopyUnavailable { .. } => ErrorKind::Unsupported,
            #[cfg(feature = "xdp")]
            Self::Program { .. } => ErrorKind::System,
            Self::System { .. } => ErrorKind::System,
            _ => ErrorKind::InvalidInput,
        };
        Error::new(kind, self.to_string())
    }
}
