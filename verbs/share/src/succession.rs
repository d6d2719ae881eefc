//! How a device finds its role, and a new one when the owner goes.
//!
//! A server is the owner, and without one whoever binds the owner's name first. Everyone else applies to it,
//! and tries again for as long as it takes; traffic between linked processes goes on meanwhile.

use std::io;
use std::time::{Duration, Instant};

use xroce_datapath::link::udp::UdpError;
use xroce_datapath::port::xsk::{self, XskError};

use crate::backend::Backend;
use crate::blocks::Blocks;
use crate::credentials::ROOT;
use crate::error::{Error, Result};
use crate::local::Local;
use crate::member::{Inheritance, Member, Parting, Standing};
use crate::message::Application;
use crate::owner::Owner;
use crate::peers::Peers;
use crate::run_directory::RunDirectory;
use crate::serving::Serving;
use crate::socket::{Connection, Listener, Name};
use crate::{choice, diagnostics};

/// How long the port stays up without an owner. A takeover is over by then, and shows only as a delay.
const GRACE: Duration = Duration::from_millis(500);
/// How often an owner is looked for, during that time and after it.
const EAGER_INTERVAL: Duration = Duration::from_millis(2);
pub(crate) const PATIENT_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) enum Role {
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

impl<E: Into<Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self { error: error.into(), may_pass: false }
    }
}

/// What a device remembers from one role to the next.
pub(crate) struct Succession {
    pub inheritance: Option<Inheritance>,
    /// When the last owner went.
    cut_off_at: Instant,
    /// When it began to do without a server that had ended.
    left_server_at: Option<Instant>,
    /// False after an attempt has failed, since each may restart the NIC.
    may_own: bool,
    /// Whether it has told a server that it was kept out. Once is enough.
    has_knocked: bool,
}

impl Succession {
    pub fn new() -> Self {
        Self {
            inheritance: None,
            cut_off_at: Instant::now(),
            left_server_at: None,
            may_own: true,
            has_knocked: false,
        }
    }

    /// Whether the last owner went so recently that another may be just taking over.
    pub fn is_takeover_due(&self) -> bool {
        self.cut_off_at.elapsed() < GRACE
    }

    pub fn has_just_left_server(&self) -> bool {
        self.left_server_at.is_some_and(|at| at.elapsed() < GRACE)
    }

    pub fn try_later(&self) -> Role {
        Role::Seeking(Instant::now() + if self.is_takeover_due() { EAGER_INTERVAL } else { PATIENT_INTERVAL })
    }

    /// Hands the interface to a server, to come back as its member.
    pub fn give_way(&mut self, local: &Local, owner: Owner, server: Connection) -> Role {
        self.inheritance = Some(Inheritance::new(local, owner.uplink.report(), None));
        owner.give_way(local, server);
        self.cut_off_at = Instant::now();
        self.try_later()
    }

    /// Finds the role that follows a membership.
    pub fn part(
        &mut self,
        local: &mut Local,
        peers: &mut Peers,
        member: Member,
        parting: Parting,
    ) -> Result<Role, Setback> {
        let was_admitted = member.standing != Standing::Applicant;
        if was_admitted {
            self.cut_off_at = Instant::now();
            local.switch.remove_ports();
        }
        match parting {
            Parting::Orphaned if was_admitted => self.seek(local, peers),
            Parting::Orphaned => Ok(self.try_later()),
            Parting::Refused(error) => {
                // An owner that will not have us must not find the program kept attached by us.
                self.release_program();
                Err(error.into())
            }
            Parting::Succeeded(listener, blocks) => self.own(local, Some(Listener::on(listener)?), blocks),
        }
    }

    /// Applies to the owner, or becomes it. If another process is just doing that, it tries later.
    pub fn seek(&mut self, local: &mut Local, peers: &mut Peers) -> Result<Role, Setback> {
        let (ifindex, is_server) = (local.link.ifindex, local.serving.is_some());
        let Some(directory) = local.run_directory.clone() else { return Ok(self.try_later()) };
        let is_excluded = match directory.dial_server() {
            Ok(Some(server)) => return self.apply(local, server),
            Ok(None) if directory.is_served() => return Ok(self.try_later()),
            Ok(None) => false,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => true,
            Err(error) => return Err(error.into()),
        };
        if !self.is_takeover_due() && !is_server {
            // A server could not attach its program while we hold this one.
            self.release_program();
        }
        if local.is_served() && !is_server && !self.leave_server(local, peers)? {
            return Err(Setback { error: Error::NoServer(local.owner_has_ended()), may_pass: true });
        }
        let mut stranger = None;
        if let Some(mut owner) = Connection::dial((ifindex, Name::Owner))? {
            owner.trusted = [Some(local.user), Some(ROOT)].contains(&owner.peer.user);
            if owner.trusted || !is_server {
                return self.apply(local, owner);
            }
            stranger = Some(owner.peer);
        }
        self.check_rights(local, &directory, is_excluded)?;
        if !self.may_own {
            return Ok(self.try_later());
        }
        // Anyone can have taken the name. To a server, only the XDP program says who owns the interface.
        let name = Listener::claim(ifindex, Name::Owner)?;
        if name.is_none() && !is_server {
            return Ok(self.try_later());
        }
        let role = self.own(local, name, Blocks::default())?;
        if let Some(stranger) = stranger {
            diagnostics::say(format_args!(
                "{stranger} had {} without a server, and gets no more packets; have its user start it again",
                local.name()
            ));
        }
        Ok(role)
    }

