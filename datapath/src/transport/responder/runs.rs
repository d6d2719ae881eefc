//! The responder's fast paths. Each takes the packets that are just as predicted, and leaves the first that
//! is not to the general path, which defines what is right.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::Responder;
use crate::journal::Ack;
use crate::memory::Access;
use crate::port::Frame;
use crate::transport::endpoint::Endpoint;
use crate::transport::{Context, middles};
use crate::wire::{Bth, Opcode, Psn, Reth};

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WriteHeaders {
    bth: Bth,
    reth: Reth,
}

impl Responder {
    /// Carries out WRITEs of one packet and `bytes` each, that name one region. Returns how many.
    #[inline]
    pub fn place_writes(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        (opcode, bytes): (Opcode, usize),
        packets: &[Frame<'_>],
        mute: bool,
    ) -> usize {
        let (settings, first) = (&endpoint.settings, self.expected);
        let is_usual = first >= self.seen_until
            && self.executor.is_in_order(opcode)
            && settings.access.contains(Access::REMOTE_WRITE)
            && bytes <= settings.mtu.bytes() as usize;
        let headers = |packet| WriteHeaders::ref_from_prefix(packet).ok().map(|(headers, _)| headers);
        let Some(WriteHeaders { bth, reth }) = headers(packets[0].head).filter(|_| is_usual) else {
            return 0;
        };
        let Some(region) = cx.keys.open(endpoint.identity.domain, reth.key.get(), Access::REMOTE_WRITE)
        else {
            return 0;
        };
        let (expected, mut ack_requests) = ((reth.key, (bytes as u32).into()), 0u64);
        let mut ack = Ack { peer: settings.peer.get(), psn: 0, msn: self.msn, at_nanos: cx.now.0 };
        let mut place = |index: usize, packet| {
            let Frame { head, .. } = packet;
            let (WriteHeaders { bth, reth }, psn) = (headers(head)?, Psn::of(first + index as u64));
            if bth.psn() != psn || (reth.key, reth.length) != expected {
                return None;
            }
            let payload = packet.slice(size_of::<WriteHeaders>()..size_of::<WriteHeaders>() + bytes);
            region.grant(reth.address.get(), bytes)?.write(payload, 0).ok()?;
            (ack.psn, ack.msn) = (psn.get(), ack.msn.wrapping_add(1));
            cx.acks.iter().for_each(|table| table.set(endpoint.identity.queue_pair, ack));
            ack_requests |= u64::from(bth.ack_request()) << index.min(1);
            Some(())
        };
        let placed = packets.iter().enumerate().map_while(|(index, &packet)| place(index, packet)).count();
        if placed != 0 {
            (self.expected, self.msn, self.complained) = (first + placed as u64, ack.msn, false);
            // Only the first can follow a request of this end's, so the others count as one.
            self.note_accepted(cx.now, opcode, bth.ack_request(), mute);
            if placed > 1 {
                self.note_accepted(cx.now, opcode, ack_requests > 1, mute);
            }
        }
        placed
    }

    /// Places middle packets of the SEND or WRITE that is under way, each a full MTU. Returns how many.
    #[inline]
    pub fn place_middles(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        opcode: Opcode,
        packets: &[Frame<'_>],
    ) -> usize {
        let is_caught_up = self.expected >= self.seen_until;
        let Some((region, address, offset, room)) =
            is_caught_up.then(|| self.executor.open_message(endpoint, &cx.keys, opcode.kind)).flatten()
        else {
            return 0;
        };
        let mtu = endpoint.settings.mtu.bytes();
        let packets = &packets[..packets.len().min((room / mtu) as usize)];
        let (placed, ack_request) = middles::place(region, address, offset, self.expected, packets);
        if placed != 0 {
            self.executor.note_placed(placed as u32 * mtu);
            (self.expected, self.complained) = (self.expected + placed as u64, false);
            self.note_accepted(cx.now, opcode, ack_request, false);
        }
        placed
    }
}
