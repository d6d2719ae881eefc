//! Shared receive queues.

use std::sync::Arc;

use xroce_datapath::memory::Slice;
use xroce_datapath::queue::ReceiveQueue;
use xroce_datapath::reserve::Claim;

use crate::device::{QuotaGuard, Resource, claim_memory, work_queue_bytes};
use crate::{Error, ErrorKind, Limits, ProtectionDomain, Result, Source};

/// Receives that several queue pairs draw on. Clones are the same queue.
#[derive(Clone)]
#[doc(alias("SRQ", "ibv_srq"))]
pub struct SharedReceiveQueue(Arc<Inner>);

struct Inner {
    queue: Arc<ReceiveQueue>,
    domain: ProtectionDomain,
    quota: QuotaGuard,
}

fn check_sizes(depth: u32, pieces: u32) -> Result<Claim> {
    if depth == 0 {
        return Err(Error::invalid("a shared receive queue needs room for at least one request"));
    }
    Error::check_limit("work requests", depth, Limits::DEVICE.work_requests)?;
    Error::check_limit("pieces", pieces, Limits::DEVICE.pieces)?;
    claim_memory("the shared receive queue", work_queue_bytes(depth, pieces, 0))
}

/// Posts to a shared receive queue or a queue pair's own.
#[inline]
pub(crate) fn post(queue: &ReceiveQueue, id: u64, pieces: &[Slice]) -> Result<()> {
    if pieces.len() <= queue.max_sges as usize && queue.post(id, pieces) {
        Ok(())
    } else {
        Err(refusal(queue, pieces.len()))
    }
}

#[cold]
fn refusal(queue: &ReceiveQueue, count: usize) -> Error {
    match queue.max_sges as usize {
        limit if count > limit => Error::invalid(format!(
            "a receive of {count} pieces is more than its queue's {limit}; create the queue with more"
        )),
        _ => Error::new(
            ErrorKind::QueueFull,
            "the receive queue is full; wait for a receive to complete, or make it deeper",
        ),
    }
}

impl ProtectionDomain {
    /// Creates a queue of `depth` receives with up to `pieces` pieces each. Events name it by `tag`.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_shared_receive_queue(
        &self,
        depth: u32,
        pieces: u32,
        tag: u64,
    ) -> Result<SharedReceiveQueue> {
        let _memory = check_sizes(depth, pieces)?;
        let quota = self.device().adapter.quotas.take(Resource::SharedReceiveQueue)?;
        let observer = self.device().observer(&quota, Source::SharedReceiveQueue(tag), |_| {});
        let queue = Arc::new(ReceiveQueue::new(self.id(), depth, pieces, Some(observer)));
        self.device().adapter.if_locking(|| queue.lock_memory())?;
        Ok(SharedReceiveQueue(Arc::new(Inner { queue, domain: self.clone(), quota })))
    }
}

impl SharedReceiveQueue {
    /// Posts a receive for the next message on any of its queue pairs.
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&self, id: u64, pieces: &[Slice]) -> Result<()> {
        post(&self.0.queue, id, pieces)
    }

    /// How many receives fit.
    pub fn depth(&self) -> u32 {
        self.0.queue.depth()
    }

    /// The most pieces in one receive.
    pub fn pieces(&self) -> u32 {
        self.0.queue.max_sges
    }

    /// The limit that is armed, or zero.
    pub fn limit(&self) -> u32 {
        self.0.queue.limit()
    }

    /// Asks for one event when a message leaves fewer than `limit` receives. Zero disarms it.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        let depth = self.depth();
        if limit > depth {
            return Err(Error::invalid(format!(
                "a limit of {limit} is above the queue's depth of {depth}; lower it"
            )));
        }
        self.0.queue.set_limit(limit);
        Ok(())
    }

    /// Changes how many receives fit, keeping those that are posted, while traffic goes on.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let _memory = check_sizes(depth, self.pieces())?;
        self.0.queue.resize(depth).map_err(|posted| {
            Error::invalid(format!("{posted} receives are posted, which a depth of {depth} cannot hold"))
        })?;
        self.0.domain.device().adapter.if_locking(|| self.0.queue.lock_memory())
    }

    /// Whether another handle, or a queue pair that uses it, is alive.
    #[doc(hidden)]
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn queue(&self, user: &ProtectionDomain) -> Result<Arc<ReceiveQueue>> {
        if !Arc::ptr_eq(&self.0.domain.device().adapter, &user.device().adapter) {
            return Err(Error::invalid(
                "the shared receive queue belongs to another device; create it on the queue pair's own",
            ));
        }
        Ok(Arc::clone(&self.0.queue))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.domain.device().is_inherited() {
            self.domain.device().events.forget(self.quota.serial);
        }
    }
}

impl std::fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SharedReceiveQueue").field(&self.0.quota.serial).finish()
    }
}
