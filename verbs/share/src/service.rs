//! A device's role on its interface, and how it finds a new one when the owner goes.
//!
//! A server is the owner, and without one whoever binds the owner's name first. Everyone else applies to it,
//! and tries again for as long as it takes; traffic between linked processes goes on meanwhile.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use xroce_datapath::engine::{Engine, Mode};
use xroce_datapath::link::udp::{UdpError, UdpReport};
use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::{self, XskError};
use xroce_netdev::LinkState;

use crate::claims::Claims;
use crate::credentials::{Credentials, ROOT};
use crate::directory::{BLOCKS, Blocks, SERVER_BLOCK};
use crate::enrolment::enrol;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::local::{Local, Settings, crowding};
use crate::member::{Inheritance, Member, Parting};
use crate::message::{Application, Interest, IpcMessage};
use crate::owner::Owner;
use crate::peers::Peers;
use crate::run_directory::RunDirectory;
use crate::serving::Serving;
use crate::socket::{Connection, Descriptor, Listener, Name, Ready, Watched};
use crate::switch::{SharedLink, SwitchControl};
use crate::uplink::{Backend, Sockets};
use crate::{choice, cores, diagnostics};

/// How long the port stays up without an owner. A takeover is over by then, and shows only as a delay.
const GRACE: Duration = Duration::from_millis(500);
/// How often an owner is looked for, during that time and after it.
const EAGER_INTERVAL: Duration = Duration::from_millis(2);
const PATIENT_INTERVAL: Duration = Duration::from_millis(100);

/// How a device reaches the network.
pub struct Reach {
    /// The owner's sockets.
    pub sockets: Sockets,
    /// The owner's process ID, if it is another process.
    pub owner: Option<u32>,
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
pub(crate) struct Setback {
    pub error: Error,
    /// Whether another process may be about to put it right.
    pub may_pass: bool,
}

pub(crate) struct Service {
    role: Role,
    inheritance: Option<Inheritance>,
    peers: Option<Peers>,
    pub local: Local,
    pub setback: Option<Setback>,
    /// When the last owner went.
    cut_off_at: Instant,
    /// When it began to do without a server that had ended.
    left_server_at: Option<Instant>,
    /// False after an attempt has failed, since each may restart the NIC.
    may_own: bool,
    /// Whether it has told a server that it was kept out, which once is enough for.
    has_knocked: bool,
    cores: Vec<Descriptor>,
}

impl Service {
    pub fn new(link: LinkState, settings: &Settings) -> Result<Self> {
        let Settings { mode, workers, backend, port: config, udp, pulls, serving, on_departure } =
            settings.clone();
        let exchange = Exchange::new()?;
        let run_directory = (!link.loopback).then(|| RunDirectory::of(link.ifindex)).transpose()?;
        let (mut peers, name) = (Peers::default(), link.name.escape_debug().to_string());
        let application =
            Application { block: None, workers, udp_port: config.udp_port, privileged: true, serving: false };
        let enrolled = match run_directory.as_ref().filter(|_| serving.is_none()) {
            Some(directory) => enrol(&name, directory, application, backend, &mut peers, &exchange.waker)?,
            None => None,
        };
        let (role, block) = match enrolled {
            Some((member, block)) => (Role::Member(member), block),
            None if serving.is_some() => (Role::Seeking(Instant::now()), SERVER_BLOCK),
            None => {
                // A server's members may be waiting for it to return.
                let taken = run_directory.as_ref().map(RunDirectory::live_blocks).unwrap_or_default();
                let block = peers.claim_block(link.ifindex, BLOCKS.filter(|&block| !taken.has(block)));
                let crowding = || Error::Exhausted(crowding(&name));
                let role = if link.loopback { Role::None } else { Role::Seeking(Instant::now()) };
                (role, block?.ok_or_else(crowding)?)
            }
        };
        let links = (0..workers).map(|_| SharedLink::new(block, &exchange)).collect::<io::Result<_>>()?;
        let cores = if let Mode::Pinned(pinned) = &mode { cores::claim(pinned) } else { Vec::new() };
        let engine = Arc::new(Engine::start(mode, links, block)?);
        engine.open_journal()?;
        let mut local = Local {
            switch: SwitchControl(Arc::clone(&engine)),
            engine,
            exchange,
            on_departure,
            link,
            backend,
            config,
            udp,
            user: rustix::process::geteuid().as_raw(),
            pulls,
            serving,
            run_directory,
            presence: None,
            claims: Claims::default(),
            targets: HashMap::new(),
        };
        match role {
            _ if local.serving.is_some() => {}
            Role::Member(_) => local.use_server(),
            _ => local.open_directories()?,
        }
        peers.spares.refill(&local.exchange.waker);
        Ok(Self {
            role,
            inheritance: None,
            peers: Some(peers),
            local,
            setback: None,
            cut_off_at: Instant::now(),
            left_server_at: None,
            may_own: true,
            has_knocked: false,
            cores,
        })
    }

    /// Whether it has the role that it will keep until something changes.
    pub fn is_settled(&self) -> bool {
        !matches!(self.role, Role::Seeking(_) | Role::Member(Member { served: None, .. }))
    }

