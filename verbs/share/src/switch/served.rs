//! What the workers of a server know of its members' claims. It is all in their own memory, so a look-up
//! takes no system call. The maps are trees, because users choose the keys.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::{Gid, Packet};

use super::management::{self, MadPrefix};
use crate::directory::{Blocks, FIRST_UNPRIVILEGED_PORT, ServicePort};

/// How many requests and replies are remembered for a member: four full backlogs.
const MAX_HEARD: usize = 4096;

/// One worker's copy.
#[derive(Clone, Debug, Default)]
pub struct Table {
    pub(super) alive: Blocks,
    pub(super) listeners: BTreeMap<ServicePort, u8>,
    pub(super) groups: BTreeMap<u128, Blocks>,
    /// One for all workers, since a request and its answer may pass through different ones.
    heard: Arc<Mutex<Heard>>,
}

/// The communication IDs of peers that each member has been told.
///
/// Whoever waits for an answer cannot know its sender's ID, and IDs are easy to guess. So only the member
/// that got a request may accept or refuse it.
#[derive(Debug, Default)]
struct Heard {
    /// The ID, its host, and the member's block.
    all: BTreeSet<(u32, u128, u8)>,
    /// The same for each block, oldest first.
    order: BTreeMap<u8, VecDeque<(u32, u128, u8)>>,
}

/// A GID as a key.
#[inline]
pub(super) fn key(gid: Gid) -> u128 {
    u128::from_ne_bytes(gid.octets())
}

impl Table {
    pub(super) fn listener(&self, port: ServicePort) -> Option<u8> {
        port.cover
            .within()
            .iter()
            .find_map(|&cover| self.listeners.get(&ServicePort { cover, ..port }))
            .copied()
    }

    pub(super) fn group(&self, group: Gid) -> Blocks {
        self.groups.get(&key(group)).copied().unwrap_or_default()
    }

    /// Notes that a message from `host` goes to `block`.
    pub(super) fn note(&self, message: &MadPrefix, host: Gid, block: u8) {
        if !message.awaits_answer() {
            return;
        }
        let (Heard { all, order }, entry) = (&mut *self.heard.lock(), (message.first_id(), key(host), block));
        if all.insert(entry) {
            let order = order.entry(block).or_default();
            order.push_back(entry);
            if order.len() > MAX_HEARD {
                order.pop_front().map(|oldest| all.remove(&oldest));
            }
        }
    }

    /// Whether a member may send this to a queue pair 1, where on an adapter only the kernel can.
    pub(super) fn allows(&self, packet: &Packet<'_>, block: u8, is_root: bool) -> bool {
        let Some(message) = MadPrefix::of(packet) else { return false };
        if let Some(port) = message.source_port() {
            return is_root || !(1..FIRST_UNPRIVILEGED_PORT).contains(&port);
        }
        let (id, all) = (message.receiver_id(), &self.heard.lock().all);
        let was_told = all.contains(&(id, key(packet.network.destination()), block));
        match message.attribute() {
            // A requester that gives up knows only its own ID.
            management::REJ if id == 0 => true,
            management::REP | management::SIDR_REP | management::MRA | management::REJ => was_told,
            // A connection may be older than what is remembered, but a request that waits is not.
            management::DREQ => was_told || all.range((id, 0, 0)..=(id, u128::MAX, u8::MAX)).next().is_none(),
            _ => true,
        }
    }

    pub(super) fn forget(&mut self, block: u8) {
        self.alive.remove(block);
        self.listeners.retain(|_, listener| *listener != block);
        self.groups.retain(|_, blocks| !(blocks.remove(block) && blocks.is_empty()));
        let Heard { all, order } = &mut *self.heard.lock();
        order.remove(&block).into_iter().flatten().for_each(|entry| _ = all.remove(&entry));
    }
}
