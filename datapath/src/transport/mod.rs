//! The InfiniBand transport (IBA chapter 9), with no I/O, no clock and no threads.
//!
//! A [`QueuePair`] is fed runs of packets and the time, and asked to transmit on a link. It builds
//! each packet in room that is already reserved, so a full link leaves nothing to undo. Inside,
//! packets are counted in 64 bits that never wrap; a PSN is only that count's low 24 bits.

mod congestion;
mod context;
mod endpoint;
mod middles;
mod queue_pair;
mod reorder;
mod requester;
mod responder;
mod rtt;
mod settings;
mod span;
mod turn;
mod window;

pub use congestion::Dcqcn;
pub use context::{Context, PathState};
pub use queue_pair::{Effect, Parts, QueuePair};
pub use reorder::ReorderBuffer;
pub use settings::{Settings, SharedState, State};
pub use turn::{Backlog, Wait};
use turn::{RunOutcome, Turn};
pub use window::{LONE_TURN_PACKETS, Standing, TURN_PACKETS, Window};
