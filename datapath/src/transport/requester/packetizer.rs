//! Which packet stands at a given place in a WQE.

use crate::queue::{Attachment, Flags, Wqe};
use crate::transport::endpoint::Endpoint;
use crate::wire::{Header, Kind, Opcode, Position, Psn, Trailer};

/// A Q_Key with this bit set in a work request stands for the sender's own (IBA 10.2.5).
const OWN_QUEUE_KEY: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub(super) struct RequestPacket {
    pub opcode: Opcode,
    pub solicited: bool,
    /// Where the bytes that it carries or asks for lie in the message, and how many they are.
    pub offset: u32,
    pub bytes: u32,
    /// Whether it is the WQE's last.
    pub ends: bool,
}

impl RequestPacket {
    /// `span` is the PSNs that it takes: one, or more for a READ or a span.
    #[inline]
    pub fn new(endpoint: &Endpoint, wqe: &Wqe, index: u32, span: u32) -> Self {
        let (mtu, kind, ends) = (endpoint.settings.mtu.bytes(), wqe.opcode.kind, index + span == wqe.packets);
        let position = if kind == Kind::Read { Position::Only } else { Position::new(index == 0, ends) };
        let trailer = if ends { wqe.opcode.trailer } else { Trailer::None };
        let completes = ends && (kind == Kind::Send || trailer == Trailer::Immediate);
        Self {
            opcode: Opcode::new(endpoint.service, kind, position, trailer),
            solicited: completes && wqe.flags.contains(Flags::SOLICITED),
            offset: index * mtu,
            bytes: (wqe.bytes - index * mtu).min(span * mtu),
            ends,
        }
    }

    #[inline]
    pub fn payload_bytes(&self) -> usize {
        if self.opcode.kind.fetches() { 0 } else { self.bytes as usize }
    }

    #[inline]
    pub fn header(&self, endpoint: &Endpoint, wqe: &Wqe, psn: Psn) -> Header {
        let mut header = Header {
            solicited: self.solicited,
            remote: wqe.reth.remote().offset(self.offset.into()),
            message_bytes: if self.opcode.kind == Kind::Read { self.bytes } else { wqe.bytes },
            trailer: wqe.trailer,
            srq: if self.opcode.has_xrceth() { wqe.srq } else { 0 },
            ..Header::new(self.opcode, endpoint.settings.peer, psn)
        };
        match self.opcode.kind {
            Kind::CompareSwap | Kind::FetchAdd => [header.operand, header.compare] = wqe.operands,
            Kind::Flush => (header.message_bytes, header.feth) = wqe.flush(),
            _ => {}
        }
        if let Some(&Attachment::Destination { queue_pair, queue_key, .. }) = wqe.attachment() {
            (header.destination, header.source) = (queue_pair, endpoint.identity.queue_pair);
            header.queue_key =
                if queue_key & OWN_QUEUE_KEY != 0 { endpoint.settings.queue_key } else { queue_key };
        }
        header
    }
}
