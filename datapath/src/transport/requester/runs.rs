//! The requester's fast paths. Each decides once for a run, and leaves anything unusual to the general
//! path, which defines what is right: the two must make the same packets and completions.

use zerocopy::FromBytes;

use super::Requester;
use crate::link::Link;
use crate::memory::{Access, OpenRegion};
use crate::port::Frame;
use crate::queue::{Flags, Overrun, Payload, Wqe};
use crate::transport::endpoint::Endpoint;
use crate::transport::middles::{self, Middles};
use crate::transport::{Context, PathState, RunOutcome, State, Turn, Wait, Window};
use crate::wire::{Bth, Kind, Psn, Reth, Room, Syndrome, Trailer};

impl Requester {
    /// Sends the new packets that come next, as far as they are alike, up to `most` and to `limit` in flight.
    #[inline]
    pub(super) fn transmit_run(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        path: &PathState,
        (limit, most): (u32, u32),
    ) -> Option<Turn> {
        let room = limit.checked_sub(self.packets_in_flight()).filter(|&room| room != 0)?;
        let is_usual = self.next == self.sent
            && self.acknowledged >= self.fenced_until
            && endpoint.is_rc()
            && endpoint.state == State::ReadyToSend;
        if !is_usual || !endpoint.pacer.is_unlimited(cx.now) {
            return None;
        }
        let (wqe, _) =
            self.queue.get(self.current.index).filter(|(wqe, _)| wqe.flags.contains(Flags::SIMPLE))?;
        let (index, most) = ((self.next - self.current.first) as u32, most.min(room));
        let ack_requests = |packets, asked| self.ack_requests(&path.window, packets, asked, packets == room);
        let open = || cx.keys.open(endpoint.identity.domain, wqe.sge.key, Access::empty());
        let (is_inline, is_whole) = (wqe.flags.contains(Flags::INLINE), wqe.packets == 1);
        let (packets, bytes, asked, outcome) = if is_whole {
            let (packets, asked) = self.find_alike(wqe, most);
            let (asked, region) = (
                ack_requests(packets, asked),
                if is_inline || wqe.bytes == 0 { None } else { Some(open()?) },
            );
            (packets, wqe.bytes, asked, self.send_whole(endpoint, link, wqe, (packets, asked), region))
        } else {
            let (packets, mtu) = (most.min(wqe.packets - 1 - index), endpoint.settings.mtu.bytes());
            let is_cut = index != 0
                && packets != 0
                && !is_inline
                && endpoint.welcome(link, wqe.bytes - index * mtu).is_empty();
            let region = is_cut.then(open)??;
            let (kind, address) = (wqe.opcode.kind, wqe.sge.address.wrapping_add((index * mtu).into()));
            let ack_requests = ack_requests(packets, 0);
            let run = Middles { kind, region, address, sequence: self.next, packets, ack_requests };
            (packets, mtu, ack_requests, run.send(endpoint, link))
        };
        let turn @ Turn { sent, then } = Turn::of_run(packets, outcome)?;
        if then.is_some() {
            self.wait = Wait::Link;
        }
        if sent != 0 {
            let asked = asked & u32::MAX >> (u32::BITS - sent);
            let measurable = (asked != 0).then(|| self.next + u64::from(asked.trailing_zeros()));
            self.recovery.note_sent(cx.now, &endpoint.settings, &path.rtt, measurable);
            self.unrequested = asked.checked_ilog2().map_or(self.unrequested + sent, |last| sent - 1 - last);
            self.next += u64::from(sent);
            self.sent = self.next;
            if is_whole {
                self.unstarted = self.current.index.wrapping_add(sent);
                (self.current.index, self.current.first) = (self.unstarted, self.next);
            }
            endpoint.note_copied(cx, sent, bytes as usize, false);
        }
        Some(turn)
    }

    /// How many WQEs from `first` on make one run, and a bit for each that must be acknowledged.
    #[inline]
    fn find_alike(&self, first: &Wqe, most: u32) -> (u32, u32) {
        let (mut count, mut asked) = (1, u32::from(first.is_signaled()));
        let key_bits = if first.flags.contains(Flags::INLINE) { 0 } else { u32::MAX };
        loop {
            let next = self.queue.get(self.current.index.wrapping_add(count));
            let Some((next, _)) = next else { return (count, asked | 1 << (count - 1)) };
            if count == most
                || next.opcode.code != first.opcode.code
                || next.bytes != first.bytes
                || !Flags::SIGNALED.contains(next.flags ^ first.flags)
                || (next.sge.key ^ first.sge.key) & key_bits != 0
            {
                return (count, asked | u32::from(!next.follows_at_once()) << (count - 1));
            }
            asked |= u32::from(next.is_signaled()) << count;
            count += 1;
        }
    }

