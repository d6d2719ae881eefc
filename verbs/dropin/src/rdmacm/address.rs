//! Socket addresses between C and Rust, and `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ptr::null_mut;

use super::bridge;
use crate::abi::{Argument, Errno, OrMinusOne, Pointee, Result, claim_memory, sys};

impl Argument for Option<SocketAddr> {
    type Raw = *const sys::sockaddr;

    /// Programs say "no address" with a null pointer or with a zeroed struct.
    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: an address starts with its family, which says how much follows.
        unsafe {
            match c_int::from(raw.cast::<libc::sa_family_t>().read_unaligned()) {
                libc::AF_UNSPEC => Ok(None),
                libc::AF_INET => {
                    let c = raw.cast::<libc::sockaddr_in>().read_unaligned();
                    Ok(Some(
                        (Ipv4Addr::from(u32::from_be(c.sin_addr.s_addr)), u16::from_be(c.sin_port)).into(),
                    ))
                }
                libc::AF_INET6 => {
                    let c = raw.cast::<libc::sockaddr_in6>().read_unaligned();
                    let (ip, port) = (Ipv6Addr::from(c.sin6_addr.s6_addr), u16::from_be(c.sin6_port));
                    Ok(Some(SocketAddrV6::new(ip, port, 0, c.sin6_scope_id).into()))
                }
                _ => Err(Errno::INVALID),
            }
        }
    }
}

impl Argument for SocketAddr {
    type Raw = *const sys::sockaddr;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Option::<Self>::from_c(raw) }?.ok_or(Errno::INVALID)
    }
}

/// The address as C stores it, all zeros for none, and how many of those bytes count.
pub(super) fn to_c(address: Option<SocketAddr>) -> (sys::sockaddr_storage, libc::socklen_t) {
    fn stored<T>(address: T) -> (sys::sockaddr_storage, libc::socklen_t) {
        let mut storage = sys::sockaddr_storage::default();
        // SAFETY: the storage is large and aligned enough for every kind of address.
        unsafe { (&raw mut storage).cast::<T>().write(address) };
        (storage, size_of::<T>() as _)
    }
    match address {
        None => stored(()),
        Some(SocketAddr::V4(address)) => stored(libc::sockaddr_in {
            sin_family: libc::AF_INET as _,
            sin_port: address.port().to_be(),
            sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        }),
        Some(SocketAddr::V6(address)) => stored(libc::sockaddr_in6 {
            sin6_family: libc::AF_INET6 as _,
            sin6_port: address.port().to_be(),
            sin6_flowinfo: 0,
            sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
            sin6_scope_id: address.scope_id(),
        }),
    }
}

pub(super) fn gid(ip: IpAddr) -> sys::ibv_gid {
    sys::ibv_gid { raw: xroce::Gid::from(ip).octets() }
}

impl Pointee for sys::rdma_addrinfo {
    type C = Self;
}

impl sys::rdma_addrinfo {
    pub(super) fn is_passive(&self) -> bool {
        self.ai_flags & sys::RAI_PASSIVE as c_int != 0
    }

    /// The source and the destination, or null for one that it lacks.
    pub(super) fn addresses(&self) -> (*const sys::sockaddr, *const sys::sockaddr) {
        let given = |address: *mut sys::sockaddr, length| if length == 0 { null_mut() } else { address };
        (given(self.ai_src_addr, self.ai_src_len), given(self.ai_dst_addr, self.ai_dst_len))
    }

    /// Whether it asks for what only InfiniBand has.
    fn is_native(&self) -> bool {
        self.ai_family == libc::AF_IB
            || matches!(self.ai_port_space as _, sys::RDMA_PS_IB | sys::RDMA_PS_IPOIB)
    }
}

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: &sys::rdma_addrinfo,
        result: &mut *mut sys::rdma_addrinfo,
    ) -> OrMinusOne;
}

/// A copy on the C heap, where the system's entries are too. Programs swap an entry's pointers for their own before
/// they free the list.
fn on_heap<T>(value: T) -> *mut T {
    // SAFETY: the block has the size of what is written to it.
    unsafe {
        let block = libc::malloc(size_of::<T>()).cast::<T>();
        if block.is_null() {
            std::alloc::handle_alloc_error(std::alloc::Layout::new::<T>());
        }
        block.write(value);
        block
    }
}

