//! The attributes that take an id's queue pair through its states.

use std::net::IpAddr;
use std::ptr::NonNull;

use xroce::cm::{DATAGRAM_QKEY, Offer, Terms};
use xroce_datapath::limits::MAX_READS;

use super::address;
use super::id::CmId;
use crate::abi::{Errno, MinusOne, Result, outcome_of, sys};
use crate::ibverbs::queue_pair::ibv_modify_qp;

impl CmId {
    /// Takes a new queue pair as far as it can go without a peer.
    pub(super) fn initialize_queue_pair(&self) -> Result<()> {
        self.advance(if self.is_datagram() { &WAY_UP } else { &WAY_UP[..1] }, None)
    }

    /// Connects the id's queue pair, if it has one. The accepting side passes what it is about to offer.
    /// It passes through INIT again, since its rights were not known the first time.
    pub(super) fn start_queue_pair(&self, offer: Option<&Offer>) -> Result<()> {
        self.advance(&WAY_UP, offer)
    }

    pub(super) fn flush_queue_pair(&self) -> Result<()> {
        let attributes = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(attributes, 0)
    }

    fn advance(&self, states: &[sys::ibv_qp_state], offer: Option<&Offer>) -> Result<()> {
        states.iter().try_for_each(|&state| {
            let (mut attributes, mask) = self.attributes(state)?;
            if let Some(offer) = offer {
                attributes.qp_access_flags = rights(offer.responder_resources);
                attributes.max_dest_rd_atomic = offer.responder_resources;
                attributes.max_rd_atomic = offer.initiator_depth;
            }
            self.modify(attributes, mask)
        })
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        // An event may be handled while another thread destroys the queue pair.
        let _stays = self.hidden();
        let Some(qp) = NonNull::new(self.qp.get()) else { return Ok(()) };
        // SAFETY: a queue pair on the id is alive.
        outcome_of(unsafe { ibv_modify_qp(qp.as_ptr().cast(), &mut attributes, mask | sys::IBV_QP_STATE) })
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
            (sys::IBV_QPS_INIT, false) => {
                let offered = self.hidden().offered_responder_resources;
                attributes.qp_access_flags =
                    rights(self.id.terms().map_or(offered, |terms| terms.responder_resources));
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

/// What the peer may ask of a queue pair. Its regions decide the rest.
fn rights(responder_resources: u8) -> u32 {
    let fetching = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_FLUSH_GLOBAL;
    sys::IBV_ACCESS_REMOTE_WRITE | if responder_resources == 0 { 0 } else { fetching }
}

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
    "RDMACM_1.2":

    fn rdma_init_qp_attr(id: &CmId, attributes: &mut sys::ibv_qp_attr, mask: &mut u32) -> MinusOne {
        (*attributes, *mask) = id.attributes(attributes.qp_state)?;
        Ok(())
    }
}
