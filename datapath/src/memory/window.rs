//! Memory windows (IBA 10.6.7): remote keys for part of a region, bound and revoked by work requests.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::gate::{Gate, wait_out_passes};
use super::key_source::WINDOW_TAG_BITS;
use super::region::check_range;
use super::{Access, AccessError, Accessor, Domain, Region};
use crate::sync::Mutex;
use crate::wire::Qpn;

/// How a window is bound and who may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Works on any queue pair of its domain. A new bind replaces the old, and one of no bytes
    /// revokes it.
    One,
    /// Works only on the queue pair that bound it, until either end invalidates it.
    Two,
}

/// A request to bind a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's key from now on: its upper 24 bits, and a low byte of the user's choice.
    pub key: u32,
    /// The part of a region to open.
    pub region_key: u32,
    /// Where that part starts.
    pub address: u64,
    /// Its size in bytes. Zero revokes a type 1 window.
    pub length: u64,
    /// What peers may do there.
    pub access: Access,
}

#[derive(Debug)]
struct Binding {
    bind: Bind,
    queue_pair: Qpn,
    region: Arc<Region>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.region.bound_windows.fetch_sub(1, Ordering::Relaxed);
    }
}

/// One window, shared by all workers, since a bind on one must hold on the others at once.
#[derive(Debug)]
pub struct Window {
    /// Its key with a low byte of zero.
    pub base_key: u32,
    domain: Domain,
    kind: WindowType,
    binding: Mutex<Option<Binding>>,
}

impl Window {
    /// An unbound window.
    pub fn new(base_key: u32, domain: Domain, kind: WindowType) -> Self {
        debug_assert_eq!(base_key & WINDOW_TAG_BITS, 0);
        Self { base_key, domain, kind, binding: Mutex::new(None) }
    }

    /// Translates an access to the window into the region beneath, and an address there.
    pub(super) fn translate(
        &self,
        by: Accessor,
        key: u32,
        address: u64,
        length: u64,
        needed: Access,
    ) -> Result<(Arc<Region>, u64), AccessError> {
        let binding = self.binding.lock();
        let Binding { bind, region, .. } = self.check(&binding, by, key)?;
        let Bind { address: base, length: covered, access, .. } = *bind;
        if !access.contains(needed) {
            return Err(AccessError::MissingRight { key, needed });
        }
        let start = if access.contains(Access::ZERO_BASED) { 0 } else { base };
        Ok((Arc::clone(region), base + check_range(key, address, length, start, covered)?))
    }

    pub(super) fn bind(
        &self,
        by: Accessor,
        bind: Bind,
        region: Option<&Arc<Region>>,
        gate: &Gate,
    ) -> Result<(), AccessError> {
        let key = bind.key;
        let mut binding = self.binding.lock();
        let new = match self.kind {
            _ if by.domain != self.domain => return Err(AccessError::WrongDomain { key }),
            WindowType::Two if binding.is_some() => return Err(AccessError::StillBound { key }),
            WindowType::One if bind.access.contains(Access::ZERO_BASED) => {
                return Err(AccessError::ZeroBasedTypeOne { key });
            }
            WindowType::One if bind.length == 0 => None,
            WindowType::Two if bind.length == 0 => return Err(AccessError::EmptyTypeTwo { key }),
            _ => {
                let region = region.ok_or(AccessError::UnknownKey { key: bind.region_key })?;
                if region.access.contains(Access::ZERO_BASED) {
                    return Err(AccessError::ZeroBasedRegion { key: region.key });
                }
                let writes =
                    if bind.access.lets_peers_write() { Access::LOCAL_WRITE } else { Access::empty() };
                region.authorize(
                    gate.enter(),
                    by.domain,
                    bind.address,
                    bind.length,
                    Access::BIND_WINDOW | writes,
                )?;
                region.bound_windows.fetch_add(1, Ordering::Relaxed);
                Some(Binding { bind, queue_pair: by.queue_pair, region: Arc::clone(region) })
            }
        };
        let revoked = std::mem::replace(&mut *binding, new);
        drop(binding);
        if revoked.is_some() {
            // Other workers may be copying through a type 1 window. A type 2 serves one queue pair.
            wait_out_passes();
        }
        Ok(())
    }

    pub(super) fn invalidate(&self, by: Accessor, key: u32) -> Result<(), AccessError> {
        if self.kind == WindowType::One {
            return Err(AccessError::NotInvalidatable { key });
        }
        let mut binding = self.binding.lock();
        self.check(&binding, by, key)?;
        *binding = None;
        Ok(())
    }

    fn check<'a>(
        &self,
        binding: &'a Option<Binding>,
        by: Accessor,
        key: u32,
    ) -> Result<&'a Binding, AccessError> {
        let binding = binding
            .as_ref()
            .filter(|binding| binding.bind.key == key)
            .ok_or(AccessError::UnknownKey { key })?;
        if by.domain != self.domain {
            return Err(AccessError::WrongDomain { key });
        }
        if self.kind == WindowType::Two && by.queue_pair != binding.queue_pair {
            return Err(AccessError::WrongQueuePair { key });
        }
        Ok(binding)
    }
}
