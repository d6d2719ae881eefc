//! The count of a device's objects against its limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use xroce_datapath::reserve::Claim;

use super::injection::Injection;
use crate::error::Explain;
use crate::faults::Fault;
use crate::limits::Resource;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Quotas {
    live: [AtomicU32; Resource::Internal as usize + 1],
    issued: AtomicU64,
    workers: usize,
    injection: Option<Arc<Injection>>,
}

impl Quotas {
    pub fn new(workers: usize, injection: Option<Arc<Injection>>) -> Self {
        static DEVICES: AtomicU64 = AtomicU64::new(0);
        Self {
            live: Default::default(),
            issued: (DEVICES.fetch_add(1, Ordering::Relaxed) << 44).into(),
            workers,
            injection,
        }
    }

    pub fn take(self: &Arc<Self>, resource: Resource) -> Result<QuotaGuard> {
        self.injection.iter().try_for_each(|it| it.check_call(Fault::Creation(resource)))?;
        let (limit, name) = resource.limit();
        let _memory = match resource {
            // They are few, and a process that is out of memory must still be able to disconnect.
            Resource::Internal => Claim::default(),
            _ => Claim::new(resource.later_bytes(self.workers)).map_err(Explain::explain)?,
        };
        self.live[resource as usize]
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |live| (live < limit).then(|| live + 1))
            .map_err(|_| {
                Error::new(
                    ErrorKind::Exhausted,
                    format!("the device has its limit of {limit} {name}; destroy some first"),
                )
            })?;
        Ok(QuotaGuard {
            serial: self.issued.fetch_add(1, Ordering::Relaxed) + 1,
            resource,
            quotas: Arc::clone(self),
            _memory,
        })
    }
}

/// One object's place in the count.
#[derive(Debug)]
pub(crate) struct QuotaGuard {
    /// Never zero, and different for every object of the process, since devices may share a channel.
    pub serial: u64,
    resource: Resource,
    quotas: Arc<Quotas>,
    _memory: Claim,
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        self.quotas.live[self.resource as usize].fetch_sub(1, Ordering::Relaxed);
    }
}
