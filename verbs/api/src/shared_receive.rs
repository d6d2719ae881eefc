//! Shared receive queues.

use std::sync::Arc;

use xroce_datapath::memory::Slice;
use xroce_datapath::queue::{ReceiveQueue, XrcSrq};
use xroce_datapath::reserve::Claim;

use crate::device::QuotaGuard;
use crate::limits::{Resource, claim_memory, work_queue_bytes};
use crate::{CompletionQueue, Error, ErrorKind, Limits, ProtectionDomain, Result, Source};

/// Receives that several queue pairs [draw on](crate::QueuePairOptions::shared_receives), so that each needs no
/// buffers of its own. Clones are the same queue.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Inner>);

struct Inner {
    xrc: Option<XrcEntry>,
    queue: Arc<ReceiveQueue>,
    domain: ProtectionDomain,
    quota: QuotaGuard,
}

/// A queue's place in an XRC domain.
struct XrcEntry {
    number: u32,
    xrc_domain: ProtectionDomain,
    _completions: CompletionQueue,
    /// Keeps the handle that it was made through in use.
    _handle: Arc<dyn Send + Sync>,
}

impl Drop for XrcEntry {
    fn drop(&mut self) {
        if !self.xrc_domain.device().is_inherited() {
            self.xrc_domain.device().engine().remove_xrc_srq(self.number);
        }
    }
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
        self.add_shared_receive_queue(depth, pieces, tag, |_| Ok(None))
    }

    /// The same in an XRC domain, which `handle` stands for.
    pub(crate) fn create_xrc_srq(
        &self,
        (depth, pieces, tag): (u32, u32, u64),
        (xrc_domain, handle): (&ProtectionDomain, Arc<dyn Send + Sync>),
        completions: &CompletionQueue,
    ) -> Result<SharedReceiveQueue> {
        self.add_shared_receive_queue(depth, pieces, tag, |queue| {
            let srq = XrcSrq::new(
                xrc_domain.id(),
                Arc::clone(queue),
                Arc::clone(completions.queue(self.device())?),
            );
            let number = self.device().engine().add_xrc_srq(srq).ok_or_else(|| {
                Error::new(
                    ErrorKind::Exhausted,
                    "no number is free for an XRC shared receive queue; destroy some first",
                )
            })?;
            Ok(Some(XrcEntry {
                number,
                xrc_domain: xrc_domain.clone(),
                _completions: completions.clone(),
                _handle: handle,
            }))
        })
    }

    fn add_shared_receive_queue(
        &self,
        depth: u32,
        pieces: u32,
        tag: u64,
        enter_xrc_domain: impl FnOnce(&Arc<ReceiveQueue>) -> Result<Option<XrcEntry>>,
    ) -> Result<SharedReceiveQueue> {
        let _memory = check_sizes(depth, pieces)?;
        let quota = self.device().adapter.quotas.take(Resource::SharedReceiveQueue)?;
        let observer = self.device().observer(&quota, Source::SharedReceiveQueue(tag), |_| {});
        let queue = Arc::new(ReceiveQueue::new(self.id(), depth, pieces, Some(observer)));
        self.device().adapter.if_locking(|| queue.lock_memory())?;
        Ok(SharedReceiveQueue(Arc::new(Inner {
            xrc: enter_xrc_domain(&queue)?,
            queue,
            domain: self.clone(),
            quota,
        })))
    }
}

impl SharedReceiveQueue {
    /// Posts a receive for the next message on any of its queue pairs.
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&self, id: u64, pieces: &[Slice]) -> Result<()> {
        post(&self.0.queue, id, pieces)
    }

    /// The number by which XRC requests name it, if it is of an XRC domain.
    #[doc(hidden)]
    pub fn xrc_number(&self) -> Option<u32> {
        self.0.xrc.as_ref().map(|entry| entry.number)
    }

    /// How many receives fit.
    #[doc(alias = "ibv_query_srq")]
    pub fn depth(&self) -> u32 {
        self.0.queue.depth()
    }

    /// The most pieces in one receive.
    pub fn pieces(&self) -> u32 {
        self.0.queue.max_sges
    }

    /// The limit that is armed, or zero.
    #[doc(alias = "srq_limit")]
    pub fn limit(&self) -> u32 {
        self.0.queue.limit()
    }

    /// Asks for one event when a message leaves fewer than `limit` receives. Zero disarms it.
    #[doc(alias("ibv_modify_srq", "IBV_SRQ_LIMIT"))]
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
    #[doc(alias("ibv_modify_srq", "IBV_SRQ_MAX_WR"))]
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
        if self.0.domain.device() != user.device() {
            return Err(Error::invalid(
                "the shared receive queue belongs to another device; create it on the queue pair's own",
            ));
        }
        if self.0.xrc.is_some() {
            return Err(Error::invalid(
                "the shared receive queue is of an XRC domain; give the queue pair a basic one",
            ));
        }
        Ok(Arc::clone(&self.0.queue))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // First, so that no event comes after those that are forgotten.
        self.xrc = None;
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
