//! As much of a connection manager's message as sorting and policing need.

pub mod layout;

use std::mem::offset_of;

use xroce_datapath::wire::{Gid, Packet, Qpn, Service};

use self::layout::{IdPair, Mad, PREAMBLE, REJ, REP, REQ, Rep, Req, SIDR_REP, SIDR_REQ, SidrReq};
use crate::service_port::{Cover, ServicePort};

// Places in a management datagram.
const CLASS: usize = 1;
const ATTRIBUTE: usize = offset_of!(Mad, attribute);
const BODY: usize = offset_of!(Mad, body);
const FIRST_ID: usize = BODY + offset_of!(IdPair, sender);
const SECOND_ID: usize = BODY + offset_of!(IdPair, receiver);
const REQ_QUEUE_PAIR: usize = BODY + offset_of!(Req, qpn);
const REP_QUEUE_PAIR: usize = BODY + offset_of!(Rep, qpn);
const REQ_SOURCE_PORT: usize = BODY + offset_of!(Req, ip.source_port);
const SIDR_SOURCE_PORT: usize = BODY + offset_of!(SidrReq, ip.source_port);
/// The last two bytes of the service ID (A11.4), which both kinds of request have in one place.
const SERVICE_PORT: usize = BODY + offset_of!(Req, service_id) + 6;
const _: () = assert!(offset_of!(Req, service_id) == offset_of!(SidrReq, service_id));
const PREFIX_BYTES: usize = REQ_SOURCE_PORT + 2;

/// The start of a message between connection managers. An ID has its maker's block in the top byte.
pub(crate) struct MadPrefix([u8; PREFIX_BYTES]);

/// Whom a message is for.
pub(crate) enum Addressee {
    /// Whoever listens there.
    Port(ServicePort),
    Block(u8),
}

impl MadPrefix {
    pub fn new(message: &[u8]) -> Option<Self> {
        message.first_chunk().copied().map(Self).filter(|message| message.0[CLASS] == PREAMBLE[CLASS])
    }

    /// Of a short frame, which is in one piece.
    pub fn of(packet: &Packet<'_>) -> Option<Self> {
        let fits = packet.header.destination == Qpn::MANAGEMENT
            && packet.header.opcode.belongs_to(Service::UnreliableDatagram);
        Self::new(packet.payload.head).filter(|_| fits)
    }

    pub fn attribute(&self) -> u16 {
        self.word(ATTRIBUTE)
    }

    /// Whether it tells the receiver an ID, to be named in an answer.
    pub fn awaits_answer(&self) -> bool {
        matches!(self.attribute(), REQ | REP | SIDR_REQ)
    }

    pub fn first_id(&self) -> u32 {
        self.id(FIRST_ID)
    }

    /// Meaningless in a request.
    pub fn receiver_id(&self) -> u32 {
        self.id(if self.attribute() == SIDR_REP { FIRST_ID } else { SECOND_ID })
    }

    /// The block of the sender's ID. A reply to a look-up has none, and a refusal says 0.
    pub fn sender(&self) -> Option<u8> {
        let has_none = self.attribute() == SIDR_REP || self.attribute() == REJ && self.first_id() == 0;
        (!has_none).then_some(self.0[FIRST_ID])
    }

    /// The block of the queue pair that a request or a reply offers.
    pub fn offered(&self) -> Option<u8> {
        match self.attribute() {
            REQ => Some(self.0[REQ_QUEUE_PAIR]),
            REP => Some(self.0[REP_QUEUE_PAIR]),
            _ => None,
        }
    }

    /// Given the address that it is sent to.
    pub fn addressee(&self, host: Gid) -> Addressee {
        let (datagram, cover) = (self.attribute() == SIDR_REQ, Cover::address(host.ip()));
        match self.attribute() {
            REQ | SIDR_REQ => {
                Addressee::Port(ServicePort { datagram, number: self.word(SERVICE_PORT), cover })
            }
            _ => Addressee::Block(self.receiver_id().to_be_bytes()[0]),
        }
    }

    /// The port that a request says it comes from.
    pub fn source_port(&self) -> Option<u16> {
        match self.attribute() {
            REQ => Some(self.word(REQ_SOURCE_PORT)),
            SIDR_REQ => Some(self.word(SIDR_SOURCE_PORT)),
            _ => None,
        }
    }

    fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }

    fn id(&self, at: usize) -> u32 {
        u32::from(self.word(at)) << u16::BITS | u32::from(self.word(at + 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_requests_and_replies_offer_a_queue_pair() {
        let offered = |attribute: u16| {
            // Each byte says where it is in the message, which follows a header of 24 bytes.
            let mut bytes = std::array::from_fn(|at| (at as u8).wrapping_sub(24));
            bytes[ATTRIBUTE..][..2].copy_from_slice(&attribute.to_be_bytes());
            MadPrefix(bytes).offered()
        };
        assert_eq!([REQ, REP, SIDR_REQ, SIDR_REP].map(offered), [Some(32), Some(12), None, None]);
    }
}
