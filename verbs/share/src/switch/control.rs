//! Changing a running engine's ports and lanes.
//!
//! A link between two processes has a lane for each worker of the one that has more, and lane `n` is
//! worker `n`'s, counting round. Nothing is taken away before the frames in it have been dealt with, so a
//! process's last words are heard.

use std::sync::Arc;

use xroce_datapath::engine::Engine;
use xroce_datapath::link::{EthernetPort, Link, Sink};
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::ShmPort;
use xroce_datapath::wire::Gid;

use super::exchange::Exchange;
use super::forwarding::{Lane, Route};
use super::link::SharedLink;
use super::members::Member;
use super::police::{Policy, Target};
use super::served::{Table, key};
use super::sorting::Lookup;
use crate::directory::ServicePort;

/// The most batches that are taken from a lane that is being closed, whose other end may still be sending.
const DRAIN_BATCHES: usize = 256;

/// Reaches the switches of an engine whose links are [`SharedLink`]s.
#[derive(Clone)]
pub struct SwitchControl(pub Arc<Engine>);

impl SwitchControl {
    /// From now on, frames for other blocks on this host go to other processes.
    pub fn share(&self, exchange: &Arc<Exchange>) {
        let exchange = Arc::clone(exchange);
        self.each_link(move |link| link.switch.exchange = Some(Arc::clone(&exchange)));
    }

    /// Says how to find the processes that connection requests and multicast datagrams are for.
    pub fn set_lookup(&self, lookup: Lookup) {
        self.each_link(move |link| link.switch.sorter.lookup = lookup.clone());
    }

    /// Adds the port with this number: a queue of the interface, or a lane to its owner.
    pub fn add_port(&self, number: usize, port: Box<dyn EthernetPort>) {
        self.rewire(number, move |link, _| link.nic.ports.push(port));
    }

    /// Closes every port. Frames for the network are counted and dropped until there are new ones.
    pub fn remove_ports(&self) {
        for id in 0..self.0.workers() {
            // A queue takes milliseconds to close, so the worker is not the one to do it.
            drop(self.rewire(id, |link, sink| {
                let mut ports = std::mem::take(&mut link.nic.ports);
                ports.iter_mut().for_each(|port| link.close(&mut **port, sink));
                ports
            }));
        }
    }

    /// Adds a lane to the peer that has `block`.
    pub fn add_lane(&self, number: usize, block: u8, port: ShmPort) {
        self.rewire(number, move |link, _| {
            let switch = &mut link.switch;
            let way = &mut switch.ways[usize::from(block)];
            *way = way.or(Ok(switch.lanes.len() as u16));
            switch.lanes.push(Lane { port, block, full_since: None });
        });
    }

