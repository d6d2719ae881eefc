//! Why the program could not be loaded, attached or told of an address.

use std::io;

/// A failure, as one line with its cause and remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused for want of privilege.
    #[error("loading an XDP program needs CAP_BPF and CAP_NET_ADMIN outside any user namespace; use sudo")]
    NotPermitted,
    /// The interface does not exist.
    #[error("the interface is gone; `ip link` lists those that exist")]
    NoSuchInterface,
    /// The process is out of descriptors, or the kernel of memory.
    #[error("cannot load the XDP program: {0}; close some files, or free some memory")]
    Exhausted(io::Error),
    /// The kernel did not take the program or its maps.
    #[error("the kernel refused the XDP program ({0}); xroce needs Linux 6.1 or later, with XDP_SOCKETS")]
    Load(String),
    /// Neither native nor generic mode was granted.
    #[error(
        "cannot attach the XDP program: {0}; look for one on a bond above the interface with \
         `ip link`, and for the driver's reason with `dmesg`"
    )]
    Attach(io::Error),
    /// The table of addresses is full.
    #[error("a device takes at most {0} addresses and multicast groups; remove some")]
    TooManyAddresses(usize),
    /// The host has more addresses than the program can know.
    #[error(
        "xroce guards at most {0} addresses of a host against forgery; remove some, or move the interface to a namespace of its own"
    )]
    TooManyHostAddresses(usize),
    /// The VLAN id does not fit a tag.
    #[error("{0} is no VLAN id; use one from 1 to 4094")]
    InvalidVlan(u16),
    /// A map could not be changed.
    #[error("cannot update the XDP program's tables ({0}); check that the host is not out of memory")]
    Update(String),
}

/// The innermost cause of a loader's error, which is the system call's. The outer ones carry the
/// verifier's log, many lines long.
fn root<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    error.source().map_or(error, root)
}

impl Error {
    pub(crate) fn load(error: impl std::error::Error + 'static) -> Self {
        let cause = root(&error);
        match cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
            Some(libc::EPERM) => Self::NotPermitted,
            Some(code @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
                Self::Exhausted(io::Error::from_raw_os_error(code))
            }
            _ => Self::Load(cause.to_string()),
        }
    }

    pub(crate) fn update(error: impl std::error::Error + 'static) -> Self {
        match Self::load(error) {
            Self::Load(cause) => Self::Update(cause),
            error => error,
        }
    }
}
