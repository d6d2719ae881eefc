//! A queue pair's attributes: a struct and a mask in C, an `Option` for each in Rust.

use xroce::{Access, Attributes, Device, Limits, Mtu, Psn, Qpn, State};

use super::address;
use crate::abi::sys::*;
use crate::abi::{Errno, Result};

/// Every attribute that the headers name.
const KNOWN: ibv_qp_attr_mask = ((IBV_QP_DEST_QPN << 1) - 1) | IBV_QP_RATE_LIMIT;

fn state(code: ibv_qp_state) -> Result<State> {
    State::from_code(code).ok_or_else(|| {
        Errno::INVALID.because(format_args!("{code} is no queue pair state; use an IBV_QPS_* value"))
    })
}

fn mtu(code: ibv_mtu) -> Result<Mtu> {
    Mtu::from_code(code).ok_or_else(|| {
        Errno::INVALID.because(format_args!("{code} is no path MTU; use IBV_MTU_256 to IBV_MTU_4096"))
    })
}

pub(crate) fn from_c(c: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<Attributes> {
    let has = |flag| mask & flag != 0;
    let migrates = has(IBV_QP_PATH_MIG_STATE) && c.path_mig_state != IBV_MIG_MIGRATED;
    for (is_refused, code, what) in [
        (has(!KNOWN), Errno::UNSUPPORTED, "a flag of the mask"),
        (has(IBV_QP_CAP), Errno::INVALID, "IBV_QP_CAP"),
        (has(IBV_QP_ALT_PATH), Errno::INVALID, "IBV_QP_ALT_PATH"),
        (migrates, Errno::UNSUPPORTED, "IBV_QP_PATH_MIG_STATE"),
    ] {
        if is_refused {
            return Err(code.because(format_args!("{what} is not supported; leave it out of the transition")));
        }
    }
    let mut attributes = Attributes::default();
    attributes.state = has(IBV_QP_STATE).then(|| state(c.qp_state)).transpose()?;
    attributes.current_state = has(IBV_QP_CUR_STATE).then(|| state(c.cur_qp_state)).transpose()?;
    attributes.notify_drained = has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(c.en_sqd_async_notify != 0);
    attributes.access = has(IBV_QP_ACCESS_FLAGS).then(|| Access::from_bits_truncate(c.qp_access_flags));
    attributes.partition_index = has(IBV_QP_PKEY_INDEX).then_some(c.pkey_index);
    attributes.port = has(IBV_QP_PORT).then_some(c.port_num);
    attributes.queue_key = has(IBV_QP_QKEY).then_some(c.qkey);
    attributes.address = has(IBV_QP_AV).then(|| address::from_vector(&c.ah_attr)).transpose()?;
    attributes.mtu = has(IBV_QP_PATH_MTU).then(|| mtu(c.path_mtu)).transpose()?;
    attributes.timeout = has(IBV_QP_TIMEOUT).then_some(c.timeout);
    // Job scripts ask for more retries than there are bits for, and no device refuses.
    attributes.retry_count = has(IBV_QP_RETRY_CNT).then_some(c.retry_cnt.min(7));
    attributes.rnr_retry = has(IBV_QP_RNR_RETRY).then_some(c.rnr_retry.min(7));
    attributes.receive_psn = has(IBV_QP_RQ_PSN).then(|| Psn::new(c.rq_psn));
    // perftest gives the limit of its peer, which on rxe is 128. Having fewer outstanding is always safe.
    attributes.max_reads = has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(c.max_rd_atomic.min(Limits::DEVICE.reads));
    attributes.min_rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(c.min_rnr_timer % 32);
    attributes.send_psn = has(IBV_QP_SQ_PSN).then(|| Psn::new(c.sq_psn));
    // A peer that has more outstanding is not answered at first, and asks again.
    attributes.max_peer_reads =
        has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(c.max_dest_rd_atomic.min(Limits::DEVICE.reads));
    attributes.peer = has(IBV_QP_DEST_QPN).then(|| Qpn::new(c.dest_qp_num));
    attributes.rate_limit_kbps = has(IBV_QP_RATE_LIMIT).then_some(c.rate_limit);
    Ok(attributes)
}

/// The struct, and the mask of those attributes that are set.
pub(crate) fn to_c(device: &Device, attributes: &Attributes) -> (ibv_qp_attr, ibv_qp_attr_mask) {
    let (mut c, mut mask) = (ibv_qp_attr::default(), 0);
    macro_rules! set {
        ($($flag:ident $field:ident = $value:expr;)*) => {$(
            if let Some(value) = $value {
                c.$field = value;
                mask |= $flag;
            }
        )*};
    }
    set! {
        IBV_QP_STATE qp_state = attributes.state.map(|state| state as ibv_qp_state);
        IBV_QP_CUR_STATE cur_qp_state = attributes.current_state.map(|state| state as ibv_qp_state);
        IBV_QP_EN_SQD_ASYNC_NOTIFY en_sqd_async_notify = attributes.notify_drained.map(u8::from);
        IBV_QP_ACCESS_FLAGS qp_access_flags = attributes.access.map(|access| access.bits());
        IBV_QP_PKEY_INDEX pkey_index = attributes.partition_index;
        IBV_QP_PORT port_num = attributes.port;
        IBV_QP_QKEY qkey = attributes.queue_key;
        IBV_QP_AV ah_attr = attributes.address.map(|address| address::to_vector(device, &address));
        IBV_QP_PATH_MTU path_mtu = attributes.mtu.map(|mtu| mtu as ibv_mtu);
        IBV_QP_TIMEOUT timeout = attributes.timeout;
        IBV_QP_RETRY_CNT retry_cnt = attributes.retry_count;
        IBV_QP_RNR_RETRY rnr_retry = attributes.rnr_retry;
        IBV_QP_RQ_PSN rq_psn = attributes.receive_psn.map(Psn::get);
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic = attributes.max_reads;
        IBV_QP_MIN_RNR_TIMER min_rnr_timer = attributes.min_rnr_timer;
        IBV_QP_SQ_PSN sq_psn = attributes.send_psn.map(Psn::get);
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic = attributes.max_peer_reads;
        IBV_QP_DEST_QPN dest_qp_num = attributes.peer.map(Qpn::get);
        IBV_QP_RATE_LIMIT rate_limit = attributes.rate_limit_kbps;
    }
    (c, mask)
}
