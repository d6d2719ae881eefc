//! The owner's part: frames from the network to members, and from members to the network.
//!
//! A member can rewrite a frame at any time. So its headers are copied out once, and that copy is both
//! what is checked and what is sent. A member that is behind loses its own frames, and delays nobody.

use xroce_datapath::counters::{DropReason, Drops};
use xroce_datapath::link::EthernetPort;
use xroce_datapath::port::{Frame, Port};
use xroce_datapath::wire::{Packet, Qpn};

use super::forwarding::Switch;
use super::members::Member;
use super::sorting::Lookup;
use crate::credentials::ROOT;

/// The most frames that one step takes from a member.
const TURN_FRAMES: usize = 32;
/// Holds all headers.
const HEADER_BYTES: usize = 192;
/// A frame of up to this is copied whole, as a connection manager's message must be.
const SHORT_FRAME_BYTES: usize = 384;

impl Switch {
    /// Gives a frame from the network to the members that it is for. Returns whether it is ours too.
    pub(super) fn divert(&mut self, frame: Frame<'_>, drops: &mut Drops) -> bool {
        let Ok(packet) = Packet::parse(frame) else { return true };
        let mut recipients = self.sorter.recipients(&packet);
        let is_ours = recipients.remove(self.sorter.block);
        recipients.for_each(|block| self.members.deliver(block, frame, drops));
        is_ours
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
        self.members.is_backed_up = false;
        for index in (self.members.first..count).chain(0..self.members.first) {
            let Some(mut member) = self.members.lanes[index].take() else { continue };
            frames += self.give_turn(&mut member, network.as_deref_mut(), drops);
            self.members.is_backed_up |= !member.batch.is_empty();
            self.members.lanes[index] = Some(member);
        }
        frames
    }

    #[inline]
    pub(super) fn give_turn(
        &mut self,
        member: &mut Member,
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
        member: &mut Member,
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
            members.policy.admit(frame, member.block, &members.blocks[usize::from(member.block)].1);
        let Some(packet) = admitted.filter(|packet| match (&self.sorter.lookup, packet.header.destination) {
            (Lookup::Serving(table), Qpn::MANAGEMENT) => {
                tail.is_empty() && table.allows(packet, member.block, member.user == ROOT)
            }
            _ => true,
        }) else {
            drops.count(DropReason::Forbidden);
            return true;
        };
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
        if if multicast { members.policy.isolated } else { is_local } {
            let mut recipients = self.sorter.recipients(&packet);
            let is_for_nobody = recipients.remove(self.sorter.block);
            if multicast {
                recipients.remove(member.block);
            } else if packet.header.destination == Qpn::MANAGEMENT
                && (is_for_nobody || recipients.remove(member.block))
            {
                // The sender's own connection manager answers it.
                members.relayed_packets += u64::from(member.port.send_frame(Frame::from(&*private)));
                return true;
            } else if recipients.is_empty() {
                drops.count(DropReason::UnknownQueuePair);
            }
            recipients.for_each(|block| members.deliver(block, frame, drops));
        }
        true
    }
}