    /// Whether a server has come since it chose a block for itself, which the server may have given away.
    pub fn has_missed_server(&self) -> bool {
        !self.local.is_served() && self.local.run_directory.as_ref().is_some_and(RunDirectory::is_served)
    }

    /// Whether others that the server has left may still be bringing their ports to the new directory.
    pub fn is_regrouping(&self) -> bool {
        !self.local.is_served() && self.left_server_at.is_some_and(|at| at.elapsed() < GRACE)
    }

    pub fn is_in_reach(&self) -> bool {
        self.is_settled() || self.cut_off_at.elapsed() < GRACE
    }

    /// Why nobody carries its frames, if nobody does.
    pub fn outage(&self) -> Option<String> {
        let name = self.local.name();
        (!self.is_settled()).then(|| match self.local.is_served() {
            true => format!("`xroce serve {name}` has ended; start it again"),
            false => {
                format!("the process that owned {name} has ended; share it with `sudo xroce serve {name}`")
            }
        })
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
        Some(Reach { sockets: self.inheritance.as_ref()?.sockets.clone(), owner: Some(owner) })
    }

    /// Says why `auto` came to UDP, or refuses an owner's backend that is not the one asked for.
    pub fn announce_backend(&self) -> Result<()> {
        let (Some(Reach { sockets, owner }), name) = (self.reach(), self.local.name()) else { return Ok(()) };
        if let Sockets::Udp(UdpReport { has_ipv4_icrc: false, .. }) = sockets {
            diagnostics::say(
                "this kernel hides the IPv4 identification, so over IPv4 only xroce's UDP backend accepts the ICRC; \
                 give any other peer an IPv6 GID",
            );
        }
        match (self.local.backend, sockets.fallback_reason()) {
            (Backend::Auto, Some(reason)) => diagnostics::say(format_args!(
                "using UDP sockets on {name}, since {reason}; `--backend udp` chooses them without this line"
            )),
            (asked @ (Backend::Xdp | Backend::Udp), _) if asked != sockets.backend() => {
                let (owner, theirs) = (owner.unwrap_or(0), sockets.backend().name());
                return Err(Error::Busy(format!(
                    "{name} belongs to process {owner}, whose backend is {theirs}; end it, or use `--backend auto`"
                )));
            }
            _ => {}
        }
        Ok(())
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
            _ if !self.local.link.exists => self.local.exchange.waker.wake(),
            Role::Owner(owner) => owner.follow_link(&self.local)?,
            _ => {}
        }
        Ok(())
    }

    /// Returns where the owner's answer will come, if it had to be asked. Unless this fails, the caller
    /// must [`unwant`](Self::unwant) it, whatever the answer.
    pub fn want(&mut self, interest: Interest) -> Result<Option<Receiver<Result<()>>>> {
        self.local.claims.add(interest)?;
        let answer = if let Role::Member(member) = &mut self.role { member.want(interest) } else { None };
        self.follow(interest).inspect_err(|_| self.unwant(interest))?;
        // A server that is away gives the same answer as one that ends: none.
        Ok(answer.or_else(|| self.local.is_served().then(|| channel().1)))
    }