    /// Closes any lanes to the peer that has `block`, and says what is known of it instead.
    pub fn set_route(&self, block: u8, route: Route) {
        for id in 0..self.0.workers() {
            drop(self.rewire(id, move |link, sink| {
                let switch = &mut link.switch;
                let mut closed: Vec<_> = switch.lanes.extract_if(.., |lane| lane.block == block).collect();
                switch.ways[usize::from(block)] = Err(route);
                for (index, lane) in switch.lanes.iter().enumerate().rev() {
                    switch.ways[usize::from(lane.block)] = Ok(index as u16);
                }
                closed.iter_mut().for_each(|lane| link.close(&mut lane.port, sink));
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
        self.each_link(move |link| link.switch.members.has_company = has_company);
    }

    /// Adds a lane to the member that has `block` and runs as `user`.
    pub fn add_member(&self, number: usize, block: u8, user: u32, port: ShmPort) {
        self.rewire(number, move |link, _| {
            let members = &mut link.switch.members;
            members.blocks.resize_with(256, Default::default);
            members.blocks[usize::from(block)].0.get_or_insert(members.lanes.len() as u16);
            members.lanes.push(Some(Box::new(Member { port, block, user, batch: 0..0 })));
        });
    }

    /// Closes a member's lanes.
    pub fn remove_member(&self, block: u8) {
        self.drain_member(block);
        for id in 0..self.0.workers() {
            drop(self.rewire(id, move |link, _| {
                let (members, drops) = (&mut link.switch.members, &mut link.drops);
                let is_its =
                    |lane: &mut Option<Box<Member>>| lane.as_ref().is_some_and(|it| it.block == block);
                let closed: Vec<_> = members.lanes.extract_if(.., is_its).flatten().collect();
                closed.iter().for_each(|member| drops.include(member.port.drops()));
                if let Some((lane, _)) = members.blocks.get_mut(usize::from(block)) {
                    *lane = None;
                }
                for (index, member) in members.lanes.iter().enumerate().rev() {
                    member.iter().for_each(|it| members.blocks[usize::from(it.block)].0 = Some(index as u16));
                }
                members.is_backed_up = false;
                closed
            }));
        }
    }

    /// Tells a server's workers that a process has `block`, whether or not it has lanes.
    pub fn add_block(&self, block: u8) {
        self.each_link(|link| link.switch.members.blocks.resize_with(256, Default::default));
        self.change_table(move |table| table.alive.insert(block));
    }

    /// Undoes that, and all that was set for the block.
    pub fn forget_block(&self, block: u8) {
        self.change_table(move |table| table.forget(block));
        self.each_link(move |link| {
            for (sender, (_, targets)) in link.switch.members.blocks.iter_mut().enumerate() {
                targets.retain(|target| sender != usize::from(block) && !target.is_local_in(block));
            }
        });
    }

    /// Says which block a server's workers give the requests for a port to.
    pub fn set_listener(&self, port: ServicePort, block: Option<u8>) {
        self.change_table(move |table| match block {
            Some(block) => _ = table.listeners.insert(port, block),
            None => _ = table.listeners.remove(&port),
        });
    }

    /// Says whether they give a block a group's datagrams.
    pub fn set_group_member(&self, group: Gid, block: u8, is_member: bool) {
        self.change_table(move |table| {
            let blocks = table.groups.entry(key(group)).or_default();
            if is_member {
                blocks.insert(block);
            } else {
                blocks.remove(block);
            }
            if blocks.is_empty() {
                table.groups.remove(&key(group));
            }
        });
    }

    fn change_table(&self, change: impl Fn(&mut Table) + Clone + Send + Sync + 'static) {
        self.each_link(move |link| {
            if let Lookup::Serving(table) = &mut link.switch.sorter.lookup {
                change(table);
            }
        });
    }

    /// Lets a member send to `target`, or stops that once what it has already sent has left.
    pub fn set_target(&self, block: u8, target: Target, allowed: bool) {
        if !allowed {
            self.drain_member(block);
        }
        self.each_link(move |link| {
            let (_, targets) = link.switch.members.blocks.get_mut(usize::from(block))?;
            Some(if allowed { targets.insert(target) } else { targets.remove(&target) })
        });
    }

    /// Whether a datagram that counts as sent still waits for a lane.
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

impl SharedLink {
    fn close(&mut self, port: &mut dyn EthernetPort, sink: &mut dyn Sink) {
        let _ = (0..DRAIN_BATCHES).all(|_| port.receive_runs(&mut self.nic.intake, sink, None) != 0);
        port.flush();
        self.drops.include(port.drops());
    }

    /// Returns whether it had any frames.
    fn give_member_a_turn(&mut self, block: u8) -> bool {
        let (Self { nic, switch, drops }, mut had_frames) = (&mut *self, false);
        for index in 0..switch.members.lanes.len() {
            let Some(mut member) = switch.members.lanes[index].take_if(|it| it.block == block) else {
                continue;
            };
            had_frames |= switch.give_turn(&mut member, nic.uplink(), drops) != 0 || !member.batch.is_empty();
            switch.members.lanes[index] = Some(member);
        }
        self.flush();
        had_frames
    }
}
