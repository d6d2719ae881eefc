//! Which lane a run for this host takes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::link::{EthernetPort, Lane};
use xroce_datapath::path::Audience;
use xroce_datapath::port::{Frame, MAX_FRAME_BYTES};
use xroce_datapath::time::Instant;

use super::members::Members;
use super::vigil::{PATIENCE, Vigil};
use crate::directory::{BLOCKS, Blocks, SERVER_BLOCK};
use crate::exchange::Exchange;

/// What to do with a run for this host.
pub(super) enum Way {
    Here,
    /// This peer's lane has room.
    Lane(usize),
    Owner,
    Wait,
    Drop(DropReason),
}

pub(super) struct Peer {
    pub lane: Lane,
    pub block: u8,
    /// Senders wait for a full lane until its reader counts as stopped, and then drop until it reads.
    pub full_since: Option<Instant>,
    pub vigil: Vigil,
}

/// A datagram for several processes, until the last of them has it.
struct Held {
    frame: Box<[u8]>,
    bytes: usize,
    recipients: Blocks,
}

pub(super) struct Switch {
    pub block: u8,
    pub exchange: Arc<Exchange>,
    /// Whether a server passes on what no lane leads to.
    pub is_served: bool,
    pub peers: Vec<Peer>,
    /// For each block, the peer whose lane we send on.
    pub ways: Box<[Option<u16>; 256]>,
    held: Held,
    pub members: Members,
}

impl Switch {
    pub fn new(block: u8, exchange: Arc<Exchange>) -> Self {
        let frame = vec![0; MAX_FRAME_BYTES].into();
        Self {
            block,
            exchange,
            is_served: false,
            peers: Vec::new(),
            ways: Box::new([None; 256]),
            held: Held { frame, bytes: 0, recipients: Blocks::default() },
            members: Members::default(),
        }
    }

    #[inline]
    pub fn lane_to(&self, block: u8) -> Option<&Lane> {
        self.ways[usize::from(block)].map(|index| &self.peers[usize::from(index)].lane)
    }

    /// The way for a packet of `bytes` to a block on this host.
    #[inline]
    pub fn way_to(&mut self, block: u8, bytes: usize) -> Way {
        let Some(index) = self.ways[usize::from(block)].map(usize::from) else {
            return match () {
                () if block == self.block || !BLOCKS.contains(&block) => Way::Here,
                () if self.is_served => Way::Owner,
                () => Way::Drop(DropReason::UnknownQueuePair),
            };
        };
        let peer = &mut self.peers[index];
        if peer.lane.has_room(bytes) {
            peer.full_since = None;
            return Way::Lane(index);
        }
        let now = Instant::now();
        if now - *peer.full_since.get_or_insert(now) < PATIENCE {
            Way::Wait
        } else {
            Way::Drop(DropReason::ProcessBehind)
        }
    }

    /// Whether a datagram still waits for room at one of its recipients, so that no other can be [held](Self::hold).
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.recipients.is_empty()
    }

    /// Keeps a copy of our own multicast or management datagram for the other processes that it is for.
    /// Returns whether it is for this device too. Whatever is for nobody is, to be refused or counted.
    pub fn hold(&mut self, frame: Frame<'_>, audience: &Audience) -> bool {
        let mut recipients = Blocks(audience.blocks.each_ref().map(|word| word.load(Relaxed)));
        let is_ours = recipients.is_empty() || recipients.remove(self.block);
        frame.copy_to(&mut self.held.frame[..frame.len()]);
        (self.held.bytes, self.held.recipients) = (frame.len(), recipients);
        is_ours
    }

    /// Gives the held datagram to every recipient that can take it now.
    pub fn send_held(&mut self, mut owner: Option<&mut (dyn EthernetPort + 'static)>, drops: &mut Drops) {
        for block in self.held.recipients {
            let way = if block == SERVER_BLOCK { Way::Owner } else { self.way_to(block, self.held.bytes) };
            let frame = self.held.frame[..self.held.bytes].into();
            let done = match (way, owner.as_deref_mut()) {
                (Way::Wait, _) => false,
                (Way::Lane(index), _) => self.peers[index].lane.send_frame(frame),
                (Way::Owner, Some(owner)) => owner.send_frame(frame),
                (way, _) => {
                    drops.count(if let Way::Drop(reason) = way { reason } else { DropReason::LinkDown });
                    true
                }
            };
            if done {
                self.held.recipients.remove(block);
            }
        }
    }
}
