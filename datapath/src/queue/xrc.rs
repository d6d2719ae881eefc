//! XRC's shared receive queues. Each request names one, which gives it a receive, a completion queue, and the
//! protection domain that its key must be of.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;

use super::completion_queue::CompletionQueue;
use super::notice::Cause;
use super::receive::ReceiveQueue;
use crate::memory::Domain;

/// A shared receive queue of an XRC domain.
pub struct XrcSrq {
    xrc_domain: Domain,
    pub(crate) receives: Arc<ReceiveQueue>,
    pub(crate) completions: Arc<CompletionQueue>,
    is_destroyed: AtomicBool,
}

impl XrcSrq {
    /// One that the targets of `xrc_domain` may use.
    pub fn new(
        xrc_domain: Domain,
        receives: Arc<ReceiveQueue>,
        completions: Arc<CompletionQueue>,
    ) -> Arc<Self> {
        Arc::new(Self { xrc_domain, receives, completions, is_destroyed: false.into() })
    }

    /// Whether it has left the tables. A receive of it that a target still holds must not complete.
    pub(crate) fn is_destroyed(&self) -> bool {
        self.is_destroyed.load(Ordering::Acquire)
    }
}

/// One worker's table of the device's, by number.
#[derive(Default)]
pub struct XrcSrqs(FxHashMap<u32, Arc<XrcSrq>>);

impl XrcSrqs {
    pub(crate) fn add(&mut self, number: u32, srq: Arc<XrcSrq>) {
        self.0.insert(number, srq);
    }

    pub(crate) fn remove(&mut self, number: u32) {
        self.0.remove(&number).inspect(|srq| srq.is_destroyed.store(true, Ordering::Release));
    }

    /// The one that a request to a target of `xrc_domain` names.
    #[inline]
    pub(crate) fn find(&self, number: u32, xrc_domain: Domain) -> Result<&Arc<XrcSrq>, Cause> {
        self.0.get(&number).filter(|srq| srq.xrc_domain == xrc_domain).ok_or(Cause::UnknownSrq { number })
    }
}
