//! The middle packets of a long message, which are a BTH and a full MTU whatever the operation.

use crate::memory::OpenRegion;
use crate::port::Frame;
use crate::wire::{Bth, Psn};

/// Places packets from `offset` on in a message that starts at `address`, for as long as they are numbered
/// from `sequence` on and their memory is there. Returns how many, and whether any asked for an ACK.
pub(super) fn place(
    region: OpenRegion<'_>,
    address: u64,
    mut offset: u32,
    sequence: u64,
    packets: &[Frame<'_>],
) -> (usize, bool) {
    let mut ack_request = false;
    let mut place = |packet: &Frame<'_>, sequence| {
        let bth = Bth::of(packet.head).filter(|bth| bth.psn() == Psn::of(sequence))?;
        let payload = Frame { head: &packet.head[size_of::<Bth>()..], tail: packet.tail };
        region.grant(address.saturating_add(offset.into()), payload.len())?.write(payload, offset).ok()?;
        offset += payload.len() as u32;
        ack_request |= bth.ack_request();
        Some(())
    };
    let placed =
        packets.iter().zip(sequence..).map_while(|(packet, sequence)| place(packet, sequence)).count();
    (placed, ack_request)
}
