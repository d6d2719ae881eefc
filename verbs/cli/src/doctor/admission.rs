//! Whether the process that owns the interface lets this user in.

use xroce_share::Ownership;

use super::facts::Facts;
use super::finding::Finding;

impl Facts {
    pub(super) fn admission(&self) -> Finding {
        let (name, user) = (self.name(), self.user);
        match &self.ownership {
            None if self.link.loopback => Finding::ok(format!("every user can open {name}")),
            None => Finding::ok(format!("nobody owns {name}, so this user's first program would")),
            Some(Ownership::Server { exclusion: Some(exclusion), .. }) => Finding::from_error(exclusion),
            Some(Ownership::Server { group, .. }) => {
                Finding::ok(format!("`xroce serve` owns {name} for group {group}, and admits user {user}"))
            }
            Some(Ownership::Application(owner)) if owner.user == Some(user) => {
                Finding::ok(format!("{owner} owns {name}, and admits its own user"))
            }
            Some(Ownership::Application(owner)) => Finding::failure(
                format!("{owner} owns {name}, and does not admit user {user}"),
                format!("end it, or share the interface with `sudo xroce serve {name}`"),
            ),
        }
    }
}
