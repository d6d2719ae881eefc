//! A key for a range of memory, whoever owns it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use xroce_datapath::memory::{Access, Backing, Buffer, Region};
use xroce_datapath::pages::PageLock;

use super::populate::populate;
use crate::device::QuotaGuard;
use crate::limits::Resource;
use crate::{Error, ErrorKind, ProtectionDomain, Result};

/// The caller's own memory, registered in place. Once it is dropped, that memory is never touched.
#[derive(Debug)]
pub struct RawRegion {
    region: Arc<Region>,
    pages: PageLock,
    domain: ProtectionDomain,
    _quota: QuotaGuard,
}

/// When a region's pages are faulted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Paging {
    /// As it is registered.
    AtOnce,
    /// At each access, which reaches whatever is mapped then.
    OnDemand,
}

/// A region that the workers know, and its pages if the device locks them.
type Registration = (Arc<Region>, PageLock);

impl ProtectionDomain {
    /// Registers memory that the caller keeps. Work requests and peers name its first byte `start`,
    /// which is usually its address. Its pages are faulted in.
    ///
    /// # Safety
    /// Until the region is dropped the memory must stay mapped, with its protection. Workers may read
    /// it at any time, and write it if `access` has `LOCAL_WRITE`, so no Rust reference to it may
    /// exist that such an access would break.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register_raw(
        &self,
        memory: *mut u8,
        bytes: usize,
        start: u64,
        access: Access,
    ) -> Result<RawRegion> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_paged(memory, bytes, start, (access, Paging::AtOnce)) }
    }

    /// # Safety
    /// As for [`register_raw`](Self::register_raw), but memory that is paged on demand need not be mapped if the
    /// process's handler of faults [recovers](xroce_datapath::memory::recover).
    #[doc(hidden)]
    pub unsafe fn register_paged(
        &self,
        memory: *mut u8,
        bytes: usize,
        start: u64,
        terms: (Access, Paging),
    ) -> Result<RawRegion> {
        let quota = self.device().adapter.quotas.take(self.charge(Resource::Region))?;
        // SAFETY: passed on to the caller.
        let (region, pages) = unsafe { self.add_borrowed(None, memory, bytes, start, terms) }?;
        Ok(RawRegion { region, pages, domain: self.clone(), _quota: quota })
    }

    /// # Safety
    /// As for [`register_paged`](Self::register_paged).
    unsafe fn add_borrowed(
        &self,
        key: Option<u32>,
        memory: *mut u8,
        bytes: usize,
        start: u64,
        (access, paging): (Access, Paging),
    ) -> Result<Registration> {
        check(bytes, start, access)?;
        let end = memory.addr().checked_add(bytes).ok_or_else(|| {
            Error::new(
                ErrorKind::BadMemory,
                format!("cannot register {bytes} bytes at {memory:p}: they run past the end of memory"),
            )
        })?;
        // SAFETY: the caller keeps the memory valid until its `RawRegion` has revoked the key.
        let region = |key, start| unsafe { Region::borrowing(memory, bytes, key, self.id(), access, start) };
        if paging == Paging::OnDemand {
            return Ok((
                self.add(key, start, access, |key, start| region(key, start).on_demand()),
                PageLock::default(),
            ));
        }
        let pages = self.take_pages(memory.addr()..end, access)?;
        let backing = Backing::of(memory.addr()..end).map_err(|_| {
            Error::new(
                ErrorKind::Exhausted,
                format!("there is no memory to keep track of {bytes} bytes; free some"),
            )
        })?;
        Ok((self.add(key, start, access, |key, start| region(key, start).backed_by(backing)), pages))
    }

    pub(super) fn register_buffer(&self, buffer: &Buffer, start: u64, access: Access) -> Result<RawRegion> {
        check(buffer.len(), start, access)?;
        let quota = self.device().adapter.quotas.take(self.charge(Resource::Region))?;
        let (region, pages) = self.add_owned(None, buffer, start, access)?;
        Ok(RawRegion { region, pages, domain: self.clone(), _quota: quota })
    }

    fn add_owned(
        &self,
        key: Option<u32>,
        buffer: &Buffer,
        start: u64,
        access: Access,
    ) -> Result<Registration> {
        let pages = self.take_pages(buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len(), access)?;
        let region = |key, start| Region::owning(buffer.clone(), key, self.id(), access, start);
        Ok((self.add(key, start, access, region), pages))
    }

    /// Faults the pages in, and locks them if the device does that.
    fn take_pages(&self, addresses: Range<usize>, access: Access) -> Result<PageLock> {
        populate(addresses.clone(), access.contains(Access::LOCAL_WRITE))?;
        let mut pages = PageLock::default();
        self.device().adapter.if_locking(|| pages.add_range(addresses.start, addresses.len()))?;
        Ok(pages)
    }

    /// Installs a region under a new key, or in place of the one that has `key`.
    fn add(
        &self,
        key: Option<u32>,
        start: u64,
        access: Access,
        region: impl FnOnce(u32, u64) -> Region,
    ) -> Arc<Region> {
        let adapter = &self.device().adapter;
        let key = key.unwrap_or_else(|| adapter.keys.lock().region_key());
        let region = Arc::new(region(key, if access.contains(Access::ZERO_BASED) { 0 } else { start }));
        adapter.engine.add_region(&region);
        region
    }
}

