//! A process that reaches the network through the interface's owner. Its lanes are its engine's ports.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use xroce_datapath::journal::Ack;
use xroce_datapath::link::udp::Guard;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::port::xsk::{self, ProgramDescriptors};

use crate::backend::{Backend, Sockets};
use crate::blocks::Blocks;
use crate::error::{Error, Result};
use crate::local::Local;
use crate::message::{Application, Claim, End, IpcMessage};
use crate::peers::{Peers, adopt_acks, adopt_lane};
use crate::service_port::BindMode;
use crate::socket::{Connection, Descriptor};

pub(crate) struct Member {
    pub connection: Connection,
    pub standing: Standing,
    /// Lanes that have come ahead of the welcome.
    lanes: Vec<(usize, ShmPort)>,
    /// The ACKs of the process whose end the server is about to report, by its queue pairs' numbers.
    last_acks: HashMap<u32, Ack>,
    /// Who waits for each of the answers to come.
    askers: VecDeque<Sender<Result<()>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// It has yet to be admitted.
    Applicant,
    UnderApplication,
    UnderServer,
}

/// What an owner leaves to its successor.
pub(crate) struct Inheritance {
    pub sockets: Sockets,
    pub program: Option<ProgramDescriptors>,
    /// So that the port is never free for another user to take.
    _guard: Option<Guard>,
}

impl Inheritance {
    pub fn new(local: &Local, sockets: Sockets, program: Option<ProgramDescriptors>) -> Self {
        let guard = (sockets.backend() == Backend::Udp).then(|| Guard::new(local.udp.udp_port).ok());
        Self { sockets, program, _guard: guard.flatten() }
    }
}

/// How a membership ended.
pub(crate) enum Parting {
    /// The owner has gone.
    Orphaned,
    Refused(Error),
    /// It gave us its listener, and named the blocks of its own and its members.
    Succeeded(Descriptor, Blocks),
}

impl From<io::Error> for Parting {
    fn from(error: io::Error) -> Self {
        Self::Refused(error.into())
    }
}

impl Member {
    /// The owner will see every frame, so `connection` must be one that is trusted.
    pub fn apply(
        name: impl std::fmt::Display,
        mut connection: Connection,
        mut application: Application,
    ) -> Result<Self> {
        if !connection.trusted {
            return Err(Error::Denied(format!(
                "{name} belongs to {}, which would see this user's frames; end it, and share {name} with `sudo xroce serve {name}`",
                connection.peer
            )));
        }
        application.privileged &= xsk::check_capabilities().is_ok();
        connection.send(&IpcMessage::Apply(application));
        Ok(Self {
            connection,
            standing: Standing::Applicant,
            lanes: Vec::new(),
            last_acks: HashMap::new(),
            askers: VecDeque::new(),
        })
    }

    /// Returns where the answer will come, if the owner needed asking.
    pub fn want(&mut self, claim: Claim) -> Option<Receiver<Result<()>>> {
        self.matters(claim).then(|| {
            let (asker, answer) = channel();
            self.askers.push_back(asker);
            self.connection.send(&IpcMessage::Want(claim));
            answer
        })
    }

    pub fn unwant(&mut self, claim: Claim) {
        if self.matters(claim) {
            self.connection.send(&IpcMessage::Unwant(claim));
        }
    }

    /// Only a server minds who has which port, and who is connected to whom.
    fn matters(&self, claim: Claim) -> bool {
        match self.standing {
            Standing::Applicant => false,
            Standing::UnderApplication => matches!(claim, Claim::Group { .. }),
            Standing::UnderServer => true,
        }
    }

    pub fn serve(
        &mut self,
        local: &mut Local,
        peers: &mut Peers,
        inheritance: &mut Option<Inheritance>,
    ) -> Result<(), Parting> {
        let mut messages = Vec::new();
        let outcome = self.connection.converse(|_, message, descriptors| {
            messages.push((message, descriptors));
            Ok(())
        });
        for (message, mut descriptors) in messages {
            match message {
                IpcMessage::Lane { number } => {
                    let lane = adopt_lane(descriptors, Depth::Deep).map_err(|_| Parting::Orphaned)?;
                    self.lanes.push((number, lane));
                }
                IpcMessage::Block { key, .. } => peers.take_block(key, descriptors)?,
                IpcMessage::Directory => {
                    let (ours, theirs) =
                        local.claims.directory().zip(descriptors.first()).ok_or(Parting::Orphaned)?;
                    if let Some(joined) = ours.join(theirs)? {
                        local.claims.set_directory(Some(joined));
                    }
                }
                IpcMessage::Welcome { sockets, served } => {
                    *inheritance = Some(Inheritance::new(local, sockets, descriptors.try_into().ok()));
                    self.settle_in(local, peers, served);
                }
                IpcMessage::Yield { sockets, blocks } => {
                    let listener = descriptors.pop().ok_or(Parting::Orphaned)?;
                    *inheritance = Some(Inheritance::new(local, sockets, descriptors.try_into().ok()));
                    return Err(Parting::Succeeded(listener, blocks));
                }
                IpcMessage::Refusal(objection) => return Err(Parting::Refused(objection.into())),
                IpcMessage::Answer { objection } => {
                    let answer = objection.map_or(Ok(()), |objection| Err(objection.into()));
                    // Nobody waits for what was asked again of a new owner.
                    if let Some(Err(unheard)) = self.askers.pop_front().map(|asker| asker.send(answer)) {
                        unheard.0.unwrap_or_else(crate::diagnostics::say);
                    }
                }
                IpcMessage::Acks => {
                    let acks = adopt_acks(descriptors).map_err(|_| Parting::Orphaned)?;
                    local.engine.copy_acks_to(acks.into());
                }
                IpcMessage::LastAck { from, to, psn } => {
                    self.last_acks.insert(from, Ack { peer: to, psn, msn: 0, at_nanos: 0 });
                }
                IpcMessage::Gone { block, died } => {
                    if !self.last_acks.is_empty() {
                        let acks = Arc::new(std::mem::take(&mut self.last_acks));
                        local.engine.take_last_acks(block, move |from| acks.get(&from.get()).copied());
                    }
                    peers.note_gone(local, block, died)
                }
                _ => return Err(Parting::Orphaned),
            }
        }
        let owner = format!("the owner of {}, {},", local.name(), self.connection.peer);
        outcome.map_err(|end: End| end.mismatch(owner).map_or(Parting::Orphaned, Parting::Refused))
    }

    /// Takes up the lanes, and tells the new owner every claim. A server has said which blocks are alive.
    fn settle_in(&mut self, local: &mut Local, peers: &mut Peers, served: Option<Blocks>) {
        self.standing = if served.is_some() { Standing::UnderServer } else { Standing::UnderApplication };
        if let Some(survivors) = served {
            local.use_server();
            peers.withdraw_from_public();
            peers.note_survivors(local, survivors);
            local.call_peers_again();
        }
        // A server grants a former listener's claim only as the listener closes.
        let lasting =
            local.claims.all().filter(|it| !matches!(it, Claim::Port { mode: BindMode::Former, .. }));
        lasting.for_each(|claim| _ = self.want(claim));
        self.connection.send(&IpcMessage::Restated);
        self.lanes.drain(..).for_each(|(number, lane)| local.switch.add_port(number, Box::new(lane)));
    }
}
