//! An AF_XDP socket, as the kernel's side of the [`Rings`] seam.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use procfs::FromBufRead;
use procfs::process::MemoryMaps;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use xroce_xdp::Refusals;
use xsk_rs::config::{BindFlags, Interface, LibxdpFlags, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, TxQueue};

use super::BusyPoll;
use super::cloexec::close_on_exec;
use super::error::{os_error, patiently};
use super::layout::{CHUNK_BYTES, Layout};
use super::port::RingPort;
use super::rings::{Kick, Rings};
use super::umem::{SharedUmem, Umem, ring_size};
use crate::descriptors::{option, set_option};
use crate::fork::{self, NotInherited};
use crate::port::PortDrops;
use crate::port::arena::Segment;

/// The kernel frees a queue from a work queue, some time after its socket was closed.
const QUEUE_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const XDP_MAX_TX_SKB_BUDGET: libc::c_int = 9;

/// One queue of a network interface. A forked child may drop its copy, and must not use it.
pub type XskPort = RingPort<Socket>;

/// Which of a UMEM's sockets one is. The first has the UMEM's own descriptor.
#[derive(Clone, Copy)]
pub(super) enum Order {
    First,
    /// Behind the first, which has this descriptor.
    Later(RawFd),
}

/// The four rings of a socket that has just been bound.
pub(super) struct Bound {
    receive: RxQueue,
    fill: FillQueue,
    transmit: TxQueue,
    completion: CompQueue,
}

impl Bound {
    /// Each queue is bound once. The first socket's `flags` hold for the later ones on its UMEM.
    pub(super) fn new(
        umem: &Umem,
        layout: Layout,
        interface: &str,
        queue: u32,
        flags: BindFlags,
        order: Order,
    ) -> io::Result<Self> {
        // libxdp copies fifteen bytes of any name, and the kernel reads one up to a colon.
        let interface: Interface =
            format!("{interface}{}", ":".repeat(15_usize.saturating_sub(interface.len()))).parse()?;
        let config = SocketConfig::builder()
            .rx_queue_size(ring_size(layout.receive_ring_slots()))
            .tx_queue_size(ring_size(layout.transmit_ring_slots()))
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags | BindFlags::XDP_USE_NEED_WAKEUP)
            .build();
        let bind = || {
            // SAFETY: libxdp loads no program, so it has none to detach twice.
            unsafe { xsk_rs::Socket::new(config, &umem.inner, &interface, queue) }
                .map_err(|error| os_error(&error))
        };
        let (transmit, receive, rest) = patiently(libc::EBUSY, QUEUE_RELEASE_TIMEOUT, || match order {
            Order::First => bind(),
            // SAFETY: libxdp opens one socket, which the rings own, and names the first to the kernel.
            Order::Later(first) => unsafe { close_on_exec(Some(first), bind) },
        })?;
        let (fill, completion) = rest.ok_or(Errno::BUSY)?;
        Ok(Self { receive, fill, transmit, completion })
    }

    pub(super) fn raw_descriptor(&self) -> RawFd {
        self.receive.fd().as_raw_fd()
    }
}

/// What a thread sleeps on for a socket.
pub(super) enum Bell {
    Own,
    /// An epoll that has it and others.
    Group(Arc<NotInherited<OwnedFd>>),
    /// Another socket gives that.
    Others,
}

/// The kernel busy-polls only a socket that has a NAPI id. Some drivers give it with the first frame, and some never.
#[derive(Clone, Copy, PartialEq)]
enum BusyPolling {
    Off,
    AwaitingFrame,
    On,
}

/// The rings of one queue of a network interface.
pub struct Socket {
    rings: NotInherited<Bound>,
    /// Descriptors on their way to or from a ring.
    scratch: Box<[FrameDesc]>,
    zero_copy: bool,
    busy_polling: BusyPolling,
    transmit_slots: u32,
    pub(super) bell: Bell,
    /// One socket of an interface speaks for the XDP program.
    refusals: Option<NotInherited<Refusals>>,
    /// Last, so that it outlives the rings.
    umem: SharedUmem,
}

