//! The figures that a run must reach for its exit status to be 0.

use crate::error::{Result, ensure};
use crate::output::{Row, Style};

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// In the unit that is printed.
    pub bandwidth: Option<f64>,
    pub mpps: Option<f64>,
    pub p99_us: Option<f64>,
}

impl Limits {
    /// Of several sizes, the largest answers for bandwidth, and the smallest for the rest.
    pub fn check(&self, rows: &[Row], style: &Style) -> Result<()> {
        let (Some(smallest), Some(largest)) = (rows.first(), rows.last()) else {
            let is_unlimited = (self.bandwidth, self.mpps, self.p99_us) == (None, None, None);
            ensure!(is_unlimited, "this end has no figures to hold to its limits; give them to the client");
            return Ok(());
        };
        if let Some((least, rate)) = self.bandwidth.zip(largest.findings.rate) {
            let (found, unit) = (style.bandwidth(rate.per_second, largest.message_bytes), style.unit());
            ensure!(found >= least, "the bandwidth, {found:.2} {unit}, is below --limit_bw {least}");
        }
        if let Some((least, rate)) = self.mpps.zip(smallest.findings.rate) {
            let found = rate.per_second / 1e6;
            ensure!(found >= least, "the message rate, {found:.6} Mpps, is below --limit_msgrate {least}");
        }
        if let Some((most, latency)) = self.p99_us.zip(smallest.findings.latency) {
            let found = latency.p99_us;
            ensure!(found <= most, "the 99th percentile, {found:.2} us, is above --max-p99 {most}us");
        }
        Ok(())
    }
}
