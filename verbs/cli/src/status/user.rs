//! The processes on an interface: whose each is, and which is the owner.

use serde::Serialize;
use xroce_netdev::LinkState;
use xroce_share::{Ownership, user_name};

use super::build;
use crate::tool::Holder;

#[derive(Serialize)]
pub struct User {
    #[serde(flatten)]
    holder: Holder,
    /// The name of `uid`.
    user: Option<String>,
    /// `None` where nobody is known to own the interface, as on `lo`.
    role: Option<Role>,
    /// Whether it runs an older build than the installed one.
    outdated: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    Server,
    Owner,
    Member,
}

impl User {
    pub fn all(link: &LinkState, holders: Vec<Holder>) -> Vec<Self> {
        let ownership = Ownership::of(link.ifindex, &link.name);
        let owner = ownership.as_ref().and_then(Ownership::process);
        // Of a process's devices, the first.
        let owner = holders.iter().position(|holder| Some(holder.pid) == owner);
        let user = |(index, holder): (usize, Holder)| Self {
            user: user_name(holder.uid),
            role: owner.map(|owner| match ownership {
                _ if index != owner => Role::Member,
                Some(Ownership::Server { .. }) => Role::Server,
                _ => Role::Owner,
            }),
            // A process that has no name is outside our PID namespace, and its number is another's here.
            outdated: holder.command.is_some() && build::is_outdated(holder.pid),
            holder,
        };
        holders.into_iter().enumerate().map(user).collect()
    }

    /// Such as `rping[4242] (ada, owner)`. It is not escaped.
    pub fn describe(&self) -> String {
        let user = self.user.clone().unwrap_or_else(|| format!("user {}", self.holder.uid));
        let role = match self.role {
            Some(Role::Server) => ", server",
            Some(Role::Owner) => ", owner",
            Some(Role::Member) | None => "",
        };
        format!("{} ({user}{role}{})", self.holder.process(), if self.outdated { ", outdated" } else { "" })
    }

    pub fn advice(&self) -> Option<String> {
        let process = format!("{} on {}", self.holder.process(), self.holder.interface);
        let advice = || {
            format!("{} is older than the installed xroce; restart it to use that", process.escape_debug())
        };
        self.outdated.then(advice)
    }
}
