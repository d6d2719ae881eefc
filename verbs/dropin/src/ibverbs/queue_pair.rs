//! Creating, changing and destroying queue pairs. Posting to them is in `post` and `builder`.

use std::ffi::{c_int, c_void};

use xroce::{Attributes, Qpn, QueuePair, QueuePairOptions, Service, XrcTarget};
use xroce_datapath::sync::Mutex;

use super::context::Context;
use super::cq::Cq;
use super::domain::Pd;
use super::draft::Builder;
use super::object::Doomed;
use super::qp::{Qp, Queues};
use super::shared_receive::Srq;
use super::xrc::Xrcd;
use super::{address, attributes, builder, checked, sizes};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, OrZero, Pointee, Result};
use crate::{check, fallback};

/// Programs that ask for no inline data get this much, as adapters give them, and some rely on it.
const MIN_INLINE_BYTES: u32 = 64;

fn service(qp_type: ibv_qp_type) -> Result<Service> {
    match qp_type {
        IBV_QPT_RC => Ok(Service::ReliableConnected),
        IBV_QPT_UC => Ok(Service::UnreliableConnected),
        IBV_QPT_UD => Ok(Service::UnreliableDatagram),
        IBV_QPT_XRC_SEND => Ok(Service::XrcInitiator),
        IBV_QPT_XRC_RECV => Ok(Service::XrcTarget),
        // Libraries try these to see whether they are there.
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => Err(Errno::UNSUPPORTED),
        _ => {
            Err(Errno::INVALID
                .because(format_args!("{qp_type} is no queue pair type; use an IBV_QPT_* value")))
        }
    }
}

fn capacities(qp: &Qp) -> ibv_qp_cap {
    check::asked_capacities(checked::id(qp)).unwrap_or_else(|| real_capacities(&qp.pair))
}

fn real_capacities(pair: &QueuePair) -> ibv_qp_cap {
    let sizes = pair.options().capacities;
    ibv_qp_cap {
        max_send_wr: sizes.send_depth,
        max_recv_wr: sizes.receive_depth,
        max_send_sge: sizes.send_pieces,
        max_recv_sge: sizes.receive_pieces,
        max_inline_data: sizes.inline_bytes,
    }
}

fn options(pd: &Pd, wanted: &ibv_qp_init_attr) -> Result<QueuePairOptions> {
    let service = service(wanted.qp_type)?;
    if wanted.cap.max_inline_data > pd.device().limits().inline_bytes {
        // No query gives this limit, so programs find it by being refused.
        return Err(Errno::INVALID);
    }
    // An XRC_SEND queue pair receives nothing.
    let (recv_cq, srq) = match service {
        Service::XrcInitiator => (wanted.send_cq, std::ptr::null_mut()),
        _ => (wanted.recv_cq, wanted.srq),
    };
    if wanted.send_cq.is_null() || recv_cq.is_null() {
        return Err(
            Errno::INVALID.because("a queue pair needs both send_cq and recv_cq; they may be the same")
        );
    }
    // SAFETY: these are the program's live objects, or null.
    let (sends, receives, shared) = unsafe {
        (Cq::from_classic(wanted.send_cq)?, Cq::from_classic(recv_cq)?, Option::<&Srq>::from_c(srq)?)
    };
    let mut contexts = [&sends.context, &receives.context].into_iter().chain(shared.map(|srq| &srq.context));
    if contexts.any(|context| context.as_c() != pd.context.as_c()) {
        return Err(Errno(libc::ENOENT)
            .because("a queue pair's queues must be of its domain's context; create them all on one"));
    }
    let mut options = QueuePairOptions::new(service, &sends.completions);
    options.receive_completions = receives.completions.clone();
    options.shared_receives = shared.map(|srq| (**srq).clone());
    // As on mlx5. Programs free what a completion would lead them to.
    options.purges_on_drop = true;
    options.signal_all = wanted.sq_sig_all != 0;
    options.capacities.send_depth = sizes::work_requests(wanted.cap.max_send_wr);
    options.capacities.receive_depth = sizes::work_requests(wanted.cap.max_recv_wr);
    options.capacities.send_pieces = wanted.cap.max_send_sge.max(1);
    options.capacities.receive_pieces = wanted.cap.max_recv_sge.max(1);
    options.capacities.inline_bytes = wanted.cap.max_inline_data.max(MIN_INLINE_BYTES);
    Ok(options)
}

