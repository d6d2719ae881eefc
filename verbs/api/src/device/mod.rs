//! A device: one network interface, its workers, and the objects made on it.

mod adapter;
mod gids;
mod history;
mod injection;
mod link;
mod moderator;
mod multicast;
mod port;
mod quota;
mod report;
mod timeline;
mod timer;

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use xroce_datapath::counters::Counters;
use xroce_datapath::engine::Engine;
use xroce_datapath::queue::{Cause, Fault, Notice, Observer};
use xroce_netdev::Interface;
use xroce_share::Outage;

pub(crate) use self::adapter::Adapter;
pub use self::gids::{GidEntry, RoceVersion};
pub use self::history::Failures;
pub(crate) use self::history::QueuePairRecord;
pub(crate) use self::link::Link;
pub(crate) use self::moderator::Period;
pub use self::port::PortStatus;
pub(crate) use self::quota::QuotaGuard;
pub use self::report::PathReport;
use crate::error::Explain;
use crate::events::EventQueue;
use crate::{AsyncEvent, Faults, Limits, Result, Source, diagnostics};

/// A soft RoCE adapter with one port, on which all other objects are made. [Open](Self::open) one on a network
/// interface, or make a [pair in memory](Self::memory_pair).
///
/// Clones are the same device, which closes when they and everything made on it are gone.
#[derive(Clone)]
pub struct Device {
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) events: Arc<EventQueue<AsyncEvent>>,
    /// Empty in a handle that one of the services holds, or it would keep itself alive.
    services: Services,
}

/// What runs on top of a device for as long as that is open: its connection manager and its inspection socket. They
/// end in this order.
pub(crate) type Services = Arc<[Box<dyn Any + Send + Sync>]>;

impl Device {
    /// The port that a device on this interface would have. It needs no privileges and changes nothing.
    pub fn inspect(interface: &str) -> Result<PortStatus> {
        Ok(PortStatus::of(&Interface::open(interface).map_err(Explain::explain)?.state(), u32::MAX))
    }

    /// The driver behind an interface, and the NIC's PCI address if it has one.
    #[doc(hidden)]
    pub fn driver_of(interface: &str) -> (Option<String>, Option<String>) {
        xroce_datapath::netdev::Nic::query(interface)
            .map_or((None, None), |nic| (nic.driver, nic.pci_address))
    }

    pub(crate) fn handle(adapter: &Arc<Adapter>, services: Services) -> Result<Self> {
        let events = EventQueue::new()?;
        adapter.port.subscribe(&events);
        Ok(Self { adapter: Arc::clone(adapter), events, services })
    }

    pub(crate) fn service<T: Any>(&self) -> Option<&T> {
        self.services.iter().find_map(|service| service.downcast_ref())
    }

    /// The same device with an event queue of its own, which gets the port's events and those of
    /// objects made through the new handle.
    #[doc(hidden)]
    pub fn with_own_events(&self) -> Result<Self> {
        Self::handle(&self.adapter, Arc::clone(&self.services))
    }

