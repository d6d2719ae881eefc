//! The process that has the interface's queues, and admits the others as its members.
//!
//! It keeps nothing that its members would not tell a successor. It makes every lane itself and takes no
//! descriptor from a member, so it relies on nothing that a member could have prepared.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::AsFd;

use xroce_datapath::directory::BLOCKS;
use xroce_datapath::engine::Policy;
use xroce_datapath::limits::{MAX_QUEUE_PAIRS, MAX_WORKERS};
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::port::xsk::{Attachment, XskPort};
use xroce_datapath::wire::Qpn;

use super::credentials::ROOT;
use super::denied;
use super::message::{Application, End, Interest, Message};
use super::service::Local;
use super::socket::{Connection, Listener, Lobby, Name, Ready, Watched};
use crate::error::Explain;
use crate::{Error, ErrorKind, Result, diagnostics};

/// A server's limit for one user, so that none can fill the XDP program's table.
const MAX_SERVED_GROUPS: usize = 128;
/// A server's limit for one user, since each lane is 4 MiB of the server's memory.
const MAX_SERVED_LANES: usize = 256;
/// A member that leaves this many messages unread is dropped.
const MAX_BACKLOG: usize = 2 * MAX_QUEUE_PAIRS as usize;

type Steered = (IpAddr, Option<u16>);

pub(super) struct Owner {
    pub attachment: Attachment,
    /// Its name is our claim to the interface, and so goes after the program.
    listener: Listener,
    lobby: Lobby,
    members: HashMap<u8, Member>,
    /// What the XDP program redirects.
    steered: HashSet<Steered>,
}

struct Member {
    connection: Connection,
    lanes: usize,
    groups: HashSet<Steered>,
    /// How many of its queue pairs are connected to each.
    targets: HashMap<(IpAddr, u32), usize>,
}

impl Owner {
    pub fn new(
        local: &Local,
        listener: Listener,
        attachment: Attachment,
        ports: Vec<XskPort>,
    ) -> Result<Self> {
        let (workers, queues) = (local.engine.workers(), ports.len());
        if queues < workers {
            return Err(Error::invalid(format!(
                "{workers} workers need a queue each, and {} has {queues} in use; use fewer workers or add queues with `ethtool -L`",
                local.name()
            )));
        }
        let (lobby, members, steered) = Default::default();
        let mut owner = Self { attachment, listener, lobby, members, steered };
        owner.follow_link(local)?;
        // Those who have yet to come back must not have their traffic refused in their name.
        local.engine.set_company(!local.exchange.directory.others().is_empty());
        ports
            .into_iter()
            .enumerate()
            .for_each(|(number, port)| local.engine.add_port(number, Box::new(port)));
        Ok(owner)
    }

    pub fn follow_link(&mut self, local: &Local) -> Result<()> {
        local.engine.set_policy(Policy {
            addresses: local.link.addresses.clone(),
            udp_port: local.config.udp_port,
            max_frame_bytes: self.attachment.report().max_frame_bytes,
            isolated: local.serving.is_some(),
        });
        let guarded = self.attachment.set_host_addresses(&local.link.host_addresses);
        self.steer(local).and(guarded.map_err(Explain::explain))
    }

    /// Brings the XDP program's table into line with our addresses and everyone's groups.
    pub fn steer(&mut self, local: &Local) -> Result<()> {
        let addresses = local.link.addresses.iter().map(|address| (address.ip, address.vlan));
        let groups = self.members.values().flat_map(|member| &member.groups).chain(&local.groups);
        let wanted: Vec<_> = addresses.chain(groups.copied()).collect();
        let kept: HashSet<_> = wanted.iter().collect();
        for (ip, vlan) in self.steered.extract_if(|steered| !kept.contains(steered)) {
            self.attachment.remove_address(ip, vlan).map_err(Explain::explain)?;
        }
        for &(ip, vlan) in &wanted {
            if !self.steered.contains(&(ip, vlan)) {
                self.attachment.add_address(ip, vlan).map_err(Explain::explain)?;
                self.steered.insert((ip, vlan));
            }
        }
        Ok(())
    }

    pub fn watch(&self, watched: &mut Watched) {
        watched.listener(&self.listener);
        self.lobby.watch(watched);
        self.members.values().for_each(|member| watched.connection(&member.connection));
    }

    /// Returns the connection of a server that the interface should be [given](Self::give_way) to.
    pub fn serve(&mut self, local: &Local, ready: &Ready) -> Option<Connection> {
        let speaking = self.members.iter().filter(|(_, member)| ready.has(&member.connection));
        for block in speaking.map(|(&block, _)| block).collect::<Vec<_>>() {
            if self.hear(local, block).is_err() {
                self.dismiss(local, block);
            }
        }
        for mut connection in self.listener.accept(ready) {
            match check_credentials(local, &connection) {
                Ok(()) => self.lobby.enter(connection),
                Err(error) => connection.send(&Message::refusal(&error)),
            }
        }
        for (mut connection, message) in self.lobby.take_introduced() {
            let Message::Apply(application) = message else { continue };
            // Frames that are lent to the application keep the queues bound.
            if application.serving && local.serving.is_none() && self.attachment.frame_pool().capacity() == 0
            {
                return Some(connection);
            }
            match self.admit(local, &mut connection, application) {
                Ok(lanes) => {
                    let (groups, targets) = Default::default();
                    self.members.insert(application.block, Member { connection, lanes, groups, targets });
                }
                Err(error) => connection.send(&Message::refusal(&error)),
            }
        }
        None
    }

