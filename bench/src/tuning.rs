//! The settings that each end chooses for itself.

use std::time::Duration;

use crate::error::{Result, ensure};
use crate::few::Few;
use crate::workload::{Metric, Test, Verb, Workload};

#[derive(Clone, Copy)]
pub struct Tuning {
    pub send_depth: u64,
    pub receive_depth: u64,
    pub signal_interval: Option<u64>,
    pub batch: u64,
    pub inline_bytes: u64,
    pub outstanding_reads: u8,
    pub timeout_exponent: u8,
    pub mtu: Option<xroce::Mtu>,
    pub gid_index: Option<u8>,
    pub events: bool,
    pub retries: u8,
    pub service_level: u8,
    /// Queue pairs take them in turn.
    pub flow_labels: Few,
    pub rate_limit: Option<RateLimit>,
    /// How much may be posted on a queue pair, if less than its depth's worth. A slow link drains it soon.
    pub window_bytes: Option<u64>,
    pub warms_up: bool,
    pub has_region_for_each: bool,
    pub shares_receives: bool,
}

#[derive(Clone, Copy)]
pub enum RateLimit {
    /// Of all queue pairs together, by posting no faster.
    Messages(f64),
    Bytes(f64),
    /// Of each queue pair's frames, in kb/s, by the device's pacing.
    Paced(u32),
}

impl Tuning {
    /// Without what does not apply to the test, which a server may learn only from its client.
    pub fn for_test(self, test: Test) -> Self {
        match test.metric {
            Metric::Bandwidth => Self { warms_up: self.warms_up && test.verb != Verb::Send, ..self },
            Metric::Latency => Self {
                send_depth: if test.is_ping_pong() { self.send_depth } else { 1 },
                batch: 1,
                events: self.events && test.verb != Verb::Write,
                rate_limit: None,
                warms_up: false,
                ..self
            },
        }
    }

    /// Refuses what cannot go with a workload, which a server may learn only from its client.
    pub fn check_with(&self, workload: &Workload) -> Result<()> {
        let is_posting_paced = self.messages_per_second(1).is_some();
        for (is_used, flag) in [
            (self.shares_receives, "--use-srq"),
            (self.has_region_for_each, "--mr_per_qp"),
            (self.warms_up, "--perform_warm_up"),
            (is_posting_paced, "--rate_limit"),
        ] {
            ensure!(
                !(is_used && workload.verify),
                "--verify keeps its own buffers and pace; leave out it or {flag}"
            );
        }
        ensure!(
            !workload.managed || *self.flow_labels == [0],
            "the connection manager chooses the flow label; leave out -R or --flow_label"
        );
        Ok(())
    }

    pub fn for_size(self, message_bytes: usize) -> Self {
        let fitting =
            self.window_bytes.map_or(u64::MAX, |bytes| (bytes / message_bytes as u64).max(2 * self.batch));
        Self { send_depth: self.send_depth.min(fitting), ..self }
    }

    /// How many messages may be posted in a second, over all queue pairs.
    pub fn messages_per_second(&self, message_bytes: usize) -> Option<f64> {
        match self.rate_limit? {
            RateLimit::Messages(rate) => Some(rate),
            RateLimit::Bytes(rate) => Some(rate / message_bytes as f64),
            RateLimit::Paced(_) => None,
        }
    }

    /// How many requests share a completion. The defaults are perftest's.
    pub fn signal_interval(&self, message_bytes: usize) -> u64 {
        let usual = match self.batch {
            1 if message_bytes > 8192 => 1,
            1 => 100,
            batch => batch,
        };
        // Requests that await a signalled one must leave room to post the batch that holds it.
        self.signal_interval.unwrap_or(usual).min(self.send_depth - self.batch + 1)
    }

    /// How long a reliable queue pair goes on trying in silence.
    pub fn retry_budget(&self) -> Duration {
        Duration::from_nanos(4096 << self.timeout_exponent) * u32::from(self.retries + 1)
    }
}
