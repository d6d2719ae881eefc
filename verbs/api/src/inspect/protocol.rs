//! What passes over an inspection socket: a request and a reply, each a line of JSON, and after the
//! reply to a capture, records until the device closes the connection.

use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xroce_datapath::engine::{Direction, Tapped};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Snapshot;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Snapshot,
    Capture { kept_bytes: u16 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    Snapshot(Snapshot),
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

/// A frame of a capture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CapturedFrame {
    /// When its worker saw it, counted from the Unix epoch.
    pub time: Duration,
    /// Whether the device sent it, or else received it.
    pub sent: bool,
    /// Its whole length.
    pub frame_bytes: u32,
    /// As much of it as was asked for.
    pub data: Vec<u8>,
}

/// The head of a record, which `kept_bytes` of a frame follow. One with none only brings the tally.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    /// Every record has it, so that it is known however the process ends.
    missed_frames: U64,
    nanos: U64,
    frame_bytes: U16,
    kept_bytes: U16,
    sent: u8,
}

pub(super) fn write_record(mut to: impl Write, frame: Option<&Tapped>, missed_frames: u64) -> io::Result<()> {
    let tally = Record { missed_frames: missed_frames.into(), ..Record::default() };
    let Some(frame) = frame else { return to.write_all(tally.as_bytes()) };
    let time = frame.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let record = Record {
        nanos: (time.as_nanos() as u64).into(),
        frame_bytes: (frame.frame_bytes as u16).into(),
        kept_bytes: (frame.data.len() as u16).into(),
        sent: (frame.direction == Direction::Sent).into(),
        ..tally
    };
    to.write_all(record.as_bytes())?;
    to.write_all(&frame.data)
}

/// A frame, if the record has one, and how many have been missed.
pub(super) fn read_record(mut from: impl Read) -> io::Result<(Option<CapturedFrame>, u64)> {
    let mut record = Record::default();
    from.read_exact(record.as_mut_bytes())?;
    let mut data = vec![0; record.kept_bytes.get().into()];
    from.read_exact(&mut data)?;
    let frame = (!data.is_empty()).then(|| CapturedFrame {
        time: Duration::from_nanos(record.nanos.get()),
        sent: record.sent != 0,
        frame_bytes: record.frame_bytes.get().max(record.kept_bytes.get()).into(),
        data,
    });
    Ok((frame, record.missed_frames.get()))
}
