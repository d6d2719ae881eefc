//! The process that has the interface's queues, and admits the others as its members.
//!
//! Only a server keeps anything that its members would not tell a successor. An owner makes every lane itself
//! and takes no descriptor from a member, so it relies on nothing that a member could have prepared.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use xroce_datapath::limits::MAX_QUEUE_PAIRS;
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::wire::Gid;
use xroce_netdev::NetdevError;

use crate::admission::{check_application, check_block, check_user};
use crate::blocks::Blocks;
use crate::credentials::Credentials;
use crate::diagnostics;
use crate::error::{Error, Result};
use crate::lobby::{Introduction, Lobby};
use crate::local::Local;
use crate::message::{Application, Claim, End, IpcMessage, Objection};
use crate::serving::{Denial, Event, Serving, Visitor};
use crate::socket::{self, Connection, Listener, Ready, Watched};
use crate::sorting;
use crate::switch::{Groups, Policy};
use crate::uplink::Uplink;
use crate::xdp::Steered;

/// The most messages that one user's members may leave unread.
const MAX_BACKLOG: usize = 2 * MAX_QUEUE_PAIRS as usize;

pub(crate) struct Owner {
    pub uplink: Uplink,
    /// Its name is our claim to the interface, and so goes after the program.
    listener: Listener,
    lobby: Lobby,
    members: HashMap<u8, Admitted>,
    serving: Option<Serving>,
    /// What the workers know of the groups.
    groups: Arc<Groups>,
}

/// A member, as its owner knows it.
struct Admitted {
    connection: Connection,
    visitor: Visitor,
    /// The memory of each of its lanes, which a server frees when it goes.
    lanes: Vec<OwnedFd>,
    /// A server has these in its ledger instead.
    groups: HashSet<Steered>,
}

impl Owner {
    pub fn new(local: &Local, listener: Listener, serving: Option<Serving>, uplink: Uplink) -> Result<Self> {
        let (lobby, members, groups) = Default::default();
        let mut owner = Self { uplink, listener, lobby, members, serving, groups };
        owner.follow_link(local)?;
        // Those who have yet to come back must not have their traffic refused in their name.
        local.switch.set_company(owner.serving.is_some() || !local.others().is_empty());
        owner.uplink.connect(local).inspect_err(|_| local.switch.set_company(false)).map(|()| owner)
    }

    pub fn follow_link(&mut self, local: &Local) -> Result<()> {
        local.switch.set_policy(Policy {
            addresses: local.link.addresses.clone(),
            udp_port: local.config.udp_port,
            max_frame_bytes: self.uplink.report().max_frame_bytes(),
            isolated: local.serving.is_some(),
        });
        let followed = self.uplink.follow_link(local);
        self.steer(local).and(followed)
    }

    /// Brings the XDP program's table and the workers' into line with our addresses and everyone's groups.
    pub fn steer(&mut self, local: &Local) -> Result<()> {
        let addresses = local.link.addresses.iter().map(|address| (address.ip, address.vlan));
        let members =
            self.members.iter().flat_map(|(&block, it)| it.groups.iter().map(move |&group| (block, group)));
        let served = self.serving.iter().flat_map(|serving| serving.ledger.groups());
        let own = local.claims.groups().map(|group| (local.engine.block(), group));
        let (mut wanted, mut groups) = (Vec::from_iter(addresses), Groups::new());
        for (block, steered @ (group, _)) in members.chain(served).chain(own) {
            groups.entry(Gid::from(group).octets()).or_default().insert(block);
            wanted.push(steered);
        }
        if groups != *self.groups {
            self.groups = Arc::new(groups);
            local.switch.set_groups(Arc::clone(&self.groups));
        }
        self.uplink.steer(&wanted)
    }

    pub fn watch(&self, watched: &mut Watched) {
        watched.listener(&self.listener);
        self.lobby.watch(watched);
        self.members.values().for_each(|member| watched.connection(&member.connection));
    }

    /// When it needs a turn even if nobody speaks.
    pub fn deadline(&self) -> Option<Instant> {
        self.serving.as_ref()?.deadline()
    }

    /// Returns the connection of a server that the interface should be [given](Self::give_way) to.
    pub fn serve(&mut self, local: &Local, ready: &Ready) -> Option<Connection> {
        let speaking = self.members.iter().filter(|(_, member)| ready.has(&member.connection));
        for block in speaking.map(|(&block, _)| block).collect::<Vec<_>>() {
            self.hear(local, block, Rivals::HearFirst);
        }
        self.sort_deferred(local);
        for connection in self.listener.accept(ready) {
            match check_user(local, &connection) {
                Ok(_) => self.lobby.enter(connection),
                Err(objection) => self.refuse(connection, objection),
            }
        }
        // Lanes take long to make, so a user gets one process admitted in a turn.
        let applicants =
            self.lobby.take_introduced(|ahead, next| ahead.iter().all(|it| it.0.peer.user != next.peer.user));
        if let Some(serving) = &mut self.serving
            && (serving.take_due_look() || !applicants.is_empty())
        {
            serving.absent().for_each(|block| self.release_if_ended(local, block));
        }
        self.dismiss_deaf(local);
        self.answer(local, applicants)
    }

