//! Opening and closing contexts, with the tables through which the header's inline functions call. A null
//! slot makes the header answer `EOPNOTSUPP`.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use super::context::{Context, Opener};
use super::device::Listing;
use super::{
    checked, clock, completion, device_memory, domain, memory, newer, on_demand, poll, post, query,
    queue_pair, shared_receive, xrc,
};
use crate::abi::sys::*;
use crate::abi::{Argument, Errno, MinusOne, Pointee, Result, Waitable};
use crate::{check, process};

impl Context {
    pub fn open(listing: &Listing, opener: Opener) -> Result<Arc<Self>> {
        let device = process::open(listing.index)?.with_own_events()?;
        let command = eventfd(0, EventfdFlags::CLOEXEC)?;
        let context = ibv_context {
            device: listing.as_c(),
            ops: checked::wrap_operations(operations()),
            cmd_fd: command.as_raw_fd(),
            async_fd: device.event_descriptor().as_raw_fd(),
            num_comp_vectors: completion::vectors() as _,
            // All ones says that a `verbs_context` comes before.
            abi_compat: std::ptr::without_provenance_mut(usize::MAX),
            ..Default::default()
        };
        let c = verbs_context {
            query_port: Some(query::query_port),
            query_device_ex: Some(query::query_device_ex),
            create_cq_ex: Some(completion::create_cq_ex),
            modify_cq: Some(completion::modify_cq),
            query_rt_values: Some(clock::query_rt_values),
            alloc_td: Some(domain::alloc_td),
            dealloc_td: Some(domain::dealloc_td),
            alloc_parent_domain: Some(domain::alloc_parent_domain),
            alloc_dm: Some(device_memory::alloc_dm),
            free_dm: Some(device_memory::free_dm),
            reg_dm_mr: Some(device_memory::reg_dm_mr),
            advise_mr: Some(on_demand::advise_mr),
            open_xrcd: Some(xrc::open_xrcd),
            close_xrcd: Some(xrc::close_xrcd),
            create_srq_ex: Some(shared_receive::create_srq_ex),
            get_srq_num: Some(shared_receive::get_srq_num),
            open_qp: Some(queue_pair::open_qp),
            create_qp_ex: Some(queue_pair::create_qp_ex),
            modify_qp_rate_limit: Some(queue_pair::modify_qp_rate_limit),
            priv_: newer::table(),
            sz: size_of::<verbs_context>(),
            context,
            ..Default::default()
        };
        let context = Self::new(c, device, command, opener);
        Waitable::enter(&context);
        Ok(context)
    }
}

fn operations() -> ibv_context_ops {
    ibv_context_ops {
        alloc_mw: Some(memory::alloc_mw),
        bind_mw: Some(post::bind_mw),
        dealloc_mw: Some(memory::dealloc_mw),
        poll_cq: Some(poll::poll_cq),
        req_notify_cq: Some(completion::req_notify_cq),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        post_srq_recv: Some(post::post_srq_recv),
        ..Default::default()
    }
}

/// A context that may be a parent's, which a forked child may close although it cannot use it.
pub(crate) struct Closing(*mut ibv_context);

impl Argument for Closing {
    type Raw = *mut ibv_context;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        (!raw.is_null()).then_some(Self(raw)).ok_or(Errno::INVALID)
    }

    unsafe fn is_systems(raw: Self::Raw) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { <&Context>::is_systems(raw) }
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_open_device(listing: &Listing) -> *mut ibv_context {
        let context = Context::open(listing, Opener::Program)?;
        check::note_creation(context.as_c(), std::ptr::null_mut());
        Ok(Arc::into_raw(context).wrapping_byte_add(Context::OFFSET).cast_mut().cast())
    }

    fn ibv_close_device(context: Closing) -> MinusOne {
        let context = context.0.wrapping_byte_sub(Context::OFFSET).cast::<Context>();
        // Some programs close `id->verbs`, which other ids go on using.
        // SAFETY: the context is open.
        if unsafe { (*context).opener } != Opener::Program {
            return Ok(());
        }
        // SAFETY: this takes back the reference that `ibv_open_device` gave the program.
        let context = unsafe { Arc::from_raw(context) };
        if context.device.is_inherited() {
            std::mem::forget(context);
        } else {
            check::note_closing(context.as_c());
            context.objects.clear();
        }
        Ok(())
    }
}
