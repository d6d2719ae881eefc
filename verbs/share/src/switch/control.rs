//! Changing a running engine's ports and lanes.
//!
//! A link between two processes has a lane for each worker of the one that has more, and lane `n` is
//! worker `n`'s, counting round. Nothing is taken away before the frames in it have been dealt with, so a
//! process's last words are heard.

use std::sync::Arc;

use xroce_datapath::counters::DropReason;
use xroce_datapath::engine::Engine;
use xroce_datapath::link::{EthernetPort, Lane, Link, Sink};
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::ShmPort;

use super::deferral::{Deferred, FROM_MEMBER, FROM_NETWORK, Verdict, WHILE_DRAINING};
use super::forwarding::PeerLane;
use super::link::SharedLink;
use super::members::Groups;
use super::police::{Policy, Target};

/// The most batches that are taken from a lane that is being closed, whose other end may still be sending.
const DRAIN_BATCHES: usize = 256;

/// Reaches the switches of an engine whose links are [`SharedLink`]s.
#[derive(Clone)]
pub(crate) struct SwitchControl(pub Arc<Engine>);

impl SwitchControl {
    /// Says whether a server passes on what is for this host and has no lane.
    pub fn set_served(&self, is_served: bool) {
        self.each_link(move |link| link.switch.is_served = is_served);
    }

    /// Adds the port with this number: a queue of the interface, or a lane to its owner.
    pub fn add_port(&self, number: usize, port: Box<dyn EthernetPort>) {
        self.rewire(number, move |link, _| link.nic.ports.push(port));
    }

    /// Closes every port. Frames for the network are counted and dropped until there are new ones.
    pub fn remove_ports(&self) {
        (0..self.0.workers()).for_each(|worker| self.arrange_ports(worker, Vec::new()));
    }

    /// Leaves a worker the ports in these places, in this order, and closes its others. It sends on the first.
    pub fn arrange_ports(&self, worker: usize, order: Vec<usize>) {
        // A queue takes milliseconds to close, so the worker is not the one to do it.
        drop(self.rewire(worker, move |link, sink| {
            let mut ports: Vec<_> = link.nic.ports.drain(..).map(Some).collect();
            link.nic.ports.extend(order.iter().filter_map(|&place| ports.get_mut(place)?.take()));
            ports.iter_mut().flatten().for_each(|port| link.close(&mut **port, sink));
            ports
        }));
    }

    /// Adds a lane to the peer that has `block`. `holder` is its process, if payloads may be pulled from that.
    pub fn add_lane(&self, number: usize, block: u8, port: ShmPort, holder: Option<u32>) {
        let lane = Lane::new(port, block, self.0.workers() == 1, holder);
        self.rewire(number, move |link, _| link.switch.add_peer(block, lane));
    }

    /// Closes any lanes to the peer that has `block`.
    pub fn remove_peer(&self, block: u8) {
        for id in 0..self.0.workers() {
            drop(self.0.with_link(id, move |SharedLink { switch, drops, .. }, sink| {
                let mut closed = switch.remove_peer(block);
                for PeerLane { lane, .. } in &mut closed {
                    drain(|| lane.receive(usize::MAX, drops, sink, None));
                    drops.include(lane.drops());
                }
                closed
            }));
        }
    }

    /// Sets what members may send.
    pub fn set_policy(&self, policy: Policy) {
        self.each_link(move |link| link.switch.members.policy = policy.clone());
    }

    /// Says whether other processes depend on this one for the network, as members or soon to be.
    pub fn set_company(&self, has_company: bool) {
        self.each_link(move |link| {
            let members = &mut link.switch.members;
            if has_company && !members.has_company {
                members.network_quota = FROM_NETWORK;
                members.make_room();
            } else if !has_company {
                members.leaving.drain(..).for_each(|_| link.drops.count(DropReason::TransmitFailed));
                members.is_backed_up = false;
            }
            members.has_company = has_company;
        });
    }

    /// Adds a lane to the member that has `block` and runs as `user`.
    pub fn add_member(&self, number: usize, block: u8, user: u32, port: ShmPort) {
        self.rewire(number, move |link, _| link.switch.members.add(block, user, port));
    }

    /// Closes a member's lanes.
    pub fn remove_member(&self, block: u8) {
        self.drain_member(block);
        for id in 0..self.0.workers() {
            drop(self.rewire(id, move |link, _| {
                let closed = link.switch.members.remove(block);
                closed.iter().for_each(|member| link.drops.include(member.port.drops()));
                closed
            }));
        }
    }

    /// Makes room in a server's workers for what a block may send to, whether or not it has lanes.
    pub fn make_room_for_targets(&self) {
        self.each_link(|link| link.switch.members.make_entries());
    }

