//! RoCEv2 on UDP sockets, which need no privileges and work on any interface.
//!
//! To all that lies above, this is one more Ethernet port. The headers of a frame that is sent become the
//! arguments of a system call, and those of one that is received are made from what the kernel tells. Datagrams
//! of one flow and size pass the kernel as a *train*, in one buffer.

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

pub use self::holder::port_holder;
use self::receive::Receiver;
use self::send::Sender;
pub use self::socket::Arrival;
pub use self::sockets::{UdpConfig, UdpError, UdpReport, UdpSockets};
pub use self::split::Splitter;
pub use self::table::{Holder, Table};
use crate::port::{Frame, FrameMut, Port, PortDrops};

/// One worker's socket on one interface, and the device's sockets for sending.
pub struct UdpPort {
    receiver: Receiver,
    sender: Sender,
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

    #[inline]
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        self.sender.reserve(bytes).map(FrameMut::from)
    }

    #[inline]
    fn commit(&mut self) {
        self.sender.commit(false);
    }

    #[inline]
    fn commit_alike(&mut self) {
        self.sender.commit(true);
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
