//! Queue pairs: creating and destroying them. Their transitions, connecting, posting and lent
//! frames have a module each.

mod attributes;
mod connect;
mod frames;
mod modify;
mod post;
mod request;

use std::sync::Arc;

use xroce_datapath::counters::QueuePairCounters;
use xroce_datapath::engine::Doorbell;
use xroce_datapath::queue::{Fault, Notice, Polled, Producer, ReceiveQueue, Wqe, send_queue};
use xroce_datapath::reserve::Claim;
use xroce_datapath::sync::Mutex;
use xroce_datapath::transport::{self, Parts, SharedState, State};
use xroce_datapath::wire::{Gid, Mtu, Psn, Qpn, Service};

pub use self::attributes::Attributes;
pub use self::connect::{ConnectOptions, Endpoint};
pub use self::frames::{FrameBuffer, FrameUse};
pub use self::post::SendBatch;
pub use self::request::{Data, SendRequest};
use crate::device::QuotaGuard;
use crate::limits::{Resource, claim_memory, work_queue_bytes};
use crate::{
    Address, CompletionQueue, Device, Error, ErrorKind, Limits, ProtectionDomain, Result, SharedReceiveQueue,
    Source,
};

/// The sizes of a queue pair's work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacities {
    /// Requests on the send queue, 128 by default. Each holds its place until its completion, or a later
    /// one of this queue, has been polled.
    #[doc(alias = "max_send_wr")]
    pub send_depth: u32,
    /// Posted receives, 128 by default.
    #[doc(alias = "max_recv_wr")]
    pub receive_depth: u32,
    /// The [`Slice`](crate::Slice)s in one request on the send queue, 1 by default.
    #[doc(alias = "max_send_sge")]
    pub send_pieces: u32,
    /// Those in one receive, 1 by default.
    #[doc(alias = "max_recv_sge")]
    pub receive_pieces: u32,
    /// Inline data of one request, 64 bytes by default.
    #[doc(alias = "max_inline_data")]
    pub inline_bytes: u32,
}

impl Default for Capacities {
    fn default() -> Self {
        Self { send_depth: 128, receive_depth: 128, send_pieces: 1, receive_pieces: 1, inline_bytes: 64 }
    }
}

/// What a queue pair is created with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueuePairOptions {
    /// Whether it is reliable, and whether it is connected to one peer.
    pub service: Service,
    /// Where its send queue's completions go.
    #[doc(alias = "send_cq")]
    pub send_completions: CompletionQueue,
    /// Where its receives' completions go.
    #[doc(alias = "recv_cq")]
    pub receive_completions: CompletionQueue,
    /// Take receives from here, and have no receive queue of its own.
    pub shared_receives: Option<SharedReceiveQueue>,
    /// The sizes of its queues.
    pub capacities: Capacities,
    /// Whether every request is signalled, whatever it says itself.
    #[doc(alias = "sq_sig_all")]
    pub signal_all: bool,
    /// Its first worker. By default queue pairs go to each worker in turn.
    pub worker: Option<usize>,
    /// The name that events give it.
    #[doc(alias = "qp_context")]
    pub tag: u64,
    /// Whether it goes without its own copy of what it sends to a multicast group.
    #[doc(alias = "IBV_QP_CREATE_BLOCK_SELF_MCAST_LB")]
    pub blocks_own_multicast: bool,
    /// Whether its completions that are not yet polled go with it. If so, it must not be dropped during a poll.
    #[doc(hidden)]
    pub purges_on_drop: bool,
}

impl QueuePairOptions {
    /// The defaults, with one completion queue for both directions.
    pub fn new(service: Service, completions: &CompletionQueue) -> Self {
        Self {
            service,
            send_completions: completions.clone(),
            receive_completions: completions.clone(),
            shared_receives: None,
            capacities: Capacities::default(),
            signal_all: false,
            worker: None,
            tag: 0,
            blocks_own_multicast: false,
            purges_on_drop: false,
        }
    }

    /// The defaults for a reliable connection.
    pub fn reliable(completions: &CompletionQueue) -> Self {
        Self::new(Service::ReliableConnected, completions)
    }

