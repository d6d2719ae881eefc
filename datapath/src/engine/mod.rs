//! Workers, and the ways to reach them.
//!
//! A [`Worker`] owns its link, its queue pairs and a table of keys, and does everything in
//! [`Worker::step`]. The [`Mode`] says who calls that. Other threads reach a worker only through its
//! mailbox: doorbells and packets over lock-free queues, and rare commands over a channel.

mod background;
mod call;
mod control;
mod dispatcher;
mod doorbell;
mod drive;
mod ending;
mod handle;
mod held;
mod last_acks;
#[cfg(not(loom))]
mod locking;
mod mailbox;
mod migration;
#[cfg(loom)]
pub(crate) mod models;
mod numbering;
mod paths;
mod pinned;
mod presence;
mod scheduler;
mod shared;
mod timers;
mod timing;
mod worker;

pub use self::doorbell::Doorbell;
pub use self::handle::{Engine, Mode};
pub use self::worker::{Activity, Worker};
