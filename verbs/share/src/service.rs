//! A device's place among the others on its interface: its role, its peers and its claims, and one turn of the thread
//! that serves them.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use xroce_datapath::engine::Mode;
use xroce_datapath::port::FramePool;
use xroce_netdev::LinkState;

use crate::backend::Reach;
use crate::blocks::{BLOCKS, SERVER_BLOCK};
use crate::credentials::Credentials;
use crate::enrolment::enrol;
use crate::error::{Error, Result};
use crate::inbox::Inbox;
use crate::local::{Local, Settings, crowding};
use crate::member::Standing;
use crate::message::{Claim, IpcMessage};
use crate::peers::Peers;
use crate::run_directory::RunDirectory;
use crate::socket::{Descriptor, Ready, Watched};
use crate::succession::{PATIENT_INTERVAL, Role, Setback, Succession};
use crate::{cores, diagnostics};

/// What has become of a claim that was just made.
pub(crate) enum Answer {
    /// No other process had to be asked.
    Granted,
    /// The owner has been asked. The channel closes if it ends first.
    Awaited(Receiver<Result<()>>),
    /// Only a server can say, and there is none just now. The next is told of the claim.
    NoServer,
}

pub(crate) struct Service {
    role: Role,
    succession: Succession,
    /// `None` once it is closed.
    peers: Option<Peers>,
    pub local: Local,
    /// Why the last try for a role failed.
    pub setback: Option<Setback>,
    /// What [marks](cores::claim) its workers' cores as taken.
    cores: Vec<Descriptor>,
}

impl Service {
    pub fn new(link: LinkState, settings: &Settings) -> Result<Self> {
        let (inbox, mut peers) = (Inbox::new()?, Peers::default());
        let run_directory = (!link.loopback).then(|| RunDirectory::of(link.ifindex)).transpose()?;
        let (role, block) = first_role(&link, settings, run_directory.as_ref(), &mut peers, &inbox)?;
        let cores = if let Mode::Pinned(pinned) = &settings.mode { cores::claim(pinned) } else { Vec::new() };
        let mut local = Local::start(link, settings, block, inbox, run_directory)?;
        match role {
            _ if local.serving.is_some() => {}
            Role::Member(_) => local.use_server(),
            _ => local.open_directories()?,
        }
        peers.spares.refill(&local.inbox.waker);
        Ok(Self { role, succession: Succession::new(), peers: Some(peers), local, setback: None, cores })
    }

    /// Whether it has the role that it will keep until something changes.
    pub fn is_settled(&self) -> bool {
        match &self.role {
            Role::Seeking(_) => false,
            Role::Member(member) => member.standing != Standing::Applicant,
            Role::None | Role::Owner(_) => true,
        }
    }

    /// Whether a server has come since it chose a block for itself, which the server may have given away.
    pub fn has_missed_server(&self) -> bool {
        !self.local.is_served() && self.local.run_directory.as_ref().is_some_and(RunDirectory::is_served)
    }

    /// Whether others that the server has left may still be bringing their ports to the new directory.
    pub fn is_regrouping(&self) -> bool {
        !self.local.is_served() && self.succession.has_just_left_server()
    }

    pub fn is_in_reach(&self) -> bool {
        self.is_settled() || self.succession.is_takeover_due()
    }

    /// Why nobody carries its frames, if nobody does.
    pub fn outage(&self) -> Option<String> {
        (!self.is_settled()).then(|| self.local.owner_has_ended())
    }

    /// `None` unless it is the owner.
    pub fn members(&self) -> Option<Vec<(u8, Credentials)>> {
        if let Role::Owner(owner) = &self.role { Some(owner.members()) } else { None }
    }

    pub fn reach(&self) -> Option<Reach> {
        let owner = match &self.role {
            Role::Owner(owner) => return Some(Reach { sockets: owner.uplink.report(), owner: None }),
            Role::Member(member) => member.connection.peer.process,
            Role::None | Role::Seeking(_) => 0,
        };
        Some(Reach { sockets: self.succession.inheritance.as_ref()?.sockets.clone(), owner: Some(owner) })
    }

    /// The frames that the queues can send in place, if there are any and they are ours.
    pub fn frame_pool(&self) -> Option<Arc<FramePool>> {
        let Role::Owner(owner) = &self.role else { return None };
        owner.uplink.frame_pool().cloned()
    }

    /// The error for an owner that does not answer.
    pub fn silence(&self) -> Error {
        let owner = match &self.role {
            Role::Member(member) => member.connection.peer.to_string(),
            _ => "the process that `ss -xlp | grep xroce` shows".to_owned(),
        };
        let name = self.local.name();
        Error::TimedOut(format!(
            "{name} belongs to {owner}, which does not answer; if it is stopped, continue or end it"
        ))
    }

    pub fn set_link(&mut self, link: LinkState) -> Result<()> {
        self.local.link = link;
        match &mut self.role {
            _ if !self.local.link.exists => self.local.inbox.waker.wake(),
            Role::Owner(owner) => owner.follow_link(&self.local)?,
            _ => {}
        }
        Ok(())
    }

