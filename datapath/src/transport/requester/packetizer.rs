//! Which packet stands at a given place in a work request.

use crate::queue::{Operation, Wqe};
use crate::transport::endpoint::Endpoint;
use crate::wire::{Header, Kind, Opcode, Position, Psn, Remote, Trailer};

/// A Q_Key with this bit set in a work request stands for the sender's own (IBA 10.2.5).
const OWN_QUEUE_KEY: u32 = 1 << 31;

/// The PSNs that a request takes.
#[inline]
pub(super) fn packets(endpoint: &Endpoint, wqe: &Wqe) -> u32 {
    if wqe.operation.is_local() { 0 } else { endpoint.settings.mtu.packets(wqe.bytes) }
}

/// One request packet.
#[derive(Clone, Copy)]
pub(super) struct RequestPacket {
    pub header: Header,
    /// Where its bytes lie in the message.
    pub offset: u32,
    pub payload_bytes: usize,
    /// The PSNs that it takes: one, or for a READ one for each response.
    pub span: u32,
    /// Whether it is the work request's last.
    pub ends: bool,
}

impl RequestPacket {
    #[inline(always)]
    pub fn new(endpoint: &Endpoint, wqe: &Wqe, index: u32, span: u32, psn: Psn) -> Self {
        let (settings, total) = (&endpoint.settings, packets(endpoint, wqe));
        let offset = index * settings.mtu.bytes();
        let with_immediate =
            |immediate: Option<u32>| immediate.map_or((Trailer::None, 0), |data| (Trailer::Immediate, data));
        let (plain, nowhere) = ((Trailer::None, 0), Remote::default());
        let (kind, remote, trailer, operand, compare) = match wqe.operation {
            Operation::Send { immediate } => (Kind::Send, nowhere, with_immediate(immediate), 0, 0),
            Operation::SendInvalidate { key } => (Kind::Send, nowhere, (Trailer::Invalidate, key), 0, 0),
            Operation::Write { remote, immediate } => (Kind::Write, remote, with_immediate(immediate), 0, 0),
            Operation::Read { remote } => (Kind::Read, remote.offset(offset.into()), plain, 0, 0),
            Operation::CompareSwap { remote, compare, swap } => {
                (Kind::CompareSwap, remote, plain, swap, compare)
            }
            Operation::FetchAdd { remote, add } => (Kind::FetchAdd, remote, plain, add, 0),
            Operation::AtomicWrite { remote } => (Kind::AtomicWrite, remote, plain, 0, 0),
            Operation::Invalidate { .. } | Operation::Bind(_) => {
                unreachable!("local operations have no packets")
            }
        };
        let bytes = (wqe.bytes - offset).min(span * settings.mtu.bytes());
        let ends = index + span == total;
        let (position, message_bytes) = if kind == Kind::Read {
            (Position::Only, bytes)
        } else {
            (Position::new(index == 0, ends), wqe.bytes)
        };
        let (trailer, trailer_value) = if ends { trailer } else { plain };

        let mut header = Header {
            solicited: wqe.solicited && ends && (kind == Kind::Send || trailer == Trailer::Immediate),
            remote,
            message_bytes,
            operand,
            compare,
            trailer: trailer_value,
            ..Header::new(Opcode::new(endpoint.service, kind, position, trailer), settings.peer, psn)
        };
        if let Some(to) = &wqe.destination {
            header.destination = to.queue_pair;
            header.source = endpoint.identity.queue_pair;
            let own = to.queue_key & OWN_QUEUE_KEY != 0;
            header.queue_key = if own { settings.queue_key } else { to.queue_key };
        }
        Self {
            header,
            offset,
            payload_bytes: if wqe.operation.fetches() { 0 } else { bytes as usize },
            span,
            ends,
        }
    }
}
