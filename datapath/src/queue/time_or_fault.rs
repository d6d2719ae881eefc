//! The last word of a CQE. A failure has no time and a success no fault, so they share it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::notice::Fault;
use crate::time::Instant;

/// Marks a fault's address, which is even.
const IS_FAULT: usize = 1;

/// Nothing, an even time, or an `Arc<Fault>`.
#[derive(Default)]
pub(super) struct TimeOrFault(usize);

const _: () = assert!(align_of::<Fault>() > IS_FAULT && usize::BITS == u64::BITS);

impl TimeOrFault {
    pub fn of_fault(fault: Option<Arc<Fault>>) -> Self {
        Self(fault.map_or(0, |fault| Arc::into_raw(fault).expose_provenance() | IS_FAULT))
    }

    pub fn of_time(at: Instant) -> Self {
        Self((at.0 as usize).next_multiple_of(2))
    }

    #[inline]
    pub fn time(&self) -> Option<Instant> {
        (self.0 != 0 && self.0 & IS_FAULT == 0).then_some(Instant(self.0 as u64))
    }

    pub fn fault(&self) -> Option<Arc<Fault>> {
        self.own_reference().as_deref().cloned()
    }

    #[inline]
    fn own_reference(&self) -> Option<ManuallyDrop<Arc<Fault>>> {
        let fault = (self.0 & IS_FAULT != 0).then(|| std::ptr::with_exposed_provenance(self.0 - IS_FAULT))?;
        // SAFETY: it came from `Arc::into_raw`, and `self` holds that reference until it is dropped.
        Some(ManuallyDrop::new(unsafe { Arc::from_raw(fault) }))
    }
}

impl Clone for TimeOrFault {
    fn clone(&self) -> Self {
        self.time().map_or_else(|| Self::of_fault(self.fault()), Self::of_time)
    }
}

impl Drop for TimeOrFault {
    #[inline]
    fn drop(&mut self) {
        drop(self.own_reference().map(ManuallyDrop::into_inner));
    }
}
