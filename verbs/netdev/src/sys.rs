//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::UnshareFlags;
use xroce_datapath::descriptors::{Kept, set_option};

/// An unbound UDP socket of the same family as `like`.
pub(crate) fn udp_socket(like: IpAddr) -> io::Result<Kept<OwnedFd>> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(Kept::new(rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?))
}

/// Needs no privilege for a socket that is not yet bound to one.
pub(crate) fn bind_to_interface(socket: &OwnedFd, ifindex: u32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, ifindex)
}

/// Gives the calling thread a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}
