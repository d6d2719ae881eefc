//! How long opening waits for other processes.

use std::time::Duration;

/// How long opening waits for an owner to answer. It may be busy restarting the NIC.
pub(crate) const OWNER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long opening waits for one of the other processes to take the interface over.
pub(crate) const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(2);
