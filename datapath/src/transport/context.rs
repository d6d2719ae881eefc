//! What queue pairs share: with all others of their worker, and with those on their path.

use std::sync::Arc;

use super::congestion::Dcqcn;
use super::reorder::ReorderBuffer;
use super::rtt::Rtt;
use super::window::Window;
use crate::counters::Counters;
use crate::journal::AckTable;
use crate::memory::Keys;
use crate::queue::XrcSrqs;
use crate::time::Instant;

/// What a worker lends to its queue pairs for one call.
pub struct Context {
    /// The time at the start of the step.
    pub now: Instant,
    /// The worker's table of lkeys and rkeys, through which every access to user memory goes.
    pub keys: Keys,
    /// The shared receive queues that XRC requests may name.
    pub xrc_srqs: XrcSrqs,
    /// Summed over all of the worker's queue pairs.
    pub counters: Counters,
    /// Room for packets that arrive after a gap.
    pub reorder: ReorderBuffer,
    /// Where each message is noted, for whoever outlives this process to acknowledge.
    pub acks: Vec<Arc<AckTable>>,
    /// Congestion control, unless it is off.
    pub dcqcn: Option<Dcqcn>,
    /// The most packets of either role in the turn that is being taken.
    pub turn_packets: u32,
    /// Whether the fast paths are taken. A test turns them off, to hold them to the general ones.
    pub is_fast: bool,
}

/// What the reliable queue pairs to one peer share, since they share its bottleneck.
#[derive(Default)]
pub struct PathState {
    /// It limits what they have in flight together.
    pub window: Window,
    pub(super) rtt: Rtt,
}
