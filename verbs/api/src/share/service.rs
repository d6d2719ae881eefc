//! A device's role on its interface, and how it finds a new one when the owner goes.
//!
//! Whoever binds the owner's name first is the owner. Everyone else applies to it, and tries again for as
//! long as it takes; traffic within the host goes on meanwhile.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use xroce_datapath::directory::{BLOCKS, Directory};
use xroce_datapath::engine::{Engine, Exchange};
use xroce_datapath::netdev::LinkState;
use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::{self, XskError};
use xroce_datapath::wire::Qpn;

use super::member::{Legacy, Member, Parting};
use super::message::{Interest, Message};
use super::owner::Owner;
use super::peers::Peers;
use super::socket::{Connection, Listener, Name, Ready, Watched};
use super::{Group, Reach, denied};
use crate::error::Explain;
use crate::events::EventQueue;
use crate::{Config, Error, ErrorKind, Result, diagnostics};

/// How long the port stays up without an owner. A takeover is over by then, and shows only as a delay.
const GRACE: Duration = Duration::from_millis(500);
/// How often an owner is looked for, during that time and after it.
const EAGER_INTERVAL: Duration = Duration::from_millis(2);
const PATIENT_INTERVAL: Duration = Duration::from_millis(100);

/// The device, as every role needs to know it.
pub(super) struct Local {
    pub engine: Arc<Engine>,
    pub exchange: Arc<Exchange>,
    pub departures: Arc<EventQueue<u8>>,
    pub link: LinkState,
    pub config: Config,
    pub user: u32,
    /// The group that a server admits.
    pub serving: Option<Group>,
    /// What any owner must be told.
    pub groups: HashSet<(IpAddr, Option<u16>)>,
    pub targets: HashMap<Qpn, Interest>,
}

impl Local {
    /// The interface, for messages.
    pub fn name(&self) -> impl std::fmt::Display {
        self.link.name.escape_debug()
    }

    pub fn report_departure(&self, block: u8, died: bool) {
        // One that left in good order may have peers that are still reading their last completions.
        if died {
            self.engine.abort_connections_to(block);
        }
        self.departures.push(0, block);
    }
}

enum Role {
    /// On the loopback interface, where there is nothing to own, or closed.
    None,
    /// Between owners, until the next try.
    Seeking(Instant),
    Member(Member),
    Owner(Box<Owner>),
}

/// Why there is no way to the network.
pub(super) struct Setback {
    pub error: Error,
    /// Whether another process may be about to put it right.
    pub may_pass: bool,
}

pub(super) struct Service {
    role: Role,
    legacy: Option<Legacy>,
    peers: Option<Peers>,
    pub local: Local,
    pub setback: Option<Setback>,
    /// When the last owner went.
    cut_off_at: Instant,
    /// False after an attempt has failed, since each may restart the NIC.
    may_own: bool,
}

impl Service {
    pub fn new(link: LinkState, config: &Config, serving: Option<Group>) -> Result<Self> {
        let (mode, workers) = config.mode()?;
        let (peers, block) =
            Peers::claim_block(link.ifindex).map_err(Explain::explain)?.ok_or_else(|| {
                let name = link.name.escape_debug();
                Error::new(
                    ErrorKind::Exhausted,
                    format!("{name} is open in {} processes, which is the limit; end one", BLOCKS.len()),
                )
            })?;
        let exchange =
            Directory::open(link.ifindex, block).and_then(Exchange::new).map_err(Explain::explain)?;
        let engine = Engine::start(mode, (0..workers).map(|_| Vec::new()).collect(), block)
            .map_err(Explain::explain)?;
        engine.share(&exchange);
        let role = if link.loopback { Role::None } else { Role::Seeking(Instant::now()) };
        let local = Local {
            engine: Arc::new(engine),
            exchange,
            departures: EventQueue::new()?,
            link,
            config: config.clone(),
            user: rustix::process::geteuid().as_raw(),
            serving,
            groups: HashSet::new(),
            targets: HashMap::new(),
        };
        Ok(Self {
            role,
            legacy: None,
            peers: Some(peers),
            local,
            setback: None,
            cut_off_at: Instant::now(),
            may_own: true,
        })
    }

