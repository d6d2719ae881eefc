//! Events as C sees them, and what librdmacm does on each before the program does.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use xroce::cm::{self, Event, Failure, Offer};

use super::channel::EventChannel;
use super::id::CmId;
use super::registry::{self, Hold};
use super::stage::Stage;
use super::twin;
use crate::abi::{Attempt, Errno, MinusOne, Pointee, Result, Waitable, sys};

#[repr(C)]
pub(super) struct CmEvent {
    pub c: sys::rdma_cm_event,
    _private_data: Vec<u8>,
    _hold: Hold,
}

impl CmEvent {
    /// The channel's next event, if it has one whose id still exists.
    pub fn take(channel: &EventChannel) -> Result<Option<Box<Self>>> {
        let mut private_data = Vec::new();
        if let Some(bridge) = channel.existing_bridge()
            && let Some((hold, c)) = twin::take_event(&bridge, &mut private_data)?
        {
            return Ok(Some(Box::new(Self { c, _private_data: private_data, _hold: hold })));
        }
        while let Some((hold, event)) = registry::take(&channel.events) {
            let mut private_data = Vec::new();
            if let Some(c) = translate(hold.id(), event, &mut private_data)? {
                return Ok(Some(Box::new(Self { c, _private_data: private_data, _hold: hold })));
            }
        }
        Ok(None)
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
        Event::AddressResolved => {
            id.refresh();
            (sys::RDMA_CM_EVENT_ADDR_RESOLVED, 0)
        }
        Event::RouteResolved => {
            id.enter(id.stage().max(Stage::Routed));
            id.refresh();
            (sys::RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
        }
        Event::AddressFailed(error) => {
            id.enter(if id.id.local_address().is_some() { Stage::Bound } else { Stage::Idle });
            (sys::RDMA_CM_EVENT_ADDR_ERROR, -Errno::from(error).0)
        }
        Event::Requested(requested, offer) => {
            let requested = id.offspring(requested)?;
            requested.hidden().remote_ece = offer.ece;
            (c.id, c.listen_id) = (requested.as_c(), id.as_c());
            *private_data = describe_offer(&mut c, offer, id.is_datagram());
            (sys::RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        Event::Accepted(offer) => {
            id.hidden().remote_ece = offer.ece;
            *private_data = describe_offer(&mut c, offer, false);
            id.refresh();
            id.handle_acceptance()
        }
        Event::Established => (sys::RDMA_CM_EVENT_ESTABLISHED, 0),
        Event::Found { queue_pair, qkey, private_data: data, .. } => {
            let ah_attr = id.address_attributes(id.id.peer_address().ok_or(Errno::INVALID)?.ip())?;
            c.param.ud = sys::rdma_ud_param { ah_attr, qp_num: queue_pair.get(), qkey, ..Default::default() };
            *private_data = data;
            (sys::RDMA_CM_EVENT_ESTABLISHED, 0)
        }
        Event::Failed(error) => describe_failure(id, error, private_data),
        Event::Disconnected => (
            sys::RDMA_CM_EVENT_DISCONNECTED,
            if id.id.has_disconnect_timed_out() { -libc::ETIMEDOUT } else { 0 },
        ),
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
        Failure::Rejected {
            reason: cm::RejectReason::REFUSED | cm::RejectReason::VENDOR_OPTION,
            is_injected: false,
            ..
        } | Failure::NotFound { status: cm::LookupStatus::REFUSED, .. }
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
                // As in librdmacm, a signal or `O_NONBLOCK` ends the call, though not what it began.
                None => _ = rustix::io::read(&channel.events, &mut [0; 8])?,
            }
        };
        let outcome = event.outcome();
        self.event.set(Box::into_raw(event).cast());
        outcome
    }

    pub(super) fn own_channel(&self) -> Option<Arc<EventChannel>> {
        self.hidden().own_channel.clone()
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

    fn rdma_get_cm_event(channel: Waitable<EventChannel>, result: &mut *mut sys::rdma_cm_event) {
        channel.note_reader();
        let Some(event) = CmEvent::take(&channel)? else { return Ok(Attempt::WaitOn(channel.c.fd)) };
        *result = Box::into_raw(event).cast();
        Ok(Attempt::Done)
    }
}
