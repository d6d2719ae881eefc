//! What this process holds on its interface. It keeps the whole list, to state it to each new owner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use crate::diagnostics;
use crate::directory::{Directory, Lock};
use crate::error::{Error, Result};
use crate::message::Claim;

#[derive(Default)]
pub(crate) struct Claims {
    /// Where they are entered, unless a server keeps them.
    directory: Option<Arc<Directory>>,
    held: HashMap<Claim, Held>,
}

struct Held {
    count: usize,
    lock: Option<Lock>,
}

impl Claims {
    pub fn directory(&self) -> Option<&Arc<Directory>> {
        self.directory.as_ref()
    }

    /// Moves them all to a directory, as far as they are free there, or out of the one that they are in.
    pub fn set_directory(&mut self, directory: Option<Arc<Directory>>) {
        for (&claim, held) in &mut self.held {
            held.lock = enter(directory.as_ref(), claim).unwrap_or_else(|error| {
                diagnostics::say(format_args!("a claim was lost while the interface changed hands: {error}"));
                None
            });
        }
        self.directory = directory;
    }

    pub fn add(&mut self, claim: Claim) -> Result<()> {
        match self.held.entry(claim) {
            Entry::Occupied(held) => held.into_mut().count += 1,
            Entry::Vacant(place) => {
                place.insert(Held { count: 1, lock: enter(self.directory.as_ref(), claim)? });
            }
        }
        Ok(())
    }

    /// Returns whether that was the last of it.
    pub fn remove(&mut self, claim: Claim) -> bool {
        let Entry::Occupied(mut held) = self.held.entry(claim) else { return false };
        held.get_mut().count -= 1;
        let was_last = held.get().count == 0;
        if was_last {
            held.remove();
        }
        was_last
    }

    pub fn all(&self) -> impl Iterator<Item = Claim> {
        self.held.keys().copied()
    }

    pub fn groups(&self) -> impl Iterator<Item = (IpAddr, Option<u16>)> {
        self.all().filter_map(|claim| match claim {
            Claim::Group { group, vlan } => Some((group, vlan)),
            _ => None,
        })
    }
}

fn enter(directory: Option<&Arc<Directory>>, claim: Claim) -> Result<Option<Lock>> {
    match (directory, claim) {
        (Some(directory), Claim::Group { group, .. }) => Ok(Some(directory.claim_group(group.into())?)),
        (Some(directory), Claim::Port { port, mode }) => {
            directory.claim_port(port, mode)?.map(Some).ok_or(Error::PortInUse)
        }
        _ => Ok(None),
    }
}
