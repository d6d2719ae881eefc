//! The queue pair, shared receive queue and completion queues that an id can own, and the attributes
//! that take a queue pair through its states.

use std::ffi::c_int;
use std::net::IpAddr;
use std::ptr::{NonNull, null_mut};

use xroce::cm::{DATAGRAM_QKEY, Offer, Terms};
use xroce_datapath::limits::MAX_READS;

use super::address;
use super::id::{CmId, OwnQueue};
use crate::abi::{Errno, MinusOne, Pointee, Result, sys};
use crate::ibverbs::completion::{
    ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::ibverbs::queue_pair::{create_qp_ex, ibv_destroy_qp, ibv_modify_qp};
use crate::ibverbs::shared_receive::{ibv_create_srq, ibv_destroy_srq};

/// The outcome of a verb that returns its error.
pub(super) fn check(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Errno(code)) }
}

/// The outcome of a verb that returns null and sets `errno`.
pub(super) fn made<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(std::io::Error::last_os_error().into()) } else { Ok(pointer) }
}

impl OwnQueue {
    /// The id's own completion queue, which is made on first use.
    fn get_or_create(&self, id: &CmId, entries: u32) -> Result<*mut sys::ibv_cq> {
        if self.cq.get().is_null() {
            let (context, entries) = (id.verbs.get(), entries.clamp(1, c_int::MAX as u32) as c_int);
            // SAFETY: the id's context stays open, and the channel has just been made on it.
            let cq = unsafe {
                self.channel.set(made(ibv_create_comp_channel(context))?);
                made(ibv_create_cq(context, entries, id.as_c().cast(), self.channel.get(), 0))
            };
            self.cq.set(cq.inspect_err(|_| self.destroy())?);
        }
        Ok(self.cq.get())
    }

    fn destroy(&self) {
        // SAFETY: each is null or was made above, and is forgotten here.
        unsafe {
            if let Some(cq) = NonNull::new(self.cq.take()) {
                ibv_destroy_cq(cq.as_ptr().cast());
            }
            if let Some(channel) = NonNull::new(self.channel.take()) {
                ibv_destroy_comp_channel(channel.as_ptr());
            }
        }
    }
}

impl CmId {
    pub(super) fn create_queue_pair(
        &self,
        pd: *mut sys::ibv_pd,
        shape: &mut sys::ibv_qp_init_attr,
    ) -> Result<()> {
        let sys::ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *shape;
        let mut extended = sys::ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        self.create_extended_queue_pair(&mut extended)?;
        shape.cap = extended.cap;
        Ok(())
    }

    fn create_extended_queue_pair(&self, given: &mut sys::ibv_qp_init_attr_ex) -> Result<()> {
        if !self.qp.get().is_null() {
            return Err(Errno::INVALID.because("the id has a queue pair already"));
        }
        let mut shape = *given;
        shape.pd =
            self.domain(if shape.comp_mask & sys::IBV_QP_INIT_ATTR_PD == 0 { null_mut() } else { shape.pd })?;
        shape.comp_mask |= sys::IBV_QP_INIT_ATTR_PD;
        if shape.srq.is_null() {
            shape.srq = self.srq.get();
        }
        self.start_life(&mut shape).inspect_err(|_| self.destroy_queue_pair())?;
        given.cap = shape.cap;
        self.pd.set(shape.pd);
        Ok(())
    }

    /// Makes the queue pair and takes it as far as it can go without a peer.
    fn start_life(&self, shape: &mut sys::ibv_qp_init_attr_ex) -> Result<()> {
        if shape.send_cq.is_null() {
            shape.send_cq = self.send.get_or_create(self, shape.cap.max_send_wr)?;
        }
        if shape.recv_cq.is_null() {
            let entries = shape.cap.max_recv_wr.max(self.hidden().shared_receives);
            shape.recv_cq = self.receive.get_or_create(self, entries)?;
        }
        // SAFETY: the pointers in the shape are the program's promise, or were made here.
        self.qp.set(made(unsafe { create_qp_ex(self.verbs.get(), shape) })?);
        if self.is_datagram() { self.advance(&WAY_UP, None) } else { self.advance(&WAY_UP[..1], None) }
    }

