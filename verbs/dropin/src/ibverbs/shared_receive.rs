//! Shared receive queues.

use xroce::SharedReceiveQueue;

use super::domain::Pd;
use super::object::{Doomed, Object};
use super::sizes;
use crate::abi::sys::*;
use crate::abi::{Code, Errno, Pointee};

pub(crate) type Srq = Object<ibv_srq, SharedReceiveQueue>;

export! {
    "IBVERBS_1.1":

    fn ibv_create_srq(pd: &Pd, wanted: &mut ibv_srq_init_attr) -> *mut ibv_srq {
        pd.context.create(|tag| {
            let (depth, pieces) = (sizes::work_requests(wanted.attr.max_wr), wanted.attr.max_sge.max(1));
            let queue = pd.create_shared_receive_queue(depth, pieces, tag)?;
            (wanted.attr.max_wr, wanted.attr.max_sge) = (queue.depth(), queue.pieces());
            let (context, srq_context) = (pd.context.as_c(), wanted.srq_context);
            Ok((
                ibv_srq { context, srq_context, pd: pd.as_c(), handle: tag as u32, ..Default::default() },
                queue,
            ))
        })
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
