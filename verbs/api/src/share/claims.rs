//! What this process holds on its interface. It keeps the whole list, to state it to each new owner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use xroce_datapath::directory::{Claim, Cover, Directory, ServicePort, Tenure};
use xroce_datapath::sync::MutexGuard;

use super::message::{Interest, Objection};
use super::service::Service;
use super::{ANSWER_TIMEOUT, OWNER_TIMEOUT, Seat};
use crate::error::Explain;
use crate::{Error, ErrorKind, Result, diagnostics};

/// How often a bind looks whether the server is back.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Claims {
    /// Where they are entered, unless a server keeps them.
    directory: Option<Arc<Directory>>,
    held: HashMap<Interest, Held>,
}

struct Held {
    count: usize,
    entry: Option<Claim>,
}

impl Claims {
    pub fn directory(&self) -> Option<&Arc<Directory>> {
        self.directory.as_ref()
    }

    /// Moves them all to a directory, as far as they are free there, or out of the one that they are in.
    pub fn set_directory(&mut self, directory: Option<Arc<Directory>>) {
        for (&interest, held) in &mut self.held {
            held.entry = enter(directory.as_ref(), interest).unwrap_or_else(|error| {
                diagnostics::say(format_args!("a claim was lost while the interface changed hands: {error}"));
                None
            });
        }
        self.directory = directory;
    }

    pub fn add(&mut self, interest: Interest) -> Result<()> {
        match self.held.entry(interest) {
            Entry::Occupied(held) => held.into_mut().count += 1,
            Entry::Vacant(place) => {
                place.insert(Held { count: 1, entry: enter(self.directory.as_ref(), interest)? });
            }
        }
        Ok(())
    }

    /// Returns whether that was the last of it.
    pub fn remove(&mut self, interest: Interest) -> bool {
        let Entry::Occupied(mut held) = self.held.entry(interest) else { return false };
        held.get_mut().count -= 1;
        (held.get().count == 0).then(|| held.remove()).is_some()
    }

    pub fn all(&self) -> impl Iterator<Item = Interest> {
        self.held.keys().copied()
    }

    pub fn groups(&self) -> impl Iterator<Item = (IpAddr, Option<u16>)> {
        self.all().filter_map(|interest| match interest {
            Interest::Group { group, vlan } => Some((group, vlan)),
            _ => None,
        })
    }
}

fn enter(directory: Option<&Arc<Directory>>, interest: Interest) -> Result<Option<Claim>> {
    match (directory, interest) {
        (Some(directory), Interest::Group { group, .. }) => {
            directory.claim_group(group.into()).map(Some).map_err(Explain::explain)
        }
        (Some(directory), Interest::Port { port, tenure }) => {
            let entry = directory.claim_port(port, tenure).map_err(Explain::explain)?;
            entry.map(Some).ok_or_else(|| Objection::PortInUse.into())
        }
        _ => Ok(None),
    }
}

/// A port or a multicast group, held until drop.
pub(crate) struct Hold {
    seat: Arc<Seat>,
    interest: Interest,
}

impl Seat {
    /// Has a multicast group's frames on one VLAN come to this device.
    pub fn claim_group(self: &Arc<Self>, group: IpAddr, vlan: Option<u16>) -> Result<Hold> {
        let (hold, answer) = self.ask(self.service.lock(), Interest::Group { group, vlan })?;
        hope_for(answer).map(|()| hold)
    }

    /// Takes a port. Fails with [`ErrorKind::AddressInUse`] if another process has it.
    ///
    /// Only a server knows what is free on its interface, so while there is none this waits.
    pub fn claim_port(self: &Arc<Self>, port: ServicePort, tenure: Tenure) -> Result<Hold> {
        let port = if tenure == Tenure::Chosen { ServicePort { cover: Cover::ANY, ..port } } else { port };
        let deadline = Instant::now() + OWNER_TIMEOUT;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let service = self.service.lock();
            if tenure != Tenure::Former && service.is_regrouping() {
                drop(service);
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            }
            let (hold, answer) = self.ask(service, Interest::Port { port, tenure })?;
            // A listener that closes must not wait, and loses little if it is refused.
            let Some(answer) = answer.filter(|_| tenure != Tenure::Former) else { return Ok(hold) };
            match answer.recv_timeout(left) {
                Ok(verdict) => return verdict.map(|()| hold),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => drop(hold),
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        let message = "no port can be bound while `xroce serve` does not answer; start it again";
        Err(Error::new(ErrorKind::LinkDown, message))
    }

    fn ask(
        self: &Arc<Self>,
        mut service: MutexGuard<'_, Service>,
        interest: Interest,
    ) -> Result<(Hold, Option<Receiver<Result<()>>>)> {
        let answer = service.want(interest)?;
        Ok((Hold { seat: Arc::clone(self), interest }, answer))
    }
}

/// Waits a little for the owner's answer. Without one the request stands, and counts as granted.
pub(super) fn hope_for(answer: Option<Receiver<Result<()>>>) -> Result<()> {
    answer.and_then(|answer| answer.recv_timeout(ANSWER_TIMEOUT).ok()).unwrap_or(Ok(()))
}

impl Drop for Hold {
    fn drop(&mut self) {
        // In a forked child it is the parent's, and the lock may be held for good.
        if !self.seat.engine.is_inherited() {
            self.seat.service.lock().unwant(self.interest);
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.interest.fmt(f)
    }
}
