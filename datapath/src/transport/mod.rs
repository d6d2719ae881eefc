//! The InfiniBand transport (IBA chapter 9), with no I/O, no clock and no threads.
//!
//! A [`QueuePair`] is fed packets and the time, and asked to transmit into an [`Outlet`]. It builds
//! each packet in a frame that is already reserved, so a full link leaves nothing to undo. Inside,
//! packets are counted in 64 bits that never wrap; a PSN is only that count's low 24 bits.

mod congestion;
mod endpoint;
mod queue_pair;
mod reorder;
mod requester;
mod responder;
mod rtt;
mod settings;
mod window;

pub use congestion::Dcqcn;
pub use queue_pair::{Parts, QueuePair};
pub use reorder::ReorderBuffer;
pub use settings::{Settings, SharedState, State};
pub use window::{Standing, TURN_PACKETS, Window};

use std::sync::Arc;

use crate::counters::Counters;
use crate::journal::AckTable;
use crate::memory::Keys;
use crate::path::Path;
use crate::port::{FrameMut, Handover, LentFrame};
use crate::time::Instant;
use crate::wire::Qpn;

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
    /// Whether the ring that the present packet came from is filling up.
    pub crowded: bool,
}

/// What the reliable queue pairs to one peer share, since they share its bottleneck.
#[derive(Default)]
pub struct PathState {
    /// The congestion window.
    pub window: Window,
    rtt: rtt::Rtt,
}

/// Where packets go.
pub trait Outlet {
    /// Room for a frame of exactly `bytes` to this queue pair, or `None` while its link is full.
    fn reserve(&mut self, path: &Path, destination: Qpn, bytes: usize) -> Option<FrameMut<'_>>;

    /// Sends the frame last reserved.
    fn commit(&mut self);

    /// Sends a frame that is complete in lent chunks, in place if its link can reach them.
    fn send_lent(&mut self, path: &Path, destination: Qpn, frame: LentFrame<'_>) -> Handover {
        self.copy_lent(path, destination, &frame)
    }

    /// Sends a copy of such a frame.
    fn copy_lent(&mut self, path: &Path, destination: Qpn, frame: &LentFrame<'_>) -> Handover {
        let Some(mut room) = self.reserve(path, destination, frame.frame().len()) else {
            return Handover::Full;
        };
        room.copy_from(frame.frame());
        self.commit();
        Handover::Copied
    }
}

/// Why a queue pair stopped transmitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// It has nothing to send until a request, a packet, its deadline or what it [waits for](Wait) comes.
    None,
    /// It should be asked again in the next step: its link is full, or an ACK is nearly due.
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

/// What came of asking a role for one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    Sent,
    Waiting(Backlog),
}
