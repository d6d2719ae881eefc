//! The owner's part: frames from the network to members, and from members to the network.
//!
//! A member can rewrite a frame at any time. So its headers are copied out once, and that copy is both
//! what is checked and what is sent. A member that is behind loses its own frames, and delays nobody.

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::link::{EthernetPort, Filter};
use xroce_datapath::port::{Frame, Port};
use xroce_datapath::wire::{Packet, Qpn, block_of};

use super::deferral::{Deferred, Origin, SHORT_FRAME_BYTES};
use super::forwarding::Switch;
use super::members::MemberLane;
use crate::blocks::{BLOCKS, Blocks};

/// The most frames that one step takes from a member.
const TURN_FRAMES: usize = 32;
/// Holds all headers.
const HEADER_BYTES: usize = 192;

impl Switch {
    /// Gives a frame from the network to the members that it is for, and returns whether this device takes it too.
    /// `filter` sees every frame that may be this device's, and can refuse it.
    pub(super) fn divert(&mut self, frame: Frame<'_>, drops: &mut Drops, filter: &mut Filter<'_>) -> bool {
        let Ok(packet) = Packet::parse(frame) else { return filter(frame) };
        if packet.header.destination == Qpn::MANAGEMENT && frame.len() <= SHORT_FRAME_BYTES {
            if !filter(frame) {
                return false;
            }
            match self.members.network_quota.checked_sub(1) {
                Some(quota) => {
                    self.members.network_quota = quota;
                    self.defer(Origin::Network, frame);
                }
                None => drops.count(DropReason::ProcessBehind),
            }
            return false;
        }
        let mut recipients = self.recipients(&packet);
        let is_ours = recipients.remove(self.block);
        recipients.for_each(|block| self.members.deliver(block, frame, drops));
        is_ours && filter(frame)
    }

    /// Whatever is for nobody is ours, to be counted.
    #[inline]
    fn recipients(&self, packet: &Packet<'_>) -> Blocks {
        let (to, ours) = (packet.header.destination, Blocks::only(self.block));
        match block_of(to) {
            _ if to == Qpn::MULTICAST => {
                self.members.groups.get(&packet.network.destination().octets()).copied().unwrap_or(ours)
            }
            block if BLOCKS.contains(&block) => Blocks::only(block),
            _ => ours,
        }
    }

    #[cold]
    fn defer(&mut self, origin: Origin, frame: Frame<'_>) {
        self.members.deferred.push(Deferred::new(origin, frame));
        self.inbox.note_deferred();
    }

    /// Gives every member a turn at the network, if there is one. Returns how many frames moved.
    #[inline(never)]
    pub fn relay(
        &mut self,
        mut network: Option<&mut (dyn EthernetPort + 'static)>,
        drops: &mut Drops,
    ) -> usize {
        let (count, mut frames) = (self.members.lanes.len(), 0);
        self.members.first = if self.members.first + 1 < count { self.members.first + 1 } else { 0 };
        self.send_leaving(network.as_deref_mut(), drops);
        for index in (self.members.first..count).chain(0..self.members.first) {
            let Some(mut member) = self.members.lanes[index].take() else { continue };
            frames += self.give_turn(&mut member, network.as_deref_mut(), drops);
            self.members.is_backed_up |= !member.batch.is_empty();
            self.members.lanes[index] = Some(member);
        }
        frames
    }

    /// Sends what was judged to be for the network, ahead of any member's turn.
    pub(super) fn send_leaving(
        &mut self,
        mut network: Option<&mut (dyn EthernetPort + 'static)>,
        drops: &mut Drops,
    ) {
        let members = &mut self.members;
        while let Some(deferred) = members.leaving.front() {
            match network.as_deref_mut().map(|network| network.send_frame(deferred.frame())) {
                Some(true) => members.relayed_packets += 1,
                Some(false) => break,
                None => drops.count(DropReason::LinkDown),
            }
            members.leaving.pop_front();
            if members.leaving.is_empty() {
                members.renew_quotas();
            }
        }
        members.is_backed_up = !members.leaving.is_empty();
    }

    #[inline]
    pub(super) fn give_turn(
        &mut self,
        member: &mut MemberLane,
        mut network: Option<&mut (dyn EthernetPort + 'static)>,
        drops: &mut Drops,
    ) -> usize {
        if member.batch.is_empty() {
            member.batch = 0..member.port.receive(TURN_FRAMES);
        }
        let batch = member.batch.clone();
        let frames =
            batch.take_while(|&index| self.pass_on(member, index, network.as_deref_mut(), drops)).count();
        member.batch.start += frames;
        if frames != 0 && member.batch.is_empty() {
            member.port.release();
        }
        frames
    }

    /// Returns false if the frame must wait for room.
    #[inline]
    fn pass_on(
        &mut self,
        member: &mut MemberLane,
        index: usize,
        network: Option<&mut (dyn EthernetPort + 'static)>,
        drops: &mut Drops,
    ) -> bool {
        let shared = member.port.frame(index).head;
        let (head, tail) =
            shared.split_at(if shared.len() <= SHORT_FRAME_BYTES { shared.len() } else { HEADER_BYTES });
        let private = &mut [0; SHORT_FRAME_BYTES][..head.len()];
        private.copy_from_slice(head);
        let (frame, members) = (Frame { head: private, tail }, &mut self.members);
        let admitted =
            members.policy.admit(frame, member.block, &members.blocks[usize::from(member.block)].targets);
        let is_management = admitted.is_some_and(|packet| packet.header.destination == Qpn::MANAGEMENT);
        let Some(packet) = admitted.filter(|_| !is_management || tail.is_empty()) else {
            drops.count(DropReason::Forbidden);
            return true;
        };
        if is_management {
            let Some(quota) = member.quota.checked_sub(1) else { return false };
            member.quota = quota;
            self.defer(Origin::Member { block: member.block, user: member.user }, frame);
            return true;
        }
        let multicast = packet.header.destination == Qpn::MULTICAST;
        let is_local = members.policy.is_local(packet.network.destination());
        if !is_local {
            match network.map(|network| network.send_frame(frame)) {
                Some(true) => members.relayed_packets += 1,
                Some(false) => return false,
                None => drops.count(DropReason::LinkDown),
            }
        }
        // Without a server, the sender has given this host's processes their copies of a multicast datagram.
        let is_for_members = if multicast { members.policy.isolated } else { is_local };
        if is_for_members {
            let mut recipients = self.recipients(&packet);
            recipients.remove(self.block);
            if multicast {
                recipients.remove(member.block);
            } else if recipients.is_empty() {
                drops.count(DropReason::UnknownQueuePair);
            }
            recipients.for_each(|block| self.members.deliver(block, frame, drops));
        }
        true
    }
}
