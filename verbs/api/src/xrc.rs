//! XRC domains and their targets (IBA annex A14), which all handles of a device in this process can share.
//!
//! A target is the receiving end of a connection. It has no queues of its own: each request names a shared receive
//! queue of the domain.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use xroce_datapath::queue::Notice;
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::{Qpn, Service};

use crate::device::QuotaGuard;
use crate::events::EventQueue;
use crate::limits::Resource;
use crate::{
    AsyncEvent, Capacities, CompletionQueue, Device, Error, Limits, ProtectionDomain, QueuePair,
    QueuePairOptions, Result, SharedReceiveQueue, Source,
};

/// A handle on an XRC domain. Clones are the same handle.
#[derive(Clone)]
#[doc(alias("XRCD", "ibv_xrcd"))]
pub struct XrcDomain(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    device: Device,
}

struct Shared {
    /// It has no keys, and stands for the XRC domain on the workers.
    domain: ProtectionDomain,
    /// What a target is made with, and never uses.
    options: QueuePairOptions,
    targets: Mutex<HashMap<Qpn, Weak<Target>>>,
}

struct Target {
    queue_pair: QueuePair,
    listeners: Arc<Mutex<Vec<Listener>>>,
    shared: Arc<Shared>,
}

/// Where one handle on a target gets its events.
struct Listener {
    events: Arc<EventQueue<AsyncEvent>>,
    owner: u64,
    tag: u64,
}

/// A handle on a target, which lasts until the last of them is dropped.
pub struct XrcTarget {
    target: Arc<Target>,
    domain: XrcDomain,
    quota: QuotaGuard,
}

impl Device {
    /// Creates an XRC domain.
    #[doc(hidden)]
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        let (domain, completions) =
            (self.create_domain()?, self.create_completion_queue_as(Resource::Internal, 1, None, 0)?);
        let options = QueuePairOptions {
            shared_receives: Some(domain.create_shared_receive_queue(1, Limits::DEVICE.pieces, 0)?),
            capacities: Capacities {
                send_depth: 0,
                send_pieces: 0,
                inline_bytes: 0,
                ..Capacities::default()
            },
            ..QueuePairOptions::new(Service::XrcTarget, &completions)
        };
        let shared = Arc::new(Shared { domain, options, targets: Mutex::default() });
        Ok(XrcDomain(Arc::new(Handle { shared, device: self.clone() })))
    }
}

impl XrcDomain {
    /// Another handle, whose targets tell their events to `device`. `None` if that is another device.
    pub fn open_on(&self, device: &Device) -> Option<Self> {
        let handle = || Handle { shared: Arc::clone(&self.0.shared), device: device.clone() };
        (*device == self.0.device).then(|| Self(Arc::new(handle())))
    }

    /// Whether a clone of this handle, or an object made through it, is alive.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Creates a shared receive queue. Requests that name it are held to the keys of `domain`, and their receives
    /// complete on `completions`.
    pub fn create_shared_receive_queue(
        &self,
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        depth: u32,
        pieces: u32,
        tag: u64,
    ) -> Result<SharedReceiveQueue> {
        if *domain.device() != self.0.device {
            return Err(Error::invalid(
                "the XRC domain belongs to another device; open it on the queue's own",
            ));
        }
        domain.create_xrc_srq((depth, pieces, tag), (&self.0.shared.domain, self.0.clone()), completions)
    }

    /// Creates a target in the reset state. Events name this handle on it by `tag`.
    pub fn create_target(&self, tag: u64) -> Result<XrcTarget> {
        let (shared, listeners) = (Arc::clone(&self.0.shared), Arc::<Mutex<Vec<Listener>>>::default());
        let queue_pair = shared.domain.create_numbered(&shared.options, |mut parts, doorbell| {
            let (listeners, report) = (Arc::clone(&listeners), parts.observer);
            parts.observer = Arc::new(move |notice| match notice {
                Notice::Event(event) => {
                    listeners.lock().iter().for_each(|Listener { events, owner, tag }| {
                        events.post(*owner, AsyncEvent { event, source: Source::QueuePair(*tag) });
                    })
                }
                other => report(other),
            });
            self.0.device.engine().create_queue_pair(parts, doorbell, None)
        })?;
        let target = Arc::new(Target { queue_pair, listeners, shared });
        target.shared.targets.lock().insert(target.queue_pair.number(), Arc::downgrade(&target));
        self.listen_to(target, tag)
    }

    /// Another handle on a target of the domain.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_target(&self, number: Qpn, tag: u64) -> Result<XrcTarget> {
        let target = self.0.shared.targets.lock().get(&number).and_then(Weak::upgrade).ok_or_else(|| {
            Error::invalid(format!(
                "QP {number} is no XRC_RECV queue pair that this process has in the domain; each process needs its own"
            ))
        })?;
        self.listen_to(target, tag)
    }

    fn listen_to(&self, target: Arc<Target>, tag: u64) -> Result<XrcTarget> {
        let (device, domain) = (&self.0.device, self.clone());
        let quota = device.adapter.quotas.take(Resource::Internal)?;
        target.listeners.lock().push(Listener {
            events: Arc::clone(&device.events),
            owner: quota.serial,
            tag,
        });
        Ok(XrcTarget { target, domain, quota })
    }
}

impl XrcTarget {
    /// The queue pair, to be connected as any other.
    pub fn queue_pair(&self) -> &QueuePair {
        &self.target.queue_pair
    }
}

impl Drop for XrcTarget {
    fn drop(&mut self) {
        let device = &self.domain.0.device;
        if !device.is_inherited() {
            self.target.listeners.lock().retain(|listener| listener.owner != self.quota.serial);
            device.events.forget(self.quota.serial);
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if !self.shared.domain.device().is_inherited() {
            self.shared.targets.lock().remove(&self.queue_pair.number());
        }
    }
}

impl std::fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.0.shared.domain.id().0).finish()
    }
}

impl std::fmt::Debug for XrcTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.queue_pair().fmt(f)
    }
}
