//! The sockets of one worker, as a port.

use std::os::fd::{AsFd, BorrowedFd};

use super::receive::Receiver;
use super::send::Sender;
use crate::link::{EthernetPort, Form, Intake, Outbound, Sink, Writer};
use crate::port::{Frame, FrameMut, MAX_FRAME_BYTES, Port, PortDrops};
use crate::wire::{ICRC_BYTES, Template};

/// One worker's socket on one interface, and the device's sockets for sending.
pub struct UdpPort {
    receiver: Receiver,
    pub(super) sender: Sender,
    /// Where a frame is built, and how long it is.
    reserved: (Box<[u8; MAX_FRAME_BYTES]>, usize),
}

impl UdpPort {
    pub(super) fn new(receiver: Receiver, sender: Sender) -> Self {
        Self { receiver, sender, reserved: (Box::new([0; _]), 0) }
    }
}

impl EthernetPort for UdpPort {
    #[inline]
    fn send_unframed(
        &mut self,
        template: &Template,
        run: &Outbound<'_>,
        write: &mut Writer<'_>,
    ) -> Option<u32> {
        if run.form != Form::Packet || run.marking.is_some() {
            return None;
        }
        let flow = *run.path.envelope.addressing();
        self.sender.send_run((flow, template), (run.packets, run.bytes + ICRC_BYTES), write)
    }

    #[inline]
    fn receive_unframed(&mut self, intake: &mut Intake, sink: &mut dyn Sink) -> Option<usize> {
        Some(self.receiver.deliver(intake, sink))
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
