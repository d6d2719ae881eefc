//! A process that reaches the network through the interface's owner. Its lanes are its engine's ports.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use xroce_datapath::journal::Ack;
use xroce_datapath::link::udp::Guard;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::port::xsk::{self, ProgramDescriptors};

use crate::directory::{BindMode, Blocks};
use crate::error::{Error, Result};
use crate::local::Local;
use crate::message::{Application, End, Interest, IpcMessage};
use crate::peers::{Peers, adopt_acks, adopt_lane};
use crate::socket::{Connection, Descriptor};
use crate::uplink::{Backend, Sockets};

pub(crate) struct Member {
    pub connection: Connection,
    /// Whether the owner is a server, once it has admitted us.
    pub served: Option<bool>,
    /// Lanes that have come ahead of the welcome.
    lanes: Vec<(usize, ShmPort)>,
    /// The ACKs of the process whose end the server is about to report, by its queue pairs' numbers.
    last_acks: HashMap<u32, Ack>,
    /// Who waits for each of the answers to come.
    askers: VecDeque<Sender<Result<()>>>,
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
            served: None,
            lanes: Vec::new(),
            last_acks: HashMap::new(),
            askers: VecDeque::new(),
        })
    }

    /// Returns where the answer will come, if the owner needed asking.
    pub fn want(&mut self, interest: Interest) -> Option<Receiver<Result<()>>> {
        self.matters(interest).then(|| {
            let (asker, answer) = channel();
            self.askers.push_back(asker);
            self.connection.send(&IpcMessage::Want(interest));
            answer
        })
    }

    pub fn unwant(&mut self, interest: Interest) {
        if self.matters(interest) {
            self.connection.send(&IpcMessage::Unwant(interest));
        }
    }

    /// Only a server minds who has which port, and who is connected to whom.
    fn matters(&self, interest: Interest) -> bool {
        self.served.is_some_and(|served| served || matches!(interest, Interest::Group { .. }))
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
                IpcMessage::Lane { number } => self
                    .lanes
                    .push((number, adopt_lane(descriptors, Depth::Deep).map_err(|_| Parting::Orphaned)?)),
                IpcMessage::Block { key, .. } => peers
                    .take_block(key, descriptors)
                    .map_err(|error| Parting::Refused(Error::from(error)))?,
                IpcMessage::Directory => {
                    let (ours, theirs) =
                        local.claims.directory().zip(descriptors.first()).ok_or(Parting::Orphaned)?;
                    let joined = ours.join(theirs).map_err(|error| Parting::Refused(Error::from(error)))?;
                    joined.into_iter().for_each(|directory| local.claims.set_directory(Some(directory)));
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
                    local.engine.copy_acks_to(adopt_acks(descriptors).map_err(|_| Parting::Orphaned)?.into())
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

    /// A server says which blocks are alive.
    fn settle_in(&mut self, local: &mut Local, peers: &mut Peers, served: Option<Blocks>) {
        self.served = Some(served.is_some());
        if let Some(survivors) = served {
            local.use_server();
            peers.withdraw_from_public();
            peers.note_survivors(local, survivors);
            local.call_peers_again();
        }
        // A server grants a former listener's claim only as the listener closes.
        let lasting =
            local.claims.all().filter(|it| !matches!(it, Interest::Port { mode: BindMode::Former, .. }));
        lasting.for_each(|interest| _ = self.want(interest));
        self.connection.send(&IpcMessage::Restated);
        self.lanes.drain(..).for_each(|(number, lane)| local.switch.add_port(number, Box::new(lane)));
    }
}