    /// Whether it has the role that it will keep until something changes.
    pub fn is_settled(&self) -> bool {
        !matches!(self.role, Role::Seeking(_) | Role::Member(Member { served: None, .. }))
    }

    pub fn is_in_reach(&self) -> bool {
        self.is_settled() || self.cut_off_at.elapsed() < GRACE
    }

    pub fn reach(&self) -> Option<Reach> {
        let owner = match &self.role {
            Role::Owner(owner) => return Some(Reach { sockets: owner.attachment.report(), owner: None }),
            Role::Member(member) => member.connection.peer.process,
            Role::None | Role::Seeking(_) => 0,
        };
        Some(Reach { sockets: self.legacy.as_ref()?.sockets.clone(), owner: Some(owner) })
    }

    /// The frames that the queues can send in place, if there are any and they are ours.
    pub fn frame_pool(&self) -> Option<Arc<FramePool>> {
        let Role::Owner(owner) = &self.role else { return None };
        Some(owner.attachment.frame_pool()).filter(|pool| pool.capacity() != 0).cloned()
    }

    /// The error for an owner that does not answer.
    pub fn silence(&self) -> Error {
        let owner = match &self.role {
            Role::Member(member) => member.connection.peer.to_string(),
            _ => "the process that `ss -xlp | grep xroce` shows".to_owned(),
        };
        let name = self.local.name();
        Error::new(
            ErrorKind::TimedOut,
            format!("{name} belongs to {owner}, which does not answer; if it is stopped, continue or end it"),
        )
    }

    pub fn set_link(&mut self, link: LinkState) -> Result<()> {
        self.local.link = link;
        if let Role::Owner(owner) = &mut self.role { owner.follow_link(&self.local) } else { Ok(()) }
    }

    /// Returns where the owner's answer will come, if it had to be asked.
    pub fn want(&mut self, interest: Interest) -> Result<Option<Receiver<Result<()>>>> {
        if let Interest::Group { group, vlan } = interest {
            self.local.groups.insert((group, vlan));
        }
        let answer = if let Role::Member(member) = &mut self.role { member.want(interest) } else { None };
        self.follow(interest).map(|()| answer)
    }

    pub fn unwant(&mut self, interest: Interest) {
        if let Interest::Group { group, vlan } = interest {
            self.local.groups.remove(&(group, vlan));
        }
        if let Role::Member(member) = &mut self.role {
            member.unwant(interest);
        }
        self.follow(interest).unwrap_or_else(diagnostics::say);
    }

    fn follow(&mut self, interest: Interest) -> Result<()> {
        match (&mut self.role, interest) {
            (Role::Owner(owner), Interest::Group { .. }) => return owner.steer(&self.local),
            (Role::Member(member), _) if member.connection.backlog() != 0 => self.local.exchange.waker.wake(),
            _ => {}
        }
        Ok(())
    }

    pub fn say_goodbye(&mut self) {
        self.peers.iter_mut().for_each(Peers::say_goodbye);
        if let Role::Member(member) = &mut self.role {
            member.connection.send(&Message::Goodbye);
        }
    }

    /// Gives up the queues first and the block last, so that whoever sees one go finds the rest free.
    pub fn close(&mut self) {
        self.say_goodbye();
        self.peers.iter_mut().for_each(|peers| peers.serve(&self.local, &Ready::ALL, false));
        if let Role::Owner(owner) = &mut self.role {
            owner.resign(&self.local);
        }
        (self.legacy, self.role, self.peers) = (None, Role::None, None);
    }

    /// What to sleep on, and until when.
    pub fn plan(&self) -> (Watched, Option<Instant>) {
        let mut watched = Watched::default();
        self.peers.iter().for_each(|peers| peers.watch(&mut watched));
        match &self.role {
            Role::None => {}
            Role::Seeking(next_try) => return (watched, Some(*next_try)),
            Role::Member(member) => watched.connection(&member.connection),
            Role::Owner(owner) => owner.watch(&mut watched),
        }
        (watched, (!self.is_settled()).then(|| Instant::now() + PATIENT_INTERVAL))
    }

