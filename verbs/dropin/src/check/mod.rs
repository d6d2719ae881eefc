//! `xroce run --check`: reporting what works here and fails on an adapter, or is simply a bug.
//!
//! The checker stands between the program and the verbs, and knows only what passes there. Calls that make, change and
//! destroy objects tell it so by the functions here. Posts and polls come through wrappers that call [`traffic`].
//!
//! | Module | Job |
//! |---|---|
//! | [`ledger`] | The objects that the program has, and the room in its completion queues |
//! | [`queues`] | The requests that are in flight on one queue pair, and the rules for them |
//! | [`buffers`] | Whether a request's buffer has changed too soon |
//! | [`cards`] | What the other end of a connection was set to |
//! | [`finding`], [`trace`] | Telling the user, with the place in the program |

mod buffers;
mod cards;
mod finding;
mod ledger;
mod queues;
mod trace;
pub(crate) mod traffic;

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, PoisonError};
use std::time::Duration;

use xroce::settings::CHECK;
use xroce::{Device, QueuePair};
use xroce_datapath::sync::MutexGuard;

use self::cards::Card;
use self::finding::Finding;
pub(crate) use self::ledger::QpId;
use self::queues::WorkQueues;
pub(crate) use self::queues::{Kind, Request};
use self::trace::Trace;
use crate::abi::sys::*;
use crate::loader;

/// How long a call that destroys an object waits for its events to be acknowledged, if its own thread takes events...
const OWN_EVENT_PATIENCE: Duration = Duration::from_secs(3);
/// ...and if only others do, which may be slow to handle one.
const OTHERS_EVENT_PATIENCE: Duration = Duration::from_secs(60);

thread_local! {
    static TAKES_EVENTS: Cell<bool> = const { Cell::new(false) };
}

static IS_ON: AtomicBool = AtomicBool::new(false);

at_load!(start);

fn start() {
    if CHECK.is_on(&[]) {
        IS_ON.store(true, Ordering::Relaxed);
        loader::at_exit(conclude);
    }
}

fn conclude(status: c_int) {
    if let Some(mut ledger) = ledger::lock_at_exit() {
        ledger.report_at_exit();
    }
    if status == 0 && finding::has_unheard_error() {
        fail_process();
    }
}

fn fail_process() -> ! {
    // SAFETY: glibc lets an exit handler call it again, and goes on with the remaining ones.
    unsafe { libc::exit(1) }
}

#[inline]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// `context` is null for an object that outlives contexts.
pub(crate) fn note_creation<C>(object: *mut C, context: *mut ibv_context) {
    if is_on() {
        let name = std::any::type_name::<C>();
        let (kind, trace) = (name.rsplit(':').next().unwrap_or(name).trim_end_matches("_ex"), Trace::here());
        ledger::lock().add_object(object.addr(), kind, context.addr(), trace);
    }
}

/// Also for an object that is not the program's to destroy.
pub(crate) fn note_destruction<C>(object: *const C) {
    if is_on() {
        let queues = ledger::lock().remove(object.addr());
        drop(queues);
    }
}

pub(crate) fn note_closing(context: *mut ibv_context) {
    if is_on() {
        let queues = ledger::lock().remove_context(context.addr());
        drop(queues);
    }
}

pub(crate) fn note_completion_queue(cq: *mut ibv_cq_ex, entries: u32) {
    ledger::lock().size_completion_queue(cq.addr(), entries as usize);
}

pub(crate) fn note_queue_pair(qp: QpId, c: &ibv_qp, pair: &QueuePair, device: &Device, asked: ibv_qp_cap) {
    let queues = WorkQueues::new(pair.clone(), device.clone(), asked, [c.send_cq.addr(), c.recv_cq.addr()]);
    ledger::lock().add_queue_pair(std::ptr::from_ref(c).addr(), qp, queues);
}

/// What the program is told that a queue pair has.
pub(crate) fn asked_capacities(qp: QpId) -> Option<ibv_qp_cap> {
    is_on().then(|| ledger::lock().edit(qp, |queues| queues.asked)).flatten()
}

/// After a modification that has succeeded.
pub(crate) fn note_modification(
    qp: QpId,
    pair: &QueuePair,
    device: &Device,
    wanted: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) {
    if !is_on() {
        return;
    }
    if mask & IBV_QP_MAX_QP_RD_ATOMIC != 0 {
        ledger::lock().edit(qp, |queues| queues.max_reads = wanted.max_rd_atomic.into());
    }
    match (mask & IBV_QP_STATE != 0).then_some(wanted.qp_state) {
        Some(IBV_QPS_RTR) => {
            let (card, local_peer) = (Card::leave(pair, device), local_peer(pair, device));
            ledger::lock().edit(qp, |queues| (queues.card, queues.local_peer) = (card, local_peer))
        }
        Some(IBV_QPS_ERR) => {
            ledger::lock().edit(qp, |queues| (queues.card, queues.has_failed) = (None, true))
        }
        Some(IBV_QPS_RESET) => ledger::lock().edit(qp, |queues| {
            (queues.card, queues.has_failed) = (None, false);
            queues.forget_requests();
        }),
        _ => None,
    };
}

/// The number alone would not tell, since a queue pair on another host may have the same.
fn local_peer(pair: &QueuePair, device: &Device) -> Option<u32> {
    let attributes = pair.attributes();
    let (address, number) = attributes.address.zip(attributes.peer)?;
    device.gids().iter().any(|entry| entry.gid == address.destination).then_some(number.get())
}

/// The program gives up the memory at which this region begins. It may be inside `free`, so this takes no lock.
#[cold]
pub(crate) fn note_freed(region: Range<usize>) {
    // These keep registrations beyond a `free` on purpose, and watch the address space themselves.
    if !["libucs.", "libfabric.", "libmpi"].into_iter().any(loader::has_loaded) {
        Finding::FreedMemory.report_here(format_args!(
            "the memory of a region of {} bytes at {:#x} is freed while it is registered; an adapter goes on using the \
             old pages, so call ibv_dereg_mr first",
            region.len(),
            region.start
        ));
    }
}

pub(crate) fn note_event() {
    if is_on() {
        TAKES_EVENTS.set(true);
    }
}

/// Waits for as long as the program `holds` events of an object. An adapter's libraries wait for ever, so under the
/// checker the process ends.
pub(crate) fn await_acknowledgement<'a, T>(
    acknowledged: &Condvar,
    guard: MutexGuard<'a, T>,
    holds: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    if !is_on() {
        return acknowledged.wait_while(guard, holds).unwrap_or_else(PoisonError::into_inner);
    }
    let patience = if TAKES_EVENTS.get() { OWN_EVENT_PATIENCE } else { OTHERS_EVENT_PATIENCE };
    let waited = acknowledged.wait_timeout_while(guard, patience, holds);
    let (guard, wait) = waited.unwrap_or_else(PoisonError::into_inner);
    if wait.timed_out() {
        drop(guard);
        Finding::UnacknowledgedEvent.report(
            &Trace::here(),
            "this call waits for ever, since an event of its object was taken and not acknowledged; first call \
             ibv_ack_cq_events, ibv_ack_async_event or rdma_ack_cm_event for each",
        );
        fail_process();
    }
    guard
}
