//! What passes over an inspection socket: a request and a reply, each a line of JSON. A capture
//! lasts until either end closes the connection, and its frames pass through shared memory.

use std::io::{self, BufRead, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Snapshot;

/// Room for the most queue pairs that a device can have.
pub(super) const MAX_SNAPSHOT_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Snapshot,
    CaptureInto { kept_bytes: u16 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    Snapshot(Snapshot),
    /// The client now sends the memory of the ring, with one byte.
    SendRing,
    Capturing,
    Refused(Refusal),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Refusal {
    OtherUser,
    TooManyClients,
    AlreadyCaptured,
    UnknownRequest,
    Exhausted,
}

pub(super) fn write_line(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub(super) fn read_line<T: DeserializeOwned>(from: impl BufRead, max_bytes: u64) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(max_bytes).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
