//! Where a worker's frames go: onto the link, to another process on this host, or straight to a queue
//! pair of this device. A multicast datagram may go all three ways.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::mailbox::{Buffer, HeldPacket, Switchboard};
use super::moderation::Moderation;
use super::numbering::slot_of;
use super::switch::{Switch, Way, send};
use super::tap::{Direction, Tap};
use super::worker::Dispatcher;
use crate::counters::{DropReason, Drops};
use crate::path::Path;
use crate::port::{Frame, FrameMut, Handover, LentFrame, Port};
use crate::transport::Outlet;
use crate::wire::Qpn;

/// What is to become of the frame that was reserved last.
#[derive(Clone, Copy)]
enum Reserved {
    Link,
    /// In this lane to another process.
    Lane(usize),
    /// In the buffer, for a queue pair of this device, or for whomever the datagram itself names.
    Buffer {
        to: Qpn,
        bytes: usize,
    },
    /// In the buffer, to be dropped.
    Nowhere(DropReason),
}

/// A worker's ports, on the first of which it sends, and its lanes to other processes.
pub(super) struct Links {
    pub ports: Vec<Box<dyn Port>>,
    pub switch: Switch,
    pub drops: Drops,
    pub tap: Option<Arc<Tap>>,
    pub moderation: Moderation,
    board: Arc<Switchboard>,
    buffer: Option<Buffer>,
    reserved: Reserved,
    reserved_bytes: usize,
}

impl Links {
    pub fn new(ports: Vec<Box<dyn Port>>, board: &Arc<Switchboard>) -> Self {
        Self {
            ports,
            switch: Switch::new(board.block),
            drops: Drops::default(),
            tap: None,
            moderation: Moderation::default(),
            board: Arc::clone(board),
            buffer: None,
            reserved: Reserved::Link,
            reserved_bytes: 0,
        }
    }

    /// Ports and lanes alike.
    pub fn all_ports(&mut self) -> impl Iterator<Item = &mut (dyn Port + 'static)> {
        self.ports.iter_mut().map(|port| &mut **port).chain(self.switch.ports().map(|port| port as _))
    }

    /// Says whether a thread is about to sleep on them. A pause would turn that sleep into a spin.
    pub fn watch(&mut self, watched: bool) {
        self.moderation.end_pause();
        self.all_ports().for_each(|port| port.watch(watched));
    }

