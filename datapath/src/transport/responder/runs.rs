//! The responder's fast paths. Each takes the packets that are just as predicted, and leaves the first that
//! is not to the general path, which defines what is right.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{Responder, note_delivered};
use crate::memory::Access;
use crate::port::Frame;
use crate::queue::Overrun;
use crate::transport::endpoint::Endpoint;
use crate::transport::{Context, middles};
use crate::wire::{Bth, Opcode, Psn, Reth, Trailer};

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WriteHeaders {
    bth: Bth,
    reth: Reth,
}

impl Responder {
    /// Carries out WRITEs of one packet and `bytes` each, that name one region. Returns how many.
    #[inline(never)]
    pub fn place_writes(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        (opcode, bytes): (Opcode, usize),
        packets: &[Frame<'_>],
        cannot_reply: bool,
    ) -> usize {
        let (settings, first) = (&endpoint.settings, self.expected);
        let is_usual =
            self.expects_message(endpoint, opcode, bytes) && settings.access.contains(Access::REMOTE_WRITE);
        let headers = |packet| WriteHeaders::ref_from_prefix(packet).ok().map(|(headers, _)| headers);
        let Some(WriteHeaders { bth, reth }) = headers(packets[0].head).filter(|_| is_usual) else {
            return 0;
        };
        let Some(region) = cx.keys.open(endpoint.identity.domain, reth.key.get(), Access::REMOTE_WRITE)
        else {
            return 0;
        };
        let (expected, mut placed, mut later_requests) = ((reth.key, (bytes as u32).into()), 0, false);
        for packet in packets {
            let Ok((WriteHeaders { bth, reth }, head)) = WriteHeaders::ref_from_prefix(packet.head) else {
                break;
            };
            let psn = Psn::of(first + placed as u64);
            if bth.psn() != psn || (reth.key, reth.length) != expected {
                break;
            }
            let is_placed = match head.get(..bytes) {
                Some(payload) => region.write(reth.address.get(), payload.into(), 0),
                None => Frame { head, tail: packet.tail }
                    .first(bytes)
                    .and_then(|it| region.write(reth.address.get(), it, 0)),
            };
            if is_placed.is_none() {
                break;
            }
            later_requests |= placed != 0 && bth.ack_request();
            placed += 1;
            note_delivered(endpoint, &cx.acks, psn, self.msn.wrapping_add(placed as u32), cx.now);
        }
        if placed != 0 {
            (self.expected, self.complained) = (first + placed as u64, false);
            self.msn = self.msn.wrapping_add(placed as u32);
            // Only the first can follow a request of this end's, so the others count as one.
            self.note_accepted(cx.now, opcode, bth.ack_request(), cannot_reply);
            if placed > 1 {
                self.note_accepted(cx.now, opcode, later_requests, cannot_reply);
            }
        }
        placed
    }

    /// Carries out SENDs of one packet and `bytes` each. Returns how many.
    #[inline(never)]
    pub fn place_sends(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        (opcode, bytes): (Opcode, usize),
        packets: &[Frame<'_>],
        cannot_reply: bool,
    ) -> Result<usize, Overrun> {
        if !self.expects_message(endpoint, opcode, bytes) {
            return Ok(0);
        }
        for (placed, packet) in packets.iter().enumerate() {
            let mut place = || {
                let (bth, mut head) =
                    Bth::split(packet.head).filter(|(bth, _)| bth.psn() == self.expected_psn())?;
                let mut trailer = Trailer::NONE;
                if opcode.trailer == Trailer::Immediate {
                    let (immediate, rest) = head.split_first_chunk()?;
                    (trailer, head) = ((opcode.trailer, u32::from_be_bytes(*immediate)), rest);
                }
                self.executor.receive_whole(&cx.keys, Frame { head, tail: packet.tail }.first(bytes)?)?;
                Some((bth, trailer))
            };
            let Some((bth, trailer)) = place() else { return Ok(placed) };
            note_delivered(endpoint, &cx.acks, bth.psn(), self.msn.wrapping_add(1), cx.now);
            self.executor.complete_whole(endpoint, trailer, bytes as u32, bth.is_solicited())?;
            (self.expected, self.msn, self.complained) = (self.expected + 1, self.msn.wrapping_add(1), false);
            self.note_accepted(cx.now, opcode, bth.ack_request(), cannot_reply);
        }
        Ok(packets.len())
    }

    #[inline]
    fn expects_message(&self, endpoint: &Endpoint, opcode: Opcode, bytes: usize) -> bool {
        self.expected >= self.seen_until
            && self.executor.is_in_order(opcode)
            && bytes <= endpoint.settings.mtu.bytes() as usize
    }

    /// Places middle packets of the SEND or WRITE that is under way, each a full MTU. Returns how many.
    #[inline(never)]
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
