//! Whether a long-lived process's memory, descriptors and threads stay flat.
//!
//! They swing as connections and neighbours come and go, so medians are compared: of the second fifth of
//! the run, by when buffers have been touched, and of the last.

use std::fmt;

use procfs::process::Process;

use crate::error::Result;

/// What is measured, and by how much it may grow.
const GAUGES: [(&str, u64); 3] = [
    // About what one peer's connections take, if it was just being replaced in most samples.
    ("KiB resident", 3 << 10),
    // One link between two processes, of which there are two if each called the other at once.
    ("descriptors", 8),
    ("threads", 0),
];

#[derive(Default)]
pub struct Footprint {
    samples: Vec<[u64; GAUGES.len()]>,
}

impl Footprint {
    pub fn sample(&mut self, process: u32) -> Result {
        let process = Process::new(process.try_into()?)?;
        let status = process.status()?;
        // A node that has just ended has no memory. The conductor's next wait reports why it ended.
        if let Some(resident_kib) = status.vmrss {
            self.samples.push([resident_kib, process.fd_count()? as u64, status.threads]);
        }
        Ok(())
    }

    pub fn judge(&self) -> Result {
        for (gauge, (unit, slack)) in GAUGES.into_iter().enumerate() {
            let [early, late] = self.early_and_late(gauge);
            if late > early + slack {
                return Err(format!("it grew from {early} to {late} {unit}").into());
            }
        }
        Ok(())
    }

    fn early_and_late(&self, gauge: usize) -> [u64; 2] {
        let (samples, fifth) = (&self.samples, self.samples.len().div_ceil(5));
        [&samples[fifth..2 * fifth], &samples[samples.len() - fifth..]].map(|window| {
            let mut values: Vec<_> = window.iter().map(|sample| sample[gauge]).collect();
            *values.select_nth_unstable(fifth / 2).1
        })
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes = GAUGES.iter().enumerate().map(|(gauge, (unit, _))| {
            let [early, late] = self.early_and_late(gauge);
            format!("{early} to {late} {unit}")
        });
        f.write_str(&changes.collect::<Vec<_>>().join(", "))
    }
}
