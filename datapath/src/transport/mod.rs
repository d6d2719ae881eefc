//! The InfiniBand transport (IBA chapter 9), with no I/O, no clock and no threads.
//!
//! A [`QueuePair`] is fed runs of packets and the time, and asked to transmit on a link. It builds
//! each packet in room that is already reserved, so a full link leaves nothing to undo. Inside,
//! packets are counted in 64 bits that never wrap; a PSN is only that count's low 24 bits.

mod congestion;
mod endpoint;
mod middles;
mod queue_pair;
mod reorder;
mod requester;
mod responder;
mod rtt;
mod settings;
mod window;

pub use congestion::Dcqcn;
pub use queue_pair::{Effect, Parts, QueuePair};
pub use reorder::ReorderBuffer;
pub use settings::{Settings, SharedState, State};
pub use window::{Standing, TURN_PACKETS, Window};

use std::sync::Arc;

use crate::counters::Counters;
use crate::journal::AckTable;
use crate::memory::Keys;
use crate::time::Instant;

/// What a worker lends to its queue pairs for one call.
pub struct Context {
    /// The time at the start of the step.
    pub now: Instant,
    /// The door to memory.
    pub keys: Keys,
    /// The worker's counters.
    pub counters: Counters,
    /// Room for packets that arrive after a gap.
    pub reorder: ReorderBuffer,
    /// Where each message is noted, for whoever outlives this process to acknowledge.
    pub acks: Vec<Arc<AckTable>>,
    /// Congestion control, unless it is off.
    pub dcqcn: Option<Dcqcn>,
    /// Whether the fast paths are taken. A test turns them off, to hold them to the general ones.
    pub is_fast: bool,
}

/// What the reliable queue pairs to one peer share, since they share its bottleneck.
#[derive(Default)]
pub struct PathState {
    /// The congestion window.
    pub window: Window,
    rtt: rtt::Rtt,
}

/// Why a queue pair stopped transmitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// It has nothing to send until a request, a packet, its deadline or what it [waits for](Wait) comes.
    None,
    /// It should be asked again in the next step: its link is full.
    Soon,
    /// It used up its turn.
    More,
}

/// What a queue pair's next request waits for, of the things that it shares with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Neither of them.
    Nothing,
    /// Room on its link.
    Link,
    /// Its turn at the path's window.
    Window,
    /// The same, for a resend that should go ahead of the others.
    WindowUrgently,
}

/// What came of asking a role for its next packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Turn {
    sent: u32,
    /// Why it should not be asked again.
    then: Option<Backlog>,
}

impl Turn {
    const fn sent(sent: u32) -> Self {
        Self { sent, then: None }
    }

    /// For a run of `packets`, given how many left and whether the next one's memory was refused. `None` leaves
    /// that packet to the general path, which tells why.
    #[inline]
    fn of_run(packets: u32, (sent, was_refused): (u32, bool)) -> Option<Self> {
        let then = (sent < packets && !was_refused).then_some(Backlog::Soon);
        (sent != 0 || !was_refused).then_some(Self { sent, then })
    }

    const fn waiting(backlog: Backlog) -> Self {
        Self { sent: 0, then: Some(backlog) }
    }
}