    /// Unless this fails, the caller must [`unwant`](Self::unwant) it, whatever the answer.
    pub fn want(&mut self, claim: Claim) -> Result<Answer> {
        self.local.claims.add(claim)?;
        let asked = if let Role::Member(member) = &mut self.role { member.want(claim) } else { None };
        self.follow(claim).inspect_err(|_| self.unwant(claim))?;
        Ok(match asked {
            Some(channel) => Answer::Awaited(channel),
            None if self.local.is_served() => Answer::NoServer,
            None => Answer::Granted,
        })
    }

    pub fn unwant(&mut self, claim: Claim) {
        if self.local.claims.remove(claim) {
            if let Role::Member(member) = &mut self.role {
                member.unwant(claim);
            }
            self.follow(claim).unwrap_or_else(diagnostics::say);
        }
    }

    /// Acts on a claim that has come or gone: an owner steers, and a member has its thread send what found no room.
    fn follow(&mut self, claim: Claim) -> Result<()> {
        match (&mut self.role, claim) {
            (Role::Owner(owner), Claim::Group { .. }) => return owner.steer(&self.local),
            (Role::Member(member), _) if member.connection.backlog() != 0 => self.local.inbox.waker.wake(),
            _ => {}
        }
        Ok(())
    }

    pub fn say_goodbye(&mut self) {
        self.peers.iter_mut().for_each(Peers::say_goodbye);
        if let Role::Member(member) = &mut self.role {
            member.connection.send(&IpcMessage::Goodbye);
        }
    }

    /// Whether a peer has yet to be given a lane, which may have datagrams in it.
    pub fn has_backlog(&self) -> bool {
        self.peers.as_ref().is_some_and(|peers| peers.backlog() != 0)
    }

    /// Gives up the queues first and the block last, so that whoever sees one go finds the rest free.
    pub fn close(&mut self) {
        self.say_goodbye();
        self.peers.iter_mut().for_each(|peers| peers.serve(&self.local, &Ready::ALL));
        if let Role::Owner(owner) = &mut self.role {
            owner.resign(&self.local);
        }
        (self.succession.inheritance, self.role, self.peers) = (None, Role::None, None);
    }

    /// What to sleep on, and until when.
    pub fn plan(&self) -> (Watched, Option<Instant>) {
        let mut watched = Watched::default();
        self.peers.iter().for_each(|peers| peers.watch(&mut watched));
        match &self.role {
            Role::None => {}
            Role::Seeking(next_try) => return (watched, Some(*next_try)),
            Role::Member(member) => watched.connection(&member.connection),
            Role::Owner(owner) => {
                owner.watch(&mut watched);
                return (watched, owner.deadline());
            }
        }
        (watched, (!self.is_settled()).then(|| Instant::now() + PATIENT_INTERVAL))
    }

    pub fn serve(&mut self, ready: &Ready) {
        let Some(peers) = &mut self.peers else { return };
        // One that returns may have the same index, and so needs the same names.
        if !self.local.link.exists {
            self.local.engine.give_up_cores();
            self.cores.clear();
            return self.close();
        }
        peers.serve(&self.local, ready);
        let (local, succession) = (&mut self.local, &mut self.succession);
        let next = match std::mem::replace(&mut self.role, Role::None) {
            Role::Member(mut member) if ready.has(&member.connection) => {
                match member.serve(local, peers, &mut succession.inheritance) {
                    Ok(()) => Ok(Role::Member(member)),
                    Err(parting) => succession.part(local, peers, member, parting),
                }
            }
            Role::Owner(mut owner) => Ok(match owner.serve(local, ready) {
                None => Role::Owner(owner),
                Some(server) => succession.give_way(local, *owner, server),
            }),
            Role::Seeking(next_try) if Instant::now() >= next_try => succession.seek(local, peers),
            role => Ok(role),
        };
        self.role = next.unwrap_or_else(|setback| {
            self.setback = Some(setback);
            succession.try_later()
        });
        peers.publish(local);
        if self.is_settled() {
            self.setback = None;
        }
    }
}

/// Finds a new device its block, which its engine cannot start without.
fn first_role(
    link: &LinkState,
    settings: &Settings,
    directory: Option<&RunDirectory>,
    peers: &mut Peers,
    inbox: &Inbox,
) -> Result<(Role, u8)> {
    if settings.serving.is_some() {
        return Ok((Role::Seeking(Instant::now()), SERVER_BLOCK));
    }
    let name = link.name.escape_debug().to_string();
    if let Some(directory) = directory
        && let Some((member, block)) = enrol(&name, directory, settings, peers, &inbox.waker)?
    {
        return Ok((Role::Member(member), block));
    }
    // A server's members may be waiting for it to return.
    let taken = directory.map(RunDirectory::live_blocks).unwrap_or_default();
    let block = peers.claim_block(link.ifindex, BLOCKS.filter(|&block| !taken.has(block)))?;
    let role = if link.loopback { Role::None } else { Role::Seeking(Instant::now()) };
    Ok((role, block.ok_or_else(|| Error::Exhausted(crowding(&name)))?))
}
