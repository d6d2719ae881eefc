//! A process that reaches the network through the interface's owner. Its lanes are its engine's ports.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};

use xroce_datapath::engine::block_of;
use xroce_datapath::port::shm::ShmPort;
use xroce_datapath::port::xsk::{self, ProgramDescriptors, XskReport};
use xroce_datapath::wire::Qpn;

use super::credentials::ROOT;
use super::denied;
use super::message::{Application, End, Interest, Message};
use super::peers::{Peers, adopt_lane};
use super::service::Local;
use super::socket::{Connection, Descriptor};
use crate::{Error, ErrorKind, Result};

pub(super) struct Member {
    pub connection: Connection,
    /// Whether the owner is a server, once it has admitted us.
    pub served: Option<bool>,
    /// Lanes that have come ahead of the welcome.
    lanes: Vec<(usize, ShmPort)>,
    /// Who waits for each of the answers to come.
    askers: VecDeque<Sender<Result<()>>>,
}

/// What an owner leaves to its successor.
pub(super) struct Legacy {
    pub sockets: XskReport,
    pub program: Option<ProgramDescriptors>,
}

/// How a membership ended.
pub(super) enum Parting {
    /// The owner has gone.
    Orphaned,
    Refused(Error),
    /// It gave us its listener.
    Succeeded(Descriptor),
}

impl Member {
    /// The owner will see every frame, so it must be our own user's or root's.
    pub fn apply(local: &Local, mut connection: Connection, privileged: bool) -> Result<Self> {
        let (name, owner) = (local.name(), connection.peer);
        connection.trusted = [local.user, ROOT].contains(&owner.user);
        if !connection.trusted {
            return Err(denied(format!(
                "{name} belongs to {owner}, which would see this user's frames; end it, and share {name} with `sudo xroce serve {name}`"
            )));
        }
        connection.send(&Message::Apply(Application {
            block: local.engine.block(),
            workers: local.engine.workers(),
            udp_port: local.config.udp_port,
            privileged: privileged && xsk::check_capabilities().is_ok(),
            serving: local.serving.is_some(),
        }));
        Ok(Self { connection, served: None, lanes: Vec::new(), askers: VecDeque::new() })
    }

    /// Returns where the answer will come, if the owner needed asking.
    pub fn want(&mut self, interest: Interest) -> Option<Receiver<Result<()>>> {
        self.matters(interest).then(|| {
            let (asker, answer) = channel();
            self.askers.push_back(asker);
            self.connection.send(&Message::Want(interest));
            answer
        })
    }

    pub fn unwant(&mut self, interest: Interest) {
        if self.matters(interest) {
            self.connection.send(&Message::Unwant(interest));
        }
    }

    /// Only a server minds who is connected to whom.
    fn matters(&self, interest: Interest) -> bool {
        self.served.is_some_and(|served| served || matches!(interest, Interest::Group { .. }))
    }

    pub fn serve(
        &mut self,
        local: &Local,
        peers: &mut Peers,
        legacy: &mut Option<Legacy>,
    ) -> Result<(), Parting> {
        let mut messages = Vec::new();
        let outcome = self.connection.converse(|_, message, descriptors| {
            messages.push((message, descriptors));
            Ok(())
        });
        for (message, mut descriptors) in messages {
            match message {
                Message::Lane { number } => {
                    self.lanes.push((number, adopt_lane(descriptors).map_err(|_| Parting::Orphaned)?))
                }
                Message::Welcome { sockets, serving } => {
                    *legacy = Some(Legacy { sockets, program: descriptors.try_into().ok() });
                    self.settle_in(local, serving);
                }
                Message::Yield { sockets } => {
                    let listener = descriptors.pop().ok_or(Parting::Orphaned)?;
                    *legacy = Some(Legacy { sockets, program: descriptors.try_into().ok() });
                    return Err(Parting::Succeeded(listener));
                }
                Message::Refusal { reason, forbidden } => {
                    let kind = if forbidden { ErrorKind::PermissionDenied } else { ErrorKind::Busy };
                    return Err(Parting::Refused(Error::new(kind, reason.replace(char::is_control, " "))));
                }
                Message::Answer { objection } => {
                    let answer = objection.map_or(Ok(()), |reason| Err(Error::new(ErrorKind::Busy, reason)));
                    // Nobody waits for what was asked again of a new owner.
                    if let Some(Err(unheard)) = self.askers.pop_front().map(|asker| asker.send(answer)) {
                        unheard.0.unwrap_or_else(crate::diagnostics::say);
                    }
                }
                Message::Gone { block, died } => peers.note_gone(local, block, died),
                _ => return Err(Parting::Orphaned),
            }
        }
        let owner = format!("the owner of {}, {},", local.name(), self.connection.peer);
        outcome.map_err(|end: End| end.mismatch(owner).map_or(Parting::Orphaned, Parting::Refused))
    }

    fn settle_in(&mut self, local: &Local, served: bool) {
        self.served = Some(served);
        let groups = local.groups.iter().map(|&(group, vlan)| Interest::Group { group, vlan });
        groups.chain(local.targets.values().copied()).for_each(|interest| _ = self.want(interest));
        self.lanes.drain(..).for_each(|(number, lane)| local.engine.add_port(number, Box::new(lane)));
        if served {
            watch_local_targets(local);
        }
    }
}

/// Other users' blocks were forgotten with the last server, and an idle connection would never ask again.
fn watch_local_targets(local: &Local) {
    for &target in local.targets.values() {
        if let Interest::Target { host, number } = target
            && local.link.addresses.iter().any(|own| own.ip == host.to_canonical())
            && let block = block_of(Qpn::new(number))
            && block != local.engine.block()
        {
            local.exchange.request(block);
        }
    }
}