impl Socket {
    pub(super) fn new(bound: Bound, umem: SharedUmem, layout: Layout) -> Self {
        let descriptor = bound.raw_descriptor();
        let socket = Self {
            rings: NotInherited::with_descriptors(bound, vec![descriptor]),
            scratch: vec![FrameDesc::default(); layout.receive_chunks.max(layout.transmit_chunks) as usize]
                .into(),
            zero_copy: layout.nic_ring != 0,
            busy_polling: BusyPolling::Off,
            transmit_slots: layout.transmit_ring_slots(),
            bell: Bell::Own,
            refusals: None,
            umem,
        };
        // Before Linux 6.17 this fails, and a copy-mode call sends 32 descriptors and asks for another.
        let _ = socket.set_option(libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, layout.transmit_ring_slots());
        // In copy mode each segment counts as up to two pages until the NIC's interrupt frees it. The kernel doubles this.
        let send_bytes = 2 * layout.transmit_ring_slots() * rustix::param::page_size() as u32;
        let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, send_bytes);
        socket
    }

    /// Adds the program's counts to this socket's drops.
    pub(super) fn report(&mut self, refusals: Refusals) {
        self.refusals = Some(NotInherited::new(refusals));
    }

    #[inline]
    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the rings keep the socket open.
        unsafe { BorrowedFd::borrow_raw(self.rings.raw_descriptor()) }
    }

    pub(super) fn set_busy_poll(&mut self, busy_poll: BusyPoll) -> io::Result<()> {
        self.set_option(libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
        self.set_option(libc::SOL_SOCKET, libc::SO_BUSY_POLL, busy_poll.microseconds)?;
        self.set_option(libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, busy_poll.budget.into())?;
        self.busy_polling = if self.has_napi_id() { BusyPolling::On } else { BusyPolling::AwaitingFrame };
        Ok(())
    }

    #[cold]
    fn has_napi_id(&self) -> bool {
        option::<u32>(self.as_fd(), libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID).is_ok_and(|id| id != 0)
    }

    fn set_option(&self, level: libc::c_int, name: libc::c_int, value: u32) -> io::Result<()> {
        set_option(self.as_fd(), level, name, value)
    }

    /// A mapped ring keeps its socket bound just as a descriptor does. libxdp does not say where it
    /// put them, so they are looked up by the socket's inode.
    pub(super) fn keep_rings_from_children<'a>(sockets: impl Iterator<Item = &'a Self>) -> io::Result<()> {
        let is_of_socket = |line: &&str| !line.contains('/') && line.contains("socket:[");
        // procfs gives up at a file name that is not UTF-8, so it is shown only the sockets.
        let maps = fs::read("/proc/thread-self/maps")?;
        let lines: String =
            String::from_utf8_lossy(&maps).split_inclusive('\n').filter(is_of_socket).collect();
        let maps = MemoryMaps::from_buf_read(lines.as_bytes()).map_err(io::Error::other)?;
        for socket in sockets {
            let inode = rustix::fs::fstat(socket.as_fd())?.st_ino;
            let rings: Vec<_> = maps.iter().filter(|map| map.inode == inode).map(|map| map.address).collect();
            if rings.len() < 4 {
                return Err(io::ErrorKind::NotFound.into());
            }
            for (start, end) in rings {
                // SAFETY: the range is one of this socket's rings, which a child never drops.
                unsafe { fork::exclude_mapping(start as usize, (end - start) as usize) }?;
            }
        }
        Ok(())
    }
}

// SAFETY: this is the kernel's contract for AF_XDP rings.
unsafe impl Rings for Socket {
    #[inline]
    fn receive(&mut self, segments: &mut [Segment]) -> usize {
        let scratch = &mut self.scratch[..segments.len()];
        // SAFETY: the descriptors are only overwritten.
        let taken = unsafe { self.rings.receive.consume(scratch) };
        for (segment, descriptor) in segments.iter_mut().zip(&scratch[..taken]) {
            *segment = Segment {
                chunk: (descriptor.addr() / CHUNK_BYTES) as u32,
                offset: (descriptor.addr() % CHUNK_BYTES) as u16,
                bytes: descriptor.lengths().data() as u16,
                continues: descriptor.has_more_frames(),
            };
        }
        if taken != 0 && self.busy_polling == BusyPolling::AwaitingFrame {
            self.busy_polling = if self.has_napi_id() { BusyPolling::On } else { BusyPolling::Off };
        }
        taken
    }

    #[inline]
    fn busy_polls(&self) -> bool {
        self.busy_polling == BusyPolling::On
    }

    fn waiting(&mut self) -> usize {
        self.rings.receive.nb_avail_exact() as usize
    }

