//! Where a worker's frames go: onto the link, straight to a queue pair of this device, or both.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::mailbox::{Buffer, Parcel, Switchboard};
use super::numbering::slot_of;
use crate::counters::{DropReason, Drops};
use crate::path::Path;
use crate::port::{FrameMut, Port};
use crate::transport::Outlet;
use crate::wire::Qpn;

/// What is to become of the frame that was reserved last.
#[derive(Clone, Copy)]
enum Reserved {
    Link,
    /// In the buffer, for a queue pair of this device, or for the link and the device's own members
    /// of a multicast group.
    Device {
        to: Qpn,
        bytes: usize,
    },
    /// In the buffer, to be dropped because the link is down.
    Nowhere,
}

/// A worker's ports. It sends on the first.
pub(super) struct Links {
    pub ports: Vec<Box<dyn Port>>,
    pub drops: Drops,
    board: Arc<Switchboard>,
    buffer: Option<Buffer>,
    reserved: Reserved,
}

impl Links {
    pub fn new(ports: Vec<Box<dyn Port>>, board: &Arc<Switchboard>) -> Self {
        Self {
            ports,
            drops: Drops::default(),
            board: Arc::clone(board),
            buffer: None,
            reserved: Reserved::Link,
        }
    }

    /// Returns whether a port needs flushing again.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.ports.iter_mut().fold(false, |pending, port| port.flush() | pending)
    }

    #[inline]
    fn is_up(&self) -> bool {
        self.board.link_up.load(Ordering::Relaxed)
    }

    #[inline(never)]
    fn reserve_off_link(&mut self, local: bool, to: Qpn, bytes: usize) -> Option<FrameMut<'_>> {
        let multicast = to == Qpn::MULTICAST;
        if multicast && self.is_up() {
            self.ports[0].reserve(bytes)?;
        }
        self.reserved = if local || multicast { Reserved::Device { to, bytes } } else { Reserved::Nowhere };
        self.buffer = self.buffer.take().or_else(|| self.board.spare());
        Some(self.buffer.as_mut()?[..bytes].as_mut().into())
    }

    #[inline(never)]
    fn deliver(&mut self, to: Qpn, bytes: usize) {
        let Some(buffer) = self.buffer.take() else { return };
        if to == Qpn::MULTICAST
            && self.is_up()
            && let Some(mut frame) = self.ports[0].reserve(bytes)
        {
            frame.write(0, &buffer[..bytes]);
            self.ports[0].commit();
        }
        if !self.board.forward(self.board.home(slot_of(to)), to, Parcel::Copied(buffer, bytes), None) {
            self.drops.count(DropReason::HandOverFull);
        }
    }
}

impl Outlet for Links {
    #[inline]
    fn reserve(&mut self, path: &Path, destination: Qpn, bytes: usize) -> Option<FrameMut<'_>> {
        if path.local || destination == Qpn::MULTICAST || !self.is_up() {
            return self.reserve_off_link(path.local, destination, bytes);
        }
        self.reserved = Reserved::Link;
        self.ports[0].reserve(bytes)
    }

    #[inline]
    fn commit(&mut self) {
        match self.reserved {
            Reserved::Link => self.ports[0].commit(),
            Reserved::Device { to, bytes } => self.deliver(to, bytes),
            Reserved::Nowhere => self.drops.count(DropReason::LinkDown),
        }
    }
}
