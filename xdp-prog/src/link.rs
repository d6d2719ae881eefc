//! Attaching by BPF link, and asking what is attached.
//!
//! aya's own `attach` falls back to netlink, and such an attachment outlives a killed process.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya::maps::{Map, MapFd};
use aya_obj::generated::{bpf_attach_type, bpf_cmd};
use netlink_packet_core::{NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NlasIterator};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::IntoBytes;

pub(crate) const GENERIC_MODE: u32 = 1 << 1;
pub(crate) const NATIVE_MODE: u32 = 1 << 2;

/// Attaches `program` until the returned descriptor and all its copies are closed.
#[allow(unsafe_code)]
pub(crate) fn create(program: BorrowedFd<'_>, ifindex: u32, mode: u32) -> io::Result<OwnedFd> {
    let attributes = [program.as_raw_fd() as u32, ifindex, bpf_attach_type::BPF_XDP as u32, mode];
    // SAFETY: this is the start of `bpf_attr.link_create`, and holds no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, attributes.as_bytes()) }
}

/// Detaches now, whoever else has the link. If that fails, closing the last copy still does.
#[allow(unsafe_code)]
pub(crate) fn detach(link: BorrowedFd<'_>) {
    let (command, link) = (bpf_cmd::BPF_LINK_DETACH as libc::c_long, link.as_raw_fd());
    // SAFETY: the kernel only reads `link`, which is all of `bpf_attr.link_detach`.
    unsafe { libc::syscall(libc::SYS_bpf, command, &raw const link, size_of_val(&link)) };
}

/// Of a map of any kind that the program has.
pub(crate) fn descriptor_of(map: &Map) -> Option<&MapFd> {
    if let Map::Array(map) | Map::HashMap(map) | Map::XskMap(map) = map { Some(map.fd()) } else { None }
}

/// # Safety
///
/// The command makes a descriptor and writes to no memory, and every pointer in `attributes` is good.
#[allow(unsafe_code)]
pub(crate) unsafe fn bpf(command: bpf_cmd, attributes: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the caller answers for it.
    let made = unsafe {
        libc::syscall(libc::SYS_bpf, command as libc::c_long, attributes.as_ptr(), attributes.len())
    };
    if made < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(made as RawFd) })
}

const MESSAGE_HEADER_BYTES: usize = 16;
const LINK_HEADER_BYTES: usize = 16;
const IFLA_XDP: u16 = 43;
/// `IFLA_XDP_{DRV,SKB,HW}_PROG_ID`.
const PROGRAM_ID_ATTRIBUTES: [u16; 3] = [5, 6, 7];

/// The id of the XDP program on an interface of the calling thread's network namespace, in any
/// mode. Needs no privilege.
pub fn attached_program_id(ifindex: u32) -> io::Result<Option<u32>> {
    let reply = get_link(ifindex)?;
    let reply = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?;
    if let (NLMSG_ERROR, Some(code)) = (reply.message_type(), reply.payload().first_chunk()) {
        return Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(*code)));
    }
    let xdp = reply.payload().get(LINK_HEADER_BYTES..).and_then(|link| attribute(link, IFLA_XDP));
    let id = xdp.and_then(|xdp| PROGRAM_ID_ATTRIBUTES.iter().find_map(|&kind| attribute(xdp, kind)));
    Ok(id.and_then(<[u8]>::first_chunk).map(|id| u32::from_ne_bytes(*id)))
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(4..length)
}

fn get_link(ifindex: u32) -> io::Result<Vec<u8>> {
    let mut request = NetlinkBuffer::new([0; MESSAGE_HEADER_BYTES + LINK_HEADER_BYTES]);
    request.set_length((MESSAGE_HEADER_BYTES + LINK_HEADER_BYTES) as u32);
    request.set_message_type(libc::RTM_GETLINK);
    request.set_flags(NLM_F_REQUEST);
    let mut request = request.into_inner();
    request[MESSAGE_HEADER_BYTES + 4..][..4].copy_from_slice(&ifindex.to_ne_bytes());

    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    // The kernel answers within the `send`, so there is nothing to wait for.
    let mut reply = vec![0; 64 << 10];
    let (bytes, _) = rustix::net::recv(&socket, &mut reply[..], RecvFlags::DONTWAIT)?;
    reply.truncate(bytes);
    Ok(reply)
}
