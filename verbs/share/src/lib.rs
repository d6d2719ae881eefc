//! Several processes on one interface.
//!
//! This crate is part of the inside of [`xroce`](https://docs.rs/xroce), and promises nothing to other users.
//!
//! Each process has a *block* of queue pair numbers, and runs its own transport on its own memory. One is the
//! *owner* of the NIC's queues, and the others are its *members*. Those of one user are also *peers*, and talk
//! directly. Frames pass between processes on *lanes*, which are pairs of rings in shared memory.
//!
//! Blocks and the ownership are names of Unix sockets, and ports and groups are *claims* in a directory of file locks,
//! so the kernel frees them all when a process dies. A closed connection is the news of that.
//!
//! Every user can take those names, and whoever has the directory can write to it. So where the owner is a
//! server for several users, it hands out blocks, ports and groups itself, and keeps them in its ledger.
//!
//! A thread for each device sleeps on the sockets and rewires the engine. It waits for no other process,
//! and no worker waits for it. Whoever needs a new link does, so that nothing is ever posted ahead of its lane.

mod admission;
mod backend;
mod blocks;
mod choice;
mod claims;
mod cores;
mod credentials;
pub mod diagnostics;
mod directory;
mod enrolment;
mod error;
mod handle;
mod inbox;
mod lobby;
mod local;
mod mad;
mod member;
mod message;
mod outage;
mod own_directory;
mod owner;
mod ownership;
mod peers;
pub mod privileges;
mod run_directory;
mod service;
mod service_port;
mod serving;
mod socket;
mod sorting;
mod spares;
mod succession;
mod switch;
mod timeouts;
mod uplink;
mod xdp;

pub use backend::{Backend, Reach, Sockets};
pub use choice::{foresee, program_on};
pub use cores::is_core_taken;
pub use credentials::{Credentials, Group, ROOT, outer_uid, overflow_uid, user_name};
pub use error::{Error, Result, shortage};
pub use handle::{GROUP_DELAY, Hold, Share, ShareHandle};
pub use local::Settings;
pub use mad::layout as mad_layout;
pub use outage::Outage;
pub use own_directory::{is_own_directory, scratch_directories};
pub use ownership::Ownership;
pub use service_port::{BindMode, Cover, ServicePort};
pub use socket::refuse_descriptors;
