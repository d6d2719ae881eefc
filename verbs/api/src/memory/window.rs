//! Memory windows.

use std::sync::Arc;

use xroce_datapath::memory::{Window, WindowType};

use crate::device::QuotaGuard;
use crate::limits::Resource;
use crate::{ProtectionDomain, Result};

/// A remote key that a [work request](crate::SendRequest::bind) opens onto part of a region, far
/// more cheaply than a registration. Dropping it revokes it.
#[derive(Debug)]
pub struct MemoryWindow {
    base_key: u32,
    kind: WindowType,
    domain: ProtectionDomain,
    _quota: QuotaGuard,
}

impl ProtectionDomain {
    /// Creates a window that is not bound.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn create_window(&self, kind: WindowType) -> Result<MemoryWindow> {
        let adapter = &self.device().adapter;
        let quota = adapter.quotas.take(Resource::Window)?;
        let base_key = adapter.keys.lock().window_key();
        adapter.engine.add_window(&Arc::new(Window::new(base_key, self.id(), kind)));
        Ok(MemoryWindow { base_key, kind, domain: self.clone(), _quota: quota })
    }
}

impl MemoryWindow {
    /// The key that it has when bound with `tag`. Use a new tag for each bind, so that the last
    /// bind's key stays dead.
    #[doc(alias = "rkey")]
    pub fn key(&self, tag: u8) -> u32 {
        self.base_key | u32::from(tag)
    }

    /// Which of the two types it was created as.
    pub fn kind(&self) -> WindowType {
        self.kind
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        self.domain.device().adapter.revoke(self.base_key);
    }
}
