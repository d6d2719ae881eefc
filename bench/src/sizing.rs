//! How large an end's region and queues are for a workload. A server works this out before it admits a client.

use crate::error::Result;
use crate::exchange::Peer;
use crate::layout::Layout;
use crate::tuning::Tuning;
use crate::workload::{Role, Verb, Workload};

// What the device takes for a queue pair, and for each request with its completion, rounded up.
const QUEUE_PAIR_BYTES: u64 = 4096;
const SEND_BYTES: u64 = 256;
const RECEIVE_BYTES: u64 = 128;

#[derive(Clone, Copy)]
pub struct Sizing {
    pub layout: Layout,
    /// Of each queue pair.
    pub send_depth: u64,
    pub receive_depth: u64,
    /// About how much the messages and queues take together.
    pub memory_bytes: u64,
}

impl Sizing {
    pub fn new(
        workload: &Workload,
        tuning: &Tuning,
        role: Role,
        peer: Peer,
        mtu_bytes: usize,
        page_bytes: usize,
    ) -> Result<Self> {
        let sizes = workload.message_sizes(mtu_bytes)?;
        let layout = Layout::new(workload, role, sizes[sizes.len() - 1], page_bytes);
        // Between xroce ends, a UC WRITE in a stream carries immediate data, so that it can be counted.
        let labelled = !workload.is_reliable() && peer == Peer::Xroce && !workload.test.is_ping_pong();
        let receives = workload.serves(role) && (workload.test.verb == Verb::Send || labelled);
        let receive_depth = match (receives, workload.verify) {
            (false, _) => 0,
            (true, false) => tuning.receive_depth,
            (true, true) => layout.slots,
        };
        let send_depth = if workload.requests(role) { tuning.send_depth } else { 1 };
        let queue_bytes = QUEUE_PAIR_BYTES
            + send_depth * (SEND_BYTES + tuning.inline_bytes)
            + receive_depth * RECEIVE_BYTES;
        let regions = if tuning.has_region_for_each { workload.queue_pairs } else { 1 };
        let memory_bytes =
            (regions * layout.region_bytes()) as u64 + queue_bytes * workload.queue_pairs as u64;
        Ok(Self { layout, send_depth, receive_depth, memory_bytes })
    }
}
