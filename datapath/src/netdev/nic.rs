//! What the driver says about an interface, which needs no privilege, and the one setting that xroce changes.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use zerocopy::IntoBytes;

use super::drivers::Driver;
use super::ethtool::{self, Ethtool, Feature, RULE_COUNT, Reply};

// From linux/ethtool.h.
const UDP_V4_FLOW: u32 = 2;
const UDP_V6_FLOW: u32 = 6;
const FLOW_RSS: u32 = 1 << 29;
const RXH_L4_B_0_1: u64 = 1 << 6;

/// The features that strip the tags of 802.1Q and 802.1ad.
const STRIPPING_FEATURES: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];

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

/// Counts as `ethtool -l` shows them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Channels {
    pub receive: u32,
    pub transmit: u32,
    pub combined: u32,
}

/// An ntuple rule that steers all UDP to one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PortRule {
    pub is_ipv6: bool,
    pub port: u16,
    pub queues: Vec<u32>,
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
    /// The channels in use.
    pub channels: Channels,
    /// The most that it can have.
    pub most_channels: Channels,
    /// The buffers that each receive queue keeps, if the driver says.
    pub receive_ring: Option<u32>,
    /// How long an interrupt for a received frame may be held back, and whether that adapts to the load.
    pub moderation: Option<(u32, bool)>,
    /// The features that are on, by the names that `ethtool -K` takes too.
    pub features: Vec<String>,
    /// Whether it takes the VLAN tag off a frame before XDP sees it.
    pub vlan_stripping: Stripping,
    /// The queues that RSS spreads frames over, in order; none if there is no RSS.
    pub rss_queues: Vec<u32>,
    /// Whether RSS hashes the source port of UDP over IPv4, if the driver says.
    pub hashes_udp_ports: Option<bool>,
}

impl Nic {
    /// Asks about an interface of the calling thread's namespace.
    pub fn query(interface: &str) -> io::Result<Self> {
        let socket = any_socket()?;
        let ethtool = Ethtool { socket: socket.as_fd(), interface };
        let counts = match ethtool.ask(ethtool::GCHANNELS, 0) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => [0; _],
            counts => counts?,
        };
        let [most_channels, channels] = [1, 5].map(|at| Channels {
            receive: counts[at],
            transmit: counts[at + 1],
            combined: counts[at + 3],
        });
        let receive_queues = receive_queues(&socket, interface);
        let about = ethtool.ask(ethtool::GDRVINFO, 0).ok();
        let text =
            |at: usize| Some(ethtool::text(&about?.as_bytes()[at..at + 32])).filter(|text| !text.is_empty());
        let pci_address = text(100).filter(|address| pci_directory(address).exists());
        let numa_node = pci_address.as_ref().and_then(|address| {
            fs::read_to_string(pci_directory(address).join("numa_node")).ok()?.trim().parse().ok()
        });
        let features = ethtool.features().unwrap_or_default();
        let stripping: Vec<_> = features.iter().filter(|it| strips(it)).collect();
        Ok(Self {
            driver: text(4),
            pci_address,
            numa_node,
            receive_queues,
            transmit_queues: Some(channels.transmit + channels.combined)
                .filter(|&it| it != 0)
                .unwrap_or(receive_queues),
            channels,
            most_channels,
            receive_ring: ethtool
                .ask(ethtool::GRINGPARAM, 0)
                .ok()
                .map(|rings| rings[5])
                .filter(|&it| it != 0),
            moderation: ethtool.ask(ethtool::GCOALESCE, 0).ok().map(|reply| (reply[1], reply[10] != 0)),
            vlan_stripping: match stripping.first() {
                _ if Driver::named(text(4).as_deref()).hides_tags => Stripping::Always,
                None => Stripping::Off,
                Some(_) if stripping.iter().all(|it| it.is_changeable) => Stripping::On,
                Some(_) => Stripping::Always,
            },
            features: features.iter().map(|it| it.name.clone()).collect(),
            rss_queues: ethtool.rss_queues(0).unwrap_or_default(),
            hashes_udp_ports: ethtool.ask(ethtool::GRXFH, UDP_V4_FLOW).ok().map(|reply| {
                let fields: u64 = zerocopy::transmute!([reply[2], reply[3]]);
                fields & RXH_L4_B_0_1 != 0
            }),
        })
    }

    /// What is known of its driver.
    pub fn facts(&self) -> &'static Driver {
        Driver::named(self.driver.as_deref())
    }

    /// An interface's rules that go by nothing but a UDP destination port.
    pub fn port_rules(interface: &str) -> io::Result<Vec<PortRule>> {
        let socket = any_socket()?;
        let ethtool = Ethtool { socket: socket.as_fd(), interface };
        let context = |context| ethtool.rss_queues(context).unwrap_or_default();
        Ok(ethtool.rules()?.iter().filter_map(|rule| PortRule::read(rule, context)).collect())
    }

    /// Has the NIC leave VLAN tags in their frames, as far as it will. This needs CAP_NET_ADMIN, and lasts.
    pub fn stop_stripping(interface: &str) -> io::Result<()> {
        let socket = any_socket()?;
        let ethtool = Ethtool { socket: socket.as_fd(), interface };
        let mut features = ethtool.features()?;
        features.retain(|it| strips(it) && it.is_changeable);
        if features.is_empty() { Ok(()) } else { ethtool.turn_off(&features) }
    }

    /// The names of the hardware RDMA devices on the same PCI function that run RoCE. With that turned off, mlx5
    /// still has a device, but no GID.
    pub fn rdma_devices(&self) -> Vec<String> {
        let has_gid = |port: PathBuf| {
            let gid = fs::read_to_string(port.join("gids/0")).unwrap_or_default();
            gid.contains(|digit: char| digit.is_ascii_hexdigit() && digit != '0')
        };
        let devices =
            self.pci_entries("infiniband").filter(|device| entries(&device.join("ports")).any(has_gid));
        devices.filter_map(|device| Some(device.file_name()?.to_string_lossy().into_owned())).collect()
    }

    /// The numbers of its interrupts, in order.
    pub fn interrupts(&self) -> Vec<u32> {
        let numbers =
            self.pci_entries("msi_irqs").filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        let mut numbers: Vec<_> = numbers.collect();
        numbers.sort_unstable();
        numbers
    }

    fn pci_entries(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.pci_address.iter().flat_map(move |address| entries(&pci_directory(address).join(name)))
    }
}

