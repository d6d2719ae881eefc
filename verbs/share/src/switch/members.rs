//! An owner's lanes to its members, and what each may send.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::port::shm::ShmPort;
use xroce_datapath::port::{Frame, Port};
use xroce_datapath::time::Instant;

use super::deferral::{Deferred, FROM_MEMBER, FROM_NETWORK};
use super::police::{Policy, Target};
use super::vigil::Vigil;
use crate::directory::Blocks;

/// The blocks in each multicast group. It is a tree, because users choose the keys.
pub(crate) type Groups = BTreeMap<[u8; 16], Blocks>;

pub(super) struct Member {
    pub port: ShmPort,
    pub block: u8,
    pub user: u32,
    /// What is left of its batch, while the network has no room.
    pub batch: Range<usize>,
    /// How many more of its frames may be deferred.
    pub quota: usize,
    pub vigil: Vigil,
}

#[derive(Default)]
pub(super) struct Members {
    /// A lane is out of its place only during its own turn.
    pub lanes: Vec<Option<Box<Member>>>,
    /// For each block, the lane that we send on and what it may send to.
    pub blocks: Vec<(Option<u16>, BTreeSet<Target>)>,
    pub policy: Policy,
    pub groups: Arc<Groups>,
    /// It has room for all that the quotas allow.
    pub deferred: Vec<Deferred>,
    pub network_quota: usize,
    /// Those that were judged to be for the network, until that has room. Members get no new quota meanwhile.
    pub leaving: VecDeque<Deferred>,
    /// Whose turn comes first, so that a full network starves nobody.
    pub first: usize,
    /// Whether frames from the network may be another process's. A lone owner looks at none.
    pub has_company: bool,
    /// Whether a member's frames wait for room.
    pub is_backed_up: bool,
    pub relayed_packets: u64,
}

impl Members {
    /// Takes what is deferred, and makes room for as much again.
    pub fn take_deferred(&mut self) -> Vec<Deferred> {
        self.network_quota = FROM_NETWORK;
        let deferred = self.deferred.drain(..).collect();
        self.make_room();
        deferred
    }

    pub fn make_room(&mut self) {
        self.deferred.reserve(self.network_quota + 2 * self.lanes.len() * FROM_MEMBER);
    }

    pub fn renew_quotas(&mut self) {
        self.lanes.iter_mut().flatten().for_each(|member| member.quota = FROM_MEMBER);
    }

    /// Whether a member may be waiting for this core. A server spins, so it makes way for any that is awake.
    pub fn are_awaited(&mut self, now: Instant) -> bool {
        self.lanes.iter_mut().flatten().map(Box::as_mut).any(|Member { port, vigil, .. }| {
            match port.cursors() {
                cursors if cursors.has_unread() => vigil.is_awaited(cursors, now),
                _ => self.policy.isolated && !port.is_asleep(),
            }
        })
    }

    #[inline]
    pub fn ports(&mut self) -> impl Iterator<Item = &mut ShmPort> {
        self.lanes.iter_mut().flatten().map(|member| &mut member.port)
    }

    #[inline]
    fn get(&mut self, block: u8) -> Option<&mut Member> {
        let index = self.blocks.get(usize::from(block))?.0?;
        self.lanes[usize::from(index)].as_deref_mut()
    }

    #[inline]
    pub fn deliver(&mut self, block: u8, frame: Frame<'_>, drops: &mut Drops) {
        match self.get(block).map(|member| member.port.send_frame(frame)) {
            Some(true) => self.relayed_packets += 1,
            Some(false) => drops.count(DropReason::ProcessBehind),
            None => drops.count(DropReason::UnknownQueuePair),
        }
    }
}
