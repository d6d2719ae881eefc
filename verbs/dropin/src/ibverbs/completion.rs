//! Completion queues, polled in the classic way or through `ibv_cq_ex`, and completion channels.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use xroce::{Completion, CompletionChannel, CompletionQueue, Device, ProtectionDomain};
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::context::Context;
use super::domain::Pd;
use super::object::{Doomed, Object};
use super::{clock, sizes};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, OrMinusOne, OrZero, Pointee, Result, Waitable};
use crate::check;
use crate::debuggers::tsan;

pub(crate) type Channel = Object<ibv_comp_channel, CompletionChannel>;
/// Every queue is an `ibv_cq_ex`, which begins as an `ibv_cq` does.
pub(crate) type Cq = Object<ibv_cq_ex, Queue>;

// The fields that cannot be named here lie between and right behind these.
const _: () = assert!(
    offset_of!(Completion, id) == offset_of!(ibv_wc, wr_id)
        && offset_of!(Completion, status) == offset_of!(ibv_wc, status)
        && offset_of!(Completion, kind) == offset_of!(ibv_wc, opcode)
        && offset_of!(Completion, bytes) == offset_of!(ibv_wc, byte_len)
        && offset_of!(Completion, queue_pair) == offset_of!(ibv_wc, qp_num)
        && size_of::<Completion>() >= size_of::<ibv_wc>()
);

pub(crate) struct Queue {
    pub completions: CompletionQueue,
    /// Held from `ibv_start_poll` to `ibv_end_poll`, by way of `cursor`.
    turn: Mutex<()>,
    cursor: UnsafeCell<Cursor>,
    _parent: Option<ProtectionDomain>,
}

#[derive(Default)]
struct Cursor {
    turn: Option<MutexGuard<'static, ()>>,
    current: ibv_wc,
    timestamp: Option<u64>,
}

// SAFETY: only the thread that holds `turn` touches the cursor, and it is the one that lets go.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Cq {
    /// The queue behind an `ibv_cq` pointer.
    ///
    /// # Safety
    ///
    /// The pointer must be null or to a queue that lives for `'a`.
    #[inline]
    pub unsafe fn from_classic<'a>(cq: *mut ibv_cq) -> Result<&'a Self> {
        // SAFETY: as the caller promises.
        unsafe { <&Self>::from_c(cq.cast()) }
    }

    /// # Safety
    ///
    /// This thread must hold `turn`.
    #[inline]
    unsafe fn with_cursor<R>(&self, body: impl FnOnce(&mut Cursor) -> R) -> R {
        // SAFETY: the turn makes the access exclusive.
        body(unsafe { &mut *self.cursor.get() })
    }

    /// # Safety
    ///
    /// This thread must hold `turn`.
    pub unsafe fn current(&self) -> ibv_wc {
        // SAFETY: as the caller promises.
        unsafe { self.with_cursor(|cursor| cursor.current) }
    }

    /// Makes the next completion the current one.
    #[inline]
    fn advance(&self, cursor: &mut Cursor) -> Result<()> {
        let take =
            |it: Completion| (cursor.timestamp, cursor.current) = (it.timestamp(), work_completion(it));
        if self.completions.poll_each(1, take)? == 0 {
            return Err(Errno(libc::ENOENT));
        }
        tsan::note_delivery();
        self.write(|c| (c.wr_id, c.status) = (cursor.current.wr_id, cursor.current.status));
        Ok(())
    }
}

