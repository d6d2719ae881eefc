//! A UDP socket for both families, and the system calls that move several trains at once.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use zerocopy::byteorder::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::descriptors::{option, set_option};
use crate::fork::{self, NotInherited};
use crate::wire::{Addressing, Framing, Gid};

/// The most trains in one system call.
pub(super) const CALL_TRAINS: usize = 16;
/// Holds whatever one datagram or train can.
pub(super) const BUFFER_BYTES: usize = 1 << 16;

/// The IPv4 time to live that a socket must have, to send.
pub(super) const USUAL_HOPS: c_int = 64;

/// A train or a lone datagram that is to be sent.
pub(super) struct Departure<'a> {
    pub flow: &'a Addressing,
    pub ifindex: u32,
    pub is_labelled: bool,
    pub bytes: &'a [u8],
    /// The size of each datagram but the last.
    pub segment_bytes: usize,
}

/// What the kernel tells of one that has come.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Arrival {
    pub source: Gid,
    pub source_port: u16,
    pub destination: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub bytes: usize,
    /// The size of each datagram but the last, or zero if there is only one.
    pub segment_bytes: usize,
}

/// What waits in a socket, and what found no room.
pub(super) struct Backlog {
    pub occupancy: f32,
    pub overflows: u32,
}

/// `sockaddr_in6`, or `sockaddr_in` with its address where the flow would be.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketAddress {
    family: u16,
    port: U16,
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

/// `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlHeader {
    bytes: usize,
    level: c_int,
    kind: c_int,
}

/// Ancillary data: headers, each followed by its value and padded to a word.
type Control = [usize; 32];

pub(super) struct Socket {
    descriptor: NotInherited<OwnedFd>,
    /// False only on a kernel without IPv6.
    has_ipv6: bool,
}

