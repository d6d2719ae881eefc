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
use super::stall::StallTimer;
use crate::blocks::Blocks;

/// The blocks in each multicast group. It is a tree, because users choose the keys.
pub(crate) type Groups = BTreeMap<[u8; 16], Blocks>;

pub(super) struct MemberLane {
    pub port: ShmPort,
    pub block: u8,
    pub user: u32,
    /// What is left of its batch, while the network has no room.
    pub batch: Range<usize>,
    /// How many more of its frames may be deferred.
    pub quota: usize,
    stall: StallTimer,
}

#[derive(Default)]
pub(super) struct BlockEntry {
    /// The lane that we send on, which is its first.
    lane: Option<u16>,
    /// What it may send to.
    pub targets: BTreeSet<Target>,
}

#[derive(Default)]
pub(super) struct Members {
    /// A lane is out of its place only during its own turn.
    pub lanes: Vec<Option<Box<MemberLane>>>,
    /// One for every block, once there is [need](Self::make_entries).
    pub blocks: Vec<BlockEntry>,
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
    pub fn add(&mut self, block: u8, user: u32, port: ShmPort) {
        let stall = StallTimer::default();
        self.lanes.push(Some(Box::new(MemberLane {
            port,
            block,
            user,
            batch: 0..0,
            quota: FROM_MEMBER,
            stall,
        })));
        self.make_entries();
        self.index_lanes();
        self.make_room();
    }

    /// Takes out the lanes to `block`.
    pub fn remove(&mut self, block: u8) -> Vec<MemberLane> {
        let closed = self.lanes.extract_if(.., |lane| lane.as_ref().is_some_and(|it| it.block == block));
        let closed = closed.flatten().map(|member| *member).collect();
        self.index_lanes();
        self.is_backed_up = false;
        closed
    }

    pub fn make_entries(&mut self) {
        self.blocks.resize_with(256, BlockEntry::default);
    }

    fn index_lanes(&mut self) {
        self.blocks.iter_mut().for_each(|entry| entry.lane = None);
        for (index, member) in self.lanes.iter().enumerate() {
            if let Some(member) = member {
                self.blocks[usize::from(member.block)].lane.get_or_insert(index as u16);
            }
        }
    }

    /// Takes what is deferred, and makes room for as much again.
    pub fn take_deferred(&mut self) -> Vec<Deferred> {
        self.network_quota = FROM_NETWORK;
        let deferred = self.deferred.drain(..).collect();
        self.make_room();
        deferred
    }

    /// So that deferring a frame never allocates.
    pub fn make_room(&mut self) {
        self.deferred.reserve(self.network_quota + 2 * self.lanes.len() * FROM_MEMBER);
    }

    pub fn renew_quotas(&mut self) {
        self.lanes.iter_mut().flatten().for_each(|member| member.quota = FROM_MEMBER);
    }

    /// Whether a member may be waiting for this core. A server spins, so it makes way for any that is awake.
    pub fn are_awaited(&mut self, now: Instant) -> bool {
        self.lanes.iter_mut().flatten().map(Box::as_mut).any(|MemberLane { port, stall, .. }| {
            match port.cursors() {
                cursors if cursors.has_unread() => stall.is_catching_up(cursors, now),
                _ => self.policy.isolated && !port.is_asleep(),
            }
        })
    }

    #[inline]
    pub fn ports(&mut self) -> impl Iterator<Item = &mut ShmPort> {
        self.lanes.iter_mut().flatten().map(|member| &mut member.port)
    }

    #[inline]
    fn get(&mut self, block: u8) -> Option<&mut MemberLane> {
        let index = self.blocks.get(usize::from(block))?.lane?;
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