    /// Admits or refuses each, unless it is a server to give way to, whose connection is returned.
    fn answer(&mut self, local: &Local, applicants: Vec<Introduction>) -> Option<Connection> {
        for (mut connection, message, _) in applicants {
            let (IpcMessage::Apply(application), Some(user)) = (message, connection.peer.user) else {
                continue;
            };
            match &self.serving {
                // Frames that are lent to the application keep the queues bound.
                None if application.serving && self.uplink.frame_pool().is_none() => {
                    return Some(connection);
                }
                Some(serving) if serving.defers(user) => continue,
                _ => {}
            }
            // Once it is admitted it may soon be gone, with its name.
            let visitor = Visitor::new(connection.peer);
            match self.admit(local, &mut connection, user, application) {
                Ok((block, lanes)) => {
                    self.log(&visitor, Event::Joined);
                    self.members
                        .insert(block, Admitted { connection, visitor, lanes, groups: HashSet::new() });
                }
                Err(objection) => self.refuse(connection, objection),
            }
        }
        None
    }

    /// Each member, with its block.
    pub fn members(&self) -> Vec<(u8, Credentials)> {
        self.members.iter().map(|(&block, member)| (block, member.connection.peer)).collect()
    }

    fn log(&self, visitor: &Visitor, event: Event) {
        if let Some(serving) = &self.serving {
            serving.log.note(visitor.clone(), event);
        }
    }

    fn refuse(&self, mut connection: Connection, objection: Objection) {
        self.log(&Visitor::new(connection.peer), Event::Refused(Error::from(objection.clone()).to_string()));
        connection.send(&IpcMessage::Refusal(objection));
    }

    fn sort_deferred(&mut self, local: &Local) {
        if local.inbox.take_deferred() {
            local.switch.settle_deferred(|deferred| sorting::judge(local, self.serving.as_mut(), deferred));
        }
    }

    /// Frees the queues, and lets go of every member.
    pub fn resign(&mut self, local: &Local) {
        self.members.keys().for_each(|&block| local.switch.remove_member(block));
        self.sort_deferred(local);
        local.switch.remove_ports();
        self.sort_deferred(local);
        local.switch.set_company(false);
    }

    /// The name itself changes hands, so that no member can take it in between.
    pub fn give_way(mut self, local: &Local, mut server: Connection) {
        self.resign(local);
        if let Ok(mut descriptors) = self.uplink.share(local) {
            descriptors.push(self.listener.0);
            let blocks = self.members.keys().copied().chain([local.engine.block()]).collect();
            server.send_with(&IpcMessage::Yield { sockets: self.uplink.report(), blocks }, descriptors);
        }
    }

    /// Returns the new member's block, and the memory of its lanes.
    fn admit(
        &mut self,
        local: &Local,
        connection: &mut Connection,
        user: u32,
        application: Application,
    ) -> Result<(u8, Vec<OwnedFd>), Objection> {
        check_application(local, application)?;
        let count = application.workers.max(local.engine.workers());
        let block = match &mut self.serving {
            Some(serving) => {
                let others = self.members.iter().filter(|&(&block, member)| {
                    member.connection.peer.user == Some(user) && Some(block) != application.block
                });
                serving.check_lanes(user, others.map(|(_, member)| member.lanes.len()).sum(), count)?;
                serving.assign_block(local, connection, user, application.block)?
            }
            None => check_block(local, connection, application.block)?,
        };
        if let Some(directory) = local.claims.directory() {
            connection.send_with(&IpcMessage::Directory, vec![directory.share()?]);
        }
        // Whoever has the program can redirect the interface's frames.
        let inherits = application.privileged && user == local.user;
        let program = if inherits { self.uplink.share(local)? } else { Vec::new() };
        let lanes: Vec<_> = (0..count).map(|_| ShmPort::create(Depth::Deep)).collect::<Result<_, _>>()?;
        let kept = lanes.iter().filter(|_| self.serving.is_some());
        let kept = kept.map(|(_, [memory, _])| memory.try_clone()).collect::<Result<_, _>>()?;
        if let Some(serving) = &mut self.serving {
            serving.ask_for_acks(block, connection)?;
        }

        self.dismiss(local, block);
        if let Some(serving) = &mut self.serving {
            serving.note_arrival(block);
        }
        local.switch.set_company(true);
        for (number, (lane, descriptors)) in lanes.into_iter().enumerate() {
            lane.descriptor().into_iter().for_each(socket::refuse_descriptors);
            local.switch.add_member(number, block, user, lane);
            connection.send_with(&IpcMessage::Lane { number }, descriptors);
        }
        let served = self.serving.as_ref().map(|serving| serving.ledger.blocks());
        connection.send_with(&IpcMessage::Welcome { sockets: self.uplink.report(), served }, program);
        Ok((block, kept))
    }