    /// Frees the queues, and lets go of every member.
    pub fn resign(&mut self, local: &Local) {
        self.members.keys().for_each(|&block| local.engine.remove_member(block));
        local.engine.remove_ports();
        local.engine.set_company(false);
    }

    /// The name itself changes hands, so that no member can take it in between.
    pub fn give_way(mut self, local: &Local, mut server: Connection) {
        self.resign(local);
        if let Ok(mut descriptors) = self.attachment.share() {
            descriptors.push(self.listener.0);
            server.send_with(&Message::Yield { sockets: self.attachment.report() }, descriptors);
        }
    }

    /// Returns how many lanes the new member has.
    fn admit(
        &mut self,
        local: &Local,
        connection: &mut Connection,
        application: Application,
    ) -> Result<usize> {
        check_application(local, connection, application)?;
        let (block, user) = (application.block, connection.peer.user);
        let count = application.workers.max(local.engine.workers());
        if local.serving.is_some() {
            let others = self.members_of(user).filter(|&(other, _)| other != block);
            check_lanes(user, others.map(|(_, member)| member.lanes).sum(), count)?;
        }
        // Whoever has the program can redirect the interface's frames.
        let inherits = application.privileged && user == local.user;
        let program = if inherits { self.attachment.share().map_err(Explain::explain)? } else { Vec::new() };
        let lanes = (0..count).map(|_| ShmPort::create(Depth::Deep));
        let lanes: Vec<_> = lanes.collect::<Result<_, _>>().map_err(Explain::explain)?;

        self.dismiss(local, block);
        local.engine.set_company(true);
        for (number, (lane, descriptors)) in lanes.into_iter().enumerate() {
            local.engine.add_member(number, block, user, lane);
            connection.send_with(&Message::Lane { number }, descriptors.into());
        }
        let welcome =
            Message::Welcome { sockets: self.attachment.report(), serving: local.serving.is_some() };
        connection.send_with(&welcome, program);
        Ok(count)
    }

    fn dismiss(&mut self, local: &Local, block: u8) {
        let Some(Member { connection, .. }) = self.members.remove(&block) else { return };
        local.engine.remove_member(block);
        self.steer(local).unwrap_or_else(diagnostics::say);
        let mut others = local.exchange.directory.others();
        others.remove(block);
        local.engine.set_company(!(self.members.is_empty() && others.is_empty()));
        // Its own user's processes see that for themselves.
        let mut deaf = Vec::new();
        for (&other, member) in
            self.members.iter_mut().filter(|(_, it)| it.connection.peer.user != connection.peer.user)
        {
            member.connection.send(&Message::Gone { block, died: !connection.leaving });
            deaf.extend((member.connection.backlog() > MAX_BACKLOG).then_some(other));
        }
        deaf.into_iter().for_each(|other| self.dismiss(local, other));
    }

    fn hear(&mut self, local: &Local, block: u8) -> Result<(), End> {
        let mut messages = Vec::new();
        let Some(member) = self.members.get_mut(&block) else { return Ok(()) };
        member.connection.converse(|connection, message, _| {
            messages.push(message);
            if connection.backlog() > MAX_BACKLOG { Err(End::Closed) } else { Ok(()) }
        })?;
        for message in messages {
            match message {
                Message::Want(interest) => {
                    let objection = self.grant(local, block, interest).err().map(|error| error.to_string());
                    self.member(block).connection.send(&Message::Answer { objection });
                }
                Message::Unwant(interest) => self.withdraw(local, block, interest),
                _ => return Err(End::Closed),
            }
        }
        Ok(())
    }

    fn grant(&mut self, local: &Local, block: u8, interest: Interest) -> Result<()> {
        match interest {
            Interest::Group { group, .. } if !group.is_multicast() => {
                Err(Error::invalid(format!("{group} is no group")))
            }
            Interest::Group { group, vlan } => {
                if local.serving.is_some() {
                    let user = self.member(block).connection.peer.user;
                    check_groups(self.members_of(user).flat_map(|(_, it)| &it.groups), (group, vlan))?;
                }
                self.member(block).groups.insert((group, vlan));
                self.steer(local).inspect_err(|_| self.withdraw(local, block, interest))
            }
            Interest::Target { host, number } => {
                let (user, target) =
                    (self.member(block).connection.peer.user, (host.to_canonical(), Qpn::new(number).get()));
                if self
                    .members
                    .values()
                    .any(|it| it.connection.peer.user != user && it.targets.contains_key(&target))
                {
                    return Err(denied(format!(
                        "another user's queue pair is connected to QP {} at {host}; check the peer's GID and QP number",
                        Qpn::new(number)
                    )));
                }
                let targets = &mut self.member(block).targets;
                Error::check_limit("connected queue pairs", targets.len() as u32, MAX_QUEUE_PAIRS)?;
                *targets.entry(target).or_default() += 1;
                local.engine.set_target(block, (host.into(), Qpn::new(number)), true);
                Ok(())
            }
        }
    }

