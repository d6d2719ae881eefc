//! What two xroce ends tell each other beyond perftest's exchange, as lines of JSON.
//!
//! A lane is one queue pair's stream of messages, numbered from zero in each round.

use serde::{Deserialize, Serialize};

use crate::measure::Findings;
use crate::workload::Workload;

#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// Follows the versions.
    Hello(Workload),
    /// Under `--verify`, from the target: its slots are ready for messages below `limit`.
    Credit { lane: usize, limit: u64 },
    /// Under `--verify`, from the requester: messages below `count` have completed.
    Completed { lane: usize, count: u64 },
    /// From the requester: it sent this many in all, and will send no more.
    Finished { messages: u64 },
    /// Each end's last note of a round.
    Findings(Findings),
}

impl Note {
    pub const UNEXPECTED: &str =
        "the peer sent something that does not belong in the exchange; run the same xroce-bench on both ends";
}