    /// Returns the memory for its queues.
    fn check(&self, device: &Device) -> Result<Claim> {
        let (wanted, limits) = (self.capacities, Limits::DEVICE);
        Error::check_limit("work requests on a send queue", wanted.send_depth, limits.work_requests)?;
        Error::check_limit("work requests on a receive queue", wanted.receive_depth, limits.work_requests)?;
        Error::check_limit("pieces in a send", wanted.send_pieces, limits.pieces)?;
        Error::check_limit("pieces in a receive", wanted.receive_pieces, limits.pieces)?;
        Error::check_limit("inline bytes", wanted.inline_bytes, limits.inline_bytes)?;
        let sends = work_queue_bytes(wanted.send_depth, wanted.send_pieces, wanted.inline_bytes);
        let receives = work_queue_bytes(wanted.receive_depth, wanted.receive_pieces, 0);
        match (self.worker, device.engine().workers()) {
            (Some(worker), workers) if worker >= workers => {
                Err(Error::invalid(format!("worker {worker} does not exist; use 0 to {}", workers - 1)))
            }
            _ => claim_memory("the queue pair", sends + receives),
        }
    }
}

/// A send queue and a receive queue, and the transport between them and a peer's: RDMA's socket.
///
/// [Create](ProtectionDomain::create_queue_pair) one, connect it with [`cm::connect`](crate::cm::connect) or
/// [`connect`](Self::connect), and post [sends](Self::post_send) and [receives](Self::post_receive). Their outcomes
/// arrive on its [`CompletionQueue`]s.
///
/// Clones are the same queue pair. When the last is dropped, what was posted leaves first, and requests that are still
/// outstanding then end without completions.
#[derive(Clone)]
pub struct QueuePair(Arc<Inner>);

/// The posting side of a send queue.
struct SendQueue {
    ring: Producer<Wqe>,
    /// What WQEs are cut by. A datagram is one packet, or fails.
    mtu: Mtu,
    /// Whether its peer is another process on this host.
    is_on_lane: bool,
}

struct Inner {
    number: Qpn,
    options: QueuePairOptions,
    domain: ProtectionDomain,
    sends: Mutex<SendQueue>,
    polled: Arc<Polled>,
    /// What its completion queue calls the send queue.
    send_serial: u32,
    receives: Arc<ReceiveQueue>,
    state: Arc<SharedState>,
    doorbell: Arc<Doorbell>,
    first_psn: Psn,
    last_fault: Arc<Mutex<Option<Arc<Fault>>>>,
    /// Held throughout a transition.
    address: Mutex<Option<Address>>,
    groups: Mutex<Box<[Gid]>>,
    quota: QuotaGuard,
}

impl ProtectionDomain {
    /// Creates a queue pair in the reset state.
    #[doc(alias("ibv_create_qp", "rdma_create_qp"))]
    pub fn create_queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        if options.service == Service::XrcTarget {
            return Err(Error::invalid("an XRC_RECV queue pair belongs to an XRC domain; create it in one"));
        }
        self.create_numbered(options, |parts, doorbell| {
            self.device().engine().create_queue_pair(parts, doorbell, options.worker)
        })
    }

    /// Creates QP 1, of which a device has one at most.
    pub(crate) fn create_management_queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        self.create_numbered(options, |parts, doorbell| {
            Some(self.device().engine().create_management_queue_pair(parts, doorbell))
        })
    }

    pub(crate) fn create_numbered(
        &self,
        options: &QueuePairOptions,
        install: impl FnOnce(Parts, &Arc<Doorbell>) -> Option<Qpn>,
    ) -> Result<QueuePair> {
        let (device, mut options) = (self.device(), options.clone());
        if options.shared_receives.is_some() || options.service == Service::XrcInitiator {
            (options.capacities.receive_depth, options.capacities.receive_pieces) = (0, 0);
        }
        let _memory = options.check(device)?;
        let (sizes, quota) =
            (options.capacities, device.adapter.quotas.take(self.charge(Resource::QueuePair))?);
        let receives = match &options.shared_receives {
            Some(shared) => shared.queue(self)?,
            None => Arc::new(ReceiveQueue::new(self.id(), sizes.receive_depth, sizes.receive_pieces, None)),
        };
        let (producer, consumer) = send_queue(sizes.send_depth, sizes.send_pieces, sizes.inline_bytes);
        device.adapter.if_locking(|| producer.lock_memory().and_then(|()| receives.lock_memory()))?;
        let (state, doorbell, last_fault): (Arc<SharedState>, Arc<Doorbell>, Arc<Mutex<_>>) =
            Default::default();
        let (remembered, polled) = (Arc::clone(&last_fault), Arc::default());
        let parts = Parts {
            service: options.service,
            domain: self.id(),
            sends: consumer,
            receives: Arc::clone(&receives),
            send_completions: options.send_completions.queue(device)?.send_writer(&polled),
            receive_completions: options.receive_completions.queue(device)?.writer(),
            shared_state: Arc::clone(&state),
            observer: device.observer(&quota, Source::QueuePair(options.tag), move |notice| {
                if let Notice::Fault(fault) = notice {
                    *remembered.lock() = Some(Arc::clone(fault));
                }
            }),
        };
        let send_serial = parts.send_completions.send_queue();
        let number = install(parts, &doorbell).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "no queue pair number is free; destroy some first")
        })?;
        Ok(QueuePair(Arc::new(Inner {
            number,
            options,
            domain: self.clone(),
            sends: Mutex::new(SendQueue { ring: producer, mtu: Mtu::Bytes4096, is_on_lane: false }),
            polled,
            send_serial,
            receives,
            state,
            doorbell,
            first_psn: Psn::new(xroce_datapath::random().u32(..)),
            last_fault,
            address: Mutex::default(),
            groups: Mutex::default(),
            quota,
        })))
    }
}

