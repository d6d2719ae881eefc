//! What a driver declares that it can do with XDP, from the `netdev` family of generic netlink.

use std::io;

use netlink_packet_core::{NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

use super::netlink::Attributes;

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

/// The netlink header and the generic one.
const HEADER_BYTES: usize = 16 + 4;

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
        let socket = Socket::new(NETLINK_GENERIC).ok()?;
        let (controller, get_family) = (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
        let family =
            ask(&socket, controller, get_family, libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0").ok()?;
        let family = u16::from_ne_bytes(Attributes(&family).get(libc::CTRL_ATTR_FAMILY_ID as u16).array()?);
        let device =
            ask(&socket, family, NETDEV_CMD_DEV_GET, NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes()).ok()?;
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

/// Sends a command with one attribute, and returns the attributes of the reply.
fn ask(socket: &Socket, family: u16, command: u8, attribute: u16, value: &[u8]) -> io::Result<Vec<u8>> {
    let mut request = vec![0; HEADER_BYTES - 4];
    request.extend([command, 1, 0, 0]);
    request.extend((4 + value.len() as u16).to_ne_bytes());
    request.extend(attribute.to_ne_bytes());
    request.extend(value);
    let bytes = request.len().next_multiple_of(4);
    request.resize(bytes, 0);
    let mut header = NetlinkBuffer::new(&mut request);
    header.set_length(bytes as u32);
    header.set_message_type(family);
    header.set_flags(NLM_F_REQUEST);
    socket.send(&request, 0)?;

    let (reply, _) = socket.recv_from_full()?;
    match NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?.message_type() {
        NLMSG_ERROR => Err(io::ErrorKind::Unsupported.into()),
        _ => Ok(reply.get(HEADER_BYTES..).unwrap_or_default().to_vec()),
    }
}
