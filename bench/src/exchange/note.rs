//! What two xroce ends tell each other beyond perftest's exchange, as lines of JSON.
//!
//! `qp` is a queue pair's index. Its messages are numbered from zero in each round.

use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::measure::Findings;
use crate::secret::{Challenge, Proof};
use crate::workload::Workload;

#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// Follows the versions.
    Hello(Box<Hello>),
    /// From the client next, with nothing if it has no secret.
    Proof(Option<Proof>),
    /// Under `-R`, from the server: the connection manager's port.
    Listening { port: u16 },
    /// Under `--verify`, from the target: its slots are ready for messages below `limit`.
    Credit { qp: usize, limit: u64 },
    /// Under `--verify`, from the requester: messages below `count` have completed.
    Completed { qp: usize, count: u64 },
    /// From the requester: it sent this many in all, and will send no more.
    Finished { messages: u64 },
    /// From an end that was interrupted: end the round as if its time were up.
    Stop,
    /// Each end's last note of a round's traffic.
    Findings(Box<Findings>),
    /// Then how many packets its queue pairs have ever sent.
    Sent { packets: u64 },
    /// And once it has the peer's, how many came.
    Tally(Tally),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// None from a server that runs any test.
    pub workload: Option<Workload>,
    pub host: Host,
    pub challenge: Challenge,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub received_packets: u64,
    /// Whether this end wants no more rounds.
    pub stops: bool,
}

impl Note {
    pub const UNEXPECTED: &str =
        "the peer sent something that does not belong in the exchange; run the same xroce-bench on both ends";
}