    fn dismiss(&mut self, local: &Local, block: u8) {
        let Some(Admitted { connection, visitor, lanes, .. }) = self.members.remove(&block) else { return };
        self.log(&visitor, Event::Left { said_goodbye: connection.leaving });
        local.switch.remove_member(block);
        self.sort_deferred(local);
        if let Some(serving) = &mut self.serving {
            return serving.note_dismissal(block, connection, lanes);
        }
        self.steer(local).unwrap_or_else(diagnostics::say);
        let mut others = local.others();
        others.remove(block);
        local.switch.set_company(!(self.members.is_empty() && others.is_empty()));
    }

    /// A server frees the claims of a process only once that has ended, and then tells the others.
    fn release_if_ended(&mut self, local: &Local, block: u8) {
        if !self.serving.as_ref().is_some_and(|serving| serving.ledger.has_ended(block)) {
            return;
        }
        self.dismiss(local, block);
        let Some(serving) = &mut self.serving else { return };
        for (recipient, ack) in serving.last_acks(block) {
            if let Some(member) = self.members.get_mut(&recipient) {
                member.connection.send(&ack);
            }
        }
        let news = serving.release(local, block);
        self.steer(local).unwrap_or_else(diagnostics::say);
        self.members.values_mut().for_each(|member| member.connection.send(&news));
    }

    /// Of a user's members that leave too much unread, drops those with the most.
    fn dismiss_deaf(&mut self, local: &Local) {
        let backlogs =
            self.members.iter().map(|(&block, it)| (it.connection.backlog(), block, it.connection.peer.user));
        let mut behind: Vec<_> = backlogs.filter(|&(backlog, ..)| backlog != 0).collect();
        behind.sort_unstable();
        let mut totals = HashMap::<_, usize>::new();
        for (backlog, block, user) in behind {
            let total = totals.entry(user).or_default();
            *total += backlog;
            if *total > MAX_BACKLOG {
                let reason = "it leaves the server's messages unread; if it is stopped, continue it";
                self.log(&self.members[&block].visitor, Event::Refused(reason.to_owned()));
                self.dismiss(local, block);
            }
        }
    }

    fn hear(&mut self, local: &Local, block: u8, rivals: Rivals) {
        let mut messages = Vec::new();
        let Some(member) = self.members.get_mut(&block) else { return };
        let outcome = member.connection.converse(|_, message, _| {
            messages.push(message);
            Ok(())
        });
        let obey = |message| {
            match message {
                IpcMessage::Want(claim) => {
                    let objection = self.grant(local, block, claim.canonical(), rivals).err();
                    let member = self.members.get_mut(&block).ok_or(End::Closed)?;
                    member.connection.send(&IpcMessage::Answer { objection });
                }
                IpcMessage::Unwant(claim) => self.withdraw(local, block, claim.canonical()),
                IpcMessage::Restated => {
                    if let Some(serving) = &mut self.serving {
                        serving.note_restated(local, block);
                    }
                    self.steer(local).unwrap_or_else(diagnostics::say);
                }
                _ => return Err(End::Closed),
            }
            Ok(())
        };
        if outcome.and_then(|()| messages.into_iter().try_for_each(obey)).is_err() {
            self.dismiss(local, block);
        }
    }

    fn grant(&mut self, local: &Local, block: u8, claim: Claim, rivals: Rivals) -> Result<(), Objection> {
        if let Claim::Group { group, .. } = claim
            && !group.is_multicast()
        {
            return Err(Objection::Forbidden(NetdevError::NotMulticast { group }.to_string()));
        }
        let mut heard = Blocks::default();
        while let Some(serving) = &mut self.serving {
            match serving.ledger.grant(local, block, claim) {
                Ok(()) => break,
                Err(Denial { rival: Some(rival), .. })
                    if rivals == Rivals::HearFirst && !heard.has(rival) =>
                {
                    heard.insert(rival);
                    self.hear(local, rival, Rivals::Stand);
                    self.release_if_ended(local, rival);
                }
                Err(denial) => return Err(denial.objection),
            }
        }
        let Claim::Group { group, vlan } = claim else { return Ok(()) };
        if let Some(member) = self.members.get_mut(&block).filter(|_| self.serving.is_none()) {
            member.groups.insert((group, vlan));
        }
        let steered = self.steer(local).inspect_err(|_| self.withdraw(local, block, claim));
        steered.map_err(|error| Objection::Exhausted(error.to_string()))
    }

    fn withdraw(&mut self, local: &Local, block: u8, claim: Claim) {
        if let Some(serving) = &mut self.serving {
            serving.ledger.withdraw(local, block, claim);
        }
        // That may have emptied the member's lanes.
        self.sort_deferred(local);
        if let Claim::Group { group, vlan } = claim {
            if let Some(member) = self.members.get_mut(&block) {
                member.groups.remove(&(group, vlan));
            }
            self.steer(local).unwrap_or_else(diagnostics::say);
        }
    }
}

/// What to do about a claim that is in the way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rivals {
    /// Its process may have given it up or ended, with the news still in its socket.
    HearFirst,
    /// It stands, since the asker is itself being heard out of turn.
    Stand,
}
