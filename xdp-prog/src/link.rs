//! Attaching by BPF link.
//!
//! aya's own `attach` falls back to netlink, and such an attachment outlives a killed process.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya::maps::{Map, MapFd};
use aya_obj::generated::{bpf_attach_type, bpf_cmd};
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