    /// Adds to the packets of a run that ask for an ACK the last, if it `fills` the window, and as many as
    /// keep them within the window's interval.
    #[inline]
    fn ack_requests(&self, window: &Window, packets: u32, mut asked: u32, fills: bool) -> u32 {
        asked |= u32::from(fills) << (packets - 1);
        let (mut from, mut due) = (0, window.ack_interval().saturating_sub(self.unrequested + 1));
        while due < packets {
            let asking = due.min(from + (asked >> from).trailing_zeros());
            asked |= 1 << asking;
            (from, due) = (asking + 1, asking + window.ack_interval());
        }
        asked
    }

    /// Sends WQEs of one packet each, from `region` or else inline.
    #[inline]
    fn send_whole(
        &self,
        endpoint: &Endpoint,
        link: &mut dyn Link,
        &Wqe { opcode, flags, bytes, .. }: &Wqe,
        (packets, ack_requests): (u32, u32),
        region: Option<OpenRegion<'_>>,
    ) -> RunOutcome {
        let completes = opcode.kind == Kind::Send || opcode.trailer == Trailer::Immediate;
        let (bytes, solicited) = (bytes as usize, completes && flags.contains(Flags::SOLICITED));
        let template = Bth::new(opcode, endpoint.settings.peer, solicited, bytes);
        let (queue, first, sequence) = (&self.queue, self.current.index, self.next);
        let write_headers = move |index: u32, wqe: &Wqe, room: &mut Room<'_>| {
            let bth = template.numbered(Psn::of(sequence + u64::from(index)), ack_requests >> index & 1 != 0);
            let mut extensions = bth.write(room.headers());
            if opcode.has_reth() {
                let (reth, rest) = Reth::mut_from_prefix(extensions).ok()?;
                (*reth, extensions) = (wqe.reth, rest);
            }
            if opcode.trailer != Trailer::None {
                *extensions.first_chunk_mut()? = wqe.trailer.to_be_bytes();
            }
            Some(())
        };
        match region {
            Some(region) => endpoint.send_run(link, opcode, packets, bytes, move |index, room| {
                let (wqe, _) = queue.get(first.wrapping_add(index))?;
                let source = region.grant(wqe.sge.address, bytes)?;
                write_headers(index, wqe, room)?;
                room.seal(
                    opcode.header_bytes(),
                    bytes,
                    #[inline(always)]
                    |target, icrc| source.read(target, icrc),
                )
                .ok()
            }),
            None => endpoint.send_run(link, opcode, packets, bytes, move |index, room| {
                let (wqe, spare) = queue.get(first.wrapping_add(index))?;
                write_headers(index, wqe, room)?;
                room.seal_copy(opcode.header_bytes(), wqe.inline(spare).into());
                Some(())
            }),
        }
    }

    /// Takes ACKs for packets in flight, while no READ or atomic is among those. Returns how many.
    #[inline(never)]
    pub fn take_acks(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        path: &mut PathState,
        packets: &[Frame<'_>],
    ) -> Result<usize, Overrun> {
        for (taken, packet) in packets.iter().enumerate() {
            let Some((bth, &[syndrome, _, _, _, ..])) = Bth::split(packet.head) else { return Ok(taken) };
            let (before, ahead) = (self.acknowledged, bth.psn().ahead_of(self.acknowledged) as u32);
            if ahead >= self.packets_in_flight()
                || self.reads != 0
                || self.probe.is_some()
                || Syndrome::from_code(syndrome) != Syndrome::Ack
            {
                return Ok(taken);
            }
            self.acknowledged += u64::from(ahead + 1);
            self.retire(endpoint)?;
            self.note_progress(endpoint, cx, path, before, false);
            path.window.note_progress(cx.now, path.rtt.smoothed(), ahead + 1);
        }
        Ok(packets.len())
    }

    /// Places the middle responses of a READ that come next, each a full MTU. Returns how many.
    #[inline(never)]
    pub fn place_middles(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        path: &mut PathState,
        packets: &[Frame<'_>],
    ) -> usize {
        let Some((wqe, spare)) = self
            .queue
            .get(self.oldest.index)
            .filter(|(it, _)| it.opcode.kind == Kind::Read && self.probe.is_none())
        else {
            return 0;
        };
        let (Payload::Sges(&[sge]), before) = (wqe.payload(spare), self.acknowledged) else { return 0 };
        let last = self.oldest.first + u64::from(wqe.packets - 1);
        let asked =
            (before..self.next.min(last)).take(packets.len()).take_while(|&it| !self.cuts.contains(it));
        let Some(region) = cx.keys.open(endpoint.identity.domain, sge.key, Access::LOCAL_WRITE) else {
            return 0;
        };
        let offset = (before - self.oldest.first) as u32 * endpoint.settings.mtu.bytes();
        let (placed, _) = middles::place(region, sge.address, offset, before, &packets[..asked.count()]);
        if placed != 0 {
            self.acknowledged += placed as u64;
            self.note_progress(endpoint, cx, path, before, false);
            (0..placed).for_each(|_| path.window.note_progress(cx.now, path.rtt.smoothed(), 1));
        }
        placed
    }
}
