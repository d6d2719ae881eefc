//! One reading of every chosen device.

use std::time::Instant;

use serde::Serialize;
use xroce::ErrorKind;
use xroce::inspect::{Snapshot, WorkerSnapshot};

use crate::tool::{Holder, Result, Selection};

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
        for holder in selection.holders()? {
            match holder.running.snapshot() {
                Ok(snapshot) => {
                    devices.push(Reading { holder, total: snapshot.total(), snapshot, taken: Instant::now() })
                }
                Err(error) if error.kind() == ErrorKind::NoDevice => {}
                Err(error) => failures.push(error),
            }
        }
        Ok((Self { devices }, failures))
    }
}
