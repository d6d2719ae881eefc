//! A registered range of the process's memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

use super::gate::Pass;
use super::{Access, AccessError, Backing, Buffer, Domain, Grant};
use crate::port::Frame;

/// Memory that workers may touch while its key is in their tables.
#[derive(Debug)]
pub struct Region {
    /// The local and the remote key.
    pub key: u32,
    /// The domain that it belongs to.
    pub domain: Domain,
    /// Its rights, beside being read by local work requests.
    pub access: Access,
    /// The address by which work requests and peers name its first byte.
    pub start: u64,
    /// Which of its pages are still there.
    pub backing: Backing,
    /// Whether it means whatever is mapped at its addresses at each access.
    pub is_on_demand: bool,
    host_address: usize,
    length: u64,
    pub(super) bound_windows: AtomicU32,
    /// Keeps the memory alive, where it is not the caller's.
    _buffer: Option<Buffer>,
}

impl Region {
    /// A region that keeps its buffer alive.
    pub fn owning(buffer: Buffer, key: u32, domain: Domain, access: Access, start: u64) -> Self {
        // SAFETY: the region holds the buffer, which never lends out a reference to its bytes.
        let region = unsafe { Self::borrowing(buffer.as_ptr(), buffer.len(), key, domain, access, start) };
        Self { _buffer: Some(buffer), ..region }
    }

    /// A region of the caller's memory.
    ///
    /// # Safety
    /// Until the region is in no [`Keys`](super::Keys) table, the memory must stay mapped, writable
    /// if `access` allows any write, and free of Rust references, since workers use it at any time.
    /// Pages may go once they are withdrawn from its [`backing`](Self::backing), and may fault if a
    /// handler [recovers](super::recover).
    pub unsafe fn borrowing(
        memory: *mut u8,
        bytes: usize,
        key: u32,
        domain: Domain,
        access: Access,
        start: u64,
    ) -> Self {
        Self {
            key,
            domain,
            access,
            start,
            backing: Backing::default(),
            is_on_demand: false,
            host_address: memory.expose_provenance(),
            length: bytes as u64,
            bound_windows: AtomicU32::new(0),
            _buffer: None,
        }
    }

    /// The same region, with pages that can be withdrawn.
    pub fn backed_by(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// The same region, paged on demand. An access where nothing is mapped faults.
    pub fn on_demand(self) -> Self {
        Self { is_on_demand: true, ..self }
    }

    /// In bytes, from [`start`](Self::start) on.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The first byte in this process.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.host_address)
    }

    /// How many windows are bound to it.
    pub fn bound_windows(&self) -> u32 {
        self.bound_windows.load(Ordering::Relaxed)
    }

    /// Checks the domain, the rights and the range, in that order, and returns where that starts in this process.
    #[inline(always)]
    pub fn locate(
        &self,
        domain: Domain,
        address: u64,
        length: u64,
        needed: Access,
    ) -> Result<*mut u8, AccessError> {
        let key = self.key;
        if domain != self.domain {
            return Err(AccessError::WrongDomain { key });
        }
        if !self.access.contains(needed) {
            return Err(AccessError::MissingRight { key, needed: needed.difference(self.access) });
        }
        let offset = check_range(key, address, length, self.start, self.length)?;
        Ok(self.as_ptr().wrapping_add(offset as usize))
    }

    /// The same, and then checks its pages.
    #[inline]
    pub(super) fn authorize<'a>(
        &'a self,
        pass: Pass<'a>,
        domain: Domain,
        address: u64,
        length: u64,
        needed: Access,
    ) -> Result<Grant<'a>, AccessError> {
        let (key, start, bytes) = (self.key, self.locate(domain, address, length, needed)?, length as usize);
        let writes = || needed.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        if !self.backing.is_whole() && !self.backing.admits(start.addr()..start.addr() + bytes, writes()) {
            return Err(AccessError::Gone { key });
        }
        // SAFETY: the range lies inside the region, which the table that lent `self` still holds.
        Ok(unsafe { Grant::new(start, bytes, key, pass) })
    }

    /// Makes the checks that hold for every range, if all of its pages are there.
    #[inline]
    pub(super) fn open<'a>(
        &'a self,
        pass: Pass<'a>,
        domain: Domain,
        needed: Access,
    ) -> Option<OpenRegion<'a>> {
        let passes = domain == self.domain && self.access.contains(needed) && self.backing.is_whole();
        let Self { key, start, length, .. } = *self;
        passes.then_some(OpenRegion { key, start, length, memory: self.as_ptr(), pass })
    }
}

/// A region that is kept for a run, so that each packet needs only its range checked. Unmapping waits
/// until it is dropped, so nothing may allocate or take a lock meanwhile.
pub struct OpenRegion<'a> {
    key: u32,
    start: u64,
    length: u64,
    memory: *mut u8,
    pass: Pass<'a>,
}

impl OpenRegion<'_> {
    /// `None` if the range reaches outside.
    #[inline]
    pub fn grant(&self, address: u64, bytes: usize) -> Option<Grant<'_, &Pass<'_>>> {
        let offset = offset_within(address, bytes as u64, self.start, self.length)?;
        // SAFETY: the range lies inside the region, which its table holds while our pass does, and all of which was present.
        Some(unsafe { Grant::new(self.memory.wrapping_add(offset as usize), bytes, self.key, &self.pass) })
    }

    /// Fills the range at `address` from `source`, which lies at `offset` in its message.
    #[inline(always)]
    pub fn write(&self, address: u64, source: Frame<'_>, offset: u32) -> Option<()> {
        match source.tail {
            [] => self.grant(address, source.head.len())?.write(source.head.into(), offset).ok(),
            tail => self.write_segments(address, source.head, tail, offset),
        }
    }

    #[inline(never)]
    fn write_segments(&self, address: u64, head: &[u8], tail: &[u8], offset: u32) -> Option<()> {
        self.grant(address, head.len() + tail.len())?.write(Frame { head, tail }, offset).ok()
    }
}

/// Where `length` bytes at `address` start inside the `covered` bytes at `start`.
#[inline]
fn offset_within(address: u64, length: u64, start: u64, covered: u64) -> Option<u64> {
    let offset = address.checked_sub(start)?;
    if offset.checked_add(length)? > covered { None } else { Some(offset) }
}

/// The same, with the error for `key`.
#[inline]
pub(super) fn check_range(
    key: u32,
    address: u64,
    length: u64,
    start: u64,
    covered: u64,
) -> Result<u64, AccessError> {
    offset_within(address, length, start, covered).ok_or(AccessError::OutOfRange {
        key,
        address,
        length,
        start,
        covered,
    })
}
