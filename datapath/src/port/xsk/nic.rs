//! What the driver says about an interface.
//!
//! It is asked by ioctl: `/sys/class/net` shows the network namespace of whoever mounted it, which
//! need not be the calling thread's.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use zerocopy::IntoBytes;

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// Room for either reply, in 32-bit words. The command goes in the first.
type Reply = [u32; 64];

pub(super) struct Nic {
    pub(super) receive_queues: u32,
    pub(super) transmit_queues: u32,
    pub(super) numa_node: Option<u32>,
}

impl Nic {
    pub(super) fn query(interface: &str) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let (receive_queues, transmit_queues) = match ethtool(&socket, interface, ETHTOOL_GCHANNELS) {
            Ok(channels) => {
                let (receive, transmit, combined) = (channels[5], channels[6], channels[8]);
                ((receive + combined).max(1), (transmit + combined).max(1))
            }
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => (1, 1),
            Err(error) => return Err(error),
        };
        let numa_node = ethtool(&socket, interface, ETHTOOL_GDRVINFO).ok().and_then(numa_node);
        Ok(Self { receive_queues, transmit_queues, numa_node })
    }
}

/// PCI devices belong to no network namespace, so any `/sys` will do for them.
fn numa_node(driver_info: Reply) -> Option<u32> {
    let bus_address = CStr::from_bytes_until_nul(&driver_info.as_bytes()[100..132]).ok()?.to_str().ok()?;
    fs::read_to_string(format!("/sys/bus/pci/devices/{bus_address}/numa_node")).ok()?.trim().parse().ok()
}

fn ethtool(socket: &OwnedFd, interface: &str, command: u32) -> io::Result<Reply> {
    if interface.len() >= libc::IFNAMSIZ || interface.contains('\0') {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    let mut reply: Reply = [0; _];
    reply[0] = command;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.as_mut_bytes()[..interface.len()].copy_from_slice(interface.as_bytes());
    request.ifr_ifru.ifru_data = reply.as_mut_ptr().cast();
    // SAFETY: the name ends in a zero, and `reply` is longer than either command's structure.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(reply)
}
