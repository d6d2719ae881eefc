//! How far an id has come, as Linux counts it, which decides the calls that it takes.

use super::id::CmId;
use crate::abi::{Errno, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Idle,
    Bound,
    Listening,
    /// Its address is resolved, or about to be.
    Addressed,
    Routed,
    /// It has sent or received a request, whatever came of that.
    Connecting,
}

impl CmId {
    pub(super) fn stage(&self) -> Stage {
        self.hidden().stage
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.hidden().stage = stage;
    }

    /// Refuses to do `what` in any but these stages.
    pub(super) fn require(&self, stages: &[Stage], what: &str) -> Result<()> {
        let is = match self.stage() {
            stage if stages.contains(&stage) => return Ok(()),
            Stage::Idle => "has no address",
            Stage::Bound => "is bound",
            Stage::Listening => "listens",
            Stage::Addressed => "has resolved its address",
            Stage::Routed => "has resolved its route",
            Stage::Connecting => "has begun to connect",
        };
        Err(Errno::INVALID.because(format_args!(
            "an id that {is} cannot {what}; change the order of the calls, or use a new id"
        )))
    }
}
