//! Protection domains.

use std::sync::Arc;

use xroce_datapath::memory::Domain;

use crate::device::{QuotaGuard, Resource};
use crate::{Device, Result};

/// A set of queue pairs and the memory that they may use. Clones are the same domain.
#[derive(Clone, Debug)]
#[doc(alias("PD", "ibv_pd"))]
pub struct ProtectionDomain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    quota: QuotaGuard,
    internal: bool,
}

impl Device {
    /// Creates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        let quota = self.adapter.quotas.take(Resource::Domain)?;
        Ok(ProtectionDomain(Arc::new(Inner { device: self.clone(), quota, internal: false })))
    }

    /// A domain for the device's own use, whose objects count against none of the user's limits.
    pub(crate) fn create_internal_domain(&self) -> Result<ProtectionDomain> {
        let quota = self.adapter.quotas.take(Resource::Internal)?;
        Ok(ProtectionDomain(Arc::new(Inner { device: self.clone(), quota, internal: true })))
    }
}

impl ProtectionDomain {
    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Whether another handle, or an object made in it, is alive.
    #[doc(hidden)]
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn id(&self) -> Domain {
        Domain(self.0.quota.serial)
    }

    /// What an object of this domain counts against.
    pub(crate) fn charge(&self, resource: Resource) -> Resource {
        if self.0.internal { Resource::Internal } else { resource }
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}