    pub fn unwant(&mut self, interest: Interest) {
        if self.local.claims.remove(interest) {
            if let Role::Member(member) = &mut self.role {
                member.unwant(interest);
            }
            self.follow(interest).unwrap_or_else(diagnostics::say);
        }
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
        (self.inheritance, self.role, self.peers) = (None, Role::None, None);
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
        let outcome = match std::mem::replace(&mut self.role, Role::None) {
            Role::Member(mut member) if ready.has(&member.connection) => {
                match member.serve(&mut self.local, peers, &mut self.inheritance) {
                    Ok(()) => Ok(Some(Role::Member(member))),
                    Err(parting) => self.part(member, parting),
                }
            }
            Role::Owner(mut owner) => match owner.serve(&self.local, ready) {
                None => Ok(Some(Role::Owner(owner))),
                Some(server) => {
                    self.inheritance = Some(Inheritance::new(&self.local, owner.uplink.report(), None));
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
        self.peers.iter().for_each(|peers| peers.publish(&self.local));
        if self.is_settled() {
            self.setback = None;
        }
    }

    fn part(&mut self, member: Member, parting: Parting) -> Result<Option<Role>, Setback> {
        if member.served.is_some() {
            self.cut_off_at = Instant::now();
            self.local.switch.remove_ports();
        }
        match parting {
            Parting::Orphaned if member.served.is_some() => self.seek(),
            Parting::Orphaned => Ok(None),
            Parting::Refused(error) => {
                // An owner that will not have us must not find the program kept attached by us.
                self.inheritance.iter_mut().for_each(|inheritance| inheritance.program = None);
                Err(error.into())
            }
            Parting::Succeeded(listener, blocks) => self.own(Some(Listener::on(listener)?), blocks).map(Some),
        }
    }

    /// Applies to the owner, or becomes it. `None` if another process is just doing that.
    fn seek(&mut self) -> Result<Option<Role>, Setback> {
        let (ifindex, is_server) = (self.local.link.ifindex, self.local.serving.is_some());
        let Some(directory) = self.local.run_directory.clone() else { return Ok(None) };
        let is_excluded = match directory.dial_server() {
            Ok(Some(server)) => return self.apply(server),
            Ok(None) if directory.is_served() => return Ok(None),
            Ok(None) => false,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => true,
            Err(error) => return Err(error.into()),
        };
        if self.cut_off_at.elapsed() > GRACE && !is_server {
            // No takeover is coming, and a server could not attach its program while we hold this one.
            self.inheritance.iter_mut().for_each(|inheritance| inheritance.program = None);
        }
        if self.local.is_served() && !is_server && !self.leave_server()? {
            let message = format!("`xroce serve {}` has ended; start it again", self.local.name());
            return Err(Setback { error: Error::NoServer(message), may_pass: true });
        }
        let mut stranger = None;
        if let Some(mut owner) = Connection::dial((ifindex, Name::Owner))? {
            owner.trusted = [Some(self.local.user), Some(ROOT)].contains(&owner.peer.user);
            if owner.trusted || !is_server {
                return self.apply(owner);
            }
            stranger = Some(owner.peer);
        }
        let may_use_udp = || !(is_excluded && directory.is_served()) && self.may_use_udp();
        if let Err(missing) = xsk::check_capabilities()
            && !may_use_udp()
        {
            let name = self.local.name();
            if is_excluded {
                if !std::mem::replace(&mut self.has_knocked, true) {
                    directory.knock();
                }
                return Err(directory.exclusion(name, self.local.user).into());
            }
            let udp = if self.local.backend == Backend::Udp { "" } else { "; or use `--backend udp`" };
            let error = Error::Denied(format!(
                "{missing}; or have root run `xroce serve {name}`, and in a container mount /run/xroce{udp}"
            ));
            return Err(Setback { error, may_pass: !self.local.others().is_empty() });
        }
        if !self.may_own {
            return Ok(None);
        }
        match Listener::claim(ifindex, Name::Owner)? {
            // Anyone can have taken the name. To a server, only the XDP program says who owns the interface.
            None if !is_server => Ok(None),
            name => self.own(name, Blocks::default()).map(Some).inspect(|_| {
                let name = self.local.name();
                stranger.inspect(|stranger| diagnostics::say(format_args!(
                    "{stranger} had {name} without a server, and gets no more packets; have its user start it again"
                )));
            }),
        }
    }

    fn may_use_udp(&self) -> bool {
        choice::may_use_udp(&self.local, self.inheritance.as_ref(), self.cut_off_at.elapsed() > 2 * GRACE)
    }

    fn apply(&self, owner: Connection) -> Result<Option<Role>, Setback> {
        let local = &self.local;
        let application = Application {
            block: Some(local.engine.block()),
            workers: local.engine.workers(),
            udp_port: local.config.udp_port,
            privileged: self.may_own,
            serving: local.serving.is_some(),
        };
        Ok(Some(Role::Member(Member::apply(local.name(), owner, application)?)))
    }

    /// Root's processes carry on among themselves when their server ends. Those of other users would keep it
    /// from returning, so they wait. Returns whether this one carries on.
    fn leave_server(&mut self) -> Result<bool> {
        let Some(peers) = self.peers.as_mut().filter(|_| self.local.user == ROOT) else { return Ok(false) };
        let own = Blocks::only(self.local.engine.block());
        if peers.claim_block(self.local.link.ifindex, own)?.is_none() {
            return Ok(false);
        }
        self.local.call_peers_again();
        self.left_server_at = Some(Instant::now());
        self.local.open_directories().inspect_err(|_| peers.withdraw_from_public()).map(|()| true)
    }

    /// A server is told the blocks of an owner that gave way to it, and of that one's members.
    fn own(&mut self, name: Option<Listener>, expected: Blocks) -> Result<Role, Setback> {
        let (may_use_udp, local) = (self.may_use_udp(), &self.local);
        let opened = choice::open(local, self.inheritance.as_mut(), may_use_udp);
        // The program or the port may be the last owner's, which is still ending, or kept by one who is about to take over.
        let may_pass = match opened {
            Err(Error::Queues(XskError::InterfaceHeld { .. })) => choice::is_contested(local),
            Err(Error::Udp(UdpError::PortTaken { .. })) => {
                choice::is_contested(local) || self.inheritance.is_some()
            }
            _ => false,
        };
        let owner =
            opened.and_then(|uplink| match local.serving.as_ref().zip(local.run_directory.as_ref()) {
                Some((group, directory)) => {
                    let listener = directory.listen(group)?;
                    let serving = Serving::new(local, directory.clone(), expected)?;
                    Owner::new(local, listener, Some(serving), uplink)
                }
                None => {
                    let listener = name.expect("only a server does without");
                    Owner::new(local, listener, None, uplink)
                }
            });
        self.may_own = owner.is_ok() || may_pass;
        owner.map(|owner| Role::Owner(Box::new(owner))).map_err(|error| Setback { error, may_pass })
    }
}

impl<E: Into<Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self { error: error.into(), may_pass: false }
    }
}
