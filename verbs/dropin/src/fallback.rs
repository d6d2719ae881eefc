//! One line at exit for a program that passed xroce over, and used TCP.
//!
//! Libraries do that without a word, and the run then succeeds and proves nothing. A line from xroce means
//! trouble, so all of these must hold:
//!
//! | The process | Which spares |
//! |---|---|
//! | Looked at the devices, or has an MPI library | Shells, and `mpirun` with its daemons |
//! | Had a TCP connection; with MPI, to another host | `ibv_devinfo`, and a job in one host's shared memory |
//! | Connected no queue pair, and sent and received no packet | Those that meet over TCP |
//! | Was shown no device of the kernel's | Those that chose an adapter, whose traffic xroce does not see |
//! | Exits with 0 | Those that failed, and have said why |

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::{sockaddr, socklen_t};
use rustix::net::{SocketAddrAny, SocketType, getpeername, getsockname, sockopt};
use xroce::Counters;

use crate::abi::{enable_diagnostics, system};
use crate::loader::{at_exit, has_loaded};

/// A rank's place on its host, as Open MPI and MPICH give it. The first speaks for the others.
const LOCAL_RANKS: [&str; 2] = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"];

/// Holds the id of the process that it is true of, so a forked child starts afresh.
struct Fact(AtomicU32);

impl Fact {
    const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    fn set(&self, is_true: bool) {
        self.0.store(if is_true { std::process::id() } else { 0 }, Ordering::Relaxed);
    }

    fn holds(&self) -> bool {
        self.0.load(Ordering::Relaxed) == std::process::id()
    }
}

static LOOKED: Fact = Fact::new();
static USED_RDMA: Fact = Fact::new();
static USED_TCP: Fact = Fact::new();
static USED_TCP_TO_ANOTHER_HOST: Fact = Fact::new();

/// The program has asked which devices there are.
pub(crate) fn note_look() {
    LOOKED.set(true);
}

/// The program has given a queue pair its peer.
pub(crate) fn note_peer() {
    USED_RDMA.set(true);
}

/// Reads an open device's counters at exit. A device that never answers counts as used.
pub(crate) fn note_counters(read: impl FnOnce() -> Counters) {
    let earlier = USED_RDMA.holds();
    LOOKED.set(true);
    USED_RDMA.set(true);
    let counters = read();
    USED_RDMA.set(earlier || counters.sent_packets != 0 || counters.received_packets != 0);
}

next! {
    fn connect(socket: c_int, peer: *const sockaddr, length: socklen_t) -> c_int;
    fn accept(listener: c_int, peer: *mut sockaddr, length: *mut socklen_t) -> c_int;
    fn accept4(listener: c_int, peer: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn connect(socket: c_int, peer: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the arguments are the program's own.
    let outcome = unsafe { next::connect(socket, peer, length) };
    if outcome == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINPROGRESS) {
        // A socket that is still connecting has no peer to ask for.
        note_connection(socket, |_| {
            let mut whole = [0u32; size_of::<libc::sockaddr_in6>() / 4];
            let size = size_of_val(&whole);
            // SAFETY: the kernel has read `length` bytes there. It allows IPv6 addresses that lack their last field.
            unsafe {
                whole.as_mut_ptr().cast::<u8>().copy_from(peer.cast(), size.min(length as usize));
                Some(SocketAddrAny::read(whole.as_ptr().cast(), size as _))
            }
        });
    }
    outcome
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept(listener: c_int, peer: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the arguments are the program's own.
    note_accepted(unsafe { next::accept(listener, peer, length) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept4(
    listener: c_int,
    peer: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: the arguments are the program's own.
    note_accepted(unsafe { next::accept4(listener, peer, length, flags) })
}

fn note_accepted(socket: c_int) -> c_int {
    if socket >= 0 {
        note_connection(socket, |socket| getpeername(socket).ok()?);
    }
    socket
}

/// Its system calls bypass libc, and so leave `errno` alone.
fn note_connection(socket: c_int, peer: impl FnOnce(BorrowedFd<'_>) -> Option<SocketAddrAny>) {
    // SAFETY: the program's call has just used or made the descriptor, and has not returned.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    if !USED_TCP_TO_ANOTHER_HOST.holds()
        && sockopt::socket_type(socket) == Ok(SocketType::STREAM)
        && let Some(local) = getsockname(socket).ok().and_then(ip)
        && let Some(peer) = peer(socket).and_then(ip)
    {
        USED_TCP.set(true);
        // To reach one of its own addresses, a host sends from that address.
        if peer != local && !local.is_loopback() {
            USED_TCP_TO_ANOTHER_HOST.set(true);
        }
    }
}

fn ip(address: SocketAddrAny) -> Option<IpAddr> {
    SocketAddr::try_from(address).ok().map(|address| address.ip().to_canonical())
}

// So it runs after the handler that reads the counters.
at_load!(|| at_exit(judge));

fn judge(status: c_int) {
    if status != 0 || !USED_TCP.holds() || USED_RDMA.holds() || system::is_admitted() {
        return;
    }
    let is_later_rank = || LOCAL_RANKS.iter().filter_map(std::env::var_os).any(|rank| rank != "0");
    let line = match has_loaded("libmpi") {
        true if USED_TCP_TO_ANOTHER_HOST.holds() && !is_later_rank() => {
            "this MPI job used TCP, and moved nothing over xroce; it needs an MPI with UCX, the device on every \
             host, and nothing in `--mca pml`, UCX_TLS or UCX_NET_DEVICES that rules them out"
        }
        false if LOOKED.holds() => {
            "this program looked at the RDMA devices but used TCP, and moved nothing over xroce; see its log for \
             the reason, or tell it to use RDMA"
        }
        _ => return,
    };
    enable_diagnostics();
    xroce::diagnostics::say(line);
}