    #[inline]
    unsafe fn fill(&mut self, chunks: &[u32]) -> usize {
        let scratch = &mut self.scratch[..chunks.len()];
        for (descriptor, &chunk) in scratch.iter_mut().zip(chunks) {
            *descriptor = self.umem.descriptors[chunk as usize];
        }
        // SAFETY: the descriptors are this UMEM's, and the caller gives up their chunks.
        unsafe { self.rings.fill.produce(scratch) }
    }

    #[inline]
    fn fill_needs_wakeup(&self) -> bool {
        self.rings.fill.needs_wakeup()
    }

    fn wake_receive(&mut self) {
        // It fails only while the interface is down, and then there is nothing to receive.
        let _ = rustix::net::recv(self.as_fd(), &mut [0_u8; 0], RecvFlags::DONTWAIT);
    }

    #[inline]
    fn transmit_room(&mut self) -> usize {
        self.rings.transmit.nb_free_exact() as usize
    }

    #[inline]
    unsafe fn transmit(&mut self, segments: &[Segment]) {
        let scratch = &mut self.scratch[..segments.len()];
        for (descriptor, segment) in scratch.iter_mut().zip(segments) {
            *descriptor = self.umem.descriptors[segment.chunk as usize];
            descriptor.set_options(if segment.continues { libc::XDP_PKT_CONTD } else { 0 });
            // SAFETY: the chunk is still the caller's. The cursor is xsk-rs's only way to set a length.
            unsafe { self.umem.inner.data_mut(descriptor) }.cursor().set_pos(segment.bytes.into());
        }
        // SAFETY: the descriptors are this UMEM's, and the caller gives up their chunks.
        let produced = unsafe { self.rings.transmit.produce(scratch) };
        debug_assert_eq!(produced, segments.len());
    }

    #[inline]
    fn transmit_needs_wakeup(&self) -> bool {
        self.rings.transmit.needs_wakeup()
    }

    /// xsk-rs's own `wakeup` reports success for all of these answers.
    #[inline]
    fn wake_transmit(&mut self) -> Kick {
        match rustix::net::send(self.as_fd(), &[], SendFlags::DONTWAIT) {
            // In place of waking the driver, the kernel has run the receive queue's NAPI. That may not be the one
            // that transmits, or may be gone since the NIC restarted. `poll` always wakes it.
            Ok(_)
                if self.busy_polls()
                    && self.zero_copy
                    && self.transmit_room() != self.transmit_slots as usize =>
            {
                let _ = poll(&mut [PollFd::new(&self.as_fd(), PollFlags::OUT)], Some(&Default::default()));
                Kick::Accepted
            }
            Ok(_) => Kick::Accepted,
            Err(Errno::BUSY) if !self.zero_copy => Kick::Dropped,
            Err(Errno::AGAIN | Errno::BUSY | Errno::NOBUFS | Errno::NOMEM | Errno::INTR) => Kick::Again,
            Err(_) => Kick::Down,
        }
    }

    #[inline]
    fn complete(&mut self, free: &mut Vec<u32>) {
        // SAFETY: the descriptors are only overwritten.
        let taken = unsafe { self.rings.completion.consume(&mut self.scratch) };
        free.extend(self.scratch[..taken].iter().map(|descriptor| (descriptor.addr() / CHUNK_BYTES) as u32));
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match &self.bell {
            Bell::Own => Some(self.as_fd()),
            Bell::Group(epoll) => Some(epoll.as_fd()),
            Bell::Others => None,
        }
    }

    fn drops(&self) -> PortDrops {
        let Ok(counts) = self.rings.receive.fd().xdp_statistics() else { return PortDrops::default() };
        PortDrops {
            receive_ring_full: counts.rx_ring_full(),
            // With zero-copy it is the NIC that drops, and the socket only counts finding no chunk.
            no_receive_buffer: if self.zero_copy {
                counts.rx_fill_ring_empty_descs()
            } else {
                counts.rx_dropped()
            },
            invalid_descriptor: counts.rx_invalid_descs() + counts.tx_invalid_descs(),
            forged_source: self.refusals.as_deref().map_or(0, Refusals::forged_source),
            no_gid: self.refusals.as_deref().map_or(0, Refusals::no_gid),
            unbound_queue: self.refusals.as_deref().map_or(0, Refusals::unbound_queue),
            ..PortDrops::default()
        }
    }
}
