//! Which messages of the connection manager a server lets a member send, where on an adapter only the kernel can.
//!
//! Whoever waits for an answer cannot know its sender's ID, and IDs are easy to guess. So only the member
//! that got a request may accept or refuse it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use xroce_datapath::wire::Gid;

use crate::mad::{MadPrefix, layout};
use crate::service_port::FIRST_UNPRIVILEGED_PORT;

/// How many requests and replies are remembered for a member: four full backlogs.
const MAX_KNOWN: usize = 4096;

/// A communication ID, its host, and the block of the member that was told it.
type Entry = (u32, [u8; 16], u8);

/// The IDs of peers that each member has been told. They are in a tree, because users choose them.
#[derive(Debug, Default)]
pub(crate) struct KnownIds {
    all: BTreeSet<Entry>,
    /// The same for each block, oldest first.
    order: BTreeMap<u8, VecDeque<Entry>>,
}

impl KnownIds {
    /// Notes that a message from `host` goes to `block`.
    pub fn note(&mut self, message: &MadPrefix, host: Gid, block: u8) {
        let entry = (message.first_id(), host.octets(), block);
        if message.awaits_answer() && self.all.insert(entry) {
            let order = self.order.entry(block).or_default();
            order.push_back(entry);
            if order.len() > MAX_KNOWN
                && let Some(oldest) = order.pop_front()
            {
                self.all.remove(&oldest);
            }
        }
    }

    /// Whether the member that has `block` may send this to `host`.
    pub fn allows(&self, message: &MadPrefix, host: Gid, block: u8, is_root: bool) -> bool {
        if let Some(port) = message.source_port() {
            return is_root || !(1..FIRST_UNPRIVILEGED_PORT).contains(&port);
        }
        let id = message.receiver_id();
        let was_told = self.all.contains(&(id, host.octets(), block));
        match message.attribute() {
            // A requester that gives up knows only its own ID.
            layout::REJ if id == 0 => true,
            layout::REP | layout::SIDR_REP | layout::MRA | layout::REJ => was_told,
            // A connection may be older than what is remembered, but a request that waits is not.
            layout::DREQ => {
                was_told || self.all.range((id, [0; 16], 0)..=(id, [!0; 16], !0)).next().is_none()
            }
            _ => true,
        }
    }

    pub fn forget(&mut self, block: u8) {
        self.order.remove(&block).into_iter().flatten().for_each(|entry| _ = self.all.remove(&entry));
    }
}
