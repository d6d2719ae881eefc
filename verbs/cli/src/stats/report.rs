//! One reading of every chosen device.

use std::thread;
use std::time::Instant;

use serde::Serialize;
use xroce::ErrorKind;
use xroce::inspect::{Snapshot, WorkerSnapshot};

use crate::tool::{Holder, Result, Selection};

/// How many devices are read at once.
const READERS: usize = 64;

#[derive(Default, Serialize)]
pub struct Report {
    pub devices: Vec<Reading>,
}

#[derive(Serialize)]
pub struct Reading {
    #[serde(flatten)]
    pub holder: Holder,
    #[serde(flatten)]
    pub total: WorkerSnapshot,
    #[serde(flatten)]
    pub snapshot: Snapshot,
    #[serde(skip)]
    pub taken: Instant,
}

impl Report {
    /// A device that cannot be read does not keep the others from being shown.
    pub fn take(selection: &Selection) -> Result<(Self, Vec<xroce::Error>)> {
        let (mut devices, mut failures) = (Vec::new(), Vec::new());
        for outcome in selection.holders()?.chunks(READERS).flat_map(Reading::take_each) {
            match outcome {
                Ok(reading) => devices.push(reading),
                Err(error) if error.kind() == ErrorKind::NoDevice => {}
                Err(error) => failures.push(error),
            }
        }
        Ok((Self { devices }, failures))
    }
}

impl Reading {
    fn take(holder: &Holder) -> xroce::Result<Self> {
        let snapshot = holder.running.snapshot()?;
        Ok(Self { holder: holder.clone(), total: snapshot.total(), snapshot, taken: Instant::now() })
    }

    /// Side by side, so that the waits for stopped processes do not add up.
    fn take_each(holders: &[Holder]) -> Vec<xroce::Result<Self>> {
        thread::scope(|scope| {
            let start =
                |holder| (holder, thread::Builder::new().spawn_scoped(scope, move || Self::take(holder)));
            let readers: Vec<_> = holders.iter().map(start).collect();
            let outcomes = readers.into_iter().map(|(holder, reader)| match reader {
                Ok(reader) => reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(_) => Self::take(holder),
            });
            outcomes.collect()
        })
    }
}