    /// Forgets what a block may send to, and that any may send to it.
    pub fn forget_block(&self, block: u8) {
        self.each_link(move |link| {
            for (sender, entry) in link.switch.members.blocks.iter_mut().enumerate() {
                entry.targets.retain(|target| sender != usize::from(block) && !target.is_local_in(block));
            }
        });
    }

    /// Says which blocks an owner gives each group's datagrams to.
    pub fn set_groups(&self, groups: Arc<Groups>) {
        self.each_link(move |link| std::mem::replace(&mut link.switch.members.groups, Arc::clone(&groups)));
    }

    /// Takes what the workers have set aside, and has them do with it as `judge` says.
    pub fn settle_deferred(&self, mut judge: impl FnMut(&Deferred) -> Verdict) {
        for id in 0..self.0.workers() {
            let deferred = self.rewire(id, |link, _| link.switch.members.take_deferred());
            let judged: Vec<_> = deferred.into_iter().map(|deferred| (judge(&deferred), deferred)).collect();
            if !judged.is_empty() {
                self.rewire(id, move |link, _| link.carry_out(judged));
            }
        }
    }

    /// Lets a member send to `target`, or stops that once what it has already sent has left.
    pub fn set_target(&self, block: u8, target: Target, allowed: bool) {
        if !allowed {
            self.drain_member(block);
        }
        self.each_link(move |link| {
            let targets = &mut link.switch.members.blocks.get_mut(usize::from(block))?.targets;
            Some(if allowed { targets.insert(target) } else { targets.remove(&target) })
        });
    }

    /// Whether a datagram that counts as sent still waits for room.
    pub fn is_holding_datagrams(&self) -> bool {
        self.each_link(|link| link.switch.is_holding()).contains(&true)
    }

    /// Passes on what a member has sent. It may go on sending, so everyone else has a turn after each of its own.
    fn drain_member(&self, block: u8) {
        for id in 0..self.0.workers() {
            for _ in 0..DRAIN_BATCHES {
                if !self.rewire(id, move |link, _| link.give_member_a_turn(block)) {
                    break;
                }
                self.0.poll();
            }
        }
    }

    /// Runs `change` on the link that has the lane or port with this number.
    fn rewire<R: Send + 'static>(
        &self,
        number: usize,
        change: impl FnOnce(&mut SharedLink, &mut dyn Sink) -> R + Send + 'static,
    ) -> R {
        self.0.with_link(number % self.0.workers(), change)
    }

    fn each_link<R: Send + 'static>(
        &self,
        change: impl Fn(&mut SharedLink) -> R + Clone + Send + 'static,
    ) -> Vec<R> {
        (0..self.0.workers())
            .map(|id| {
                let change = change.clone();
                self.0.with_link(id, move |link, _| change(link))
            })
            .collect()
    }
}

/// Receives until nothing comes.
fn drain(mut receive: impl FnMut() -> usize) {
    for _ in 0..DRAIN_BATCHES {
        if receive() == 0 {
            break;
        }
    }
}

impl SharedLink {
    fn close(&mut self, port: &mut dyn EthernetPort, sink: &mut dyn Sink) {
        drain(|| port.receive_runs(&mut self.nic.intake, sink, None));
        port.flush();
        self.drops.include(port.drops());
    }

    fn carry_out(&mut self, judged: Vec<(Verdict, Deferred)>) {
        let Self { nic, switch, drops, .. } = self;
        for (verdict, deferred) in judged {
            match verdict {
                Verdict::Forbidden => drops.count(DropReason::Forbidden),
                Verdict::Network => switch.members.leaving.push_back(deferred),
                Verdict::Member(block) => switch.members.deliver(block, deferred.frame(), drops),
                Verdict::Ours if nic.loop_back(deferred.frame()) => {}
                Verdict::Ours => drops.count(DropReason::ProcessBehind),
            }
        }
        if switch.members.leaving.is_empty() {
            switch.members.renew_quotas();
        }
        switch.send_leaving(nic.uplink(), drops);
        self.flush();
    }

    /// Returns whether it had any frames.
    fn give_member_a_turn(&mut self, block: u8) -> bool {
        let (Self { nic, switch, drops, .. }, mut had_frames) = (&mut *self, false);
        for index in 0..switch.members.lanes.len() {
            let Some(mut member) = switch.members.lanes[index].take_if(|it| it.block == block) else {
                continue;
            };
            if switch.members.deferred.len() + switch.members.leaving.len() < WHILE_DRAINING {
                member.quota = FROM_MEMBER;
            }
            let frames = switch.give_turn(&mut member, nic.uplink(), drops);
            had_frames |= frames != 0 || !member.batch.is_empty() && member.quota != 0;
            switch.members.lanes[index] = Some(member);
        }
        switch.members.make_room();
        self.flush();
        had_frames
    }
}
