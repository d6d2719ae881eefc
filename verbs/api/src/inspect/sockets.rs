//! What the kernel tells anyone of the Unix sockets in the calling thread's network namespace.

use std::collections::BTreeSet;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};
use xroce_datapath::netdev::netlink::Attributes;
use zerocopy::{Immutable, IntoBytes};

use super::name::Name;
use crate::{Error, ErrorKind, Result};

/// This table, unlike `/proc/net`, is of the calling thread's namespace.
const TABLE: &str = "/proc/thread-self/net/unix";
/// The table's flags for a socket that listens.
const ACCEPTS: &str = "00010000";

// From `sock_diag(7)`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const UDIAG_SHOW_NAME: u32 = 0x01;
const UDIAG_SHOW_UID: u32 = 0x40;
const UNIX_DIAG_NAME: u16 = 0;
const UNIX_DIAG_UID: u16 = 7;
const TCP_LISTEN: u8 = 10;

/// A netlink header and a `unix_diag_req`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    bytes: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family_and_protocol: [u8; 4],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

/// A row of the table. A socket's name may hold a line break, so anyone can make one up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Listener {
    pub name: Name,
    inode: u32,
}

impl Listener {
    /// Those that have a device's name. `procfs` would fail on the whole table for one name that is not UTF-8.
    pub fn all() -> Result<BTreeSet<Self>> {
        let table = std::fs::read(TABLE).map_err(|error| {
            Error::new(ErrorKind::System, format!("cannot read {TABLE}: {error}; mount /proc"))
        })?;
        Ok(String::from_utf8_lossy(&table).lines().filter_map(Self::parse).collect())
    }

    fn parse(row: &str) -> Option<Self> {
        let (columns, name) = row.split_once(" @")?;
        let [_, _, _, ACCEPTS, _, _, inode] = columns.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self { name: Name::parse(name)?, inode: inode.parse().ok()? })
    }

    /// The user who made the socket. `None` if the row is not a real one, or the kernel lacks `unix_diag`.
    pub fn user(&self) -> Option<u32> {
        let query = Query {
            bytes: size_of::<Query>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            family_and_protocol: [libc::AF_UNIX as u8, 0, 0, 0],
            inode: self.inode,
            show: UDIAG_SHOW_NAME | UDIAG_SHOW_UID,
            cookie: [u32::MAX; 2],
            ..Query::default()
        };
        let (protocol, mut reply) = (Some(netlink::SOCK_DIAG), [0; 512]);
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
        send(&socket, query.as_bytes(), SendFlags::empty()).ok()?;
        let (bytes, _) = recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;

        // A netlink header and a `unix_diag_msg` of 16 bytes each. An error has another type, and no attributes.
        let (head, attributes) = reply[..bytes].split_at_checked(32)?;
        let (attributes, name) = (Attributes(attributes), format!("\0{}", self.name));
        let is_it = head[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
            && head[17..19] == [libc::SOCK_STREAM as u8, TCP_LISTEN]
            && attributes.get(UNIX_DIAG_NAME).0 == name.as_bytes();
        attributes.get(UNIX_DIAG_UID).u32().filter(|_| is_it)
    }
}
