//! Which lane a frame for this host takes.

use std::sync::Arc;

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::engine::block_of;
use xroce_datapath::link::EthernetPort;
use xroce_datapath::port::shm::ShmPort;
use xroce_datapath::port::{Frame, MAX_FRAME_BYTES, Port};
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::wire::{Packet, Qpn};

use super::exchange::Exchange;
use super::members::Members;
use super::sorting::Sorter;
use crate::directory::{BLOCKS, Blocks, SERVER_BLOCK};

/// How long senders wait for a full lane. After that its reader counts as stopped, until it reads.
const PATIENCE: Nanos = Nanos::millis(100);

/// What is known of the way to a block that has no lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Nothing, so the first frame for it asks.
    Unknown,
    /// That it has been asked for.
    Requested,
    /// That nobody who will talk to us has it. Frames for it are dropped until then.
    Absent(Instant),
    /// That only a server can reach it, if anyone has it: it is no process of this user's.
    ThroughOwner,
}

/// What to do with a frame for this host.
pub(super) enum Way {
    Here,
    /// This lane has room.
    Lane(usize),
    Owner,
    Wait,
    Drop(DropReason),
}

pub(super) struct Lane {
    pub port: ShmPort,
    pub block: u8,
    pub full_since: Option<Instant>,
}

/// A frame whose recipients only its contents told, until the last of them has it.
struct Held {
    frame: Box<[u8]>,
    bytes: usize,
    recipients: Blocks,
}

pub(super) struct Switch {
    pub sorter: Sorter,
    /// Without one, this device has no peers.
    pub exchange: Option<Arc<Exchange>>,
    pub lanes: Vec<Lane>,
    /// For each block, the lane that we send on or why there is none.
    pub ways: Box<[Result<u16, Route>; 256]>,
    held: Held,
    pub members: Members,
}

impl Switch {
    pub fn new(block: u8) -> Self {
        let frame = vec![0; MAX_FRAME_BYTES].into();
        Self {
            sorter: Sorter::new(block),
            exchange: None,
            lanes: Vec::new(),
            ways: Box::new([Err(Route::Unknown); 256]),
            held: Held { frame, bytes: 0, recipients: Blocks::default() },
            members: Members::default(),
        }
    }

    /// The lanes to peers and to members.
    #[inline]
    pub fn ports(&mut self) -> impl Iterator<Item = &mut ShmPort> {
        self.lanes.iter_mut().map(|lane| &mut lane.port).chain(self.members.ports())
    }

    /// The way for a frame of `bytes` to a queue pair on this host.
    #[inline]
    pub fn way_to(&mut self, to: Qpn, bytes: usize) -> Way {
        self.way_to_block(block_of(to), bytes)
    }

    #[inline]
    fn way_to_block(&mut self, block: u8, bytes: usize) -> Way {
        let index = match self.ways[usize::from(block)] {
            Ok(index) => usize::from(index),
            Err(route) => return self.way_without_lane(block, route),
        };
        let lane = &mut self.lanes[index];
        if lane.port.reserve(bytes).is_some() {
            lane.full_since = None;
            return Way::Lane(index);
        }
        let now = Instant::now();
        if now - *lane.full_since.get_or_insert(now) < PATIENCE {
            Way::Wait
        } else {
            Way::Drop(DropReason::ProcessBehind)
        }
    }

    fn way_without_lane(&mut self, block: u8, route: Route) -> Way {
        let is_another = block != self.sorter.block && BLOCKS.contains(&block);
        let Some(exchange) = self.exchange.as_ref().filter(|_| is_another) else { return Way::Here };
        match route {
            Route::ThroughOwner => Way::Owner,
            Route::Requested => Way::Wait,
            Route::Absent(until) if Instant::now() < until => Way::Drop(DropReason::UnknownQueuePair),
            Route::Absent(_) | Route::Unknown => {
                self.ways[usize::from(block)] = Err(Route::Requested);
                exchange.request(block);
                Way::Wait
            }
        }
    }

    /// Whether a datagram still waits for one of its recipients, so that no other can be [held](Self::hold).
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.recipients.is_empty()
    }

    /// Keeps a copy of our own multicast or management datagram for the other processes that it is for.
    /// Returns whether it is for this device too.
    pub fn hold(&mut self, frame: Frame<'_>) -> bool {
        let Ok(packet) = Packet::parse(frame) else { return true };
        let mut recipients = self.sorter.recipients(&packet);
        let is_ours = recipients.remove(self.sorter.block);
        frame.copy_to(&mut self.held.frame[..frame.len()]);
        (self.held.bytes, self.held.recipients) = (frame.len(), recipients);
        is_ours
    }

    /// Gives the held datagram to every recipient that can take it now.
    pub fn send_held(&mut self, mut owner: Option<&mut (dyn EthernetPort + 'static)>, drops: &mut Drops) {
        for block in self.held.recipients {
            let way =
                if block == SERVER_BLOCK { Way::Owner } else { self.way_to_block(block, self.held.bytes) };
            let frame = self.held.frame[..self.held.bytes].into();
            let done = match (way, owner.as_deref_mut()) {
                (Way::Wait, _) => false,
                (Way::Lane(index), _) => self.lanes[index].port.send_frame(frame),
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
