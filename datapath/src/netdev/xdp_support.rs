//! What a driver declares that it can do with XDP, and which program it runs.

use std::io;

use super::netlink::{Attributes, Netlink, Raw};

// From linux/netdev.h.
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_A_DEV_XDP_ZC_MAX_SEGS: u16 = 4;
const NETDEV_A_DEV_XDP_RX_METADATA_FEATURES: u16 = 5;
const NETDEV_XDP_RX_METADATA_VLAN_TAG: u64 = 1 << 2;
const NETDEV_XDP_ACT_REDIRECT: u64 = 1 << 1;
const NETDEV_XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
const NETDEV_XDP_ACT_RX_SG: u64 = 1 << 5;

// From linux/if_link.h: the ids of the programs in the driver, in the stack and in the NIC.
const IFLA_XDP_PROG_IDS: [(u16, &str); 3] = [(5, "xdp"), (6, "xdpgeneric"), (7, "xdpoffload")];

const IFINFOMSG_BYTES: usize = 16;

/// A driver's own account of its XDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpSupport {
    /// It runs a program itself, and can redirect to a socket.
    pub native: bool,
    /// It does so for frames that span several buffers.
    pub multi_buffer: bool,
    /// It has AF_XDP zero-copy.
    pub zero_copy: bool,
    /// It has that for frames that span several buffers.
    pub zero_copy_multi_buffer: bool,
    /// It tells a program the VLAN tag that the NIC stripped.
    pub gives_vlan_tags: bool,
}

impl XdpSupport {
    /// Asks about an interface of the calling thread's namespace. Kernels before 6.3 do not say.
    pub fn query(ifindex: u32) -> Option<Self> {
        let socket = &mut Netlink::generic().ok()?;
        let family = socket.family("netdev").ok()?.id;
        let device =
            socket.ask(family, NETDEV_CMD_DEV_GET, NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes()).ok()?;
        let device = Attributes(&device);
        let features = u64::from_ne_bytes(device.get(NETDEV_A_DEV_XDP_FEATURES).array()?);
        let metadata =
            device.get(NETDEV_A_DEV_XDP_RX_METADATA_FEATURES).array().map_or(0, u64::from_ne_bytes);
        Some(Self {
            native: features & NETDEV_XDP_ACT_REDIRECT != 0,
            multi_buffer: features & NETDEV_XDP_ACT_RX_SG != 0,
            zero_copy: features & NETDEV_XDP_ACT_XSK_ZEROCOPY != 0,
            zero_copy_multi_buffer: device.get(NETDEV_A_DEV_XDP_ZC_MAX_SEGS).u32() > Some(1),
            gives_vlan_tags: metadata & NETDEV_XDP_RX_METADATA_VLAN_TAG != 0,
        })
    }
}

/// An XDP program on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachedProgram {
    /// As `bpftool` has it.
    pub id: u32,
    /// The word by which `ip link set` takes it off.
    pub mode: &'static str,
}

/// The program on an interface of the calling thread's namespace, in any mode. It needs no privilege.
pub fn attached_program(ifindex: u32) -> io::Result<Option<AttachedProgram>> {
    let mut request = vec![0; IFINFOMSG_BYTES];
    request[4..8].copy_from_slice(&ifindex.to_ne_bytes());
    Netlink::routing(&[])?.get(Raw(libc::RTM_GETLINK, request), |link| {
        let xdp = Attributes(link.get(IFINFOMSG_BYTES..)?).get(libc::IFLA_XDP);
        Some(
            IFLA_XDP_PROG_IDS
                .iter()
                .find_map(|&(kind, mode)| Some(AttachedProgram { id: xdp.get(kind).u32()?, mode })),
        )
    })
}
