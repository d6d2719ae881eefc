//! The ways in which a request has no effect.

use crate::counters::DropReason;
use crate::queue::{Cause, Overrun, Status};
use crate::wire::Nak;

/// Why a request had no effect.
pub(in crate::transport) enum Rejected {
    /// The connection goes on.
    Dropped(DropReason),
    /// The connection ends.
    Fatal(Box<Refusal>),
    /// A completion was lost.
    Overrun,
}

impl From<Overrun> for Rejected {
    fn from(_: Overrun) -> Self {
        Self::Overrun
    }
}

/// An error that ends the connection (IBA 9.9.3).
pub(in crate::transport) struct Refusal {
    pub(super) nak: Nak,
    pub(super) cause: Cause,
    /// How the receive that was being filled ends, if the fault is its own.
    pub(super) receive: Option<Status>,
}

impl Refusal {
    pub fn drop_reason(&self) -> DropReason {
        if self.nak == Nak::InvalidRequest { DropReason::Invalid } else { DropReason::AccessDenied }
    }
}

impl Rejected {
    #[cold]
    pub(super) fn fatal(nak: Nak, cause: Cause, receive: Option<Status>) -> Self {
        Self::Fatal(Box::new(Refusal { nak, cause, receive }))
    }

    #[cold]
    pub(super) fn invalid(why: &'static str) -> Self {
        Self::fatal(Nak::InvalidRequest, Cause::Invalid(why), None)
    }
}
