//! The requester's fast paths. Each decides once for a run, and leaves anything unusual to the general
//! path, which defines what is right: the two must make the same packets and completions.

use zerocopy::IntoBytes;

use super::packetizer::RequestPacket;
use super::{Requester, SendFailure};
use crate::link::{Link, Outbound};
use crate::memory::{Access, OpenRegion};
use crate::port::Frame;
use crate::queue::{Flags, Payload, Wqe};
use crate::transport::endpoint::Endpoint;
use crate::transport::middles;
use crate::transport::{Backlog, Context, PathState, State, Turn, Wait};
use crate::wire::{Bth, Kind, Position, Psn, Reth, Room, Syndrome, Trailer, copy_summing};

/// A run as it is planned. It is whole WQEs of one packet each, or else a part of one WQE.
struct Plan {
    packet: RequestPacket,
    packets: u32,
    /// A bit for each packet that asks for an ACK.
    ack_requests: u32,
}

impl Plan {
    /// How far each packet moves on in the send queue, and in its message.
    #[inline]
    fn steps(&self) -> (u32, u32) {
        if self.packet.ends { (1, 0) } else { (0, self.packet.bytes) }
    }
}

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
        let is_usual =
            self.next == self.sent && endpoint.is_reliable() && endpoint.state == State::ReadyToSend;
        if !is_usual || !endpoint.pacer.is_unlimited(cx.now) {
            return None;
        }
        let (wqe, _) =
            self.queue.get(self.current.index).filter(|(wqe, _)| wqe.flags.contains(Flags::SIMPLE))?;
        let plan = self.plan(endpoint, wqe, room, most, path.window.ack_interval());
        let region = match wqe.flags.contains(Flags::INLINE) || wqe.bytes == 0 {
            true => None,
            false => Some(cx.keys.open(endpoint.identity.domain, wqe.sge.key, Access::empty())?),
        };
        let (sent, was_refused) = self.send(endpoint, link, &plan, region);
        if sent != 0 {
            self.note_run(endpoint, cx, path, &plan, sent);
        }
        if sent == plan.packets || was_refused {
            // The general path tells why the memory was refused.
            return (sent != 0).then_some(Turn::sent(sent));
        }
        self.wait = Wait::Link;
        Some(Turn { sent, then: Some(Backlog::Soon) })
    }

    #[inline]
    fn plan(&self, endpoint: &Endpoint, wqe: &Wqe, room: u32, most: u32, ack_interval: u32) -> Plan {
        let (index, most) = ((self.next - self.current.first) as u32, most.min(room));
        let packet = RequestPacket::new(endpoint, wqe, index, 1);
        let (mut packets, mut ack_requests) = (1, u32::from(packet.ends && wqe.is_signaled()));
        let behind = |wqes: u32| self.queue.get(self.current.index.wrapping_add(wqes)).map(|(wqe, _)| wqe);
        match packet.opcode.position {
            Position::Only => {
                let shape = |it: &Wqe| (it.opcode.code, it.bytes, it.flags - Flags::SIGNALED);
                let has_key = |it: &Wqe| it.sge.key == wqe.sge.key || wqe.flags.contains(Flags::INLINE);
                while packets < most
                    && let Some(next) = behind(packets).filter(|it| shape(it) == shape(wqe) && has_key(it))
                {
                    ack_requests |= u32::from(next.is_signaled()) << packets;
                    packets += 1;
                }
            }
            Position::Middle => packets = most.min(wqe.packets - 1 - index),
            Position::First | Position::Last => {}
        }
        let pauses = packets == room || packet.ends && !behind(packets).is_some_and(Wqe::follows_at_once);
        ack_requests |= u32::from(pauses) << (packets - 1);
        // No more than the interval may lie between two of them.
        let (mut from, mut due) = (0, ack_interval.saturating_sub(self.unrequested + 1));
        while due < packets {
            let asking = due.min(from + (ack_requests >> from).trailing_zeros());
            ack_requests |= 1 << asking;
            (from, due) = (asking + 1, asking + ack_interval);
        }
        Plan { packet, packets, ack_requests }
    }

    /// Returns how many packets left, and whether the next one's memory was refused.
    #[inline]
    fn send(
        &self,
        endpoint: &Endpoint,
        link: &mut dyn Link,
        plan: &Plan,
        region: Option<OpenRegion<'_>>,
    ) -> (u32, bool) {
        let (RequestPacket { opcode, solicited, offset, bytes, .. }, to) =
            (plan.packet, endpoint.settings.peer);
        let (bytes, (wqe_step, offset_step), mut was_refused) = (bytes as usize, plan.steps(), false);
        let (template, header_bytes) = (Bth::new(opcode, to, solicited, bytes), opcode.header_bytes());
        let mut write = |index: u32, room: &mut Room<'_>| {
            let (wqe, spare) = self.queue.get(self.current.index.wrapping_add(index * wqe_step))?;
            let bth =
                template.numbered(Psn::of(self.next + u64::from(index)), plan.ack_requests >> index & 1 != 0);
            let extensions = bth.write(room.headers());
            if opcode.has_reth() {
                extensions[..size_of::<Reth>()].copy_from_slice(wqe.reth.as_bytes());
            }
            if opcode.trailer != Trailer::None {
                room.headers()[header_bytes - 4..][..4].copy_from_slice(&wqe.trailer.to_be_bytes());
            }
            let offset = offset + index * offset_step;
            let sealed = room.seal(header_bytes, bytes, |target, icrc| match &region {
                Some(region) => {
                    let source = region.grant(wqe.sge.address.saturating_add(offset.into()), bytes);
                    source.ok_or(())?.read(target, icrc).map_err(drop)
                }
                None => {
                    copy_summing(wqe.inline(spare)[offset as usize..][..bytes].into(), target, icrc);
                    Ok(())
                }
            });
            sealed.inspect_err(|()| was_refused = true).ok()
        };
        let (path, packets) = (endpoint.path(), plan.packets);
        let run = Outbound { path, to, packets, bytes: opcode.packet_bytes(bytes), traffic_class: None };
        (link.send(&run, &mut |index, room| write(index, room).is_some()), was_refused)
    }

    /// Accounts for the first `sent` packets of a run.
    #[inline]
    fn note_run(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        path: &PathState,
        plan: &Plan,
        sent: u32,
    ) {
        let asked = plan.ack_requests & ((1 << sent) - 1);
        let measurable = (asked != 0).then(|| self.next + u64::from(asked.trailing_zeros()));
        self.recovery.note_sent(cx.now, &endpoint.settings, &path.rtt, measurable);
        self.unrequested = asked.checked_ilog2().map_or(self.unrequested + sent, |last| sent - 1 - last);
        self.next += u64::from(sent);
        self.sent = self.next;
        self.unstarted = self.current.index.wrapping_add(if plan.packet.ends { sent } else { 1 });
        if plan.packet.ends {
            (self.current.index, self.current.first) = (self.unstarted, self.next);
        }
        endpoint.note_copied(cx, sent, plan.packet.bytes as usize, false);
    }

    /// Takes an ACK for packets in flight, while no READ or atomic is among them. Returns whether it did.
    #[inline]
    pub fn take_ack(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        path: &mut PathState,
        packet: &[u8],
    ) -> Result<bool, SendFailure> {
        let (Some(bth), Some(&syndrome)) = (Bth::of(packet), packet.get(size_of::<Bth>())) else {
            return Ok(false);
        };
        let (before, ahead) = (self.acknowledged, bth.psn().ahead_of(self.acknowledged) as u32);
        if ahead >= self.packets_in_flight()
            || self.reads != 0
            || Syndrome::from_code(syndrome) != Syndrome::Ack
        {
            return Ok(false);
        }
        self.acknowledged += u64::from(ahead + 1);
        self.retire(endpoint)?;
        self.note_progress(endpoint, cx, path, before, true);
        path.window.note_progress(cx.now, path.rtt.smoothed(), ahead + 1);
        Ok(true)
    }

    /// Places the middle responses of a READ that come next, each a full MTU. Returns how many.
    #[inline]
    pub fn place_middles(
        &mut self,
        endpoint: &Endpoint,
        cx: &mut Context,
        path: &mut PathState,
        packets: &[Frame<'_>],
    ) -> usize {
        let Some((wqe, spare)) =
            self.queue.get(self.oldest.index).filter(|(it, _)| it.opcode.kind == Kind::Read)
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