    /// Fails unless this process may open one of the backends. It `is_excluded` if a server's socket keeps it out.
    fn check_rights(
        &mut self,
        local: &Local,
        directory: &RunDirectory,
        is_excluded: bool,
    ) -> Result<(), Setback> {
        let Err(missing) = xsk::check_capabilities() else { return Ok(()) };
        if !(is_excluded && directory.is_served()) && self.may_use_udp(local) {
            return Ok(());
        }
        let name = local.name();
        if is_excluded {
            if !std::mem::replace(&mut self.has_knocked, true) {
                directory.knock();
            }
            return Err(directory.exclusion(name, local.user).into());
        }
        let udp = if local.backend == Backend::Udp { "" } else { "; or use `--backend udp`" };
        let error = Error::Denied(format!(
            "{missing}; or have root run `xroce serve {name}`, and in a container mount /run/xroce{udp}"
        ));
        Err(Setback { error, may_pass: !local.others().is_empty() })
    }

    fn may_use_udp(&self, local: &Local) -> bool {
        choice::may_use_udp(local, self.inheritance.as_ref(), self.cut_off_at.elapsed() > 2 * GRACE)
    }

    /// Lets the last owner's XDP program go, which detaches once nobody holds it.
    fn release_program(&mut self) {
        if let Some(inheritance) = &mut self.inheritance {
            inheritance.program = None;
        }
    }

    fn apply(&self, local: &Local, owner: Connection) -> Result<Role, Setback> {
        let application = Application {
            block: Some(local.engine.block()),
            workers: local.engine.workers(),
            udp_port: local.config.udp_port,
            privileged: self.may_own,
            serving: local.serving.is_some(),
        };
        Ok(Role::Member(Member::apply(local.name(), owner, application)?))
    }

    /// Root's processes carry on among themselves when their server ends. Those of other users would keep it
    /// from returning, so they wait. Returns whether this one carries on.
    fn leave_server(&mut self, local: &mut Local, peers: &mut Peers) -> Result<bool> {
        let own = Blocks::only(local.engine.block());
        if local.user != ROOT || peers.claim_block(local.link.ifindex, own)?.is_none() {
            return Ok(false);
        }
        local.call_peers_again();
        self.left_server_at = Some(Instant::now());
        local.open_directories().inspect_err(|_| peers.withdraw_from_public())?;
        Ok(true)
    }

    /// A server is told the blocks of an owner that gave way to it, and of that one's members.
    fn own(&mut self, local: &Local, name: Option<Listener>, expected: Blocks) -> Result<Role, Setback> {
        let may_use_udp = self.may_use_udp(local);
        let opened = choice::open(local, self.inheritance.as_mut(), may_use_udp);
        // The program or the port may be the last owner's, which is still ending, or be kept by one who is about to
        // take over.
        let may_pass = match opened {
            Err(Error::Queues(XskError::InterfaceHeld { .. })) => choice::is_contested(local),
            Err(Error::Udp(UdpError::PortTaken { .. })) => {
                choice::is_contested(local) || self.inheritance.is_some()
            }
            _ => false,
        };
        let owner = opened.and_then(|uplink| match (&local.serving, &local.run_directory) {
            (Some(group), Some(directory)) => {
                let listener = directory.listen(group)?;
                let serving = Serving::new(local, directory.clone(), expected)?;
                Owner::new(local, listener, Some(serving), uplink)
            }
            _ => Owner::new(local, name.expect("only a server does without"), None, uplink),
        });
        self.may_own = owner.is_ok() || may_pass;
        owner.map(|owner| Role::Owner(Box::new(owner))).map_err(|error| Setback { error, may_pass })
    }
}
