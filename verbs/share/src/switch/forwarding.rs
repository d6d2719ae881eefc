//! Which lane a run for this host takes.

use std::sync::Arc;

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::link::{EthernetPort, Lane};
use xroce_datapath::path::Audience;
use xroce_datapath::port::{Frame, MAX_FRAME_BYTES};
use xroce_datapath::time::Instant;

use super::members::Members;
use super::stall::StallTimer;
use crate::blocks::{BLOCKS, Blocks, SERVER_BLOCK};
use crate::inbox::Inbox;

/// What to do with a run for this host.
pub(super) enum Way {
    Here,
    /// This peer's lane has room.
    Lane(usize),
    Owner,
    Wait,
    Drop(DropReason),
}

pub(super) struct PeerLane {
    pub lane: Lane,
    pub block: u8,
    pub stall: StallTimer,
}

impl PeerLane {
    /// Senders wait for a full lane until its reader counts as stopped, and then drop until it reads.
    #[inline(never)]
    fn way_when_full(&mut self, bytes: usize) -> Way {
        // A reader with nothing to read has emptied the lane just now, or else the lane is broken.
        if self.stall.is_catching_up(self.lane.cursors(), Instant::now()) || self.lane.has_room(bytes) {
            Way::Wait
        } else {
            Way::Drop(DropReason::ProcessBehind)
        }
    }
}

/// A datagram for several processes, until the last of them has it.
struct Held {
    frame: Box<[u8]>,
    bytes: usize,
    recipients: Blocks,
}

pub(super) struct Switch {
    pub block: u8,
    pub inbox: Arc<Inbox>,
    /// Whether a server passes on what no lane leads to.
    pub is_served: bool,
    pub peers: Vec<PeerLane>,
    /// For each block, the peer whose lane we send on.
    ways: Box<[Option<u16>; 256]>,
    held: Held,
    pub members: Members,
}

impl Switch {
    pub fn new(block: u8, inbox: Arc<Inbox>) -> Self {
        let frame = vec![0; MAX_FRAME_BYTES].into();
        Self {
            block,
            inbox,
            is_served: false,
            peers: Vec::new(),
            ways: Box::new([None; 256]),
            held: Held { frame, bytes: 0, recipients: Blocks::default() },
            members: Members::default(),
        }
    }

    pub fn add_peer(&mut self, block: u8, lane: Lane) {
        self.peers.push(PeerLane { lane, block, stall: StallTimer::default() });
        self.find_ways();
    }

    /// Takes out the lanes to `block`.
    pub fn remove_peer(&mut self, block: u8) -> Vec<PeerLane> {
        let closed = self.peers.extract_if(.., |peer| peer.block == block).collect();
        self.find_ways();
        closed
    }

    /// Each block's is its first lane.
    fn find_ways(&mut self) {
        self.ways.fill(None);
        for (index, peer) in self.peers.iter().enumerate() {
            self.ways[usize::from(peer.block)].get_or_insert(index as u16);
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
            return if block == self.block || !BLOCKS.contains(&block) {
                Way::Here
            } else if self.is_served {
                Way::Owner
            } else {
                Way::Drop(DropReason::UnknownQueuePair)
            };
        };
        let peer = &mut self.peers[index];
        if peer.lane.has_room(bytes) { Way::Lane(index) } else { peer.way_when_full(bytes) }
    }

    /// Whether a datagram still waits for room at one of its recipients, so that no other can be [held](Self::hold).
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.recipients.is_empty()
    }

    /// Keeps a copy of our own multicast or management datagram for the other processes that it is for.
    /// Returns whether it is for this device too. Whatever is for nobody is, to be refused or counted.
    pub fn hold(&mut self, frame: Frame<'_>, audience: &Audience) -> bool {
        let mut recipients = Blocks::load(&audience.blocks);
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use xroce_datapath::port::Port;
    use xroce_datapath::port::shm::{Depth, ShmPort};

    use super::*;

    #[test]
    fn a_full_lane_is_waited_for_until_its_reader_stops_and_again_once_it_reads() {
        const PEER: u8 = 2;
        let (port, descriptors) = ShmPort::create(Depth::Shallow).unwrap();
        let mut reader = ShmPort::adopt(descriptors, Depth::Shallow).unwrap();
        let (mut switch, frame) = (Switch::new(1, Inbox::new().unwrap()), [0; 1024]);
        switch.add_peer(PEER, Lane::new(port, PEER, true, None));
        let mut fill = || loop {
            let way = switch.way_to(PEER, frame.len());
            let Way::Lane(index) = way else { break way };
            assert!(switch.peers[index].lane.send_frame(frame[..].into()));
            switch.peers[index].lane.flush();
        };
        assert!(matches!(fill(), Way::Wait));
        std::thread::sleep(Duration::from_millis(110));
        assert!(matches!(fill(), Way::Drop(DropReason::ProcessBehind)));
        assert_ne!(reader.receive(8), 0);
        reader.release();
        reader.flush();
        assert!(matches!(fill(), Way::Wait));
    }
}