    fn withdraw(&mut self, local: &Local, block: u8, interest: Interest) {
        match interest {
            Interest::Group { group, vlan } => {
                self.member(block).groups.remove(&(group, vlan));
                self.steer(local).unwrap_or_else(diagnostics::say);
            }
            Interest::Target { host, number } => {
                let (targets, target) =
                    (&mut self.member(block).targets, (host.to_canonical(), Qpn::new(number).get()));
                match targets.remove(&target) {
                    Some(1) => local.engine.set_target(block, (host.into(), Qpn::new(number)), false),
                    Some(count) => _ = targets.insert(target, count - 1),
                    None => {}
                }
            }
        }
    }

    fn member(&mut self, block: u8) -> &mut Member {
        self.members.get_mut(&block).expect("it is the member that is speaking")
    }

    fn members_of(&self, user: u32) -> impl Iterator<Item = (u8, &Member)> {
        let members = self.members.iter().map(|(&block, member)| (block, member));
        members.filter(move |(_, member)| member.connection.peer.user == user)
    }
}

fn check_lanes(user: u32, held: usize, wanted: usize) -> Result<()> {
    if held + wanted <= MAX_SERVED_LANES {
        return Ok(());
    }
    let message = format!(
        "user {user} has {held} of the {MAX_SERVED_LANES} lanes that `xroce serve` allows each user, and this \
         process needs {wanted}; end one of the user's processes, or use fewer workers"
    );
    Err(Error::new(ErrorKind::Exhausted, message))
}

/// A group counts once, however many of the user's processes are in it.
fn check_groups<'a>(held: impl Iterator<Item = &'a Steered>, wanted: Steered) -> Result<()> {
    let groups: HashSet<_> = held.copied().chain([wanted]).collect();
    let what = "multicast groups for one user under `xroce serve`";
    Error::check_limit(what, groups.len() as u32, MAX_SERVED_GROUPS as u32)
}

/// An application sees all of its members' frames, so it admits no user but its own.
fn check_credentials(local: &Local, connection: &Connection) -> Result<()> {
    let (name, user) = (local.name(), connection.peer.user);
    match &local.serving {
        _ if user == local.user => Ok(()),
        Some(group) if user == ROOT || group.includes(connection.as_fd()) => Ok(()),
        Some(group) => Err(denied(format!(
            "`xroce serve` admits only group {group} to {name}, and user {user} is not in it; \
             add the user with `sudo usermod -aG {group} USER`, and log in again"
        ))),
        None => Err(denied(format!(
            "{name} belongs to process {} of user {}, which admits no other user; share it with `sudo xroce serve {name}`",
            std::process::id(),
            local.user
        ))),
    }
}

fn check_application(local: &Local, connection: &Connection, application: Application) -> Result<()> {
    let (name, udp_port) = (local.name(), local.config.udp_port);
    if application.serving {
        let holds = if local.serving.is_some() { "serves" } else { "lends frames of" };
        return Err(Error::new(
            ErrorKind::Busy,
            format!("process {} {holds} {name} already; stop it first", std::process::id()),
        ));
    }
    if application.udp_port != udp_port {
        return Err(Error::invalid(format!(
            "{name} is open for RoCE on UDP port {udp_port}, not {}; give all its processes the same XROCE_UDP_PORT",
            application.udp_port
        )));
    }
    // Whoever listens on a block's name has the block.
    let holder =
        Connection::dial(local.link.ifindex, Name::Block(application.block)).map_err(Explain::explain)?;
    let identity = |connection: &Connection| (connection.peer.process, connection.peer.user);
    if !BLOCKS.contains(&application.block) || holder.as_ref().map(identity) != Some(identity(connection)) {
        return Err(denied(format!(
            "block {} of {name} is not this process's; open the device again",
            application.block
        )));
    }
    Error::check_limit("workers", application.workers.try_into().unwrap_or(u32::MAX), MAX_WORKERS as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_lanes_up_to_the_limit() {
        assert!(check_lanes(1000, 192, 64).is_ok());
        let refusal = check_lanes(1000, 193, 64).unwrap_err().to_string();
        assert!(refusal.contains("user 1000 has 193 of the 256 lanes"), "{refusal}");
    }

    #[test]
    fn a_group_that_a_user_is_in_already_costs_nothing() {
        let group = |last| (IpAddr::from([239, 0, 0, last]), None);
        let held: Vec<_> = (0..128).chain(0..128).map(group).collect();
        assert_eq!([127, 128].map(|last| check_groups(held.iter(), group(last)).is_ok()), [true, false]);
    }
}