    /// `given`, or else the id's protection domain.
    fn domain(&self, given: *mut sys::ibv_pd) -> Result<*mut sys::ibv_pd> {
        let pd = if given.is_null() { self.pd.get() } else { given };
        // SAFETY: the domain is the program's promise, or the device's own.
        match unsafe { pd.as_ref() } {
            _ if self.verbs.get().is_null() => Err(Errno::INVALID
                .because("the id has no device yet; bind it to an address or resolve one first")),
            Some(domain) if domain.context == self.verbs.get() => Ok(pd),
            _ => Err(Errno::INVALID
                .because("the protection domain is of another context; allocate it on id->verbs")),
        }
    }

    pub(super) fn destroy_queue_pair(&self) {
        self.detach(None);
        if let Some(qp) = NonNull::new(self.qp.take()) {
            // SAFETY: a queue pair on the id is alive, and is forgotten here.
            unsafe { ibv_destroy_qp(qp.as_ptr().cast()) };
        }
        self.send.destroy();
        self.receive.destroy();
    }

    fn create_shared_receive_queue(
        &self,
        pd: *mut sys::ibv_pd,
        shape: &mut sys::ibv_srq_init_attr,
    ) -> Result<()> {
        if !self.srq.get().is_null() {
            return Err(Errno::INVALID.because("the id has a shared receive queue already"));
        }
        let pd = self.domain(pd)?;
        // SAFETY: `domain` has found it alive.
        self.srq.set(made(unsafe { ibv_create_srq(pd, shape) })?);
        self.hidden().shared_receives = shape.attr.max_wr;
        self.pd.set(pd);
        Ok(())
    }

    pub(super) fn destroy_shared_receive_queue(&self) {
        if let Some(srq) = NonNull::new(self.srq.take()) {
            // SAFETY: a queue on the id is alive, and is forgotten here.
            unsafe { ibv_destroy_srq(srq.as_ptr()) };
        }
    }

    /// Connects the id's queue pair, if it has one. The accepting side passes what it is about to offer.
    pub(super) fn start_queue_pair(&self, offer: Option<&Offer>) -> Result<()> {
        self.advance(&WAY_UP[1..], offer)
    }

    pub(super) fn flush_queue_pair(&self) -> Result<()> {
        let attributes = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(attributes, 0)
    }

    fn advance(&self, states: &[sys::ibv_qp_state], offer: Option<&Offer>) -> Result<()> {
        states.iter().try_for_each(|&state| {
            let (mut attributes, mask) = self.attributes(state)?;
            if let Some(offer) = offer {
                attributes.max_dest_rd_atomic = offer.responder_resources;
                attributes.max_rd_atomic = offer.initiator_depth;
            }
            self.modify(attributes, mask)
        })
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        let Some(qp) = NonNull::new(self.qp.get()) else { return Ok(()) };
        // SAFETY: a queue pair on the id is alive.
        check(unsafe { ibv_modify_qp(qp.as_ptr().cast(), &mut attributes, mask | sys::IBV_QP_STATE) })
    }

    /// What takes a queue pair of this id to `state`, and the mask of it.
    fn attributes(&self, qp_state: sys::ibv_qp_state) -> Result<(sys::ibv_qp_attr, u32)> {
        let mut attributes = sys::ibv_qp_attr { qp_state, port_num: 1, ..Default::default() };
        let terms = || {
            let problem = "a queue pair can leave INIT only once the peer's request or response has arrived";
            self.id.terms().ok_or_else(|| Errno::INVALID.because(problem))
        };
        let mask = match (qp_state, self.is_datagram()) {
            (sys::IBV_QPS_INIT, true) => {
                attributes.qkey = DATAGRAM_QKEY;
                sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY
            }
            (sys::IBV_QPS_RTR, true) => 0,
            (sys::IBV_QPS_RTS, true) => sys::IBV_QP_SQ_PSN,
            // Regions and the responder resources decide what the peer may really do.
            (sys::IBV_QPS_INIT, false) => {
                attributes.qp_access_flags = sys::IBV_ACCESS_REMOTE_WRITE
                    | sys::IBV_ACCESS_REMOTE_READ
                    | sys::IBV_ACCESS_REMOTE_ATOMIC;
                sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS
            }
            (sys::IBV_QPS_RTR, false) => self.ready_to_receive(terms()?, &mut attributes)?,
            (sys::IBV_QPS_RTS, false) => ready_to_send(terms()?, &mut attributes),
            _ => return Err(Errno::INVALID),
        };
        Ok((attributes, mask | sys::IBV_QP_STATE))
    }

