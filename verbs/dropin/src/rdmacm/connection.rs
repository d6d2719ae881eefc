//! Connecting, accepting and disconnecting, with the id's queue pair kept in step.

use std::ffi::c_void;

use xroce::Qpn;
use xroce::cm::{Ece, Offer, RejectReason};
use xroce_datapath::limits::MAX_READS;

use super::id::CmId;
use super::stage::Stage;
use crate::abi::{Errno, MinusOne, Pointee, Result, slice, sys};
use crate::ibverbs::qp::Qp;

impl Pointee for sys::rdma_conn_param {
    type C = Self;
}

impl CmId {
    /// The program's parameters as an offer. Where it leaves a depth open, `default_depths` gives the
    /// responder resources and the initiator depth.
    fn offer(&self, given: Option<&sys::rdma_conn_param>, default_depths: (u8, u8)) -> Result<Offer> {
        // SAFETY: a queue pair on the id is alive.
        let own = unsafe { self.qp.get().as_ref() }.map(|qp| (qp.qp_num, !qp.srq.is_null()));
        let named = given.map(|given| (given.qp_num, given.srq != 0));
        let (number, shared) =
            own.or(named).or(self.is_datagram().then_some((0, false))).ok_or_else(|| {
                Errno::INVALID
                    .because("the id has no queue pair; call rdma_create_qp, or name one in rdma_conn_param")
            })?;
        let mut offer = Offer::new(Qpn::new(number));
        (offer.shared_receive_queue, offer.ece) = (shared, self.hidden().local_ece);
        (offer.responder_resources, offer.initiator_depth) = default_depths;
        if let Some(given) = given {
            // SAFETY: the program says how long its private data is.
            offer.private_data = unsafe { private_data(given.private_data, given.private_data_len) }.to_vec();
            if !self.is_datagram() {
                offer.responder_resources = depth(given.responder_resources, default_depths.0)?;
                offer.initiator_depth = depth(given.initiator_depth, default_depths.1)?;
                offer.flow_control = given.flow_control & 1 != 0;
                (offer.retry_count, offer.rnr_retry_count) = (given.retry_count, given.rnr_retry_count);
            }
        }
        let mut hidden = self.hidden();
        (hidden.offered_rnr_retries, hidden.offered_responder_resources) =
            (Some(offer.rnr_retry_count), offer.responder_resources);
        Ok(offer)
    }

    fn complete_disconnection(&self) -> Result<()> {
        // SAFETY: an event that the id holds is alive.
        let last = unsafe { self.event.get().as_ref() }.map(|event| event.event);
        let connected = matches!(last, Some(sys::RDMA_CM_EVENT_ESTABLISHED));
        if connected && !self.is_datagram() { self.complete() } else { Ok(()) }
    }
}

fn depth(given: u8, default: u8) -> Result<u8> {
    match given {
        u8::MAX => Ok(default),
        ..=MAX_READS => Ok(given),
        _ => Err(Errno::INVALID.because(format_args!(
            "{given} outstanding reads are too many; ask for at most {MAX_READS} as responder_resources and initiator_depth"
        ))),
    }
}

/// # Safety
///
/// Unless `start` is null, `length` bytes must be readable there for `'a`.
unsafe fn private_data<'a>(start: *const c_void, length: u8) -> &'a [u8] {
    // SAFETY: as the caller promises.
    unsafe { slice(start.cast(), length) }.unwrap_or_default()
}

