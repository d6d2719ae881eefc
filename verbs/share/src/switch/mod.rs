//! A worker's links to the other processes on its interface, and which frame takes which.
//!
//! There are two kinds. A *peer* is a process of the same user, and frames between the two go straight
//! over a lane of shared memory. A *member* reaches the network through us, the interface's owner; see
//! [`relay`]. A member's own lanes to the owner are simply its ports.
//!
//! A worker never waits for another process. It asks the [`Exchange`] for a missing lane and tries
//! again, and drops what it has for a process that has stopped reading.

mod control;
mod exchange;
mod forwarding;
mod link;
mod management;
mod members;
mod police;
mod relay;
mod served;
mod sorting;

pub(crate) use control::SwitchControl;
pub(crate) use exchange::Exchange;
pub(crate) use forwarding::Route;
pub(crate) use link::SharedLink;
pub(crate) use police::{Policy, Target};
pub(crate) use served::Table;
pub use sorting::GROUP_DELAY;
pub(crate) use sorting::Lookup;
