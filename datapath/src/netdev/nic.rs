//! What the driver says about an interface. None of it needs a privilege.
//!
//! It is asked by ioctl: `/sys/class/net` shows the network namespace of whoever mounted it, which
//! need not be the calling thread's.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use zerocopy::IntoBytes;

// From linux/ethtool.h.
const ETHTOOL_GSET: u32 = 0x01;
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GRXFH: u32 = 0x29;
const ETHTOOL_GRXCLSRLCNT: u32 = 0x2e;
const ETHTOOL_GRXFHINDIR: u32 = 0x38;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;
const UDP_V4_FLOW: u32 = 2;
const RXH_L4_B_0_1: u64 = 1 << 6;

/// Room for any reply of a fixed size, in 32-bit words. The command goes in the first.
const REPLY_WORDS: usize = 64;

/// The device behind an interface.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    /// The driver's name; the loopback interface has none.
    pub driver: Option<String>,
    /// Its PCI address, if it is a PCI device.
    pub pci_address: Option<String>,
    /// Its NUMA node, if it has one.
    pub numa_node: Option<u32>,
    /// The receive queues in use.
    pub receive_queues: u32,
    /// The transmit queues in use.
    pub transmit_queues: u32,
    /// Whether it may take the VLAN tag off a frame before XDP sees it.
    pub strips_vlan_tags: bool,
    /// The queues that RSS spreads frames over, in order; none if there is no RSS.
    pub rss_queues: Vec<u32>,
    /// Whether RSS hashes the source port of UDP over IPv4, if the driver says.
    pub hashes_udp_ports: Option<bool>,
    /// How many ntuple rules there are.
    pub steering_rules: u32,
}

impl Nic {
    /// Asks about an interface of the calling thread's namespace.
    pub fn query(interface: &str) -> io::Result<Self> {
        let socket: OwnedFd =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let ethtool = Ethtool { socket: socket.as_fd(), interface };
        let (receive_queues, transmit_queues) = match ethtool.ask(ETHTOOL_GCHANNELS, 0) {
            Ok(channels) => {
                let (receive, transmit, combined) = (channels[5], channels[6], channels[8]);
                ((receive + combined).max(1), (transmit + combined).max(1))
            }
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => (1, 1),
            Err(error) => return Err(error),
        };
        let about = ethtool.ask(ETHTOOL_GDRVINFO, 0).ok();
        let text = |at: usize| {
            let text = CStr::from_bytes_until_nul(&about.as_ref()?.as_bytes()[at..at + 32]).ok()?;
            Some(text.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
        };
        let pci_address = text(100).filter(|address| pci_directory(address).exists());
        let numa_node = pci_address.as_ref().and_then(|address| {
            fs::read_to_string(pci_directory(address).join("numa_node")).ok()?.trim().parse().ok()
        });
        let hashed_fields = ethtool.ask(ETHTOOL_GRXFH, UDP_V4_FLOW).ok();
        Ok(Self {
            driver: text(4),
            pci_address,
            numa_node,
            receive_queues,
            transmit_queues,
            strips_vlan_tags: ethtool
                .ask(ETHTOOL_GFLAGS, 0)
                .is_ok_and(|flags| flags[1] & ETH_FLAG_RXVLAN != 0),
            rss_queues: ethtool.rss_queues().unwrap_or_default(),
            hashes_udp_ports: hashed_fields.map(|reply| {
                let fields: u64 = zerocopy::transmute!([reply[2], reply[3]]);
                fields & RXH_L4_B_0_1 != 0
            }),
            // `ethtool_rxnfc.rule_cnt`.
            steering_rules: ethtool.ask(ETHTOOL_GRXCLSRLCNT, 0).map_or(0, |reply| reply[46]),
        })
    }

    /// The names of the hardware RDMA devices on the same PCI function.
    pub fn rdma_devices(&self) -> Vec<String> {
        let directory = self.pci_address.as_ref().map(|address| pci_directory(address).join("infiniband"));
        let entries = directory.into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

/// PCI devices belong to no network namespace, so any `/sys` will do for them.
fn pci_directory(address: &str) -> PathBuf {
    format!("/sys/bus/pci/devices/{address}").into()
}

/// The speed of `interface` in the namespace of `socket`, which may be of any family.
pub(super) fn speed_mbps(socket: impl AsFd, interface: &str) -> Option<u32> {
    let settings = Ethtool { socket: socket.as_fd(), interface }.ask(ETHTOOL_GSET, 0).ok()?;
    let halves: [u16; 2 * REPLY_WORDS] = zerocopy::transmute!(settings);
    // `ethtool_cmd.speed_hi` and `speed`. Drivers say "unknown" in three ways.
    let speed = u32::from(halves[14]) << 16 | u32::from(halves[6]);
    (![0, u16::MAX.into(), u32::MAX].contains(&speed)).then_some(speed)
}

struct Ethtool<'a> {
    socket: BorrowedFd<'a>,
    interface: &'a str,
}

impl Ethtool<'_> {
    /// Runs one of this module's commands, with `argument` in the word behind it.
    fn ask(&self, command: u32, argument: u32) -> io::Result<[u32; REPLY_WORDS]> {
        let mut reply = [0; REPLY_WORDS];
        (reply[0], reply[1]) = (command, argument);
        // SAFETY: each command's structure is shorter than the reply. The RSS table is asked for its
        // size only.
        unsafe { self.exchange(&mut reply) }.map(|()| reply)
    }

    fn rss_queues(&self) -> io::Result<Vec<u32>> {
        let entries = self.ask(ETHTOOL_GRXFHINDIR, 0)?[1];
        let mut reply = vec![0; 2 + entries as usize];
        (reply[0], reply[1]) = (ETHTOOL_GRXFHINDIR, entries);
        // SAFETY: the kernel refuses a table that has grown beyond `entries`.
        unsafe { self.exchange(&mut reply) }?;
        let mut queues: Vec<_> = reply[2..].iter().take(reply[1] as usize).copied().collect();
        queues.sort_unstable();
        queues.dedup();
        Ok(queues)
    }

    /// # Safety
    ///
    /// `message` has room for the reply to the command that it starts with.
    unsafe fn exchange(&self, message: &mut [u32]) -> io::Result<()> {
        if self.interface.len() >= libc::IFNAMSIZ || self.interface.contains('\0') {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: message.as_mut_ptr().cast() },
        };
        request.ifr_name.as_mut_bytes()[..self.interface.len()].copy_from_slice(self.interface.as_bytes());
        // SAFETY: the name ends in a zero, and the caller answers for the room.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
            0.. => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
