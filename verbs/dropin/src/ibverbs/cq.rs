//! What lies behind an `ibv_cq`.

use std::cell::UnsafeCell;

use xroce::{CompletionQueue, ProtectionDomain};
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::object::Object;
use crate::abi::sys::*;
use crate::abi::{Argument, Result};

/// Every queue is an `ibv_cq_ex`, which begins as an `ibv_cq` does.
pub(crate) type Cq = Object<ibv_cq_ex, Queue>;

pub(crate) struct Queue {
    pub completions: CompletionQueue,
    /// Held from `ibv_start_poll` to `ibv_end_poll`, by way of `cursor`.
    pub(super) turn: Mutex<()>,
    cursor: UnsafeCell<Cursor>,
    _parent: Option<ProtectionDomain>,
}

/// The completion that the `ibv_wc_read_*` calls read.
#[derive(Default)]
pub(super) struct Cursor {
    pub turn: Option<MutexGuard<'static, ()>>,
    pub current: ibv_wc,
    pub timestamp: Option<u64>,
}

// SAFETY: only the thread that holds `turn` touches the cursor, and it is the one that lets go.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    pub(super) fn new(completions: CompletionQueue, parent: Option<ProtectionDomain>) -> Self {
        Self { completions, turn: Mutex::default(), cursor: UnsafeCell::default(), _parent: parent }
    }
}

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
    pub(super) unsafe fn with_cursor<R>(&self, body: impl FnOnce(&mut Cursor) -> R) -> R {
        // SAFETY: the turn makes the access exclusive.
        body(unsafe { &mut *self.cursor.get() })
    }
}
