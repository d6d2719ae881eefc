//! How far an id has come, as Linux counts it, which decides the calls that it takes.
//!
//! The state of the `cm::Id` cannot serve. That moves as a call is made, and keeps its peer and route when the peer's
//! address turns out not to answer. This follows the events that the program has taken, and goes back on that failure.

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

impl Stage {
    /// Refuses to do `what` in any but these stages.
    pub fn require(self, stages: &[Self], what: &str) -> Result<()> {
        let is = match self {
            _ if stages.contains(&self) => return Ok(()),
            Self::Idle => "has no address",
            Self::Bound => "is bound",
            Self::Listening => "listens",
            Self::Addressed => "has resolved its address",
            Self::Routed => "has resolved its route",
            Self::Connecting => "has begun to connect",
        };
        Err(Errno::INVALID.because(format_args!(
            "an id that {is} cannot {what}; change the order of the calls, or use a new id"
        )))
    }
}