/// What only `ibv_create_qp_ex` can ask for.
#[derive(Default)]
struct Extras {
    has_builder: bool,
    blocks_own_multicast: bool,
}

/// Writes its capacities back into `wanted`.
fn create(pd: &Pd, wanted: &mut ibv_qp_init_attr, extras: Extras) -> Result<*mut ibv_qp> {
    let mut options = options(pd, wanted)?;
    options.blocks_own_multicast = extras.blocks_own_multicast;
    let created = pd.context.create_shared(|tag| {
        options.tag = tag;
        let pair = pd.create_queue_pair(&options)?;
        let cap = real_capacities(&pair);
        let qp_base = ibv_qp {
            context: pd.context.as_c(),
            qp_context: wanted.qp_context,
            pd: pd.as_c(),
            send_cq: wanted.send_cq,
            recv_cq: wanted.recv_cq,
            srq: wanted.srq,
            handle: tag as u32,
            qp_num: pair.number().get(),
            state: IBV_QPS_RESET,
            qp_type: wanted.qp_type,
            ..Default::default()
        };
        let builder = extras.has_builder.then(|| Builder::new(&cap));
        let joined = Mutex::new(Vec::with_capacity(cap.max_inline_data as usize));
        Ok((ibv_qp_ex { qp_base, ..builder::table() }, Queues { builder, pair, joined, _target: None }))
    })?;
    checked::adopt_queue_pair(&created, wanted.cap);
    wanted.cap = capacities(&created);
    Ok(created.as_c().cast())
}

