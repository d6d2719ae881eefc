//! One worker's table of the device's keys.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::key_source::{WINDOW_BIT, WINDOW_TAG_BITS};
use super::{Access, AccessError, Accessor, Bind, Domain, Grant, Region, Window};
use crate::wire::Remote;

/// Regions and windows by key.
#[derive(Debug, Default)]
pub struct Keys {
    regions: FxHashMap<u32, Arc<Region>>,
    windows: FxHashMap<u32, Arc<Window>>,
}

impl Keys {
    /// Makes a region reachable.
    pub fn add_region(&mut self, region: Arc<Region>) {
        self.regions.insert(region.key, region);
    }

    /// Makes a window reachable.
    pub fn add_window(&mut self, window: Arc<Window>) {
        self.windows.insert(window.base_key, window);
    }

    /// Forgets a region's key, or a window's base key.
    pub fn remove(&mut self, key: u32) {
        self.regions.remove(&key);
        self.windows.remove(&key);
    }

    /// Checks an access by a local work request.
    #[inline(always)]
    pub fn local(
        &self,
        domain: Domain,
        key: u32,
        address: u64,
        length: u64,
        needed: Access,
    ) -> Result<Grant<'_>, AccessError> {
        self.regions
            .get(&key)
            .ok_or(AccessError::UnknownKey { key })?
            .authorize(domain, address, length, needed)
    }

    /// Checks an access by a peer.
    #[inline(always)]
    pub fn remote(
        &self,
        by: Accessor,
        at: Remote,
        length: u64,
        needed: Access,
    ) -> Result<Grant<'_>, AccessError> {
        if at.key & WINDOW_BIT == 0 {
            return self.local(by.domain, at.key, at.address, length, needed);
        }
        // The region is looked up afresh, so that a window never outlives the memory beneath it.
        let (key, address) = self.window(at.key)?.translate(by, at.key, at.address, length, needed)?;
        self.local(by.domain, key, address, length, Access::empty())
    }

    /// Binds a window.
    pub fn bind(&self, by: Accessor, bind: Bind) -> Result<(), AccessError> {
        self.window(bind.key)?.bind(by, bind, self.regions.get(&bind.region_key))
    }

    /// Revokes a type 2 window.
    pub fn invalidate(&self, by: Accessor, key: u32) -> Result<(), AccessError> {
        if self.regions.contains_key(&key) {
            return Err(AccessError::NotInvalidatable { key });
        }
        self.window(key)?.invalidate(by, key)
    }

    fn window(&self, key: u32) -> Result<&Window, AccessError> {
        self.windows.get(&(key & !WINDOW_TAG_BITS)).map(Arc::as_ref).ok_or(AccessError::UnknownKey { key })
    }
}
