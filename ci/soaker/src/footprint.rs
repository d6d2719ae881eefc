//! Whether a long-lived process's memory and descriptors stay flat.
//!
//! Both swing as connections and neighbours come and go, so medians are compared: of the second fifth of
//! the run, by when buffers have been touched, and of the last.

use std::fmt;

use crate::Result;

/// About what one peer's connections take, if it was just being replaced in most samples.
const MEMORY_SLACK_KIB: u64 = 3 << 10;
/// One link between two processes, of which there are two if each called the other at once.
const DESCRIPTOR_SLACK: u64 = 8;

#[derive(Default)]
pub struct Footprint {
    resident_kib: Vec<u64>,
    descriptors: Vec<u64>,
}

impl Footprint {
    pub fn sample(&mut self, process: u32) -> Result {
        let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
        let resident = status.split_whitespace().skip_while(|word| *word != "VmRSS:").nth(1);
        self.resident_kib.push(resident.ok_or("a node has ended")?.parse()?);
        self.descriptors.push(std::fs::read_dir(format!("/proc/{process}/fd"))?.count() as u64);
        Ok(())
    }

    pub fn judge(&self) -> Result {
        let grew = |samples, slack| matches!(early_and_late(samples), [early, late] if late > early + slack);
        if grew(&self.descriptors, DESCRIPTOR_SLACK) {
            return Err(format!("its descriptors grew: {self}").into());
        }
        if grew(&self.resident_kib, MEMORY_SLACK_KIB) {
            return Err(format!("its memory grew: {self}").into());
        }
        Ok(())
    }
}

fn early_and_late(samples: &[u64]) -> [u64; 2] {
    let fifth = samples.len().div_ceil(5);
    [&samples[fifth..2 * fifth], &samples[samples.len() - fifth..]].map(|window| {
        let mut window = window.to_vec();
        window.sort_unstable();
        window[fifth / 2]
    })
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [early, late] = early_and_late(&self.resident_kib).map(|kib| kib as f64 / 1024.0);
        let [few, many] = early_and_late(&self.descriptors);
        write!(f, "{early:.1} MiB resident early and {late:.1} late; {few} descriptors and {many}")
    }
}