impl Socket {
    pub fn new() -> io::Result<Self> {
        let (_forks, flags) = (fork::postpone(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let open = |family| rustix::net::socket_with(family, SocketType::DGRAM, flags, None);
        let (descriptor, has_ipv6) = match open(AddressFamily::INET6) {
            Err(Errno::AFNOSUPPORT) => (open(AddressFamily::INET)?, false),
            opened => (opened?, true),
        };
        let socket = Self { descriptor: NotInherited::new(descriptor), has_ipv6 };
        socket.set(SOL_IPV6, libc::IPV6_V6ONLY, 0).map(|()| socket)
    }

    pub fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        if level == SOL_IPV6 && !self.has_ipv6 { Ok(()) } else { set_option(self, level, name, value) }
    }

    /// Any user of this host can send to its addresses, over IPv6 from any source. Such a datagram then arrives
    /// with nothing in it, to be counted.
    pub fn empty_looped_datagrams(&self) -> io::Result<()> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
        let step = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |fact: c_int| step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + fact) as u32, 0, 0);
        let mut steps = [
            load(libc::SKF_AD_HATYPE),
            step(BPF_JMP | BPF_JEQ, libc::ARPHRD_LOOPBACK.into(), 2, 0),
            load(libc::SKF_AD_PKTTYPE),
            step(BPF_JMP | BPF_JEQ, libc::PACKET_LOOPBACK.into(), 0, 1),
            step(BPF_RET, 1, 0, 0),
            step(BPF_RET, u32::MAX, 0, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        set_option(self, SOL_SOCKET, libc::SO_ATTACH_FILTER, program)
    }

    /// Takes a port on every address.
    pub fn bind(&self, port: u16) -> io::Result<()> {
        let any = if self.has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Ok(rustix::net::bind(self, &SocketAddr::new(any, port))?)
    }

    pub fn backlog(&self) -> Backlog {
        let [used, size, .., overflows] =
            option::<[u32; 9]>(self, SOL_SOCKET, libc::SO_MEMINFO).unwrap_or_default();
        Backlog { occupancy: used as f32 / size.max(1) as f32, overflows }
    }

    /// Sends up to [`CALL_TRAINS`], and returns how many. It fails only if the first does.
    pub fn send<'a>(&self, departures: impl Iterator<Item = Departure<'a>>) -> Result<usize, Errno> {
        let mut parts = ArrayVec::<(SocketAddress, libc::iovec, Control), CALL_TRAINS>::new();
        let mut messages = ArrayVec::<_, CALL_TRAINS>::new();
        for departure in departures.take(CALL_TRAINS) {
            let bytes = departure.bytes;
            crate::valgrind::define(bytes);
            let piece = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
            parts.push((SocketAddress::of(departure.flow), piece, Control::new_zeroed()));
            let (_, _, control) = parts.last_mut().expect("one was just added");
            messages.push(message(departure.write_control(control.as_mut_bytes())));
        }
        for (message, (name, piece, control)) in messages.iter_mut().zip(&mut parts) {
            point(message, name, piece, control);
        }
        // SAFETY: every pointer is into `parts` or a departure's bytes, which the kernel only reads.
        unsafe { self.call(libc::SYS_sendmmsg, &mut messages) }
    }

    /// Fills buffers with what has come, up to [`CALL_TRAINS`] of them, and describes each to `arrived`.
    #[inline]
    pub fn receive(&self, buffers: &mut [[u8; BUFFER_BYTES]], mut arrived: impl FnMut(Arrival)) {
        let mut parts = ArrayVec::<(SocketAddress, libc::iovec, Control), CALL_TRAINS>::new();
        parts.extend(buffers.iter_mut().map(|buffer| {
            let piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: BUFFER_BYTES };
            (SocketAddress::new_zeroed(), piece, Control::new_zeroed())
        }));
        let mut messages = ArrayVec::<_, CALL_TRAINS>::new();
        messages.extend(parts.iter_mut().map(|(name, piece, control)| {
            let mut message = message(size_of::<Control>());
            point(&mut message, name, piece, control);
            message
        }));
        // SAFETY: every pointer is into `parts` or a buffer, with its size, and any bytes are valid there.
        let count = unsafe { self.call(libc::SYS_recvmmsg, &mut messages) }.unwrap_or(0);
        for (message, (name, _, control)) in messages.iter().zip(&parts).take(count) {
            let control = &control.as_bytes()[..message.msg_hdr.msg_controllen];
            arrived(Arrival::read(name, control, message.msg_len as usize));
        }
    }

    /// Not libc's function, which would act on a `pthread_cancel` in the middle of a post or a poll.
    ///
    /// # Safety
    /// The messages point to memory that the call may use.
    #[inline]
    unsafe fn call(&self, number: libc::c_long, messages: &mut [libc::mmsghdr]) -> Result<usize, Errno> {
        let (socket, count) = (self.descriptor.as_raw_fd(), messages.len());
        // SAFETY: as above. Neither flags nor a timeout are given.
        let done = unsafe { libc::syscall(number, socket, messages.as_mut_ptr(), count, 0usize, 0usize) };
        done.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[inline]
fn message(control_bytes: usize) -> libc::mmsghdr {
    // SAFETY: it is all numbers and pointers, for which zeros are valid.
    let mut message: libc::mmsghdr = unsafe { MaybeUninit::zeroed().assume_init() };
    message.msg_hdr.msg_controllen = control_bytes;
    message
}

#[inline]
fn point(
    message: &mut libc::mmsghdr,
    name: &mut SocketAddress,
    piece: &mut libc::iovec,
    control: &mut Control,
) {
    let header = &mut message.msg_hdr;
    (header.msg_name, header.msg_namelen) =
        (std::ptr::from_mut(name).cast(), size_of::<SocketAddress>() as _);
    (header.msg_iov, header.msg_iovlen, header.msg_control) = (piece, 1, control.as_mut_ptr().cast());
}

fn ipv4_of(gid: Gid) -> [u8; 4] {
    let [.., a, b, c, d] = gid.octets();
    [a, b, c, d]
}

fn gid_of(ipv4: [u8; 4]) -> Gid {
    std::net::IpAddr::from(ipv4).into()
}

impl SocketAddress {
    fn of(flow: &Addressing) -> Self {
        let name = Self { port: flow.destination_port.into(), ..Self::new_zeroed() };
        match flow.framing {
            Framing::Ipv4 => Self { family: libc::AF_INET as _, ipv4: ipv4_of(flow.destination), ..name },
            _ => Self { family: libc::AF_INET6 as _, ipv6: flow.destination.octets(), ..name },
        }
    }
}

impl Departure<'_> {
    /// Writes its control messages, and returns how many bytes they take.
    fn write_control(&self, control: &mut [u8]) -> usize {
        let mut end = 0;
        let mut add = |level, kind, parts: &[&[u8]]| {
            let bytes = size_of::<ControlHeader>() + parts.iter().map(|part| part.len()).sum::<usize>();
            for part in [ControlHeader { bytes, level, kind }.as_bytes()].iter().chain(parts) {
                control[end..][..part.len()].copy_from_slice(part);
                end += part.len();
            }
            end = end.next_multiple_of(size_of::<usize>());
        };
        let (flow, ifindex) = (self.flow, self.ifindex.as_bytes());
        let [class, hops] = [flow.traffic_class, flow.hop_limit].map(c_int::from);
        if flow.framing == Framing::Ipv4 {
            add(SOL_IP, libc::IP_PKTINFO, &[ifindex, &ipv4_of(flow.source), &[0; 4]]);
            // With no more than that message, the kernel allocates nothing for them.
            if (class, hops) != (0, USUAL_HOPS) {
                add(SOL_IP, libc::IP_TOS, &[class.as_bytes()]);
                add(SOL_IP, libc::IP_TTL, &[hops.as_bytes()]);
            }
        } else {
            add(SOL_IPV6, libc::IPV6_PKTINFO, &[&flow.source.octets(), ifindex]);
            add(SOL_IPV6, libc::IPV6_TCLASS, &[class.as_bytes()]);
            add(SOL_IPV6, libc::IPV6_HOPLIMIT, &[hops.as_bytes()]);
            if self.is_labelled && flow.flow_label != 0 {
                add(SOL_IPV6, libc::IPV6_FLOWINFO, &[&flow.flow_label.to_be_bytes()]);
            }
        }
        if self.bytes.len() > self.segment_bytes {
            add(SOL_UDP, libc::UDP_SEGMENT, &[(self.segment_bytes as u16).as_bytes()]);
        }
        end
    }
}

