//! Why a member's frames go nowhere, for whoever would otherwise blame the peer.

use std::sync::Arc;

use xroce_datapath::sync::Mutex;

/// Clones are the same. No other lock is taken under its own, so a worker may read it.
#[derive(Clone, Default)]
pub struct Outage(Arc<Mutex<Option<String>>>);

impl Outage {
    /// The cause and its remedy, while the interface has no owner.
    pub fn cause(&self) -> Option<String> {
        self.0.lock().clone()
    }

    pub(crate) fn set(&self, cause: Option<String>) {
        *self.0.lock() = cause;
    }
}
