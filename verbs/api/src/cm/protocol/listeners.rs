//! Who listens where, and how many requests each has yet to look at.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::mad::{Addressing, PortSpace};
use super::path::Path;

/// The most requests that wait for one listener.
pub const MAX_BACKLOG: usize = 1024;

/// The local addresses that a binding covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Address(IpAddr),
    AnyIpv4,
    AnyIpv6,
    Any,
}

impl Scope {
    /// The scopes that cover `ip`, narrowest first.
    fn covering(ip: IpAddr) -> [Self; 3] {
        [Self::Address(ip), if ip.is_ipv4() { Self::AnyIpv4 } else { Self::AnyIpv6 }, Self::Any]
    }

    pub fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Address(ip), scope) | (scope, Self::Address(ip)) => Self::covering(ip).contains(&scope),
            _ => self == other || self == Self::Any || other == Self::Any,
        }
    }
}

/// A port on some local addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub space: PortSpace,
    pub scope: Scope,
    pub port: u16,
}

/// What became of a request for a port.
pub(super) enum Admission {
    Queued(Binding),
    BacklogFull,
    NoListener,
}

#[derive(Debug)]
struct Backlog {
    waiting: usize,
    limit: usize,
}

#[derive(Debug, Default)]
pub(super) struct Listeners {
    backlogs: HashMap<Binding, Backlog>,
    of_this_host: HashSet<Binding>,
}

impl Listeners {
    /// Listening again only changes the limit. Zero asks for the largest.
    pub fn insert(&mut self, binding: Binding, backlog: usize) {
        let limit = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        self.backlogs.entry(binding).or_insert(Backlog { waiting: 0, limit }).limit = limit;
    }

    pub fn remove(&mut self, binding: Binding) {
        self.backlogs.remove(&binding);
        self.of_this_host.remove(&binding);
    }

    pub fn keep_to_this_host(&mut self, binding: Binding) {
        self.of_this_host.insert(binding);
    }

    /// Whether anyone listens for a request that arrived at `ip`.
    pub fn hears(&self, ip: IpAddr, Addressing { space, destination, .. }: Addressing) -> bool {
        let port = destination.port();
        Scope::covering(ip)
            .into_iter()
            .any(|scope| self.backlogs.contains_key(&Binding { space, scope, port }))
    }

    pub fn admit(&mut self, space: PortSpace, path: Path, port: u16) -> Admission {
        for binding in Scope::covering(path.local).map(|scope| Binding { space, scope, port }) {
            match self.backlogs.get_mut(&binding) {
                Some(_) if path.remote != path.local && self.of_this_host.contains(&binding) => {}
                Some(backlog) if backlog.waiting >= backlog.limit => return Admission::BacklogFull,
                Some(backlog) => {
                    backlog.waiting += 1;
                    return Admission::Queued(binding);
                }
                None => {}
            }
        }
        Admission::NoListener
    }

    pub fn make_room(&mut self, binding: Binding) {
        if let Some(backlog) = self.backlogs.get_mut(&binding) {
            backlog.waiting = backlog.waiting.saturating_sub(1);
        }
    }
}
