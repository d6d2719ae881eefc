//! Which processes a packet is for.
//!
//! A queue pair number says so in its top byte. Two name no process: every process has a QP 1, so there
//! the message says, and a multicast datagram is for all who have claimed its group.

use std::sync::Arc;

use super::Exchange;
use crate::directory::{BLOCKS, Blocks, Cover, ServicePort};
use crate::engine::numbering::block_of;
use crate::time::{Instant, Nanos};
use crate::wire::{Gid, Packet, Qpn, Service};

/// How long a worker remembers who is in a group, and so how long after a claim all of them know of it.
pub const GROUP_DELAY: Nanos = Nanos::millis(1);
const REMEMBERED_GROUPS: usize = 16;

// Places in a management datagram of the communication manager (IBA 13.4.3, 12.6, 12.11).
const CLASS: usize = 1;
const ATTRIBUTE: usize = 16;
const FIRST_ID: usize = 24;
const SECOND_ID: usize = 28;
const SERVICE_PORT: usize = 38;
const PREFIX_BYTES: usize = 40;

const COMMUNICATION_CLASS: u8 = 7;
const REQ: u16 = 0x10;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// The start of a message between connection managers. An ID has its maker's block in the top byte.
pub(super) struct Message([u8; PREFIX_BYTES]);

impl Message {
    pub fn of(packet: &Packet<'_>) -> Option<Self> {
        let fits = packet.header.destination == Qpn::MANAGEMENT
            && packet.header.opcode.belongs_to(Service::UnreliableDatagram)
            && packet.payload.len() >= PREFIX_BYTES;
        fits.then(|| Self(packet.payload.array(0))).filter(|message| message.0[CLASS] == COMMUNICATION_CLASS)
    }

    /// The block of the sender's ID. A reply to a look-up has none.
    pub fn sender(&self) -> Option<u8> {
        (self.word(ATTRIBUTE) != SIDR_REP).then_some(self.0[FIRST_ID])
    }

    fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }
}

pub(super) struct Sorter {
    pub block: u8,
    /// Without one, this device is all of its host.
    pub exchange: Option<Arc<Exchange>>,
    /// Groups, their blocks, and until when that is believed.
    groups: Box<[(Gid, Blocks, Instant); REMEMBERED_GROUPS]>,
}

impl Sorter {
    pub fn new(block: u8) -> Self {
        Self { block, exchange: None, groups: Box::default() }
    }

    /// Whatever is for nobody is ours, to be refused or counted as the protocol says.
    #[inline]
    pub fn recipients(&mut self, packet: &Packet<'_>) -> Blocks {
        match packet.header.destination {
            Qpn::MULTICAST => self.group(packet.network.destination),
            Qpn::MANAGEMENT => Blocks::only(self.manager(packet).unwrap_or(self.block)),
            to if BLOCKS.contains(&block_of(to)) => Blocks::only(block_of(to)),
            _ => Blocks::only(self.block),
        }
    }

    fn group(&mut self, group: Gid) -> Blocks {
        let ours = Blocks::only(self.block);
        let Some(exchange) = &self.exchange else { return ours };
        let (entry, now) =
            (&mut self.groups[usize::from(group.octets()[15]) % REMEMBERED_GROUPS], Instant::now());
        if entry.0 != group || now >= entry.2 {
            *entry = (group, exchange.directory.group(group), now + GROUP_DELAY);
        }
        if entry.1.is_empty() { ours } else { entry.1 }
    }

    /// The live block whose connection manager a message is for.
    fn manager(&self, packet: &Packet<'_>) -> Option<u8> {
        let (directory, message) = (&self.exchange.as_ref()?.directory, Message::of(packet)?);
        let block = match message.word(ATTRIBUTE) {
            attribute @ (REQ | SIDR_REQ) => {
                let (number, cover) =
                    (message.word(SERVICE_PORT), Cover::address(packet.network.destination.ip()));
                directory.listener(ServicePort { datagram: attribute == SIDR_REQ, number, cover })?
            }
            SIDR_REP => message.0[FIRST_ID],
            _ => message.0[SECOND_ID],
        };
        (block == self.block || directory.is_alive(block)).then_some(block)
    }
}
