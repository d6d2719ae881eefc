//! Shared receive queues.

use std::ffi::c_void;

use xroce::{SharedReceiveQueue, XrcDomain};

use super::context::Context;
use super::cq::Cq;
use super::domain::Pd;
use super::object::{Doomed, Object};
use super::sizes;
use super::xrc::Xrcd;
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Pointee, Result};

pub(crate) type Srq = Object<ibv_srq, SharedReceiveQueue>;

/// Writes the real sizes back into `wanted`.
fn create(
    pd: &Pd,
    srq_context: *mut c_void,
    wanted: &mut ibv_srq_attr,
    xrc: Option<(&XrcDomain, &Cq)>,
) -> Result<*mut ibv_srq> {
    pd.context.create(|tag| {
        let (depth, pieces) = (sizes::work_requests(wanted.max_wr), wanted.max_sge.max(1));
        let queue = match xrc {
            Some((domain, cq)) => {
                domain.create_shared_receive_queue(pd, &cq.completions, depth, pieces, tag)?
            }
            None => pd.create_shared_receive_queue(depth, pieces, tag)?,
        };
        (wanted.max_wr, wanted.max_sge) = (queue.depth(), queue.pieces());
        let (context, pd, handle) = (pd.context.as_c(), pd.as_c(), tag as u32);
        Ok((ibv_srq { context, srq_context, pd, handle, ..Default::default() }, queue))
    })
}

callback! {
    pub(super) fn create_srq_ex(context: &Context, wanted: &mut ibv_srq_init_attr_ex) -> *mut ibv_srq {
        const XRC: u32 = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        let kind = if wanted.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 { wanted.srq_type } else { IBV_SRQT_BASIC };
        let needed = match kind {
            IBV_SRQT_BASIC if wanted.comp_mask & !XRC == 0 => IBV_SRQ_INIT_ATTR_PD,
            IBV_SRQT_XRC if wanted.comp_mask & !XRC == 0 => XRC,
            // Libraries try tag matching to see whether it is there.
            _ => return Err(Errno::UNSUPPORTED),
        };
        if wanted.comp_mask & needed != needed {
            return Err(Errno::INVALID
                .because("a shared receive queue needs a pd, and for XRC an xrcd and a cq; name them in comp_mask"));
        }
        // SAFETY: those that the mask names are the program's live objects, or null.
        let (pd, xrc) = unsafe {
            let xrc = || Result::Ok((Xrcd::domain_in(context, wanted.xrcd)?, Cq::from_classic(wanted.cq)?));
            (<&Pd>::from_c(wanted.pd)?, (kind == IBV_SRQT_XRC).then(xrc).transpose()?)
        };
        create(pd, wanted.srq_context, &mut wanted.attr, xrc)
    }

    pub(super) fn get_srq_num(srq: &Srq, number: &mut u32) -> Code {
        // A basic queue has none, and programs ask all the same.
        *number = srq.xrc_number().ok_or(Errno::UNSUPPORTED)?;
        Ok(())
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_create_srq(pd: &Pd, wanted: &mut ibv_srq_init_attr) -> *mut ibv_srq {
        create(pd, wanted.srq_context, &mut wanted.attr, None)
    }

    fn ibv_modify_srq(srq: &Srq, wanted: &ibv_srq_attr, mask: ibv_srq_attr_mask) -> Code {
        let depth = (mask & IBV_SRQ_MAX_WR != 0).then_some(sizes::work_requests(wanted.max_wr));
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(wanted.srq_limit);
        // Checked before the resize, so that a failure changes nothing.
        if let Some((depth, limit)) = depth.zip(limit).filter(|(depth, limit)| limit > depth) {
            return Err(Errno::INVALID
                .because(format_args!("a limit of {limit} is above the new depth of {depth}; lower it")));
        }
        depth.map_or(Ok(()), |depth| srq.resize(depth))?;
        Ok(limit.map_or(Ok(()), |limit| srq.set_limit(limit))?)
    }

    fn ibv_query_srq(srq: &Srq, target: &mut ibv_srq_attr) -> Code {
        *target = ibv_srq_attr { max_wr: srq.depth(), max_sge: srq.pieces(), srq_limit: srq.limit() };
        Ok(())
    }

    fn ibv_destroy_srq(srq: Doomed<Srq>) -> Code {
        srq.destroy(|queue| queue.is_in_use())
    }
}