    pub fn serve(&mut self, ready: &Ready) {
        let Some(peers) = &mut self.peers else { return };
        peers.serve(&self.local, ready, matches!(self.role, Role::Member(Member { served: Some(true), .. })));
        let outcome = match std::mem::replace(&mut self.role, Role::None) {
            Role::Member(mut member) if ready.has(&member.connection) => {
                match member.serve(&self.local, peers, &mut self.legacy) {
                    Ok(()) => Ok(Some(Role::Member(member))),
                    Err(parting) => self.part(member, parting),
                }
            }
            Role::Owner(mut owner) => match owner.serve(&self.local, ready) {
                None => Ok(Some(Role::Owner(owner))),
                Some(server) => {
                    self.legacy = Some(Legacy { sockets: owner.attachment.report(), program: None });
                    owner.give_way(&self.local, server);
                    self.cut_off_at = Instant::now();
                    Ok(None)
                }
            },
            Role::Seeking(next_try) if Instant::now() >= next_try => self.seek(),
            role => Ok(Some(role)),
        };
        let interval = if self.cut_off_at.elapsed() < GRACE { EAGER_INTERVAL } else { PATIENT_INTERVAL };
        let role = outcome.map_err(|setback| self.setback = Some(setback)).ok().flatten();
        self.role = role.unwrap_or_else(|| Role::Seeking(Instant::now() + interval));
        if self.is_settled() {
            self.setback = None;
        }
    }

    fn part(&mut self, member: Member, parting: Parting) -> Result<Option<Role>, Setback> {
        if member.served.is_some() {
            self.cut_off_at = Instant::now();
            self.local.engine.remove_ports();
            self.peers.iter_mut().for_each(|peers| peers.forget_distant(&self.local));
        }
        match parting {
            Parting::Orphaned if member.served.is_some() => self.seek(),
            Parting::Orphaned => Ok(None),
            Parting::Refused(error) => {
                // An owner that will not have us must not find the program kept attached by us.
                self.legacy.iter_mut().for_each(|legacy| legacy.program = None);
                Err(error.into())
            }
            Parting::Succeeded(listener) => {
                self.own(Listener::on(listener).map_err(Explain::explain)?).map(Some)
            }
        }
    }

    /// Applies to the owner, or becomes it. `None` if another process is just doing that.
    fn seek(&mut self) -> Result<Option<Role>, Setback> {
        let (local, ifindex) = (&self.local, self.local.link.ifindex);
        if let Some(connection) = Connection::dial(ifindex, Name::Owner).map_err(Explain::explain)? {
            return Ok(Some(Role::Member(Member::apply(local, connection, self.may_own)?)));
        }
        if let Err(missing) = xsk::check_capabilities() {
            let error = denied(format!("{missing}; or have root run `xroce serve {}`", local.name()));
            return Err(Setback { error, may_pass: self.has_company() });
        }
        if !self.may_own {
            return Ok(None);
        }
        Listener::claim(ifindex, Name::Owner)
            .map_err(Explain::explain)?
            .map(|listener| self.own(listener))
            .transpose()
    }

    fn own(&mut self, listener: Listener) -> Result<Role, Setback> {
        let (link, mut config) = (&self.local.link, self.local.config.port());
        // The NIC may have been set up to steer RoCE to just these.
        config.queues = config.queues.or_else(|| Some(self.legacy.as_ref()?.sockets.queues.clone()));
        if self.legacy.is_some() {
            // A device that began as a member has its pool on the heap.
            config.pool_chunks = 0;
        }
        let program = self.legacy.as_mut().and_then(|legacy| legacy.program.take());
        let opened = match program.as_ref().zip(self.legacy.as_ref()) {
            Some((program, legacy)) => {
                xsk::take_over(&link.name, link.mtu, &config, (program, &legacy.sockets))
            }
            None => xsk::open(&link.name, link.ifindex, link.mtu, &config),
        };
        // The program may be the last owner's, kept attached by one who is about to take over.
        let may_pass = matches!(opened, Err(XskError::InterfaceHeld { .. })) && self.has_company();
        let owner = opened
            .map_err(Explain::explain)
            .and_then(|(attachment, ports)| Owner::new(&self.local, listener, attachment, ports));
        self.may_own = owner.is_ok() || may_pass;
        owner.map(|owner| Role::Owner(Box::new(owner))).map_err(|error| Setback { error, may_pass })
    }

    fn has_company(&self) -> bool {
        !self.local.exchange.directory.others().is_empty()
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self { error, may_pass: false }
    }
}