export! {
    "RDMACM_1.0":

    fn rdma_connect(id: &CmId, parameters: Option<&sys::rdma_conn_param>) -> MinusOne {
        let _stays = id.stay();
        id.id.connect(id.offer(parameters, (MAX_READS, MAX_READS))?)?;
        id.enter(Stage::Connecting);
        id.complete()
    } after_system {
        id.complete()
    }

    fn rdma_accept(id: &CmId, parameters: Option<&sys::rdma_conn_param>) -> MinusOne {
        let _stays = id.stay();
        let asked = id.id.terms().map_or((0, 0), |terms| (terms.responder_resources, terms.initiator_depth));
        let mut offer = id.offer(parameters, (asked.0.min(MAX_READS), asked.1.min(MAX_READS)))?;
        offer.ece.vendor = id.hidden().remote_ece.vendor;
        // The peer has given up, and the queue pair stays as it is.
        if id.hidden().unaccepted.is_some() && id.id.is_over() {
            return Err(Errno::INVALID.because("the request is over: the peer gave up, or it was rejected"));
        }
        if id.is_datagram() {
            id.id.accept(offer)?;
            id.start_reporting();
            id.acknowledge_own_event();
            return Ok(());
        }
        id.start_queue_pair(Some(&offer))?;
        let accepted = if id.is_synchronous() { id.id.accept_in_haste(offer) } else { id.id.accept(offer) };
        if let Err(error) = accepted {
            let _ = (id.flush_queue_pair(), id.id.reject(&[]));
            return Err(error.into());
        }
        id.start_reporting();
        // SAFETY: the id's queue pair is alive, or null.
        if let Ok(qp) = unsafe { Qp::from_classic(id.qp.get()) } {
            id.id.watch_for_first_packet(&qp.pair);
        }
        id.complete()
    } after_system {
        id.acknowledge_own_event();
        if id.is_datagram() { Ok(()) } else { id.complete() }
    }

    fn rdma_reject(id: &CmId, data: *const c_void, data_bytes: u8) -> MinusOne {
        // SAFETY: the program says how long its private data is.
        Ok(id.id.reject(unsafe { private_data(data, data_bytes) })?)
    }

    fn rdma_notify(id: &CmId, event: u32) -> MinusOne {
        match event {
            sys::IBV_EVENT_COMM_EST if id.hidden().unaccepted.is_none() => {
                id.id.notify_first_packet()?.then_some(()).ok_or(Errno(libc::EISCONN))
            }
            _ => Err(Errno::INVALID),
        }
    }

    fn rdma_disconnect(id: &CmId) -> MinusOne {
        let _stays = id.stay();
        id.flush_queue_pair()?;
        // Programs call this on any id as they clean up, so an id that never connected gets no line.
        if id.id.disconnect().is_err() {
            return (id.stage() == Stage::Connecting).then_some(()).ok_or(Errno::INVALID);
        }
        id.complete_disconnection()
    } after_system {
        id.complete_disconnection()
    }
}

export! {
    "RDMACM_1.2":

    fn rdma_establish(id: &CmId) -> MinusOne {
        if !id.qp.get().is_null() {
            return Err(Errno::INVALID);
        }
        Ok(id.id.establish()?)
    }
}

export! {
    "RDMACM_1.3":

    /// A queue pair on the id would bring its own options.
    fn rdma_set_local_ece(id: &CmId, ece: &sys::ibv_ece) -> MinusOne {
        if !id.qp.get().is_null() || ece.vendor_id == 0 || ece.comp_mask != 0 {
            return Err(Errno::INVALID);
        }
        id.hidden().local_ece = Ece { vendor: ece.vendor_id, options: ece.options };
        Ok(())
    }

    fn rdma_get_remote_ece(id: &CmId, ece: &mut sys::ibv_ece) -> MinusOne {
        if !id.qp.get().is_null() {
            return Err(Errno::INVALID);
        }
        let Ece { vendor, options } = id.hidden().remote_ece;
        *ece = sys::ibv_ece { vendor_id: vendor, options, comp_mask: 0 };
        Ok(())
    }

    fn rdma_reject_ece(id: &CmId, data: *const c_void, data_bytes: u8) -> MinusOne {
        // SAFETY: the program says how long its private data is.
        Ok(id.id.reject_for(RejectReason::VENDOR_OPTION, unsafe { private_data(data, data_bytes) })?)
    }
}
