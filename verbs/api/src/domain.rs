//! Protection domains.

use std::sync::Arc;

use xroce_datapath::memory::Domain;

use crate::device::QuotaGuard;
use crate::limits::Resource;
use crate::{Device, Result};

/// A set of queue pairs and the memory that they may use: a key works only through a queue pair of its own domain.
/// Most programs need one. Clones are the same domain.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    id: Domain,
    internal: bool,
    /// The domain that it is another name for.
    _original: Option<ProtectionDomain>,
    _quota: QuotaGuard,
}

impl Device {
    /// Creates a protection domain, in which memory is registered and queue pairs are made.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        self.add_domain(Resource::Domain, None)
    }

    /// The same domain under a name of its own, whose users are counted apart and tell this handle of their events.
    #[doc(hidden)]
    pub fn alias_domain(&self, original: &ProtectionDomain) -> Result<ProtectionDomain> {
        self.add_domain(Resource::Domain, Some(original.clone()))
    }

    /// A domain for the device's own use, whose objects count against none of the user's limits.
    pub(crate) fn create_internal_domain(&self) -> Result<ProtectionDomain> {
        self.add_domain(Resource::Internal, None)
    }

    fn add_domain(&self, resource: Resource, original: Option<ProtectionDomain>) -> Result<ProtectionDomain> {
        let (quota, internal) = (self.adapter.quotas.take(resource)?, matches!(resource, Resource::Internal));
        let id = original.as_ref().map_or(Domain(quota.serial), ProtectionDomain::id);
        Ok(ProtectionDomain(Arc::new(Inner {
            device: self.clone(),
            id,
            internal,
            _original: original,
            _quota: quota,
        })))
    }
}

impl ProtectionDomain {
    /// The device that it was created on, which it keeps open.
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
        self.0.id
    }

    /// What an object of this domain counts against.
    pub(crate) fn charge(&self, resource: Resource) -> Resource {
        if self.0.internal { Resource::Internal } else { resource }
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for ProtectionDomain {}