impl Arrival {
    fn read(name: &SocketAddress, mut control: &[u8], bytes: usize) -> Self {
        let source = if name.family == libc::AF_INET as _ { gid_of(name.ipv4) } else { Gid::new(name.ipv6) };
        let mut arrival = Self { source, source_port: name.port.get(), bytes, ..Self::default() };
        while let Ok((ControlHeader { bytes, level, kind }, value)) = ControlHeader::read_from_prefix(control)
        {
            let number = || first::<c_int>(value);
            match (level, kind) {
                (SOL_IP, libc::IP_PKTINFO) => arrival.destination = gid_of(first::<[[u8; 4]; 3]>(value)[2]),
                (SOL_IPV6, libc::IPV6_PKTINFO) => arrival.destination = Gid::new(first(value)),
                (SOL_IP, libc::IP_TOS) => arrival.traffic_class = first(value),
                (SOL_IPV6, libc::IPV6_TCLASS) => arrival.traffic_class = number() as u8,
                (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrival.hop_limit = number() as u8
                }
                (SOL_IPV6, libc::IPV6_FLOWINFO) => arrival.flow_label = first::<U32>(value).get() & 0xf_ffff,
                (SOL_UDP, libc::UDP_GRO) => arrival.segment_bytes = number() as usize,
                _ => {}
            }
            control = control.get(bytes.max(1).next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        arrival
    }
}

fn first<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
}
