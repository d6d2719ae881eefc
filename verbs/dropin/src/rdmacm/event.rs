//! Event channels, and events as C sees them.
//!
//! An event points to its id, so an id outlives every event of its that has not been acknowledged.
//! A connection request counts as the listener's event.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::sync::Condvar;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use xroce::cm::{self, Event, Failure, Key, Offer};
use xroce_datapath::fork;
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::id::CmId;
use crate::abi::{Attempt, Errno, MinusOne, Pointee, Result, sys};
use crate::process::PerProcess;

#[repr(C)]
pub(crate) struct EventChannel {
    c: sys::rdma_event_channel,
    pub(super) events: cm::Channel,
    fork_generation: u64,
    /// The thread that last asked for an event, or zero.
    reader: AtomicI32,
}

/// How many destroyed channels are kept for a reader that is late.
const MAX_RETIRED: usize = 16;

fn this_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

impl Pointee for EventChannel {
    type C = sys::rdma_event_channel;

    /// A child shares the descriptor, and would take the parent's wake-ups from it.
    fn check(&self) -> Result<()> {
        if self.fork_generation != fork::generation() {
            return Err(Errno(libc::EIO)
                .because("a forked child cannot use its parent's event channel; create one in the child"));
        }
        Ok(())
    }
}

impl EventChannel {
    pub(super) fn new() -> Result<Box<Self>> {
        let events = cm::Channel::new()?;
        Ok(Box::new(Self {
            c: sys::rdma_event_channel { fd: events.as_fd().as_raw_fd() },
            events,
            fork_generation: fork::generation(),
            reader: AtomicI32::new(0),
        }))
    }

    /// Programs such as rping destroy a channel while their event thread is on its way back to it,
    /// and exit with an error unless that thread just waits. So such a channel is kept for a while.
    fn destroy(self: Box<Self>) {
        if ![0, this_thread()].contains(&self.reader.load(Ordering::Relaxed)) {
            let mut retired = REGISTRY.get().retired.lock();
            retired.push_front(self);
            retired.truncate(MAX_RETIRED);
        }
    }
}

/// The ids that events may be about, each with the number of its events that the program holds.
#[derive(Default)]
struct Registry {
    ids: Mutex<HashMap<Key, Registered>>,
    acknowledged: Condvar,
    retired: Mutex<VecDeque<Box<EventChannel>>>,
}

static REGISTRY: PerProcess<Registry> = PerProcess::new();

struct Registered {
    /// The id's address, or `None` once it is being destroyed.
    id: Option<usize>,
    held_events: usize,
}

fn ids() -> MutexGuard<'static, HashMap<Key, Registered>> {
    REGISTRY.get().ids.lock()
}

pub(super) fn register(id: &CmId) {
    ids().insert(id.id.key(), Registered { id: Some(id.as_c().expose_provenance()), held_events: 0 });
}

/// Stops the id's events, and waits for those that the program holds.
pub(super) fn unregister(id: &CmId) {
    let key = id.id.key();
    ids().entry(key).and_modify(|registered| registered.id = None);
    when_acknowledged(id, || ());
    ids().remove(&key);
}

/// Waits until the program holds no event of `id`, and lets it take none while `action` runs.
pub(super) fn when_acknowledged(id: &CmId, action: impl FnOnce()) {
    let key = id.id.key();
    let _ids = REGISTRY
        .get()
        .acknowledged
        .wait_while(ids(), |ids| ids.get(&key).is_some_and(|it| it.held_events > 0));
    action();
}

/// Keeps an id alive.
struct Hold(*const CmId);

impl Hold {
    fn id(&self) -> &CmId {
        // SAFETY: `unregister` waits for every hold before the id is freed.
        unsafe { &*self.0 }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        ids().entry(self.id().id.key()).and_modify(|registered| registered.held_events -= 1);
        REGISTRY.get().acknowledged.notify_all();
    }
}

#[repr(C)]
pub(super) struct CmEvent {
    pub c: sys::rdma_cm_event,
    _private_data: Vec<u8>,
    _hold: Hold,
}

