//! A worker's links to the other processes on its interface, and which frame takes which.
//!
//! There are two kinds. A *peer* is a process of the same user, and runs between the two go straight
//! over a lane of shared memory. A *member* reaches the network through us, the interface's owner; see
//! [`relay`]. A member's own lanes to the owner are simply its ports.
//!
//! A worker never waits for another process, makes no link and looks nothing up outside its own tables. It
//! drops what it has for a process that has stopped reading.

mod control;
mod deferral;
mod forwarding;
mod link;
mod members;
mod police;
mod relay;
mod stall;

pub(crate) use control::SwitchControl;
pub(crate) use deferral::{Deferred, Origin, Verdict};
pub(crate) use link::SharedLink;
pub(crate) use members::Groups;
pub(crate) use police::{Policy, Target};
