//! Throwaway networks for tests that need privileges.
//!
//! Everything here lives in network namespaces of its own, uses addresses reserved for testing, and
//! is undone on drop. Every wait has a limit. A set-up step that fails panics with the command and its
//! output, since a test can do nothing better with the error.
//!
//! ```no_run
//! use xroce_lab::{Bridge, LIMIT, Process, Wire, require};
//!
//! # fn test() {
//! require!("iperf3");
//! let (_bridge, [a, b]) = Bridge::with_hosts(Wire::default());
//! let mut server = Process::spawn(b.command("iperf3").args(["-s", "-1"]));
//! server.wait_for_listener(5201, LIMIT);
//! Process::spawn(a.command("iperf3").args(["-t", "1", "-c", &b.ipv4.to_string()])).succeed(LIMIT);
//! server.succeed(LIMIT);
//! # }
//! ```

mod cap;
mod capture;
mod guest;
mod namespace;
mod paths;
mod policy;
mod process;
mod topology;

use std::time::{Duration, Instant};

pub use cap::{capped, caps_hold};
pub use capture::{Capture, Pcap};
pub use guest::{GUEST_LIMIT, Guest, Job, Kernel};
pub use namespace::Namespace;
pub use paths::{binary, shared, target_dir, tool, workspace};
pub use policy::{Exclusive, available, exclusive, skip};
pub use process::{Output, Process};
pub use rustix::process::Signal;
pub use topology::{Bridge, Host, INTERFACE, Router, Wire, veth_pair};

/// A time limit that only a hang reaches, even on a loaded machine.
pub const LIMIT: Duration = Duration::from_secs(60);

/// Polls until `check` gives a value, or `limit` has passed.
pub fn poll<T>(limit: Duration, mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        // Decided before the check, so that a stall of this thread is never mistaken for a timeout.
        let waited = start.elapsed();
        match check() {
            None if waited < limit => {
                std::thread::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
            }
            outcome => return outcome,
        }
    }
}

/// Waits until `condition` holds, and panics naming `what` after [`LIMIT`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(poll(LIMIT, || condition().then_some(())).is_some(), "waited {LIMIT:?} in vain for {what}");
}