    fn ready_to_receive(&self, terms: Terms, attributes: &mut sys::ibv_qp_attr) -> Result<u32> {
        attributes.ah_attr = self.address_attributes(self.id.peer_address().ok_or(Errno::INVALID)?.ip())?;
        attributes.path_mtu = terms.route.mtu as _;
        attributes.dest_qp_num = terms.remote_queue_pair.get();
        attributes.rq_psn = terms.receive_psn.get();
        attributes.max_dest_rd_atomic = terms.responder_resources.min(MAX_READS);
        // Linux has the peer pause for 655 ms, and programs that allow few retries count on that.
        // One that allows any number loses nothing by a pause of 0.64 ms.
        attributes.min_rnr_timer = if self.hidden().offered_rnr_retries >= Some(7) { 12 } else { 0 };
        Ok(sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER)
    }

    /// The way from this id to its peer, or to a group.
    pub(super) fn address_attributes(&self, destination: IpAddr) -> Result<sys::ibv_ah_attr> {
        const GROUP_HOP_LIMIT: u8 = 64;
        let (_, gid_index) = self.id.device().ok_or(Errno::INVALID)?;
        let route = self.id.route().filter(|_| !destination.is_multicast());
        let grh = sys::ibv_global_route {
            dgid: address::gid(destination),
            flow_label: route.map_or(0, |route| route.flow_label),
            sgid_index: gid_index as u8,
            hop_limit: route.map_or(GROUP_HOP_LIMIT, |route| route.hop_limit),
            traffic_class: route.map_or_else(|| self.id.options().traffic_class, |route| route.traffic_class),
        };
        let sl = route.map_or(0, |route| route.service_level);
        Ok(sys::ibv_ah_attr { grh, sl, is_global: 1, port_num: 1, ..Default::default() })
    }
}

const WAY_UP: [sys::ibv_qp_state; 3] = [sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS];

fn ready_to_send(terms: Terms, attributes: &mut sys::ibv_qp_attr) -> u32 {
    attributes.sq_psn = terms.send_psn.get();
    attributes.timeout = terms.route.ack_timeout;
    attributes.retry_cnt = terms.retry_count;
    attributes.rnr_retry = terms.rnr_retry_count;
    attributes.max_rd_atomic = terms.initiator_depth.min(MAX_READS);
    sys::IBV_QP_SQ_PSN
        | sys::IBV_QP_TIMEOUT
        | sys::IBV_QP_RETRY_CNT
        | sys::IBV_QP_RNR_RETRY
        | sys::IBV_QP_MAX_QP_RD_ATOMIC
}

export! {
    "RDMACM_1.0":

    fn rdma_create_qp(id: &CmId, pd: *mut sys::ibv_pd, shape: &mut sys::ibv_qp_init_attr) -> MinusOne {
        id.create_queue_pair(pd, shape)
    }

    fn rdma_create_qp_ex(id: &CmId, shape: &mut sys::ibv_qp_init_attr_ex) -> MinusOne {
        id.create_extended_queue_pair(shape)
    }

    fn rdma_destroy_qp(id: &CmId) -> () {
        id.destroy_queue_pair();
        Ok(())
    }

    fn rdma_create_srq(id: &CmId, pd: *mut sys::ibv_pd, shape: &mut sys::ibv_srq_init_attr) -> MinusOne {
        id.create_shared_receive_queue(pd, shape)
    }

    fn rdma_create_srq_ex(id: &CmId, shape: &mut sys::ibv_srq_init_attr_ex) -> MinusOne {
        let has = |field| shape.comp_mask & field != 0;
        if has(sys::IBV_SRQ_INIT_ATTR_TYPE) && shape.srq_type != sys::IBV_SRQT_BASIC {
            return Err(Errno::UNSUPPORTED.because("only basic shared receive queues are supported"));
        }
        let pd = if has(sys::IBV_SRQ_INIT_ATTR_PD) { shape.pd } else { null_mut() };
        let mut basic = sys::ibv_srq_init_attr { srq_context: shape.srq_context, attr: shape.attr };
        id.create_shared_receive_queue(pd, &mut basic)?;
        shape.attr = basic.attr;
        Ok(())
    }

    fn rdma_destroy_srq(id: &CmId) -> () {
        id.destroy_shared_receive_queue();
        Ok(())
    }
}

export! {
    "RDMACM_1.2":

    fn rdma_init_qp_attr(id: &CmId, attributes: &mut sys::ibv_qp_attr, mask: &mut u32) -> MinusOne {
        (*attributes, *mask) = id.attributes(attributes.qp_state)?;
        Ok(())
    }
}
