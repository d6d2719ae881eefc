//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::UnshareFlags;

/// An unbound UDP socket of the same family as `like`.
pub(super) fn udp_socket(like: IpAddr) -> io::Result<OwnedFd> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// Needs no privilege for a socket that is not yet bound to one.
pub(super) fn bind_to_interface(socket: &OwnedFd, ifindex: u32) -> io::Result<()> {
    let (value, bytes) = ((&raw const ifindex).cast(), size_of_val(&ifindex) as libc::socklen_t);
    // SAFETY: `value` points to `bytes` readable bytes.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, value, bytes)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Gives the calling thread a new network namespace.
pub(super) fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Runs `spawn` with every signal blocked. A thread inherits that mask from its first instruction, so
/// it never takes a signal that the application is waiting for.
pub(super) fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: sigfillset initialises `all`, and pthread_sigmask `before`; neither can fail here.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = spawn();
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}