impl PortRule {
    /// From an `ethtool_rxnfc`, given the queues of each RSS context.
    fn read(rule: &Reply, context: impl Fn(u32) -> Vec<u32>) -> Option<Self> {
        let (kind, values, masks) = (rule[4], rule[5..18].as_bytes(), rule[23..41].as_bytes());
        let (is_ipv6, port_at) = match kind & 0xff {
            UDP_V4_FLOW => (false, 10),
            UDP_V6_FLOW => (true, 34),
            _ => return None,
        };
        let is_port = |at| (port_at..port_at + 2).contains(&at);
        // Any other action drops the frame, or gives it to a virtual function.
        let cookie: u64 = zerocopy::transmute!([rule[42], rule[43]]);
        let first = u32::try_from(cookie).ok()?;
        let offsets = if kind & FLOW_RSS == 0 { vec![0] } else { context(rule[RULE_COUNT]) };
        masks.iter().enumerate().all(|(at, &mask)| mask == if is_port(at) { 0xff } else { 0 }).then(|| Self {
            is_ipv6,
            port: u16::from_be_bytes([values[port_at], values[port_at + 1]]),
            queues: offsets.iter().map(|offset| first.saturating_add(*offset)).collect(),
        })
    }
}

fn strips(feature: &Feature) -> bool {
    STRIPPING_FEATURES.contains(&feature.name.as_str())
}

fn any_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// PCI devices belong to no network namespace, so any `/sys` will do for them.
fn pci_directory(address: &str) -> PathBuf {
    format!("/sys/bus/pci/devices/{address}").into()
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The speed of `interface` in the namespace of `socket`, which may be of any family.
pub fn speed_mbps(socket: impl AsFd, interface: &str) -> Option<u32> {
    let settings = Ethtool { socket: socket.as_fd(), interface }.ask(ethtool::GSET, 0).ok()?;
    let halves: [u16; 128] = zerocopy::transmute!(settings);
    // `ethtool_cmd.speed_hi` and `speed`. Drivers say "unknown" in three ways.
    let speed = u32::from(halves[14]) << 16 | u32::from(halves[6]);
    (![0, u16::MAX.into(), u32::MAX].contains(&speed)).then_some(speed)
}

/// Its receive queues in use, likewise. Some drivers, such as ixgbevf, have several and show no channels.
pub fn receive_queues(socket: impl AsFd, interface: &str) -> u32 {
    let ethtool = Ethtool { socket: socket.as_fd(), interface };
    let rings = ethtool.ask(ethtool::GRXRINGS, 0).map(|reply| reply[2]);
    rings
        .or_else(|_| ethtool.ask(ethtool::GCHANNELS, 0).map(|counts| counts[5] + counts[8]))
        .unwrap_or(1)
        .max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At the offsets that a C compiler gives for linux/ethtool.h.
    fn rule(kind: u32, port_at: usize, change: impl FnOnce(&mut [u8])) -> Option<PortRule> {
        let mut rule: Reply = [0; _];
        let bytes = rule.as_mut_bytes();
        bytes[16..20].copy_from_slice(&kind.to_ne_bytes());
        bytes[port_at..][..2].copy_from_slice(&4791_u16.to_be_bytes());
        bytes[port_at + 72..][..2].fill(0xff);
        bytes[168..176].copy_from_slice(&2_u64.to_ne_bytes());
        bytes[184..188].copy_from_slice(&7_u32.to_ne_bytes());
        change(bytes);
        PortRule::read(&rule, |context| vec![context, context + 1])
    }

    #[test]
    fn only_a_rule_for_all_of_a_port_counts() {
        let found = |is_ipv6, queues: &[u32]| Some(PortRule { is_ipv6, port: 4791, queues: queues.into() });
        assert_eq!(rule(UDP_V4_FLOW, 30, |_| ()), found(false, &[2]));
        assert_eq!(rule(UDP_V6_FLOW | FLOW_RSS, 54, |_| ()), found(true, &[9, 10]));
        let (tcp, one_source, dropping) = (1, 92, 168..176);
        assert_eq!(rule(tcp, 30, |_| ()), None);
        assert_eq!(rule(UDP_V4_FLOW, 30, |bytes| bytes[one_source] = 0xff), None);
        assert_eq!(rule(UDP_V4_FLOW, 30, |bytes| bytes[dropping].fill(0xff)), None);
    }
}