/// Gives the program the handle on an XRC_RECV queue pair that `open` makes for a tag.
fn hold_target(
    context: &Context,
    qp_context: *mut c_void,
    open: impl FnOnce(u64) -> xroce::Result<XrcTarget>,
) -> Result<*mut ibv_qp> {
    let created = context.create(|tag| {
        let target = open(tag)?;
        let pair = target.queue_pair().clone();
        let qp_base = ibv_qp {
            context: context.as_c(),
            qp_context,
            handle: tag as u32,
            qp_num: pair.number().get(),
            state: pair.state() as ibv_qp_state,
            qp_type: IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        let queues = Queues { builder: None, pair, joined: Mutex::default(), _target: Some(target) };
        Ok((ibv_qp_ex { qp_base, ..builder::table() }, queues))
    });
    Ok(created?.cast())
}

callback! {
    pub(crate) fn create_qp_ex(context: &Context, wanted: &mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        const KNOWN: u32 =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let has = |flag| wanted.comp_mask & flag != 0;
        let has_builder = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        let flags = if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) { wanted.create_flags } else { 0 };
        if has(!KNOWN)
            || flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0
            || has_builder && wanted.send_ops_flags & !builder::operations(service(wanted.qp_type)?) != 0
        {
            return Err(Errno::UNSUPPORTED);
        }
        if wanted.qp_type == IBV_QPT_XRC_RECV {
            let xrcd = if has(IBV_QP_INIT_ATTR_XRCD) { wanted.xrcd } else { std::ptr::null_mut() };
            // SAFETY: the domain is the program's live one, or null.
            let domain = unsafe { Xrcd::domain_in(context, xrcd) }?;
            return hold_target(context, wanted.qp_context, |tag| domain.create_target(tag));
        }
        if !has(IBV_QP_INIT_ATTR_PD) {
            return Err(
                Errno::INVALID.because("a queue pair needs a protection domain; set IBV_QP_INIT_ATTR_PD")
            );
        }
        // SAFETY: the domain is the program's live one, and the extended struct begins as the classic one.
        let (pd, classic) = unsafe { (<&Pd>::from_c(wanted.pd)?, &mut *std::ptr::from_mut(wanted).cast()) };
        let blocks_own_multicast = flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0;
        create(pd, classic, Extras { has_builder, blocks_own_multicast })
    }

    pub(super) fn open_qp(context: &Context, wanted: &mut ibv_qp_open_attr) -> *mut ibv_qp {
        const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        if wanted.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT != NEEDED || wanted.qp_type != IBV_QPT_XRC_RECV {
            return Err(Errno::INVALID
                .because("only an XRC_RECV queue pair can be opened; name its number, domain and type in comp_mask"));
        }
        let qp_context = if wanted.comp_mask == NEEDED { std::ptr::null_mut() } else { wanted.qp_context };
        // SAFETY: the domain is the program's live one, or null.
        let domain = unsafe { Xrcd::domain_in(context, wanted.xrcd) }?;
        hold_target(context, qp_context, |tag| domain.open_target(Qpn::new(wanted.qp_num), tag))
    }

    /// Each packet is paced by its own size, so the typical size is not needed.
    pub(super) fn modify_qp_rate_limit(qp: *mut ibv_qp, wanted: &ibv_qp_rate_limit_attr) -> Code {
        if wanted.comp_mask != 0 || wanted.max_burst_sz != 0 {
            return Err(Errno::UNSUPPORTED.because("only the rate can be limited; set max_burst_sz and comp_mask to 0"));
        }
        let mut attributes = Attributes::default();
        attributes.rate_limit_kbps = Some(wanted.rate_limit);
        // SAFETY: the queue pair is alive.
        Ok(unsafe { Qp::from_classic(qp) }?.pair.modify(&attributes)?)
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_create_qp(pd: &Pd, wanted: &mut ibv_qp_init_attr) -> *mut ibv_qp {
        create(pd, wanted, Extras::default())
    }

    fn ibv_modify_qp(qp: &Qp, wanted: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Code {
        qp.pair.modify(&attributes::from_c(wanted, mask)?)?;
        qp.refresh_state();
        if mask & IBV_QP_DEST_QPN != 0 {
            fallback::note_peer();
        }
        check::note_modification(checked::id(qp), &qp.pair, &qp.context.device, wanted, mask);
        Ok(())
    }

    fn ibv_query_qp(
        qp: &Qp,
        target: &mut ibv_qp_attr,
        _mask: c_int,
        creation: &mut ibv_qp_init_attr,
    ) -> Code {
        let (current, _) = attributes::to_c(&qp.context.device, &qp.pair.attributes());
        let (cap, sq_sig_all) = (capacities(qp), qp.pair.options().signal_all.into());
        *target = ibv_qp_attr { cap, sq_draining: qp.pair.is_draining().into(), ..current };
        target.ah_attr.grh.hop_limit = qp.pair.hop_limit().unwrap_or(0);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.read(|c| c.qp_base);
        *creation = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        qp.refresh_state();
        Ok(())
    }

    fn ibv_destroy_qp(qp: Doomed<Qp>) -> Code {
        qp.destroy(|queues| queues.pair.is_attached())
    }

    fn ibv_attach_mcast(qp: &Qp, group: &ibv_gid, _lid: u16) -> Code {
        Ok(qp.pair.attach(address::gid(group))?)
    }

    fn ibv_detach_mcast(qp: &Qp, group: &ibv_gid, _lid: u16) -> Code {
        Ok(qp.pair.detach(address::gid(group))?)
    }
}

export! {
    "IBVERBS_1.6":

    fn ibv_qp_to_qp_ex(qp: &Qp) -> *mut ibv_qp_ex {
        qp.builder.as_ref().map(|_| qp.as_c()).ok_or(Errno::UNSUPPORTED)
    }
}

export! {
    "IBVERBS_1.14":

    /// Only a message's last byte is sure to be written last, which is less than this call asks.
    fn ibv_query_qp_data_in_order(_qp: &Qp, _operation: u32, _flags: u32) -> OrZero<c_int> {
        Ok(0)
    }
}
