//! What the checker can find, and how that reaches the user: once for each kind, and in the exit status.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering};

use super::trace::Trace;
use crate::abi::Cancellation;
use crate::per_process::PerProcess;

/// The warnings come first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Finding {
    LeftObjects,
    RnrWait,
    ChangedBuffer,
    FreedMemory,
    SmallCompletionQueue,
    DeepSends,
    DeepReceives,
    ManyPieces,
    LongInline,
    NeverSignals,
    ManyReads,
    UnequalMtus,
    UnacknowledgedEvent,
}

const FIRST_ERROR: Finding = Finding::ChangedBuffer;

/// A bit for each kind.
static REPORTED: PerProcess<AtomicU32> = PerProcess::new();

impl Finding {
    pub fn is_reported(self) -> bool {
        reported() & 1 << self as u32 != 0
    }

    pub fn report(self, place: &Trace, text: impl Display) {
        if REPORTED.get().fetch_or(1 << self as u32, Ordering::Relaxed) & 1 << self as u32 != 0 {
            return;
        }
        // Naming the frames reads files.
        let _postponed = Cancellation::postpone();
        let rank = if self < FIRST_ERROR { "warning" } else { "error" };
        // One write, so that the lines of several processes do not mix. A closed stream leaves the exit status to tell.
        let _ = rustix::io::write(std::io::stderr(), format!("xroce: {rank}: {text}\n{place}").as_bytes());
        if self >= FIRST_ERROR {
            crate::run::fail("--check found an error");
        }
    }

    pub fn report_here(self, text: impl Display) {
        if !self.is_reported() {
            self.report(&Trace::here(), text);
        }
    }
}

fn reported() -> u32 {
    REPORTED.peek().map_or(0, |bits| bits.load(Ordering::Relaxed))
}

/// Has `last_look` run after the program's own exit handlers, if this is called before them, and then turns a success
/// into a failure if there was an error.
pub(super) fn judge_at_exit(last_look: fn()) {
    extern "C" fn judge(status: c_int, last_look: *mut c_void) {
        // SAFETY: it is the function that was passed below.
        unsafe { std::mem::transmute::<*mut c_void, fn()>(last_look)() };
        if status == 0 && reported() >> FIRST_ERROR as u32 != 0 {
            end_process();
        }
    }
    // SAFETY: the library is never unloaded, so both functions stay valid.
    unsafe { crate::loader::on_exit(judge, last_look as *mut c_void) };
}

pub(super) fn end_process() -> ! {
    // SAFETY: glibc lets an exit handler call it again, and goes on with the remaining ones.
    unsafe { libc::exit(1) }
}