fn allocated(address: Option<SocketAddr>) -> (*mut sys::sockaddr, libc::socklen_t) {
    let (storage, length) = to_c(address);
    (if length == 0 { null_mut() } else { on_heap(storage).cast() }, length)
}

/// The resolver's first answer, or its error code.
fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &sys::rdma_addrinfo,
) -> std::result::Result<SocketAddr, c_int> {
    let flag = |theirs: u32, ours| if hints.ai_flags & theirs as c_int != 0 { ours } else { 0 };
    let mut list = null_mut();
    // SAFETY: zeros are valid hints, the two strings are the program's, and the list is freed after use.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: flag(sys::RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(sys::RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: if is_datagram(hints) { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
            // With the other, it has the resolver refuse a queue pair type that the port space lacks.
            ai_protocol: if hints.ai_qp_type == sys::IBV_QPT_RC as c_int { libc::IPPROTO_TCP } else { 0 },
            ..std::mem::zeroed()
        };
        match libc::getaddrinfo(node, service, &wanted, &mut list) {
            0 => {}
            code => return Err(code),
        }
        let first = SocketAddr::from_c((*list).ai_addr.cast());
        libc::freeaddrinfo(list);
        first.map_err(|_| libc::EAI_FAMILY)
    }
}

fn is_datagram(hints: &sys::rdma_addrinfo) -> bool {
    hints.ai_qp_type == sys::IBV_QPT_UD as c_int || hints.ai_port_space == sys::RDMA_PS_UDP as c_int
}

export! {
    "RDMACM_1.0":

    /// The resolver's failures are returned as its own codes, for `gai_strerror`.
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&sys::rdma_addrinfo>,
        result: &mut *mut sys::rdma_addrinfo,
    ) -> OrMinusOne {
        drop(claim_memory(0)?);
        let named = !node.is_null() || !service.is_null();
        let hints = hints.copied().or(named.then(Default::default)).ok_or(Errno::INVALID)?;
        let (source, destination) = hints.addresses();
        // SAFETY: the strings and the addresses are the program's.
        let (mut source, mut destination) = unsafe {
            if hints.is_native() && bridge::is_possible() {
                return Ok(kernel::rdma_getaddrinfo(node, service, &hints, result));
            }
            (Option::from_c(source)?, Option::from_c(destination)?)
        };
        if named {
            match look_up(node, service, &hints) {
                Ok(address) if hints.is_passive() => source = Some(address),
                Ok(address) => destination = Some(address),
                Err(code) => return Ok(code),
            }
        }
        let (qp_type, space) = match is_datagram(&hints) {
            true => (sys::IBV_QPT_UD, sys::RDMA_PS_UDP),
            false => (sys::IBV_QPT_RC, sys::RDMA_PS_TCP),
        };
        let or = |given: c_int, default: u32| if given == 0 { default as c_int } else { given };
        let ((ai_src_addr, ai_src_len), (ai_dst_addr, ai_dst_len)) = (allocated(source), allocated(destination));
        *result = on_heap(sys::rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: destination.or(source).map_or(hints.ai_family, |it| to_c(Some(it)).0.ss_family.into()),
            ai_qp_type: or(hints.ai_qp_type, qp_type),
            ai_port_space: or(hints.ai_port_space, space),
            ai_src_len,
            ai_dst_len,
            ai_src_addr,
            ai_dst_addr,
            ..Default::default()
        });
        Ok(0)
    }

    fn rdma_freeaddrinfo(list: *mut sys::rdma_addrinfo) -> () {
        let mut next = list;
        while !next.is_null() {
            // SAFETY: each entry came from `rdma_getaddrinfo`, and all of its parts from the C heap.
            unsafe {
                let entry = next.read();
                let names = [entry.ai_src_canonname, entry.ai_dst_canonname].map(|it| it.cast());
                let addresses = [entry.ai_src_addr, entry.ai_dst_addr].map(|it| it.cast());
                for part in [names, addresses, [entry.ai_route, entry.ai_connect]].into_iter().flatten() {
                    libc::free(part);
                }
                libc::free(next.cast());
                next = entry.ai_next;
            }
        }
        Ok(())
    }
}
