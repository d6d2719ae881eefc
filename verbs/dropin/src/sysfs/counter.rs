//! The files in a port's `counters` and `hw_counters`.
//!
//! An adapter counts for all its users. So each is a sum over the processes that have the interface open now. Only
//! the reader's own user's are asked, since a process can say what it likes.

use std::sync::LazyLock;
use std::time::Duration;

use xroce::inspect::{RunningDevice, WorkerSnapshot, running_devices};
use xroce::{Counters, ErrorKind};

use crate::abi::{Errno, Result};

/// A device answers only a few readers at a time.
const BUSY_TRIES: u32 = 1000;
const BUSY_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Counter {
    /// Its path in the port's directory.
    pub file: String,
    /// The counters and reasons for drops that it adds up, by their names in `xroce stats`.
    terms: Vec<&'static str>,
}

/// InfiniBand's port counters, and the names that tools know from rxe and ConnectX.
const KNOWN_NAMES: &[(&str, &[&str])] = &[
    ("counters/port_rcv_constraint_errors", &["wrong_partition"]),
    ("counters/port_rcv_data", &["received_bytes"]),
    ("counters/port_rcv_errors", &["bad_icrc", "oversize", "truncated", "unknown_version"]),
    ("counters/port_rcv_packets", &["received_packets"]),
    ("counters/port_xmit_data", &["sent_bytes"]),
    ("counters/port_xmit_discards", &["link_down", "transmit_failed"]),
    ("counters/port_xmit_packets", &["sent_packets"]),
    ("hw_counters/duplicate_request", &["duplicate_packets"]),
    ("hw_counters/local_ack_timeout_err", &["timeouts"]),
    ("hw_counters/np_cnp_sent", &["sent_cnps"]),
    ("hw_counters/np_ecn_marked_roce_packets", &["marked_packets"]),
    ("hw_counters/out_of_buffer", &["no_receive"]),
    ("hw_counters/out_of_sequence", &["kept_packets", "out_of_sequence"]),
    ("hw_counters/rcvd_pkts", &["received_packets"]),
    ("hw_counters/rcvd_rnr_err", &["received_rnr_naks"]),
    ("hw_counters/roce_adp_retrans", &["early_retransmissions"]),
    ("hw_counters/rp_cnp_handled", &["received_cnps"]),
    ("hw_counters/send_rnr_err", &["sent_rnr_naks"]),
    ("hw_counters/sent_pkts", &["sent_packets"]),
];

pub(super) static COUNTERS: LazyLock<Vec<Counter>> = LazyLock::new(|| {
    let all = Counters::default();
    let plain = all.iter().map(|(name, _)| (format!("hw_counters/{name}"), name));
    let drops = all.drops.iter().map(|(it, _)| (format!("hw_counters/dropped_{}", it.name()), it.name()));
    let mut counters: Vec<_> =
        plain.chain(drops).map(|(file, name)| Counter { file, terms: vec![name] }).collect();
    for &(file, terms) in KNOWN_NAMES {
        debug_assert!(terms.iter().all(|&term| counters.iter().any(|it| it.terms == [term])), "{file}");
        counters.push(Counter { file: file.to_owned(), terms: terms.to_vec() });
    }
    counters
});

impl Counter {
    pub fn read(&self, interface_index: u32) -> Result<u64> {
        let (mut devices, user) = (running_devices()?, rustix::process::geteuid().as_raw());
        devices.retain(|device| device.interface_index == interface_index && device.user_id == user);
        let totals = devices.iter().map(total_of).collect::<Result<Vec<_>>>()?;
        let counts = totals.into_iter().flat_map(|total| total.counters.into_iter().chain(total.drops));
        let terms = counts.filter(|(name, _)| self.terms.contains(&name.as_str()));
        let sum = terms.fold(0, |sum, (_, count)| count.saturating_add(sum));
        // InfiniBand counts data in words of four bytes.
        Ok(if self.file.ends_with("_data") { sum / 4 } else { sum })
    }
}

/// Nothing for a device that has closed since, or whose process is stopped.
fn total_of(device: &RunningDevice) -> Result<WorkerSnapshot> {
    for _ in 0..BUSY_TRIES {
        match device.snapshot() {
            Err(error) if error.kind() == ErrorKind::Busy => std::thread::sleep(BUSY_PAUSE),
            outcome => return Ok(outcome.map(|snapshot| snapshot.total()).unwrap_or_default()),
        }
    }
    Err(Errno::BUSY)
}
