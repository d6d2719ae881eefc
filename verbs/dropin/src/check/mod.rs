//! `xroce run --check`: reporting what works here and fails on an adapter, or is simply a bug.
//!
//! The checker stands between the program and the verbs, and knows only what passes there. Calls that make, change and
//! destroy objects tell it so. Posting and polling go through tables of pointers, which get [wrappers](tables) while it is
//! on, so the data path does not even ask whether it is.
//!
//! | Module | Job |
//! |---|---|
//! | [`ledger`] | The objects that the program has, and the room in its completion queues |
//! | [`queues`] | The requests that are in flight on one queue pair, and the rules for them |
//! | [`cards`] | What the other end of a connection was set to |
//! | [`finding`], [`trace`] | Telling the user, with the place in the program |

mod cards;
mod finding;
mod ledger;
mod queues;
pub(crate) mod tables;
mod trace;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, PoisonError};
use std::time::Duration;

use xroce::settings::CHECK;
use xroce_datapath::sync::MutexGuard;

use self::finding::Finding;
pub(crate) use self::ledger::{
    asked_capacities, note_closing, note_completion_queue, note_creation, note_destruction,
    note_modification, note_queue_pair,
};
use self::trace::Trace;
use crate::loader;

/// How long a call that destroys an object waits for its events to be acknowledged, if its own thread takes events...
const OWN_EVENT_PATIENCE: Duration = Duration::from_secs(3);
/// ...and if only others do, which may be slow to handle one.
const OTHERS_EVENT_PATIENCE: Duration = Duration::from_secs(60);

thread_local! {
    static TAKES_EVENTS: Cell<bool> = const { Cell::new(false) };
}

static IS_ON: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        if CHECK.is_on(&[]) {
            IS_ON.store(true, Ordering::Relaxed);
            finding::judge_at_exit(ledger::note_exit);
        }
    }
    at_load
};

#[inline]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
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
        finding::end_process();
    }
    guard
}
