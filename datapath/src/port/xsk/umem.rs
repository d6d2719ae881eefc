//! A UMEM: locked memory near the NIC, on huge pages if there are any.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use procfs::{Current, Meminfo};
use xsk_rs::FrameDesc;
use xsk_rs::config::{FrameSize, QueueSize, UmemConfig};

use super::cloexec::close_on_exec;
use super::error::{os_error, patiently};
use super::layout::Layout;
use crate::fork::{self, NotInherited};
use crate::port::arena::{Arena, CHUNK_BYTES, HEADROOM_BYTES};

/// The kernel gives back the locked memory of a closed UMEM a little later.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) struct Umem {
    pub(super) inner: xsk_rs::Umem,
    /// A descriptor for each chunk, since xsk-rs makes none from an address.
    pub(super) descriptors: Vec<FrameDesc>,
    pub(super) huge_pages: bool,
    address: usize,
}

pub(super) type SharedUmem = Arc<NotInherited<Umem>>;

impl Umem {
    /// It has the least of `sizes`, or is on huge pages if those round it up to another.
    pub(super) fn new(
        layout: Layout,
        sizes: RangeInclusive<usize>,
        numa_node: Option<u32>,
    ) -> io::Result<Self> {
        let bytes = *sizes.start();
        let huge_bytes = huge_page_bytes()
            .map(|page_bytes| bytes.next_multiple_of(page_bytes))
            .filter(|it| sizes.contains(it));
        let allocate = || {
            numa_node.into_iter().for_each(prefer);
            match huge_bytes.and_then(|bytes| Self::register(layout, bytes, true).ok()) {
                Some(umem) => Ok(umem),
                None => Self::register(layout, bytes, false),
            }
        };
        // SAFETY: libxdp opens one socket for a UMEM, and closes it if it fails. That this runs on a thread
        // of its own also leaves the caller's memory policy alone.
        patiently(libc::ENOBUFS, RELEASE_TIMEOUT, || unsafe { close_on_exec(None, allocate) })
    }

    fn register(layout: Layout, bytes: usize, huge_pages: bool) -> io::Result<Self> {
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(CHUNK_BYTES as u32).map_err(io::Error::other)?)
            .fill_queue_size(ring_size(layout.fill_ring_slots()))
            .comp_queue_size(ring_size(layout.transmit_ring_slots()))
            .build()
            .map_err(io::Error::other)?;
        let chunks = NonZeroU32::new((bytes / CHUNK_BYTES) as u32).ok_or(io::ErrorKind::InvalidInput)?;
        let (inner, descriptors) =
            xsk_rs::Umem::new(config, chunks, huge_pages).map_err(|error| os_error(&error))?;
        assert_eq!(descriptors[0].addr(), HEADROOM_BYTES);
        // SAFETY: the descriptor is this UMEM's, and no ring has its chunk yet.
        let address = unsafe { inner.data(&descriptors[0]) }.contents().as_ptr().addr() - HEADROOM_BYTES;
        // SAFETY: the mapping is ours, and `share` keeps a child from unmapping it.
        unsafe { fork::exclude_mapping(address, bytes) }?;
        Ok(Self { inner, descriptors, huge_pages, address })
    }

    pub(super) fn bytes(&self) -> usize {
        self.descriptors.len() * CHUNK_BYTES
    }

    /// libxdp gives the first socket the UMEM's own descriptor, and closes that only with the UMEM.
    pub(super) fn share(self, first_socket: RawFd) -> (SharedUmem, Arena) {
        let base = std::ptr::with_exposed_provenance_mut(self.address);
        let chunks = self.descriptors.len() as u32;
        let shared = Arc::new(NotInherited::with_descriptors(self, vec![first_socket]));
        // SAFETY: the mapping lasts as long as the UMEM.
        let arena = unsafe { Arena::new(base, chunks, shared.clone()) };
        (shared, arena)
    }
}

pub(super) fn ring_size(slots: u32) -> QueueSize {
    QueueSize::new(slots).expect("a layout's ring sizes are powers of two")
}

fn huge_page_bytes() -> Option<usize> {
    Meminfo::current().ok()?.hugepagesize.filter(|&bytes| bytes != 0).map(|bytes| bytes as usize)
}

/// Has the calling thread prefer the memory of `node` from now on.
fn prefer(node: u32) {
    let (word, bit) = (node / libc::c_ulong::BITS, node % libc::c_ulong::BITS);
    let mut mask: Vec<libc::c_ulong> = vec![0; word as usize + 1];
    mask[word as usize] = 1 << bit;
    // The kernel reads one bit fewer than it is told. If it refuses, memory elsewhere still works.
    let bits = libc::c_ulong::from(node) + 2;
    // SAFETY: the kernel only reads `mask`, and no further than the node's bit.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), bits) };
}
