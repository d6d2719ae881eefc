//! One worker's table of the device's keys.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::gate::{Gate, Pass};
use super::key_source::{WINDOW_BIT, WINDOW_TAG_BITS};
use super::pull::{Bounce, Offer, Stamp};
use super::{Access, AccessError, Accessor, Bind, Domain, Grant, OpenRegion, Region, Window};
use crate::wire::Remote;

/// Regions and windows by key. It gives one [`Grant`] at a time.
#[derive(Debug, Default)]
pub struct Keys {
    regions: FxHashMap<u32, Arc<Region>>,
    windows: FxHashMap<u32, Arc<Window>>,
    gate: Gate,
    pub(super) bounce: RefCell<Bounce>,
}

impl Keys {
    /// Makes a region reachable.
    pub fn add_region(&mut self, region: Arc<Region>) {
        self.regions.insert(region.key, region).inspect(|old| old.backing.stamp.recall());
    }

    /// Makes a window reachable.
    pub fn add_window(&mut self, window: Arc<Window>) {
        self.windows.insert(window.base_key, window);
    }

    /// Forgets a region's key, or a window's base key.
    pub fn remove(&mut self, key: u32) {
        self.regions.remove(&key).inspect(|old| old.backing.stamp.recall());
        self.windows.remove(&key);
    }

    /// The region that has a key.
    pub fn region(&self, key: u32) -> Option<&Arc<Region>> {
        self.regions.get(&key)
    }

    /// Checks an access by a local work request.
    #[inline]
    pub fn local(
        &self,
        domain: Domain,
        key: u32,
        address: u64,
        length: u64,
        needed: Access,
    ) -> Result<Grant<'_>, AccessError> {
        let region = self.regions.get(&key).ok_or(AccessError::UnknownKey { key })?;
        region.authorize(self.gate.enter(), domain, address, length, needed)
    }

    /// Keeps a region for a run. On `None`, each access must be checked by itself, which tells what is amiss.
    #[inline]
    pub fn open(&self, domain: Domain, key: u32, needed: Access) -> Option<OpenRegion<'_>> {
        self.regions.get(&key)?.open(self.gate.enter(), domain, needed)
    }

    /// Checks an access to a region, and leaves the copy to a process on this host. The offer stands for as long as
    /// the key, its pages and any `stamp` do. A window can end without a trace here, so none gets one. Nor
    /// does a region that is paged on demand, since only a copy tells whether its pages are there.
    pub fn offer(
        &self,
        domain: Domain,
        at: Remote,
        bytes: u32,
        needed: Access,
        stamp: Option<&Stamp>,
    ) -> Option<Offer> {
        let region = self.regions.get(&at.key).filter(|region| !region.is_on_demand)?;
        // Read ahead of the check, so that a withdrawal fails either that or the pull.
        let witnesses = [region.backing.stamp.witness(), stamp.map(Stamp::witness).unwrap_or_default()];
        let address =
            region.authorize(self.gate.enter(), domain, at.address, bytes.into(), needed).ok()?.address();
        // From any other address it would be copied twice anyway.
        address.is_multiple_of(size_of::<u64>()).then_some(Offer {
            address: address as u64,
            bytes: bytes.into(),
            witnesses,
        })
    }

    /// Checks an access by a peer.
    #[inline]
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
        self.through_window(self.gate.enter(), by, at, length, needed)
    }

    /// Checks a peer's key and rights, for a request that names no range.
    pub fn check_key(&self, by: Accessor, key: u32, needed: Access) -> Result<(), AccessError> {
        match self.remote(by, Remote { address: 0, key }, 0, needed) {
            // The range is checked last.
            Ok(_) | Err(AccessError::OutOfRange { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn through_window<'a>(
        &'a self,
        pass: Pass<'a>,
        by: Accessor,
        at: Remote,
        length: u64,
        needed: Access,
    ) -> Result<Grant<'a>, AccessError> {
        let (bound, address) = self.window(at.key)?.translate(by, at.key, at.address, length, needed)?;
        // A window ends with the registration that it was bound to, even if another has that key now.
        let region = self.regions.get(&bound.key).filter(|region| Arc::ptr_eq(region, &bound));
        region.ok_or(AccessError::UnknownKey { key: at.key })?.authorize(
            pass,
            by.domain,
            address,
            length,
            Access::empty(),
        )
    }

    /// Binds a window. No worker uses what it was bound to before once this has returned.
    pub fn bind(&self, by: Accessor, bind: Bind) -> Result<(), AccessError> {
        self.window(bind.key)?.bind(by, bind, self.regions.get(&bind.region_key), &self.gate)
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::memory::WindowType;
    use crate::wire::Qpn;

    const BY: Accessor = Accessor { domain: Domain(1), queue_pair: Qpn::MANAGEMENT };
    const AT: Remote = Remote { address: 0, key: WINDOW_BIT };
    const BIND: Bind =
        Bind { key: AT.key, region_key: 7, address: 0, length: 8, access: Access::REMOTE_WRITE };

    fn region(access: Access) -> Arc<Region> {
        Arc::new(Region::owning(vec![0; 8].into(), BIND.region_key, BY.domain, access, 0))
    }

    /// Two workers' tables, with a type 1 window that is bound.
    fn tables() -> [Keys; 2] {
        let region = region(Access::LOCAL_WRITE | Access::BIND_WINDOW);
        let window = Arc::new(Window::new(AT.key, BY.domain, WindowType::One));
        [(); 2].map(|()| {
            let mut keys = Keys::default();
            keys.add_region(Arc::clone(&region));
            keys.add_window(Arc::clone(&window));
            keys.bind(BY, BIND).unwrap();
            keys
        })
    }

    #[test]
    fn revoking_a_window_waits_for_another_workers_copy() {
        let ([copying, revoking], is_revoked) = (tables(), &AtomicBool::new(false));
        let grant = copying.remote(BY, AT, 8, Access::REMOTE_WRITE).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                revoking.bind(BY, Bind { length: 0, ..BIND }).unwrap();
                is_revoked.store(true, Ordering::Relaxed);
            });
            std::thread::sleep(std::time::Duration::from_millis(20));
            assert!(!is_revoked.load(Ordering::Relaxed));
            drop(grant);
        });
        assert!(copying.remote(BY, AT, 8, Access::REMOTE_WRITE).is_err());
    }

    #[test]
    fn a_bind_that_races_a_new_registration_does_not_reach_it() {
        let [mut keys, _] = tables();
        keys.add_region(region(Access::empty()));
        let refusal = keys.remote(BY, AT, 8, Access::REMOTE_WRITE).unwrap_err();
        assert_eq!(refusal, AccessError::UnknownKey { key: AT.key });
    }
}