fn check(bytes: usize, start: u64, access: Access) -> Result<()> {
    if access.lets_peers_write() && !access.contains(Access::LOCAL_WRITE) {
        return Err(Error::invalid(
            "remote write or atomic access needs local write access too; add LOCAL_WRITE",
        ));
    }
    if start.checked_add(bytes as u64).is_none() {
        return Err(Error::invalid(format!(
            "{bytes} bytes from address {start:#x} wrap around; choose a lower base address"
        )));
    }
    Ok(())
}

impl RawRegion {
    /// Its key, for local and remote use alike.
    #[inline]
    #[doc(alias("lkey", "rkey"))]
    pub fn key(&self) -> u32 {
        self.region.key
    }

    /// The address by which work requests and peers name its first byte.
    #[inline]
    pub fn start(&self) -> u64 {
        self.region.start
    }

    /// The rights that it was last registered with.
    pub fn access(&self) -> Access {
        self.region.access
    }

    /// The domain whose queue pairs may use its key.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Whether a window is bound to it. Dropping it then leaves that window useless.
    #[doc(hidden)]
    pub fn is_in_use(&self) -> bool {
        self.region.bound_windows() != 0
    }

    /// The workers' side of it, for whoever watches the address space.
    #[doc(hidden)]
    pub fn shared(&self) -> &Arc<Region> {
        &self.region
    }

    /// Replaces the registration and keeps the key, as adapters do. If this fails, the old one stands.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register_raw`].
    #[doc(alias = "ibv_rereg_mr")]
    pub unsafe fn reregister(
        &mut self,
        domain: &ProtectionDomain,
        memory: *mut u8,
        bytes: usize,
        start: u64,
        access: Access,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.reregister_paged(domain, memory, bytes, start, (access, Paging::AtOnce)) }
    }

    /// # Safety
    /// As for [`ProtectionDomain::register_paged`].
    #[doc(hidden)]
    pub unsafe fn reregister_paged(
        &mut self,
        domain: &ProtectionDomain,
        memory: *mut u8,
        bytes: usize,
        start: u64,
        terms: (Access, Paging),
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.replace(domain, |key| unsafe { domain.add_borrowed(Some(key), memory, bytes, start, terms) })
    }

    pub(super) fn reregister_buffer(
        &mut self,
        domain: &ProtectionDomain,
        buffer: &Buffer,
        start: u64,
        access: Access,
    ) -> Result<()> {
        self.replace(domain, |key| {
            check(buffer.len(), start, access)
                .and_then(|()| domain.add_owned(Some(key), buffer, start, access))
        })
    }

    fn replace(
        &mut self,
        domain: &ProtectionDomain,
        add: impl FnOnce(u32) -> Result<Registration>,
    ) -> Result<()> {
        if self.domain.device() != domain.device() {
            return Err(Error::invalid(
                "the new protection domain belongs to another device; register the memory there anew",
            ));
        }
        if self.is_in_use() {
            return Err(Error::new(ErrorKind::Busy, "a window is bound to the region; invalidate it first"));
        }
        (self.region, self.pages) = add(self.key())?;
        self.domain = domain.clone();
        Ok(())
    }
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        self.domain.device().adapter.revoke(self.region.key);
    }
}
