//! Taking an event from a channel, and what librdmacm does on each before the program sees it.

use std::ffi::c_int;
use std::net::IpAddr;

use xroce::Qpn;
use xroce::cm::{self, DATAGRAM_QKEY, Event, Failure, Offer};

use super::channel::EventChannel;
use super::event::CmEvent;
use super::id::CmId;
use super::stage::Stage;
use super::{address, handover, registry};
use crate::abi::{Attempt, Errno, Pointee, Result, Waitable, outcome_of, sys};
use crate::ibverbs::queue_pair::ibv_attach_mcast;

/// An event's type and status.
type Verdict = (sys::rdma_cm_event_type, c_int);

/// The channel's next event, if it has one whose id still exists.
pub(super) fn take(channel: &EventChannel) -> Result<Option<Box<CmEvent>>> {
    if let Some(bridge) = channel.existing_bridge()
        && let Some(event) = handover::take_event(&bridge)?
    {
        return Ok(Some(event));
    }
    while let Some((hold, event)) = registry::take(&channel.events) {
        let mut private_data = Vec::new();
        if let Some(c) = translate(hold.id(), event, &mut private_data)? {
            return Ok(Some(CmEvent::new(c, private_data, hold)));
        }
    }
    Ok(None)
}

/// None for an event that the program is not to see.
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
            *private_data = if id.is_datagram() { offer.private_data } else { describe_offer(&mut c, offer) };
            (sys::RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        }
        Event::Accepted(offer) => {
            id.hidden().remote_ece = offer.ece;
            *private_data = describe_offer(&mut c, offer);
            id.refresh();
            handle_acceptance(id)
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
        Event::Joined(group) => match handle_join(id, group, &mut c) {
            Some(verdict) => verdict,
            None => return Ok(None),
        },
        Event::DeviceRemoved => (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
        _ => return Ok(None),
    };
    Ok(Some(c))
}

/// A program that keeps its queue pair to itself must take the next steps itself.
fn handle_acceptance(id: &CmId) -> Verdict {
    if id.qp.get().is_null() {
        return (sys::RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
    }
    match id.start_queue_pair(None).and_then(|()| Ok(id.id.establish()?)) {
        Ok(()) => (sys::RDMA_CM_EVENT_ESTABLISHED, 0),
        Err(error) => {
            let _ = (id.flush_queue_pair(), id.id.reject(&[]));
            (sys::RDMA_CM_EVENT_CONNECT_ERROR, -error.0)
        }
    }
}

/// Attaches the id's queue pair and describes the group. None if that has been left already.
fn handle_join(id: &CmId, address: IpAddr, c: &mut sys::rdma_cm_event) -> Option<Verdict> {
    let (ah_attr, mut hidden) = (id.address_attributes(address), id.hidden());
    let group = hidden.groups.iter_mut().find(|group| group.address == address && !group.is_announced)?;
    group.is_announced = true;
    c.param.ud = sys::rdma_ud_param {
        private_data: group.context.cast_const(),
        private_data_len: 0,
        ah_attr: ah_attr.unwrap_or_default(),
        qp_num: Qpn::MULTICAST.get(),
        qkey: DATAGRAM_QKEY,
    };
    let joined = ah_attr.and_then(|_| {
        if !group.send_only && !id.qp.get().is_null() {
            // SAFETY: a queue pair on the id is alive.
            outcome_of(unsafe { ibv_attach_mcast(id.qp.get().cast(), &mut address::gid(address), 0) })?;
            group.attached = true;
        }
        Ok(())
    });
    Some(match joined {
        Ok(()) => (sys::RDMA_CM_EVENT_MULTICAST_JOIN, 0),
        Err(error) => (sys::RDMA_CM_EVENT_MULTICAST_ERROR, -error.0),
    })
}

/// Fills in the peer's offer as this side would accept it, and returns its private data.
fn describe_offer(c: &mut sys::rdma_cm_event, offer: Offer) -> Vec<u8> {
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
    offer.private_data
}

fn describe_failure(id: &CmId, error: Failure, private_data: &mut Vec<u8>) -> Verdict {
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
            match take(&channel)? {
                Some(event) => break event,
                // As in librdmacm, a signal or `O_NONBLOCK` ends the call, though not what it began.
                None => _ = rustix::io::read(&channel.events, &mut [0; 8])?,
            }
        };
        let outcome = event.outcome();
        self.event.set(Box::into_raw(event).cast());
        outcome
    }
}

export_blocking! {
    "RDMACM_1.0":

    fn rdma_get_cm_event(channel: Waitable<EventChannel>, result: &mut *mut sys::rdma_cm_event) {
        channel.note_reader();
        let Some(event) = take(&channel)? else { return Ok(Attempt::WaitOn(channel.c.fd)) };
        *result = Box::into_raw(event).cast();
        Ok(Attempt::Done)
    }
}
