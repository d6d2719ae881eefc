//! Blocking requests to the kernel over netlink, and its notifications.
//!
//! Replies are searched for the few attributes that matter, since decoding them whole
//! fails whenever a newer kernel grows an unrelated one.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};

use crate::descriptors::Kept;

/// It holds a link that has the most alternative names, which take 64 KiB.
const BUFFER_BYTES: usize = 128 * 1024;
const GENERIC_HEADER_BYTES: usize = 4;

/// How often a dump is started again because its table changed under it.
const DUMP_ATTEMPTS: usize = 16;

/// A netlink socket, in the namespace of the thread that opened it.
pub struct Netlink {
    socket: Kept<Socket>,
    sequence: u32,
    buffer: Vec<u8>,
}

pub(super) struct Family {
    pub id: u16,
    first_group: Option<u32>,
}

impl Netlink {
    /// A socket for the routing tables, which is told of changes in `groups`.
    pub fn routing(groups: &[u32]) -> io::Result<Self> {
        let netlink = Self::open(NETLINK_ROUTE)?;
        if !netlink.is_sandboxed() {
            groups.iter().try_for_each(|&group| netlink.socket.add_membership(group))?;
        }
        Ok(netlink)
    }

    /// Whether the kernel is a sandbox's, such as gVisor. That announces nothing, and shows no routes or neighbours.
    pub fn is_sandboxed(&self) -> bool {
        let left = self.socket.drop_membership(libc::RTNLGRP_NOTIFY);
        left.is_err_and(|error| error.raw_os_error() == Some(libc::ENOPROTOOPT))
    }

    pub(super) fn generic() -> io::Result<Self> {
        Self::open(NETLINK_GENERIC)
    }

    /// A socket that is told of every change that `ethtool` makes.
    pub fn ethtool_monitor() -> io::Result<Self> {
        let mut netlink = Self::generic()?;
        let group = netlink.family("ethtool")?.first_group.ok_or(io::ErrorKind::Unsupported)?;
        netlink.socket.add_membership(group).map(|()| netlink)
    }

    pub(super) fn family(&mut self, name: &str) -> io::Result<Family> {
        let (controller, command) = (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
        let reply = self.ask(
            controller,
            command,
            libc::CTRL_ATTR_FAMILY_NAME as u16,
            format!("{name}\0").as_bytes(),
        )?;
        let reply = Attributes(&reply);
        let id = reply.get(libc::CTRL_ATTR_FAMILY_ID as u16).array().ok_or(io::ErrorKind::InvalidData)?;
        let group =
            reply.get(libc::CTRL_ATTR_MCAST_GROUPS as u16).get(1).get(libc::CTRL_ATTR_MCAST_GRP_ID as u16);
        Ok(Family { id: u16::from_ne_bytes(id), first_group: group.u32() })
    }

    /// Sends a generic family a command with one attribute, and returns the attributes of the reply.
    pub(super) fn ask(
        &mut self,
        family: u16,
        command: u8,
        attribute: u16,
        value: &[u8],
    ) -> io::Result<Vec<u8>> {
        let length = (4 + value.len() as u16).to_ne_bytes();
        let mut request = [&[command, 1, 0, 0][..], &length, &attribute.to_ne_bytes(), value].concat();
        request.resize(request.len().next_multiple_of(4), 0);
        self.get(Raw(family, request), |reply| reply.get(GENERIC_HEADER_BYTES..).map(<[u8]>::to_vec))
    }

    fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self { socket: Kept::new(socket), sequence: 0, buffer: Vec::with_capacity(BUFFER_BYTES) })
    }

    /// Asks for a change, and waits for the verdict.
    pub fn change(&mut self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | flags, |_| ()).map(drop)
    }

    /// Asks for one object.
    pub fn get<T>(
        &mut self,
        request: impl NetlinkSerializable,
        parse: fn(&[u8]) -> Option<T>,
    ) -> io::Result<T> {
        let mut found = None;
        self.exchange(request, NLM_F_ACK, |payload| found = parse(payload))?;
        found.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Reads a whole table, leaving out the rows that `parse` has no use for.
    pub fn dump<T>(
        &mut self,
        request: impl NetlinkSerializable + Clone,
        parse: fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut rows = Vec::new();
            let flags = self.exchange(request.clone(), NLM_F_DUMP, |payload| rows.extend(parse(payload)))?;
            if flags & NLM_F_DUMP_INTR == 0 {
                return Ok(rows);
            }
        }
        Err(io::Error::other("the table keeps changing; try again"))
    }

    /// Passes the type and payload of each notification in the next datagram to `each`. Fails with
    /// `WouldBlock` when there is none, and with `ENOBUFS` when some were lost.
    pub fn notifications(&mut self, mut each: impl FnMut(u16, &[u8])) -> io::Result<()> {
        self.receive(libc::MSG_DONTWAIT)?;
        messages(&self.buffer).for_each(|message| each(message.message_type(), message.payload()));
        Ok(())
    }

    /// Passes each reply to `each`, and returns the union of their flags.
    fn exchange(
        &mut self,
        request: impl NetlinkSerializable,
        flags: u16,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<u16> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
        request.header.flags = NLM_F_REQUEST | flags;
        request.header.sequence_number = self.sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut seen_flags = 0;
        loop {
            self.receive(0)?;
            for reply in messages(&self.buffer).filter(|reply| reply.sequence_number() == self.sequence) {
                seen_flags |= reply.flags();
                if !matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    each(reply.payload());
                    continue;
                }
                return match reply.payload().first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                    0.. => Ok(seen_flags),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
        }
    }

    fn receive(&mut self, flags: i32) -> io::Result<()> {
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, flags | libc::MSG_TRUNC) {
                Ok(bytes) if bytes > self.buffer.len() => return Err(rustix::io::Errno::MSGSIZE.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(drop),
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A request that is spelled out: its type, and all that follows the netlink header.
pub(super) struct Raw(pub u16, pub Vec<u8>);

impl NetlinkSerializable for Raw {
    fn message_type(&self) -> u16 {
        self.0
    }

    fn buffer_len(&self) -> usize {
        self.1.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.1);
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A list of attributes, or the value of one. Looking into one that is absent finds nothing.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

#[allow(missing_docs, reason = "each gives the attributes of a kind, or a value of the type that it names")]
impl<'a> Attributes<'a> {
    pub fn all(self, kind: u16) -> impl Iterator<Item = Attributes<'a>> {
        NlasIterator::new(self.0).map_while(Result::ok).filter(move |nla| nla.kind() == kind).map(|nla| {
            let value_bytes = nla.value().len();
            Self(&nla.into_inner()[netlink_packet_core::NLA_HEADER_SIZE..][..value_bytes])
        })
    }

    pub fn get(self, kind: u16) -> Self {
        self.all(kind).next().unwrap_or_default()
    }

    pub fn array<const N: usize>(self) -> Option<[u8; N]> {
        self.0.try_into().ok()
    }

    pub fn u32(self) -> Option<u32> {
        self.array().map(u32::from_ne_bytes)
    }

    pub fn ip(self) -> Option<IpAddr> {
        self.array::<4>().map(IpAddr::from).or(self.array::<16>().map(IpAddr::from))
    }

    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0.strip_suffix(&[0]).unwrap_or(self.0)).into_owned()
    }
}
