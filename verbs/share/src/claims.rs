//! What this process holds on its interface. It keeps the whole list, to state it to each new owner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use crate::diagnostics;
use crate::directory::{Claim, Directory};
use crate::error::{Error, Result};
use crate::message::Interest;

#[derive(Default)]
pub(crate) struct Claims {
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
        (Some(directory), Interest::Group { group, .. }) => Ok(Some(directory.claim_group(group.into())?)),
        (Some(directory), Interest::Port { port, mode }) => {
            let entry = directory.claim_port(port, mode)?;
            entry.map(Some).ok_or(Error::PortInUse)
        }
        _ => Ok(None),
    }
}