    /// Takes a batch from every port and lane. Returns how many frames that was.
    #[inline]
    pub fn receive(&mut self, core: &mut Dispatcher) -> usize {
        let (is_up, Self { ports, switch, drops, tap, moderation, .. }) = (self.is_up(), self);
        let tap = tap.as_deref();
        let take = |frame: Frame<'_>| {
            if let Some(tap) = tap {
                tap.record(Direction::Received, frame);
            }
            true
        };
        let mut frames = 0;
        if !moderation.is_paused(core.cx.now) {
            let taken_before = core.cx.counters.received_packets;
            for port in ports.iter_mut() {
                frames += core.receive(&mut **port, |frame| switch.keeps(frame, drops) && take(frame));
            }
            if frames != 0 && ports[0].minds_polling() {
                let (counters, awaited) = (&mut core.cx.counters, core.scheduler.packets_in_flight());
                let taken = (counters.received_packets - taken_before) as u32;
                counters.receive_pauses += u64::from(moderation.note_arrivals(core.cx.now, taken, awaited));
            }
        }
        for lane in switch.lanes() {
            frames += core.receive(lane, take);
        }
        if switch.members.has_company {
            frames += switch.relay(is_up.then(|| &mut *ports[0]), drops);
        }
        frames
    }

    /// Returns whether anything needs flushing again.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if self.switch.is_holding() {
            self.send_held();
        }
        self.switch.ports().for_each(|lane| _ = lane.flush());
        let waiting = self.switch.is_holding() | self.switch.members.is_backed_up;
        self.ports.iter_mut().fold(waiting, |pending, port| port.flush() | pending)
    }

    #[inline]
    fn is_up(&self) -> bool {
        self.board.link_up.load(Ordering::Relaxed) && !self.ports.is_empty()
    }

    #[inline(never)]
    fn reserve_off_link(&mut self, local: bool, to: Qpn, bytes: usize) -> Option<FrameMut<'_>> {
        let way = match to {
            Qpn::MULTICAST | Qpn::MANAGEMENT if self.switch.is_holding() => Way::Wait,
            Qpn::MULTICAST if self.is_up() && self.ports[0].reserve(bytes).is_none() => Way::Wait,
            Qpn::MULTICAST => Way::Here,
            _ if local => self.switch.way_to(to, bytes),
            _ => Way::Drop(DropReason::LinkDown),
        };
        self.reserved = match way {
            Way::Wait => return None,
            Way::Lane(index) => Reserved::Lane(index),
            Way::Owner if self.is_up() => Reserved::Link,
            Way::Owner => Reserved::Nowhere(DropReason::LinkDown),
            Way::Here => Reserved::Buffer { to, bytes },
            Way::Drop(reason) => Reserved::Nowhere(reason),
        };
        self.room(bytes)
    }

    /// The room that `reserved` names. Asking again gives the same.
    fn room(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        match self.reserved {
            Reserved::Link => self.ports[0].reserve(bytes),
            Reserved::Lane(index) => self.switch.lane(index).reserve(bytes),
            Reserved::Buffer { .. } | Reserved::Nowhere(_) => {
                self.buffer = self.buffer.take().or_else(|| self.board.spare());
                Some(self.buffer.as_mut()?[..bytes].as_mut().into())
            }
        }
    }

    #[cold]
    fn tap_reserved(&mut self) {
        if !matches!(self.reserved, Reserved::Nowhere(_))
            && let Some(tap) = self.tap.clone()
            && let Some(frame) = self.room(self.reserved_bytes)
        {
            tap.record(Direction::Sent, frame.as_frame());
        }
    }

    #[inline(never)]
    fn deliver(&mut self, to: Qpn, bytes: usize) {
        let Some(buffer) = self.buffer.take() else { return };
        let (frame, multicast) = (&buffer[..bytes], to == Qpn::MULTICAST);
        if multicast && self.is_up() {
            send(&mut *self.ports[0], frame.into());
        }
        let is_ours = !(multicast || to == Qpn::MANAGEMENT) || self.switch.hold(frame);
        self.send_held();
        if !is_ours {
            self.buffer = Some(buffer);
        } else if !self.board.forward(
            self.board.home(slot_of(to)),
            to,
            HeldPacket::Copied(buffer, bytes),
            None,
        ) {
            self.drops.count(DropReason::HandOverFull);
        }
    }

    #[inline(never)]
    fn send_held(&mut self) {
        let owner = self.is_up().then(|| &mut *self.ports[0]);
        self.switch.send_held(owner, &mut self.drops);
    }
}

impl Outlet for Links {
    #[inline]
    fn reserve(&mut self, path: &Path, destination: Qpn, bytes: usize) -> Option<FrameMut<'_>> {
        self.reserved_bytes = bytes;
        if path.local || destination == Qpn::MULTICAST || !self.is_up() {
            return self.reserve_off_link(path.local, destination, bytes);
        }
        self.reserved = Reserved::Link;
        self.ports[0].reserve(bytes)
    }

    #[inline]
    fn send_lent(&mut self, path: &Path, destination: Qpn, frame: LentFrame<'_>) -> Handover {
        if path.local || destination == Qpn::MULTICAST || !self.is_up() || self.tap.is_some() {
            return self.copy_lent(path, destination, &frame);
        }
        self.ports[0].send_lent(frame)
    }

    #[inline(always)]
    fn commit(&mut self) {
        if self.tap.is_some() {
            self.tap_reserved();
        }
        match self.reserved {
            Reserved::Link => self.ports[0].commit(),
            Reserved::Lane(index) => self.switch.lane(index).commit(),
            Reserved::Buffer { to, bytes } => self.deliver(to, bytes),
            Reserved::Nowhere(reason) => self.drops.count(reason),
        }
    }
}
