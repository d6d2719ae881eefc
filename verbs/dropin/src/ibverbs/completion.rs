//! Creating, changing and destroying completion queues and their channels. Polling is in `poll`.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use xroce::{CompletionChannel, Device, ProtectionDomain};

use super::context::Context;
use super::cq::{Cq, Queue};
use super::domain::Pd;
use super::object::{Doomed, Object};
use super::{checked, poll, sizes};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Pointee, Result, Waitable};

pub(crate) type Channel = Object<ibv_comp_channel, CompletionChannel>;

/// Keeps a channel's `refcnt`, by which programs tell whether it can be destroyed.
///
/// # Safety
///
/// The channel is null or alive.
unsafe fn count_queue(channel: *mut ibv_comp_channel, change: i32) {
    if !channel.is_null() {
        // SAFETY: as the caller promises. Nothing else writes the field.
        unsafe { AtomicI32::from_ptr(&raw mut (*channel).refcnt) }.fetch_add(change, Ordering::Relaxed);
    }
}

/// One for each processor, as adapters have. They are all alike, since no interrupt is involved.
pub(super) fn vectors() -> u32 {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as u32
}

/// What only `ibv_create_cq_ex` can ask for.
#[derive(Default)]
struct Extras {
    has_timestamps: bool,
    parent: Option<ProtectionDomain>,
}

fn create(
    context: &Context,
    entries: u32,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: u32,
    Extras { has_timestamps, parent }: Extras,
) -> Result<*mut ibv_cq_ex> {
    let vectors = context.vectors();
    if vector >= vectors {
        return Err(Errno::INVALID
            .because(format_args!("completion vector {vector} does not exist; use one below {vectors}")));
    }
    if channel.is_some_and(|channel| channel.context.as_c() != context.as_c()) {
        return Err(
            Errno::INVALID.because("the completion channel belongs to another context; create one in this")
        );
    }
    let created = context.create_shared(|tag| {
        let create = match has_timestamps {
            true => Device::create_timed_completion_queue,
            false => Device::create_completion_queue_with,
        };
        let completions = create(&context.device, sizes::completions(entries), channel.map(|it| &**it), tag)?;
        let c = ibv_cq_ex {
            context: context.as_c(),
            channel: channel.map_or(std::ptr::null_mut(), Pointee::as_c),
            cq_context,
            handle: tag as u32,
            cqe: completions.capacity() as c_int,
            ..poll::table()
        };
        // SAFETY: the channel is null or alive.
        unsafe { count_queue(c.channel, 1) };
        Ok((c, Queue::new(completions, parent)))
    })?;
    checked::adopt_completion_queue(&created, entries);
    Ok(created.as_c())
}

export! {
    "IBVERBS_1.0":

    fn ibv_create_comp_channel(context: &Context) -> *mut ibv_comp_channel {
        let created = context.create_shared(|_| {
            let channel = context.device.create_completion_channel()?;
            Ok((
                ibv_comp_channel { context: context.as_c(), fd: channel.as_fd().as_raw_fd(), refcnt: 0 },
                channel,
            ))
        })?;
        Waitable::enter(&created);
        Ok(created.as_c())
    }

    fn ibv_destroy_comp_channel(channel: Doomed<Channel>) -> Code {
        channel.destroy(|channel| channel.is_in_use())
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_create_cq(
        context: &Context,
        entries: c_int,
        cq_context: *mut c_void,
        channel: Option<&Channel>,
        vector: c_int,
    ) -> *mut ibv_cq {
        Ok(create(context, entries.max(0) as u32, cq_context, channel, vector as u32, Extras::default())?.cast())
    }

    fn ibv_resize_cq(cq: &Cq, entries: c_int) -> Code {
        cq.completions.resize(sizes::completions(entries.max(0) as u32))?;
        cq.write(|c| c.cqe = cq.completions.capacity() as c_int);
        checked::adopt_completion_queue(cq, entries.max(0) as u32);
        Ok(())
    }

    fn ibv_destroy_cq(cq: Doomed<Cq>) -> Code {
        cq.destroy(|cq| {
            let is_in_use = cq.completions.is_in_use();
            // SAFETY: a channel outlives its queues.
            unsafe { count_queue(cq.read(|c| c.channel), if is_in_use { 0 } else { -1 }) };
            is_in_use
        })
    }
}

callback! {
    pub(super) fn create_cq_ex(context: &Context, wanted: &ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
        const TIMESTAMPS: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        let has = |flag| wanted.comp_mask & flag != 0;
        let flags = if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { wanted.flags } else { 0 };
        // Programs ask for flow tags and the like, and then again without.
        if wanted.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS | TIMESTAMPS) != 0
            || has(!(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
            || flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(Errno::UNSUPPORTED);
        }
        // SAFETY: the channel is null or the program's live one.
        let channel = unsafe { Option::from_c(wanted.channel) }?;
        // SAFETY: so is the domain, if the mask names it.
        let parent = has(IBV_CQ_INIT_ATTR_MASK_PD).then(|| unsafe { <&Pd>::from_c(wanted.parent_domain) }?.as_parent());
        let extras = Extras { has_timestamps: wanted.wc_flags & u64::from(TIMESTAMPS) != 0, parent: parent.transpose()? };
        create(context, wanted.cqe, wanted.cq_context, channel, wanted.comp_vector, extras)
    }

    pub(super) fn modify_cq(cq: *mut ibv_cq, wanted: &mut ibv_modify_cq_attr) -> Code {
        if wanted.attr_mask != IBV_CQ_ATTR_MODERATE {
            return Err(Errno::INVALID.because("only a queue's moderation can change; set IBV_CQ_ATTR_MODERATE alone"));
        }
        let ibv_moderate_cq { cq_count, cq_period } = wanted.moderate;
        // With no count, the period alone decides.
        let entries = if cq_count == 0 { u32::MAX } else { cq_count.into() };
        // SAFETY: the queue is alive.
        Ok(unsafe { Cq::from_classic(cq) }?.completions.moderate(entries, Duration::from_micros(cq_period.into()))?)
    }

    pub(super) fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> Code {
        // SAFETY: the queue is alive.
        unsafe { Cq::from_classic(cq) }?.completions.arm(solicited_only != 0);
        Ok(())
    }
}
