//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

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

/// `struct ethtool_cmd`, from linux/ethtool.h.
#[repr(C)]
#[derive(Default)]
struct EthtoolCommand {
    command: u32,
    _link_modes: [u32; 2],
    speed_low: u16,
    _settings: [u8; 14],
    speed_high: u16,
    _more_settings: [u8; 14],
}

const _: () = assert!(size_of::<EthtoolCommand>() == 44);

/// The speed of interface `name` in the namespace of `socket`, which may be of any family.
pub(super) fn speed_mbps(socket: impl AsFd, name: &str) -> Option<u32> {
    const ETHTOOL_GSET: u32 = 1;
    let mut command = EthtoolCommand { command: ETHTOOL_GSET, ..Default::default() };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut command).cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: the name is terminated, and ETHTOOL_GSET writes one `ethtool_cmd` through `ifru_data`.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    let speed = u32::from(command.speed_high) << 16 | u32::from(command.speed_low);
    // Drivers say "unknown" in three ways.
    (result == 0 && ![0, u16::MAX.into(), u32::MAX].contains(&speed)).then_some(speed)
}
