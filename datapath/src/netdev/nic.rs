//! What the driver says about an interface, which needs no privilege, and the one setting that xroce changes.
//!
//! It is asked by ioctl: `/sys/class/net` shows the network namespace of whoever mounted it, which
//! need not be the calling thread's.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use zerocopy::IntoBytes;

// From linux/ethtool.h.
const ETHTOOL_GSET: u32 = 0x01;
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GRXFH: u32 = 0x29;
const ETHTOOL_GRXCLSRLCNT: u32 = 0x2e;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GRXFHINDIR: u32 = 0x38;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_SFEATURES: u32 = 0x3b;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETH_SS_FEATURES: u32 = 4;
const ETH_GSTRING_LEN: usize = 32;
const UDP_V4_FLOW: u32 = 2;
const RXH_L4_B_0_1: u64 = 1 << 6;

/// Room for any reply of a fixed size, in 32-bit words. The command goes in the first.
const REPLY_WORDS: usize = 64;

/// The features that strip the tags of 802.1Q and 802.1ad. Only their names are stable.
const STRIPPING_FEATURES: [&CStr; 2] = [c"rx-vlan-hw-parse", c"rx-vlan-stag-hw-parse"];

/// Whether a NIC strips VLAN tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stripping {
    /// It leaves them in the frame.
    #[default]
    Off,
    /// It does, until [told not to](Nic::stop_stripping).
    On,
    /// It does, or may, whatever it is told.
    Always,
}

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
    /// Whether it takes the VLAN tag off a frame before XDP sees it.
    pub vlan_stripping: Stripping,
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
        let socket = any_socket()?;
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
            vlan_stripping: match (text(4).as_deref(), ethtool.stripping_features().unwrap_or_default()) {
                // These hand on the kernel's own buffers, whose tags lie beside the frame whatever is set.
                (Some("veth" | "macvlan" | "ipvlan"), _) => Stripping::Always,
                (_, features) if features.is_empty() => Stripping::Off,
                (_, features) if features.iter().all(|it| it.is_changeable) => Stripping::On,
                _ => Stripping::Always,
            },
            rss_queues: ethtool.rss_queues().unwrap_or_default(),
            hashes_udp_ports: hashed_fields.map(|reply| {
                let fields: u64 = zerocopy::transmute!([reply[2], reply[3]]);
                fields & RXH_L4_B_0_1 != 0
            }),
            // `ethtool_rxnfc.rule_cnt`.
            steering_rules: ethtool.ask(ETHTOOL_GRXCLSRLCNT, 0).map_or(0, |reply| reply[46]),
        })
    }

    /// Has the NIC leave VLAN tags in their frames, as far as it will. This needs CAP_NET_ADMIN, and lasts.
    pub fn stop_stripping(interface: &str) -> io::Result<()> {
        let socket = any_socket()?;
        let ethtool = Ethtool { socket: socket.as_fd(), interface };
        let changeable: Vec<_> =
            ethtool.stripping_features()?.into_iter().filter(|it| it.is_changeable).collect();
        if changeable.is_empty() {
            return Ok(());
        }
        // For each 32 features, a word of those to change and a word of their new values.
        let mut request = ethtool.ask(ETHTOOL_GFEATURES, 0)?;
        request[0] = ETHTOOL_SFEATURES;
        changeable.iter().for_each(|it| request[2 + 2 * (it.index / 32)] |= 1 << (it.index % 32));
        // SAFETY: the kernel only reads, and no more words than it has just said that it has.
        unsafe { ethtool.exchange(&mut request) }
    }

    /// The names of the hardware RDMA devices on the same PCI function.
    pub fn rdma_devices(&self) -> Vec<String> {
        let directory = self.pci_address.as_ref().map(|address| pci_directory(address).join("infiniband"));
        let entries = directory.into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

fn any_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// PCI devices belong to no network namespace, so any `/sys` will do for them.
fn pci_directory(address: &str) -> PathBuf {
    format!("/sys/bus/pci/devices/{address}").into()
}

/// The speed of `interface` in the namespace of `socket`, which may be of any family.
pub fn speed_mbps(socket: impl AsFd, interface: &str) -> Option<u32> {
    let settings = Ethtool { socket: socket.as_fd(), interface }.ask(ETHTOOL_GSET, 0).ok()?;
    let halves: [u16; 2 * REPLY_WORDS] = zerocopy::transmute!(settings);
    // `ethtool_cmd.speed_hi` and `speed`. Drivers say "unknown" in three ways.
    let speed = u32::from(halves[14]) << 16 | u32::from(halves[6]);
    (![0, u16::MAX.into(), u32::MAX].contains(&speed)).then_some(speed)
}

struct Feature {
    index: usize,
    is_changeable: bool,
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
        // SAFETY: each command's structure is shorter than the reply. The RSS table and the features are
        // asked for their size only.
        unsafe { self.exchange(&mut reply) }.map(|()| reply)
    }

    /// Those of the [`STRIPPING_FEATURES`] that are on.
    fn stripping_features(&self) -> io::Result<Vec<Feature>> {
        let [low, high]: [u32; 2] = zerocopy::transmute!(1_u64 << ETH_SS_FEATURES);
        let mut sets = [ETHTOOL_GSSET_INFO, 0, low, high, 0];
        // SAFETY: there is a word for the length of the one set that is asked about.
        unsafe { self.exchange(&mut sets) }?;
        let count = sets[4] as usize;
        let mut names = vec![0; 3 + count * ETH_GSTRING_LEN / 4];
        let mut states = vec![0; 2 + 4 * count.div_ceil(32)];
        names[..2].copy_from_slice(&[ETHTOOL_GSTRINGS, ETH_SS_FEATURES]);
        states[..2].copy_from_slice(&[ETHTOOL_GFEATURES, count.div_ceil(32) as u32]);
        // SAFETY: both have room for every feature, whose number is fixed when the kernel is built.
        unsafe { self.exchange(&mut names).and_then(|()| self.exchange(&mut states)) }?;

        // For each 32 features, words of those that are changeable, requested, active and never changed.
        let has = |word: usize, index: usize| states[2 + 4 * (index / 32) + word] & 1 << (index % 32) != 0;
        let names = names[3..].as_bytes().chunks(ETH_GSTRING_LEN).map(CStr::from_bytes_until_nul);
        let stripping = names
            .enumerate()
            .filter(|(_, name)| name.as_ref().is_ok_and(|it| STRIPPING_FEATURES.contains(it)));
        let active = stripping.map(|(index, _)| index).filter(|&index| has(2, index));
        Ok(active.map(|index| Feature { index, is_changeable: has(0, index) }).collect())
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