#[inline]
fn work_completion(completion: Completion) -> ibv_wc {
    // SAFETY: a completion begins with the fields of an `ibv_wc`, and is aligned as one.
    let copy = unsafe { std::ptr::from_ref(&completion).cast::<ibv_wc>().read() };
    // A success owns nothing, and to drop it in place would keep it out of registers.
    drop(completion.ok().map(std::mem::forget));
    copy
}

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
            ..polling_table()
        };
        // SAFETY: the channel is null or alive.
        unsafe { count_queue(c.channel, 1) };
        Ok((c, Queue { completions, turn: Mutex::default(), cursor: UnsafeCell::default(), _parent: parent }))
    })?;
    check::note_completion_queue(&created, entries);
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
        check::note_completion_queue(cq, entries.max(0) as u32);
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

    pub(crate) fn poll_cq(cq: *mut ibv_cq, room: c_int, target: *mut ibv_wc) -> OrMinusOne {
        let mut next = target;
        // SAFETY: the queue is alive, and no more than `room` completions are written to the program's array.
        let count = unsafe {
            Cq::from_classic(cq)?.completions.poll_each(room.max(0) as usize, move |completion| {
                next.write(work_completion(completion));
                next = next.add(1);
            })
        };
        if matches!(count, Ok(1..)) {
            tsan::note_delivery();
        }
        Ok(count? as c_int)
    }

    pub(super) fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> Code {
        // SAFETY: the queue is alive.
        unsafe { Cq::from_classic(cq) }?.completions.arm(solicited_only != 0);
        Ok(())
    }

    /// If it fails, the program does not call `ibv_end_poll`.
    pub(crate) fn start_poll(cq: &'static Cq, _attributes: *mut ibv_poll_cq_attr) -> Code {
        if !cq.completions.has_entries()? {
            return Err(Errno(libc::ENOENT));
        }
        let turn = cq.turn.lock();
        // SAFETY: the turn was just taken.
        unsafe {
            cq.with_cursor(|cursor| cq.advance(cursor))?;
            cq.with_cursor(|cursor| cursor.turn = Some(turn));
        }
        Ok(())
    }

    pub(crate) fn next_poll(cq: &Cq) -> Code {
        // SAFETY: the program is between `ibv_start_poll` and `ibv_end_poll`.
        unsafe { cq.with_cursor(|cursor| cq.advance(cursor)) }
    }

    fn read_completion_ts(cq: &Cq) -> OrZero<u64> {
        // SAFETY: the program has the turn.
        Ok(unsafe { cq.with_cursor(|cursor| cursor.timestamp) }.unwrap_or(0))
    }

    fn read_completion_wallclock_ns(cq: &Cq) -> OrZero<u64> {
        // SAFETY: the program has the turn.
        Ok(unsafe { cq.with_cursor(|cursor| cursor.timestamp) }.map_or(0, clock::wall_time))
    }

    fn end_poll(cq: &Cq) -> () {
        // SAFETY: the program has the turn, which ends only after the cursor is let go.
        drop(unsafe { cq.with_cursor(|cursor| cursor.turn.take()) });
        Ok(())
    }
}

/// Defines a reader for each field of the current completion, and the table that holds them all.
macro_rules! readers {
    ($($name:ident: $type:ty = $($field:ident).+;)*) => {
        callback! {$(
            fn $name(cq: &Cq) -> OrZero<$type> {
                // SAFETY: the program has the turn, and the union's fields are both integers.
                Ok(unsafe { cq.with_cursor(|cursor| cursor.current.$($field).+) }.into())
            }
        )*}

        fn polling_table() -> ibv_cq_ex {
            ibv_cq_ex {
                start_poll: Some(start_poll),
                next_poll: Some(next_poll),
                end_poll: Some(end_poll),
                read_completion_ts: Some(read_completion_ts),
                read_completion_wallclock_ns: Some(read_completion_wallclock_ns),
                $($name: Some($name),)*
                ..Default::default()
            }
        }
    };
}

readers! {
    read_opcode: u32 = opcode;
    read_vendor_err: u32 = vendor_err;
    read_byte_len: u32 = byte_len;
    read_imm_data: u32 = __bindgen_anon_1.imm_data;
    read_qp_num: u32 = qp_num;
    read_src_qp: u32 = src_qp;
    read_wc_flags: u32 = wc_flags;
    read_slid: u32 = slid;
    read_sl: u8 = sl;
    read_dlid_path_bits: u8 = dlid_path_bits;
}
