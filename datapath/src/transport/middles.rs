//! The middle packets of a long message, which are a BTH and a full MTU whatever the operation.

use super::RunOutcome;
use super::endpoint::Endpoint;
use crate::link::Link;
use crate::memory::OpenRegion;
use crate::port::Frame;
use crate::wire::{Bth, Kind, Opcode, Position, Psn, Trailer};

/// Packets that are to be sent from `address` on, and numbered from `sequence` on. Of XRC, only responses.
pub(super) struct Middles<'a> {
    pub kind: Kind,
    pub region: OpenRegion<'a>,
    pub address: u64,
    pub sequence: u64,
    pub packets: u32,
    /// A bit for each packet that asks for an ACK.
    pub ack_requests: u32,
}

impl Middles<'_> {
    #[inline]
    pub fn send(self, endpoint: &Endpoint, link: &mut dyn Link) -> RunOutcome {
        let Self { kind, region, address, sequence, packets, ack_requests } = self;
        let opcode = Opcode::new(endpoint.service, kind, Position::Middle, Trailer::None);
        let (mtu, bytes) = (endpoint.settings.mtu, endpoint.settings.mtu.bytes() as usize);
        let template = Bth::new(opcode, endpoint.settings.peer, false, bytes);
        endpoint.send_run(link, opcode, packets, bytes, move |index, room| {
            // Found again here, it is known to be long and to need no padding.
            let bytes = mtu.bytes() as usize;
            template
                .numbered(Psn::of(sequence + u64::from(index)), ack_requests >> index & 1 != 0)
                .write(room.headers());
            let source = region.grant(address.wrapping_add(u64::from(index) * bytes as u64), bytes)?;
            room.seal(
                size_of::<Bth>(),
                bytes,
                #[inline(always)]
                |target, icrc| source.read(target, icrc),
            )
            .ok()
        })
    }
}

/// Places packets from `offset` on in a message that starts at `address`, for as long as they are numbered
/// from `sequence` on and their memory is there. Returns how many, and whether any asked for an ACK.
#[inline(never)]
pub(super) fn place(
    region: OpenRegion<'_>,
    address: u64,
    offset: u32,
    sequence: u64,
    packets: &[Frame<'_>],
) -> (usize, bool) {
    let (mut at, mut ack_request) = (offset, false);
    for (placed, packet) in packets.iter().enumerate() {
        let Some((&bth, head)) = Bth::split(packet.head) else { return (placed, ack_request) };
        let payload = Frame { head, tail: packet.tail };
        if bth.psn() != Psn::of(sequence + placed as u64)
            || region.write(address.wrapping_add(at.into()), payload, at).is_none()
        {
            return (placed, ack_request);
        }
        (at, ack_request) = (at + payload.len() as u32, ack_request | bth.ack_request());
    }
    (packets.len(), ack_request)
}
