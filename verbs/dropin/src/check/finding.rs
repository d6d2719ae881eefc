//! What the checker can find, and how that reaches the user: once for each kind, and in the exit status.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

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
static IS_UNHEARD: PerProcess<AtomicBool> = PerProcess::new();

impl Finding {
    pub fn is_reported(self) -> bool {
        REPORTED.peek().is_some_and(|bits| bits.load(Ordering::Relaxed) & 1 << self as u32 != 0)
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
        if self >= FIRST_ERROR && !crate::run::fail("--check found an error") {
            IS_UNHEARD.get().store(true, Ordering::Relaxed);
        }
    }

    pub fn report_here(self, text: impl Display) {
        if !self.is_reported() {
            self.report(&Trace::here(), text);
        }
    }
}

/// Whether there was an error that no `xroce run` has taken note of, so that only this process's status can tell of it.
/// That is so where `XROCE_CHECK` was set inside the run.
pub(super) fn has_unheard_error() -> bool {
    IS_UNHEARD.peek().is_some_and(|it| it.load(Ordering::Relaxed))
}
