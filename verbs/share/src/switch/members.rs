//! An owner's lanes to its members, and what each may send.

use std::collections::BTreeSet;
use std::ops::Range;

use xroce_datapath::counters::{DropReason, Drops};

use xroce_datapath::port::shm::ShmPort;
use xroce_datapath::port::{Frame, Port};

use super::police::{Policy, Target};

pub(super) struct Member {
    pub port: ShmPort,
    pub block: u8,
    pub user: u32,
    /// What is left of its batch, while the network has no room.
    pub batch: Range<usize>,
}

#[derive(Default)]
pub(super) struct Members {
    /// A lane is out of its place only during its own turn.
    pub lanes: Vec<Option<Box<Member>>>,
    /// For each block, the lane that we send on and what it may send to.
    pub blocks: Vec<(Option<u16>, BTreeSet<Target>)>,
    pub policy: Policy,
    /// Whose turn comes first, so that a full network starves nobody.
    pub first: usize,
    /// Whether frames from the network may be another process's. A lone owner looks at none.
    pub has_company: bool,
    /// Whether a member's frames wait for room.
    pub is_backed_up: bool,
    pub relayed_packets: u64,
}

impl Members {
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
