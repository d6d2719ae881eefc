//! RoCEv2 on UDP sockets, which need no privileges and work on any interface.
//!
//! Datagrams of one flow and size pass the kernel as a *train*, in one buffer. Runs are written into trains and read
//! from them in place. To a capture and to the switch this is one more Ethernet port: the headers of a frame that is
//! sent become the arguments of a system call, and those of one that is received are made from what the kernel tells.

mod error;
mod guard;
mod holder;
mod receive;
mod send;
mod socket;
mod sockets;
mod split;
mod table;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};

pub use self::error::UdpError;
pub use self::guard::Guard;
pub use self::holder::{is_port_bound, port_holder};
use self::receive::Receiver;
use self::send::Sender;
pub use self::socket::Arrival;
pub use self::sockets::{UdpConfig, UdpReport, UdpSockets};
pub use self::split::Splitter;
pub use self::table::{Holder, Table};
use super::ethernet::{EthernetPort, Intake, receive_frames, send_frames};
use super::seam::{Filter, Form, Outbound, Sink, Writer};
use crate::port::{Frame, FrameMut, MAX_FRAME_BYTES, Port, PortDrops};
use crate::wire::{ICRC_BYTES, Template};

/// One worker's socket on one interface, and the device's sockets for sending.
pub struct UdpPort {
    receiver: Receiver,
    sender: Sender,
    /// Where a frame is built, and how long it is.
    reserved: (Box<[u8; MAX_FRAME_BYTES]>, usize),
}

impl UdpPort {
    fn new(receiver: Receiver, sender: Sender) -> Self {
        Self { receiver, sender, reserved: (Box::new([0; _]), 0) }
    }
}

impl EthernetPort for UdpPort {
    fn send_run(&mut self, template: &Template, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        let flow = *run.path.envelope.addressing();
        let sent = (run.form == Form::Packet && run.marking.is_none())
            .then(|| self.sender.send_run((flow, template), (run.packets, run.bytes + ICRC_BYTES), write));
        sent.flatten().unwrap_or_else(|| send_frames(self, template, run.packets, write))
    }

    fn receive_runs(
        &mut self,
        intake: &mut Intake,
        sink: &mut dyn Sink,
        filter: Option<&mut Filter<'_>>,
    ) -> usize {
        match filter {
            None => self.receiver.deliver(intake, sink),
            filter => receive_frames(self, intake, sink, filter),
        }
    }

    fn has_trains(&self) -> bool {
        self.sender.has_trains
    }
}

impl Port for UdpPort {
    #[inline]
    fn receive(&mut self, limit: usize) -> usize {
        self.receiver.receive(limit)
    }

    #[inline]
    fn frame(&self, index: usize) -> Frame<'_> {
        self.receiver.frame(index)
    }

    #[inline]
    fn vouches_for(&self, index: usize) -> bool {
        self.receiver.splitter.is_intact(index)
    }

    fn occupancy(&mut self) -> f32 {
        self.receiver.socket.backlog().occupancy
    }

    fn release(&mut self) {}

    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        self.reserved.1 = bytes;
        self.reserved.0.get_mut(..bytes).filter(|_| self.sender.make_room()).map(FrameMut::from)
    }

    fn commit(&mut self) {
        let (frame, bytes) = &self.reserved;
        self.sender.send_frame(frame[..*bytes].into());
    }

    fn send_frame(&mut self, frame: Frame<'_>) -> bool {
        self.sender.send_frame(frame)
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.sender.flush()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.receiver.socket.as_fd())
    }

    fn watch(&mut self, _watched: bool) -> bool {
        self.receiver.has_more()
    }

    fn drops(&self) -> PortDrops {
        PortDrops {
            receive_ring_full: self.receiver.overflows(),
            transmit_failed: self.sender.failed_packets,
            ..self.receiver.splitter.drops
        }
    }
}