    /// The sizes that it supports.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> Limits {
        Limits::DEVICE
    }

    /// The state of its port now.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self) -> PortStatus {
        self.adapter.port.status()
    }

    /// Says what keeps its port from carrying traffic, and the command that mends it.
    pub fn check_port(&self) -> Result<()> {
        self.adapter.link.state().check_usable().map_err(Explain::explain)
    }

    /// Whether its interface was deleted. One that returns needs a new device.
    #[doc(hidden)]
    pub fn is_removed(&self) -> bool {
        self.adapter.port.is_removed()
    }

    /// The addresses that it can send from: the filled entries of its GID table. Indexes 0, 1 and 3 are all the primary address.
    #[doc(alias = "ibv_query_gid_table")]
    pub fn gids(&self) -> Vec<GidEntry> {
        self.adapter.port.gids()
    }

    /// One entry of the GID table, or an error that lists those that exist.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex"))]
    pub fn gid(&self, index: u32) -> Result<GidEntry> {
        self.adapter.port.gid(index)
    }

    /// The path that its frames really take.
    pub fn path_report(&self) -> PathReport {
        self.adapter.link.report(self.engine())
    }

    /// Its counters, summed over the workers.
    pub fn counters(&self) -> Counters {
        self.worker_counters().into_iter().fold(Counters::default(), |mut sum, counters| {
            sum += counters;
            sum
        })
    }

    /// Each worker's counters, which show how the load is spread.
    pub fn worker_counters(&self) -> Vec<Counters> {
        self.engine().counters()
    }

    /// Moves packets on this thread, as polling an empty completion queue does. It is never needed,
    /// but a thread that waits by watching memory gets its data sooner if it calls this meanwhile.
    /// Returns whether any packet moved.
    #[inline]
    pub fn progress(&self) -> bool {
        self.engine().poll()
    }

    /// Sends what was posted, and every ACK that is owed. Dropping a queue pair does that for it, so this is
    /// for a process that exits without dropping them. Its peers on this host will not take that for a death.
    pub fn flush(&self) {
        if !self.is_inherited() {
            self.engine().drain();
            self.adapter.link.share().inspect(|share| share.say_goodbye());
        }
    }

    /// Whether this is a forked child's copy of the device. It and its objects may only be dropped.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.engine().is_inherited()
    }

    /// The next asynchronous event, waiting for up to `timeout`, or without end if there is none.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self, timeout: Option<Duration>) -> Option<AsyncEvent> {
        self.events.wait(timeout)
    }

    /// A descriptor that is readable while [`next_event`](Self::next_event) has something.
    #[doc(alias = "async_fd")]
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.adapter.engine
    }

    /// An observer that queues the events of the object that holds `quota`, reports its faults, and
    /// shows every notice to `also`.
    pub(crate) fn observer(
        &self,
        quota: &QuotaGuard,
        source: Source,
        also: impl Fn(&Notice) + Send + Sync + 'static,
    ) -> Observer {
        let (events, owner) = (Arc::clone(&self.events), quota.serial);
        let (history, outage) = (Arc::clone(&self.adapter.history), self.adapter.link.outage());
        let may_be_injected = self.adapter.config.inject.as_ref().is_some_and(Faults::may_silence_peers);
        Arc::new(move |notice| {
            also(&notice);
            match notice {
                Notice::Event(event) => events.post(owner, AsyncEvent { event, source }),
                // Any stranger can fail a receive of queue pair 1, and the application has no part in it.
                Notice::Fault(fault) if fault.queue_pair == crate::Qpn::MANAGEMENT => {}
                Notice::Fault(fault) => {
                    let is_suspect = may_be_injected && matches!(fault.cause, Cause::NoAnswer { .. });
                    let suspicion =
                        || is_suspect.then(|| format!("{fault}; or the injected faults are the cause"));
                    let excuse = excuse(&fault, &outage).or_else(suspicion);
                    let line: &dyn std::fmt::Display = excuse.as_ref().map_or(&fault, |excuse| excuse);
                    history.note_failure(line);
                    diagnostics::say(line);
                }
                Notice::Completion | Notice::Held => {}
            }
        })
    }
}

/// What to say in place of a peer's silence, when it is this device that is cut off.
fn excuse(Fault { queue_pair, cause }: &Fault, outage: &Outage) -> Option<String> {
    let Cause::NoAnswer { peer, path, .. } = cause else { return None };
    let outage = outage.cause()?;
    let proviso = if path.local { " if that is another user's" } else { "" };
    Some(format!("QP {queue_pair}: cannot reach QP {peer} at {path}{proviso}, since {outage}"))
}

/// Whether two handles are to one device.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.adapter, &other.adapter)
    }
}

impl Eq for Device {}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Device").field(&self.port().interface).finish()
    }
}
