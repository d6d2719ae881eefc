//! What an engine's handle and its threads all hold.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::mailbox::Mailboxes;
use super::worker::{Command, Worker};
use crate::primitives::Mutex;
use crate::primitives::atomic::AtomicBool;
use crate::primitives::channel::Sender;

pub(super) struct Shared {
    pub workers: Box<[CachePadded<Mutex<Worker>>]>,
    pub commands: Box<[Sender<Command>]>,
    pub mailboxes: Arc<Mailboxes>,
    pub stopping: AtomicBool,
    /// The interface is gone, and the cores may be another device's.
    pub is_abandoned: AtomicBool,
}