impl QueuePair {
    /// The number that peers address it by, and that its completions carry.
    #[inline]
    #[doc(alias("QPN", "qp_num"))]
    pub fn number(&self) -> Qpn {
        self.0.number
    }

    /// What it was created with.
    pub fn options(&self) -> &QueuePairOptions {
        &self.0.options
    }

    /// The domain whose memory it may use.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// Its state now. A failed request moves it to an error state with no call of the application's.
    #[inline]
    pub fn state(&self) -> State {
        self.0.state.get()
    }

    /// A view of its state that does not keep it alive.
    pub(crate) fn shared_state(&self) -> Arc<SharedState> {
        Arc::clone(&self.0.state)
    }

    /// Why a request last failed on it, its own or a peer's.
    pub fn last_fault(&self) -> Option<Error> {
        self.0.last_fault.lock().as_ref().map(|fault| Error::new(ErrorKind::WorkFailed, fault.to_string()))
    }

    /// What it has sent, received and resent.
    pub fn counters(&self) -> QueuePairCounters {
        self.on_worker(|it| it.counters())
    }

    /// The worker that runs it now. A connected queue pair moves to the one where its data arrives.
    pub fn worker(&self) -> usize {
        self.device().engine().home_of(self.number())
    }

    /// Has a datagram queue pair get one copy of everything sent to a group, and joins the IP group.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach(&self, group: Gid) -> Result<()> {
        if self.0.options.service != Service::UnreliableDatagram {
            return Err(Error::invalid("only a UD queue pair can be attached to a multicast group"));
        }
        let mut groups = self.0.groups.lock();
        self.device().adapter.attach(group, self.number())?;
        if !groups.contains(&group) {
            *groups = groups.iter().copied().chain([group]).collect();
        }
        Ok(())
    }

    /// Undoes [`attach`](Self::attach), as dropping the queue pair also does.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach(&self, group: Gid) -> Result<()> {
        let mut groups = self.0.groups.lock();
        *groups = groups.iter().copied().filter(|&attached| attached != group).collect();
        self.device().adapter.detach(group, self.number())
    }

    /// Whether it is attached to any multicast group.
    #[doc(hidden)]
    pub fn is_attached(&self) -> bool {
        !self.0.groups.lock().is_empty()
    }

    #[inline]
    fn device(&self) -> &Device {
        self.0.domain.device()
    }

    /// Runs `command` between two steps of the worker that has the queue pair.
    fn on_worker<R: Send + 'static>(
        &self,
        command: impl FnOnce(&mut transport::QueuePair) -> R + Send + 'static,
    ) -> R {
        self.device().engine().with_queue_pair(self.number(), command)
    }
}

impl Inner {
    fn purge_completions(&self) {
        self.options.send_completions.purge(self.number);
        self.options.receive_completions.purge(self.number);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let device = self.domain.device();
        if device.is_inherited() {
            return;
        }
        for &group in self.groups.lock().iter() {
            device.adapter.detach(group, self.number).unwrap_or_else(crate::diagnostics::say);
        }
        device.adapter.history.note_last_state(device.engine(), self.number);
        device.engine().destroy_queue_pair(self.number);
        device.adapter.link.share().inspect(|share| share.disconnect(self.number));
        if self.options.purges_on_drop {
            self.purge_completions();
        }
        self.options.send_completions.forget_send_queue(self.send_serial);
        device.events.forget(self.quota.serial);
    }
}

impl std::fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QueuePair({} {} in {})", self.0.options.service, self.number(), self.state())
    }
}