impl CmEvent {
    /// The channel's next event, if it has one whose id still exists.
    pub fn take(channel: &cm::Channel) -> Result<Option<Box<Self>>> {
        loop {
            let mut ids = ids();
            let Some((key, event)) = channel.take() else { return Ok(None) };
            let Some(Registered { id: Some(address), held_events }) = ids.get_mut(&key) else { continue };
            *held_events += 1;
            let hold = Hold(std::ptr::with_exposed_provenance(*address));
            drop(ids);
            let mut private_data = Vec::new();
            if let Some(c) = translate(hold.id(), event, &mut private_data)? {
                return Ok(Some(Box::new(Self { c, _private_data: private_data, _hold: hold })));
            }
        }
    }

    /// How a synchronous call that got this event ends.
    pub fn outcome(&self) -> Result<()> {
        match self.c.status {
            0 => Ok(()),
            ..0 => Err(Errno(-self.c.status)),
            _ => Err(Errno(libc::ECONNREFUSED)),
        }
    }
}

/// Does what librdmacm does on an event before the program sees it. The result points into `private_data`.
fn translate(id: &CmId, event: Event, private_data: &mut Vec<u8>) -> Result<Option<sys::rdma_cm_event>> {
    let mut c = sys::rdma_cm_event { id: id.as_c(), ..Default::default() };
    (c.event, c.status) = match event {
        Event::AddressResolved | Event::RouteResolved => {
            id.refresh();
            let address = matches!(event, Event::AddressResolved);
            (if address { sys::RDMA_CM_EVENT_ADDR_RESOLVED } else { sys::RDMA_CM_EVENT_ROUTE_RESOLVED }, 0)
        }
        Event::AddressFailed(error) => (sys::RDMA_CM_EVENT_ADDR_ERROR, -Errno::from(error).0),
        Event::Requested(requested, offer) => {
            // SAFETY: an id's channel is a live `EventChannel`.
            let channel =
                (!id.is_synchronous()).then(|| unsafe { &*id.channel.get().cast::<EventChannel>() });
            let requested = CmId::publish(requested, id.ps, channel, id.context.get())?;
            (c.id, c.listen_id) = (requested.as_c(), id.as_c());
            *private_data = describe_offer(&mut c, offer, id.is_datagram());
            (sys::RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        Event::Accepted(offer) => {
            *private_data = describe_offer(&mut c, offer, false);
            id.refresh();
            id.handle_acceptance()
        }
        Event::Established => (sys::RDMA_CM_EVENT_ESTABLISHED, 0),
        Event::Found { queue_pair, qkey, private_data: data } => {
            let ah_attr = id.address_attributes(id.id.peer_address().ok_or(Errno::INVALID)?.ip())?;
            c.param.ud = sys::rdma_ud_param { ah_attr, qp_num: queue_pair.get(), qkey, ..Default::default() };
            *private_data = data;
            (sys::RDMA_CM_EVENT_ESTABLISHED, 0)
        }
        Event::Failed(error) => describe_failure(id, error, private_data),
        Event::Disconnected => (sys::RDMA_CM_EVENT_DISCONNECTED, 0),
        Event::TimewaitOver => (sys::RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        Event::Joined(group) => match id.handle_join(group, &mut c) {
            Ok(true) => (sys::RDMA_CM_EVENT_MULTICAST_JOIN, 0),
            Ok(false) => return Ok(None),
            Err(error) => (sys::RDMA_CM_EVENT_MULTICAST_ERROR, -error.0),
        },
        Event::DeviceRemoved => (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
        _ => return Ok(None),
    };
    // Both members of the union start with these two fields.
    if !private_data.is_empty() {
        c.param.conn.private_data = private_data.as_ptr().cast();
        c.param.conn.private_data_len = private_data.len() as u8;
    }
    Ok(Some(c))
}

/// Fills in the peer's offer as this side would accept it, and returns its private data.
fn describe_offer(c: &mut sys::rdma_cm_event, offer: Offer, datagram: bool) -> Vec<u8> {
    if !datagram {
        c.param.conn = sys::rdma_conn_param {
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            flow_control: offer.flow_control.into(),
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.shared_receive_queue.into(),
            qp_num: offer.queue_pair.get(),
            ..Default::default()
        };
    }
    offer.private_data
}

fn describe_failure(
    id: &CmId,
    error: Failure,
    private_data: &mut Vec<u8>,
) -> (sys::rdma_cm_event_type, c_int) {
    // A refusal by the peer's program is between the two programs. All else deserves its line.
    let refused = matches!(
        error,
        Failure::Rejected { reason: cm::RejectReason::REFUSED, .. }
            | Failure::NotFound { status: cm::LookupStatus::REFUSED, .. }
    );
    if !refused {
        xroce::diagnostics::say(&error);
    }
    match error {
        Failure::Rejected { reason, private_data: data, .. } => {
            let _ = id.flush_queue_pair();
            *private_data = data;
            (sys::RDMA_CM_EVENT_REJECTED, reason.0.into())
        }
        Failure::NotFound { status, private_data: data, .. } => {
            *private_data = data;
            (sys::RDMA_CM_EVENT_UNREACHABLE, status.0.into())
        }
        _ => (sys::RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
    }
}

impl CmId {
    /// In a synchronous id, waits for the event of the call under way and leaves it in the id.
    pub(super) fn complete(&self) -> Result<()> {
        let Some(channel) = self.own_channel() else { return Ok(()) };
        self.acknowledge_own_event();
        let event = loop {
            match CmEvent::take(&channel)? {
                Some(event) => break event,
                // The call is under way, so neither a signal nor `O_NONBLOCK` may end it.
                None => _ = poll(&mut [PollFd::new(&channel, PollFlags::IN)], None),
            }
        };
        let outcome = event.outcome();
        self.event.set(Box::into_raw(event).cast());
        outcome
    }

    pub(super) fn own_channel(&self) -> Option<cm::Channel> {
        self.hidden().own_channel.as_ref().map(|channel| channel.events.clone())
    }

    pub(super) fn acknowledge_own_event(&self) {
        // SAFETY: an event that the id holds is the library's to acknowledge.
        let _ = unsafe { acknowledge(self.event.replace(null_mut())) };
    }
}

/// # Safety
///
/// `event` must be null, or a [`CmEvent`] that nothing uses afterwards.
unsafe fn acknowledge(event: *mut sys::rdma_cm_event) -> Result<()> {
    // SAFETY: as the caller promises.
    (!event.is_null()).then(|| drop(unsafe { Box::from_raw(event.cast::<CmEvent>()) })).ok_or(Errno::INVALID)
}

const EVENT_NAMES: &[&CStr] = &[
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
];

export! {
    "RDMACM_1.0":

    fn rdma_create_event_channel() -> *mut sys::rdma_event_channel {
        super::devices::all()?;
        Ok(Box::into_raw(EventChannel::new()?).cast())
    }

    fn rdma_destroy_event_channel(channel: *mut sys::rdma_event_channel) -> () {
        // SAFETY: the program gives up a channel that `rdma_create_event_channel` made.
        (!channel.is_null()).then(|| unsafe { Box::from_raw(channel.cast::<EventChannel>()) }.destroy()).ok_or(Errno::INVALID)
    }

    fn rdma_ack_cm_event(event: *mut sys::rdma_cm_event) -> MinusOne {
        // SAFETY: the program gives up an event that it got from this library.
        unsafe { acknowledge(event) }
    }

    fn rdma_event_str(event: u32) -> *const c_char {
        Ok(EVENT_NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr())
    }
}

export_blocking! {
    "RDMACM_1.0":

    fn rdma_get_cm_event(channel: &EventChannel, result: &mut *mut sys::rdma_cm_event) {
        channel.reader.store(this_thread(), Ordering::Relaxed);
        let Some(event) = CmEvent::take(&channel.events)? else { return Ok(Attempt::WaitOn(channel.c.fd)) };
        *result = Box::into_raw(event).cast();
        Ok(Attempt::Done)
    }
}
